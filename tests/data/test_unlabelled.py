"""Partly labelled data, and a domain that has labels only for testing."""

import numpy as np
import pytest
import torch
from helpers import (
    QUICK,
    refusal,
    run,
    same_weights,
    save_folder,
    save_images,
    textures,
    took_a_step,
    train,
)
from test_folders import load

import data
from plumbing.dataset import checksum

X, Y = textures(64)
FEW = np.arange(64) < 24


@pytest.mark.parametrize(
    ("folders", "sizes"),
    [
        ("a b unlabelled", (18, 2, 10)),
        ("a b Unlabeled/2019 Unlabeled/2020", (18, 2, 20)),
        ("labelled/a labelled/b unlabelled", (18, 2, 10)),
        ("train/a train/b unlabelled", (18, 2, 10)),
        ("train/a train/b test/a UNLABELED", (20, 10, 10)),
        ("train/a train/b train/unlabelled test/a", (20, 10, 10)),
    ],
)
def test_images_under_unlabelled_are_no_class(folders, sizes, capsys):
    dataset = load(save_folder("photos", dict.fromkeys(folders.split(), 10)))
    assert (len(dataset.train), len(dataset.test), len(dataset.unlabelled)) == sizes
    assert dataset.classes == ["a", "b"] and capsys.readouterr().err == ""
    assert all("unlabel" in name.lower() for name in dataset.unlabelled.ids)
    assert [dataset.classes[y] for y in dataset.train.y] == [
        name.split("/")[-2] for name in dataset.train.ids
    ]


@pytest.mark.parametrize(
    "y",
    [
        np.where(FEW, Y, -1),
        np.where(FEW, Y, -1.0),
        *(np.where(FEW, Y.astype(str), s) for s in ("", "-1")),
    ],
)
def test_rows_labelled_with_nothing_or_minus_one_have_no_label(y, capsys):
    dataset = load(save_images("a.npz", x_train=X[::-1], y_train=y[::-1]))
    assert dataset.classes == list("0123") and dataset.train.y.tolist() == Y[FEW][::-1].tolist()
    everything = data.all_samples(dataset)
    assert everything.y is None and everything.ids.tolist() == [*range(40, 64), *range(40)]
    assert (everything.x.permute(0, 2, 3, 1).numpy() == X[::-1][everything.ids]).all()
    assert ("-1 is read as no label" in capsys.readouterr().err) == (y[-1] != "")


@pytest.mark.parametrize("labels", [[-1, 1], [-2, -1, 0, 1, 2]])
def test_minus_one_stays_a_class_among_signed_labels(labels, capsys):
    dataset = load(save_images("a.npz", y_train=np.resize(labels, 64), x_test=None, y_test=None))
    assert dataset.classes == list(map(str, labels)) and dataset.unlabelled is None
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "classes"), [("'minus'", ["0", "1", "minus"]), ("''", ["0", "1"])]
)
def test_labels_of_minus_one_zero_and_one_are_refused_with_advice_for_either_meaning(name, classes):
    y, no_test = np.resize([-1, 0, 1], 64), {"x_test": None, "y_test": None}
    line = refusal("train_sup", "--dataset", save_images("a.npz", y_train=y, **no_test))
    advice = line.split("save ")[1].split(". For")[0].replace("'minus'", name)
    assert load(save_images("b.npz", y_train=eval(advice), **no_test)).classes == classes


@pytest.mark.parametrize("gap", [None, np.nan])
def test_gaps_in_labels_stay_gaps_through_our_advice(gap):
    y_train = np.where(FEW, Y.astype(str).astype(object), gap)
    line = refusal("train_sup", "--dataset", save_images("a.npz", y_train=y_train))
    dataset = load(save_images("b.npz", y_train=eval(line.split("save ")[-1])))
    assert dataset.classes == list("0123") and len(dataset.unlabelled) == 40
    assert len(load(save_images("c.npz", y_train=np.where(FEW, Y, np.nan))).unlabelled) == 40


def test_nothing_is_tested_on_a_row_without_a_label():
    dataset = load(save_images("a.npz", y_train=np.where(FEW, Y, -1), x_test=None, y_test=None))
    assert dataset.test.y.tolist().count(0) == 1 and len(dataset.test) == 4
    assert len(dataset.unlabelled) == 40
    assert len(load(save_images("a.npz", y_test=np.where(FEW, Y, -1)[:40])).test) == 24


