"""The same repeats and copies go through each way to an accuracy, and change no figure."""

import re

import numpy as np
import pytest
from helpers import ROOT, log, run, train

DEMO = np.load(ROOT / "assets/demo.npz")
X, Y = DEMO["x_train"], np.unique(DEMO["y_train"], return_inverse=True)[1] % 3
FLAGS = ["--arch", "pooled", "--width", 8, "--image-size", 8, "--batch-size", 32, "--flip"]
FLAGS += ["--recolour", "--precision", "fp32"]
TRAIN, TEST = np.arange(200), np.arange(200, 300)
# 150 more of one test picture, and 10 training pictures.
PADDED = np.r_[TEST, [TEST[0]] * 150, TRAIN[:10]]


def save(name, train, test=None):
    arrays = {"x_test": X[test], "y_test": Y[test]} if test is not None else {}
    np.savez(name, x_train=X[train], y_train=Y[train], **arrays)
    return name


def single(name):
    flags = ["--dataset", name, *FLAGS, "--epochs", 1, "--eval-every", 1, "--overwrite"]
    return train("train_ssl", *flags)


def predicted(name):
    said = run("probe", "--checkpoint", "out", "--predict", name, "--out", f"{name}.csv").stdout
    return re.search(r"([\d.]+)% agree .*? the (\d+) labelled", said).groups()


def users_split(rows):
    result = single(save(f"{len(rows)}.npz", TRAIN, rows))
    return result["linear"], result["knn"], result["class_mean"], result["test_size"]


def eval_every(rows):
    users_split(rows)
    return log()[-1]["knn"], len(TEST)


def predict_own_data(rows):
    users_split(rows)
    return predicted(f"{len(rows)}.npz")


def predict_new_data(rows):
    single(save("source.npz", TRAIN, np.arange(300, 340)))
    return predicted(save(f"{len(rows)}.npz", rows))


def target(rows):
    domains = save("a.npz", TRAIN, np.arange(300, 340)), save("b.npz", rows)
    flags = ["--domains", *domains, "--source", "a", *FLAGS, "--epochs", 1, "--loss", "ce"]
    result = train("train_uda", *flags, "--overwrite")
    return result["pairs"]["a->b"], result["tests"]["b"]["test_size"]


@pytest.mark.parametrize(
    "way", [users_split, eval_every, predict_own_data, predict_new_data, target]
)
def test_repeats_and_copies_change_no_figure(way):
    clean = way(TEST)
    assert way(PADDED) == clean and int(clean[-1]) == len(TEST)


def test_in_our_split_each_way_scores_the_distinct_test_pictures_that_were_not_trained_on():
    rows = np.r_[TRAIN, PADDED, TEST]
    result = single(save("a.npz", rows))
    run("probe", "--checkpoint", "out", "--export", "f.npz")
    trained, tested = (rows[np.load("f.npz")[f"rows_{split}"]] for split in ("train", "test"))
    assert result["test_size"] == len(set(tested) - set(trained)) < len(tested)
    assert predicted("a.npz") == (f"{result['linear']:.2f}", str(result["test_size"]))
    assert log()[-1]["knn"] == result["knn"]
