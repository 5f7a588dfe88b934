"""The defaults that depend on the user's data: the views, the epochs, the noise, and a table's."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    QUICK,
    ROOT,
    fall_of_the_loss,
    interrupted_after,
    refusal,
    run,
    same_weights,
    save_images,
    train,
)
from PIL import Image

import data
import train_noisy
import train_ssl
import your_data


def save(name, x, y):
    np.savez(name, x_train=x.clip(0, 255).astype(np.uint8), y_train=y)
    return name


def ramps(name="ramps.npz", seed=0):
    """Grey images that grow lighter to the right, or to the left. Mirroring swaps the classes."""
    y = np.arange(100) % 2
    ramp = np.linspace(40, 200, 16)
    noise = np.random.default_rng(seed).normal(0, 10, (100, 16, 16))
    return save(name, np.where(y[:, None, None], ramp, ramp[::-1]) + noise, y)


def tints(name="tints.npz", seed=0):
    """Noise in two shades of orange."""
    y = np.arange(100) % 2
    ink = np.array([[1, 0.45, 0.2], [1, 0.6, 0.2]])[y, None, None]
    return save(name, ink * np.random.default_rng(seed).uniform(100, 255, (100, 16, 16, 1)), y)


def views_of(result):
    return result["args"]["flip"], result["args"]["recolour"]


@pytest.mark.parametrize("script", ["train_ssl", "train_sup", "train_noisy"])
def test_the_view_that_erases_the_labels_is_left_out(script):
    flags = [*QUICK, "--epochs", 0]
    assert views_of(train(script, "--dataset", ramps(), *flags, out="a")) == (False, True)
    assert views_of(train(script, "--dataset", tints(), *flags, out="b")) == (True, False)


def test_the_demos_images_keep_both_views_and_the_line_names_the_training_labels():
    done = run("train_ssl", "--dataset", ROOT / "assets/demo.npz", *QUICK, "--limit", 500)
    assert "training labels" in done.stdout and "the views stay" in done.stdout


def test_a_flag_decides_over_the_test_and_the_test_disturbs_no_random_number():
    flags = ["--dataset", ramps(), *QUICK]
    assert views_of(train("train_ssl", *flags, "--flip", out="forced")) == (True, True)
    train("train_ssl", *flags, out="tested")
    done = run("train_ssl", *flags, "--no-flip", "--recolour", "--out", "given")
    assert "views tested" not in done.stdout and same_weights("tested", "given")

    args = train_ssl.parse_args([*map(str, flags)])
    samples, before = data.read(args.dataset, args).train, torch.get_rng_state()
    your_data.fit_settings(args, samples, samples)
    assert torch.equal(before, torch.get_rng_state())


def test_a_continued_run_keeps_its_choice(monkeypatch):
    flags = ["--dataset", ramps(), *QUICK]
    with interrupted_after(1):
        run("train_ssl", *flags, "--out", "out")
    monkeypatch.delattr(your_data, "keeps_labels")
    assert views_of(train("train_ssl", *flags)) == (False, True)


def test_adaptation_tests_only_mirroring():
    flags = [*QUICK, "--epochs", 0, "--source", "a", "--domains"]
    assert views_of(train("train_uda", *flags, ramps("a.npz"), tints("b.npz"))) == (False, True)
    result = train("train_uda", *flags, tints("a.npz"), ramps("b.npz"), out="other")
    assert views_of(result) == (True, True)


def test_with_several_sources_no_label_is_read_and_nothing_is_mirrored(monkeypatch):
    monkeypatch.delattr(your_data, "keeps_labels")
    flags = [*QUICK, "--epochs", 0, "--domains", tints("a.npz"), tints("b.npz", seed=1)]
    assert views_of(train("train_uda", *flags)) == (False, True)
    assert views_of(train("train_uda", *flags, "--flip", out="asked")) == (True, True)


def test_a_rare_class_that_the_mirror_erases_counts_as_much_as_a_common_one():
    y = (np.arange(700) % 20 == 0).astype(int)
    ramp = np.linspace(40, 200, 8)
    x = np.where(y[:, None, None], ramp, ramp[::-1]) + np.random.default_rng(0).normal(
        0, 9, (700, 8, 8)
    )
    assert not train("train_ssl", "--dataset", save("r.npz", x, y), *QUICK, "--epochs", 0)["args"][
        "flip"
    ]


def test_without_labels_both_views_stay():
    images = save_images("a.npz", y_train=None, y_test=None)
    assert views_of(train("train_ssl", "--dataset", images, *QUICK)) == (True, True)


@pytest.mark.parametrize(
    ("flags", "epochs"),
    [
        ("--recipe fast --batch-size 8", 38),  # 8 steps in an epoch
        ("--recipe photos --batch-size 2", 12),
        ("--recipe fast --epochs 12", 12),
        ("--recipe paper --batch-size 64", 200),
    ],
)
def test_our_recipes_take_300_steps_on_few_images(flags, epochs):
    args = train_ssl.parse_args(["--dataset", save_images("a.npz"), *flags.split()])
    samples = data.read(args.dataset, args).train
    your_data.fit_settings(args, samples, samples)
    assert args.epochs == epochs


def test_the_published_data_sets_keep_their_defaults():
    for name in "demo", "cifar10":
        args = train_noisy.parse_args(["--dataset", name, "--recipe", "fast"])
        assert (args.noise, args.epochs, args.flip, args.recolour) == (0.4, 12, True, True)


def test_no_label_of_the_users_is_made_wrong():
    assert train("train_noisy", "--dataset", save_images("a.npz"), *QUICK)["noise_rate"] == 0


def test_a_table_gets_a_network_that_is_no_worse_than_its_columns():
    y = np.arange(800) % 5
    x = np.random.default_rng(0).normal(size=(800, 8)) + 2.5 * np.eye(5, 8)[y]
    np.savez("t.npz", x_train=x[:300], y_train=y[:300], x_test=x[300:], y_test=y[300:])
    best_possible = 100 * (x[300:, :5].argmax(axis=1) == y[300:]).mean()
    assert train("train_ssl", "--dataset", "t.npz")["linear"] > best_possible - 5
    assert fall_of_the_loss() > 0.3


def test_a_picture_of_the_users_in_out_is_kept():
    Path("out").mkdir()
    Path("out/log.jsonl").touch()
    Image.new("RGB", (4, 4)).save("out/views.png")
    assert "views.png" in refusal("train_ssl", *QUICK, "--limit", 32, "--out", "out")
    assert Image.open("out/views.png").size == (4, 4)