def test_limit_samples_the_labelled_and_the_unlabelled_apart():
    path = save_images("a.npz", y_train=np.where(FEW, Y, -1))
    for limit, sizes in (10, (10, 10)), (30, (24, 30)):
        dataset = load(path, "--limit", limit)
        assert (len(dataset.train), len(dataset.unlabelled)) == sizes


def test_a_change_among_the_unlabelled_changes_the_checksum():
    before = checksum(load(save_folder("photos", {"a": 5, "b": 5, "unlabelled": 5})))
    assert checksum(load(save_folder("photos", {"unlabelled": 1}))) != before


@pytest.mark.parametrize("train", ["train", "train/images", "train/unlabelled"])
def test_test_labels_are_kept_without_training_labels(train):
    dataset = load(save_folder("photos", {train: 9, "test/a": 2, "test/b": 1}))
    assert dataset.classes == ["a", "b"] and dataset.test.y.tolist() == [0, 0, 1]
    assert dataset.train.y is None and len(dataset.train) == 9


def test_test_labels_alone_leave_the_checksum_as_it_is():
    ours = load(save_images("a.npz", y_train=None))
    assert torch.equal(ours.test.y, torch.arange(40) % 4)
    assert checksum(ours) == checksum(load(save_images("b.npz", y_train=None, y_test=None)))


def partly(path="a.npz"):
    return save_images(path, y_train=np.where(FEW, Y.astype(str), ""))


@pytest.mark.parametrize("epochs", [0, 2])
def test_self_supervised_training_learns_what_it_would_with_every_label(epochs):
    flags = [*QUICK, "--epochs", epochs]
    few = train("train_ssl", "--dataset", partly(), *flags, out="few")
    train("train_ssl", "--dataset", save_images("b.npz"), *flags, out="all")
    assert same_weights("few", "all") and few["train_size"] == 64 and few["linear"] > 75
    assert took_a_step("few") == (epochs > 0)


def test_adaptation_pre_trains_on_the_unlabelled_and_scores_a_target_by_its_test_labels():
    target = save_images("b.npz", 32, seed=1, y_train=None)
    few = train("train_uda", "--domains", partly(), target, *QUICK, out="few")
    assert few["train_size"] == 96 and list(few["pairs"]) == ["a->b"] and few["average"] > 50
    assert took_a_step("few")
    assert "(b: 40 test samples)" in (probed := run("probe", "--checkpoint", "few")).stdout
    assert f"average {few['average']:.2f}%" in probed.stdout and probed.stderr == ""
    assert "linear" not in train("train_ssl", "--dataset", target, *QUICK, "--epochs", 0)
    assert "no labels" in refusal("train_sup", "--dataset", target, *QUICK)


@pytest.mark.parametrize("script", ["train_sup", "train_noisy"])
def test_a_script_that_needs_labels_leaves_the_rest_out_and_says_so(script):
    done = run(script, "--dataset", partly(), *QUICK, "--epochs", 1, "--out", "few")
    assert "leaving out 40 unlabelled" in done.stdout and "24 train" in done.stdout
    only = save_images("b.npz", x_train=X[FEW], y_train=Y[FEW])
    train(script, "--dataset", only, *QUICK, "--epochs", 1, out="only")
    assert same_weights("few", "only")


def test_an_export_keeps_the_unlabelled_and_is_read_back_so():
    train("train_ssl", "--dataset", partly(), *QUICK, "--epochs", 0)
    run("probe", "--checkpoint", "out", "--export", "few.npz")
    run("probe", "--checkpoint", "out", "--dataset", save_images("b.npz"), "--export", "all.npz")
    few, every = np.load("few.npz"), np.load("all.npz")
    np.testing.assert_allclose(few["x_train"], every["x_train"], atol=1e-5)
    assert few["y_train"].tolist() == np.where(FEW, Y, -1).tolist()
    assert few["rows_train"].tolist() == list(range(64)) and len(load("few.npz").unlabelled) == 40
    photos = save_folder("photos", {"a": 3, "b": 3, "unlabelled": 2})
    run("probe", "--checkpoint", "out", "--dataset", photos, "--export", "photos.npz")
    assert np.load("photos.npz")["y_train"].tolist() == ["a", "a", "b", "b", "", ""]
