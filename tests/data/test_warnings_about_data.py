"""What is said about the data before training: its classes, and what looks wrong."""

from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK, run, save_folder, save_images, textures
from PIL import Image
from test_folders import load

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(1200, 6)), np.arange(1200) % 3
IS_TEST = (np.arange(1200) >= 1000)[:, None]


@pytest.fixture
def warnings(capsys):
    def of(x=X, y=Y, path=None):
        np.savez("t.npz", x_train=x[:1000], y_train=y[:1000], x_test=x[1000:], y_test=y[1000:])
        load(path or "t.npz")
        return capsys.readouterr().err

    return of


def test_one_line_says_what_was_read(capsys):
    load(save_folder("photos", {"apple": 30, "sea": 20, "unlabelled": 7}))
    assert "\n2 classes: apple (27), sea (18); 7 unlabelled\n" in capsys.readouterr().out
    load(save_images("a.npz", y_train=np.arange(64) % 20))
    assert capsys.readouterr().out == "20 classes: 0 to 19, with 3 to 4 each\n"
    load(save_images("b.npz", y_train=np.arange(64) % 16))
    assert capsys.readouterr().out == "16 classes: 0 to 15, with 4 each\n"


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X, Y),
        (np.exp(X), Y),
        (X > 0, Y),  # 64 different rows, which recur by chance
        (X, np.arange(1200) % 200),
        (X, np.array(["train", "valley", "contest"])[Y]),
        (X, np.array(["valid", "invalid", "invalid"])[Y]),
        (np.vstack([X[:1199], X[:1]]), Y),  # one copy in 200
    ],
)
def test_clean_data_raises_no_alarm(x, y, warnings):
    assert warnings(x, y) == ""


@pytest.mark.parametrize("cause", ["little of their range", "transparent"])
def test_blank_images_are_counted_with_their_likely_cause(cause, warnings):
    save_folder("photos", {".": 6})
    for i, image in enumerate(textures(4)[0]):
        white = np.dstack([np.full_like(image, 255), image[..., 0]])
        dim = image[..., 0] // 40
        Image.fromarray(white if cause == "transparent" else dim).save(Path("photos", f"{i}.png"))
    (line,) = warnings(path="photos").splitlines()
    assert "4 of 10 images are blank" in line and cause in line


def test_columns_far_outside_the_training_range_are_named(warnings):
    assert "range in columns 1, 4." in warnings(np.where(IS_TEST, X * [1, 100, 1, 1, 12, 1], X))
    assert "range in columns 0." in warnings(np.where(IS_TEST, X + [32, 0, 0, 0, 0, 0], X))
    assert "range in columns 5." in warnings(np.vstack([X[:1199], [0, 0, 0, 0, 0, 999]]))


@pytest.mark.parametrize(
    "y",
    [
        RNG.integers(900, size=1200),
        RNG.normal(170, 15, size=1200).round(),
        np.array([f"id{i}" for i in range(1200)])[np.arange(1200) % 1000],
    ],
    ids=["prices", "heights", "ids"],
)
def test_labels_that_may_not_be_classes_get_a_warning(y, warnings):
    assert "may not be classes" in warnings(y=y)


@pytest.mark.parametrize("names", ["train_images test_images", "trainA testA", "Train2017 val2017"])
def test_classes_that_look_like_splits_get_no_accuracy(names, warnings):
    folder = save_folder("photos", dict.fromkeys(names.split(), 5))
    assert "look like splits" in warnings(path=folder) and not load(folder).testable


def test_an_accuracy_comes_with_its_test_samples_and_a_dominant_class():
    flags = [*QUICK, "--epochs", 0, "--out", "out"]
    assert (
        "% (40 test samples)\n"
        in run("train_ssl", "--dataset", save_images("a.npz"), *flags).stdout
    )
    skewed = save_images("b.npz", y_test=np.arange(40) // 30)
    probed = run("probe", "--checkpoint", "out", "--dataset", skewed).stdout
    assert probed.startswith("4 classes: 0 (16), 1 (16), 2 (16), 3 (16)\ntest accuracy: linear")
    assert probed.endswith("(40 test samples, 75.0% of them in the largest class)\n")


def test_pair_noise_names_its_pairs():
    folder = save_folder("photos", {str(name): 3 for name in range(12)})
    noise = ["--noise", 0.4, "--noise-type", "pair"]
    done = run("train_noisy", "--dataset", folder, *noise, *QUICK, "--epochs", 0)
    assert "moves 0 -> 1, 1 -> 10, 10 -> 11, 11 -> 2," in done.stdout and "9 -> 0\n" in done.stdout
