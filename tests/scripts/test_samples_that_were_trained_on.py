"""No accuracy counts a test sample whose label the network or the probe was fitted on."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, refusal, run, save_folder, save_images, textures, train

import probe
from plumbing import arrays, columns, display, scoring
from plumbing.dataset import Dataset, Split

X, Y = textures(64)
WITH_COPIES = np.concatenate([X[:12], textures(28, seed=5)[0]])  # 12 of the 40 test images
TABLE = ["--recipe", "fast", "--width", 16, "--depth", 1, "--epochs", 1]


def probed(*flags):
    return probe.main(["--checkpoint", "out", *map(str, flags)])


def test_the_figures_are_those_of_the_test_samples_that_are_no_copies():
    y_test = np.r_[Y[:12], np.random.default_rng(0).integers(4, size=28)]
    copied = save_images("a.npz", x_test=WITH_COPIES, y_test=y_test)
    done = run("train_ssl", "--dataset", copied, *QUICK, "--eval-every", 2, "--out", "out")
    result = json.loads(Path("out/result.json").read_text())
    clean = probed("--dataset", save_images("b.npz", x_test=WITH_COPIES[12:], y_test=y_test[12:]))
    assert all(result[key] == clean[key] for key in ("linear", "knn", "class_mean", "test_size"))
    assert "28 test samples; 12 more" in done.stdout and done.stderr == ""
    assert f"test kNN {clean['knn']:.2f}%" in done.stdout


def test_an_old_result_that_counted_copies_is_not_repeated():
    flags = ["--dataset", save_images("a.npz", x_test=WITH_COPIES), *QUICK, "--epochs", 0]
    train("train_ssl", *flags)
    saved = torch.load("out/checkpoint.pt")
    del saved["seen"]
    torch.save(saved, "out/checkpoint.pt")
    old = json.loads(Path("out/result.json").read_text()) | {"code": {"specl": "0.3.0"}}
    Path("out/result.json").write_text(json.dumps(old | {"test_size": 40}))
    assert "probe.py" in refusal("train_ssl", *flags, "--out", "out")


def test_a_target_is_scored_without_its_copies_of_the_source():
    domains = [save_images("a.npz"), save_images("b.npz", seed=1, x_test=WITH_COPIES)]
    result = train("train_uda", "--domains", *domains, *QUICK, "--epochs", 0)
    assert result["left_out"] == {"a->b": 12} and result["tests"]["b"]["test_size"] == 28
    assert "12 equal to a training sample" in display.summary(result)


def test_test_samples_of_other_classes_and_unreadable_ones_are_counted():
    save_folder("photos", {"train/a": 8, "train/b": 8, "test/a": 3, "test/b": 3, "test/c": 4})
    Path("photos/test/a/broken.png").write_text("no picture")
    save_images("a.npz", y_test=np.r_[Y[:33], [9] * 7])
    for name, causes in [
        ("photos", {scoring.NO_CLASS: 4, "unreadable": 1}),
        ("a.npz", {scoring.NO_CLASS: 7}),
    ]:
        result = train("train_ssl", "--dataset", name, *QUICK, "--epochs", 0, "--overwrite")
        assert result["not_scored"] == causes and result["left_out"] == sum(causes.values())
        words = f"{causes[scoring.NO_CLASS]} {scoring.NO_CLASS}"
        predicted = run("probe", "--checkpoint", "out", "--predict", name, "--out", f"{name}.csv")
        assert words in display.summary(result) and words in predicted.stdout


def test_reordered_rows_are_known_to_probe_and_to_every_run_that_starts_from_this_one():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(240, 5)), rng.integers(2, size=240)
    np.savez("coin.npz", x_train=x[:200], y_train=y[:200], x_test=x[200:], y_test=y[200:])
    np.savez("later.npz", x_train=x[:190], y_train=y[:190], x_test=x[190:], y_test=y[190:])
    np.savez("shuffled.npz", x_train=x[::-1], y_train=y[::-1])
    train("train_sup", "--dataset", "coin.npz", *TABLE)
    assert probed("--dataset", "later.npz")["test_size"] == 40
    assert "network" in probed("--dataset", "shuffled.npz")["no_accuracy"]

    train("train_ssl", "--dataset", "coin.npz", *TABLE, "--init", "out", out="child")
    result = train("train_ssl", "--dataset", "later.npz", *TABLE, "--init", "child", out="last")
    assert (result["test_size"], result["left_out"]) == (40, 10)


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_a_picture_is_known_again_at_another_size(suffix):
    save_folder("first", {"train/a": 8, "train/b": 8}, suffix)
    train("train_sup", "--dataset", "first", *QUICK, "--batch-size", 8, "--epochs", 1)
    save_folder("second", {"none": 0, "here": 0, "train/a": 8, "train/b": 8}, suffix)
    Path("first/train").rename("second/test")
    flags = ["--dataset", "second", *QUICK, "--image-size", 8, "--epochs", 0, "--init", "out"]
    assert "14 of the 16" in train("train_ssl", *flags, out="tuned")["no_accuracy"]


def test_if_every_test_sample_was_trained_on_there_is_no_figure():
    done = run("train_noisy", "--dataset", save_images("a.npz", x_test=X[:40]), *QUICK)
    assert "no accuracy: 40 of the 40 test samples" in done.stdout and done.returncode == 0
    assert "linear" not in done.stdout


def test_pictures_that_were_trained_on_without_labels_are_scored():
    train("train_ssl", "--dataset", save_images("all.npz", y_train=None), *QUICK, "--epochs", 1)
    some = save_images("some.npz", x_test=None, y_test=None)
    assert probed("--dataset", some)["test_size"] == 4


@pytest.mark.parametrize(("copies", "scored"), [(2, 200), (3, 197)])
def test_copies_are_allowed_up_to_one_percent(copies, scored):
    x = torch.randn(400, 6, generator=torch.Generator().manual_seed(0))
    rows = Split(x, torch.arange(400) % 2, np.arange(400))
    dataset = Dataset(rows[200 - copies :], rows[:200], ["a", "b"])
    assert len(scoring.scored(dataset.test, dataset, scoring.Seen()).rows) == scored


def test_unlabelled_samples_allow_no_copies_among_the_labelled_ones(capsys):
    x = np.random.default_rng(0).normal(size=(4040, 3))
    np.savez("t.npz", x_train=x, y_train=np.r_[np.arange(40) % 4, [-1] * 4000])
    train("train_ssl", "--dataset", "t.npz", *TABLE)
    probed("--predict", "t.npz", "--out", "p.csv")
    assert "of the 4 labelled" in capsys.readouterr().out


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("column", "counts"),
    [
        (np.arange(1, 401), True),
        (np.arange(400)[::-1] + 10**6, True),
        (RNG.permutation(1000)[:400], True),  # shuffled, and some dropped
        (RNG.integers(1000, size=400), False),
        (np.sort(RNG.integers(10**9, size=400)), False),  # prices, in rising order
        (np.linspace(0, 1, 400), False),
    ],
)
def test_row_numbers_are_told_from_measurements(column, counts):
    assert columns.row_numbers(np.c_[RNG.normal(size=400), column]) == [1] * counts


def test_row_numbers_are_found_though_a_row_is_repeated():
    x = np.c_[np.arange(600), RNG.normal(size=(600, 4))]
    assert columns.row_numbers(x[np.r_[:600, 0]]) == [0]


def test_row_numbers_give_no_label_away_and_a_network_that_reads_them_gets_no_figure(monkeypatch):
    x = np.c_[np.arange(1000), np.random.default_rng(0).normal(size=(1000, 3))]
    np.savez("t.npz", x_train=x, y_train=np.arange(1000) // 250)
    assert train("train_sup", "--dataset", "t.npz", *TABLE, out="new")["linear"] < 40
    with monkeypatch.context() as patch:  # as before 0.4.0
        patch.setattr(arrays, "row_numbers", lambda x: [])
        assert train("train_sup", "--dataset", "t.npz", *TABLE)["linear"] > 80
    done = run("probe", "--checkpoint", "out", "--export", "f.npz")
    assert "row numbers" in done.stderr and "%" not in done.stdout and Path("f.npz").exists()
