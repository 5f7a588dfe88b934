"""Images of one subfolder may be near-copies, so a test split takes whole subfolders."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, has_accuracy, refusal, run, save_folder, train
from PIL import Image
from test_folders import load

from plumbing import folders
from plumbing.dataset import Listing


def all_differ(names):
    return np.arange(len(names)), None


def split(paths):
    """The training paths and the test paths that a folder of these files gets."""
    files = Listing(np.array(paths), np.array([path.split("/")[0] for path in paths]))
    train, test, _, _ = folders.hold_out(Path("photos"), "", files, all_differ)
    return train.ids.tolist(), test.ids.tolist()


def random_tree(rng):
    """Each file's path, with its class and its subject. A loose file is a subject of its own."""
    tree, wrapper = {}, rng.choice(["", "images/", "a/b/"])
    for label in "cat", "dog", "owl":
        again = rng.choice(["", f"{label.title()}/"])
        top = f"{label}/{again}{rng.choice([wrapper, wrapper.upper()])}"
        for subject in rng.sample(range(15), rng.randint(1, 12)):
            name = "test" if (label, subject) == ("cat", 0) else f"{rng.choice('sS')}{subject}"
            for i in range(rng.randint(1, 9)):
                below = rng.choice(["", "day1/", "day2/", "day2/left/"])
                tree[f"{top}{name}/{below}{i}.png"] = label, name.lower()
        for i in range(rng.choice([0, 0, 5])):
            tree[f"{top}loose{i}.png"] = label, f"{label}'s loose {i}"
    return tree


def test_no_subject_is_on_both_sides_and_every_class_is_tested_or_none():
    tested = 0
    for seed in range(300):
        tree = random_tree(random.Random(seed))
        train, test = split(list(tree))
        assert sorted(train + test) == sorted(tree)
        assert not {tree[path][1] for path in train} & {tree[path][1] for path in test}
        total, held = (Counter(tree[path][0] for path in paths) for paths in (tree, test))
        assert not test or all(0 < 2 * held[label] <= total[label] for label in total)
        tested += bool(test)
    assert 150 < tested < 300


def files(counts):
    return [f"{folder}/{i}.png" for folder, count in counts.items() for i in range(count)]


@pytest.mark.parametrize(
    ("counts", "tested"),
    [
        ({"ill/p0": 40, "well/p1": 40}, 0),
        ({"ill/p0": 20, "ill/p1": 20, "well/p2": 20, "well/p3": 20}, 0),
        ({"a/s0": 40, "a/s1": 30, "a/s2": 35, "b/s0": 25, "b/s1": 40, "b/s2": 40}, 75),
        ({"a/A": 20, "b": 20}, 4),
        ({"a/images": 20, "b/Images": 20}, 4),
        ({"a/images": 20, "b/photos": 20}, 0),
    ],
)
def test_few_subjects_give_a_sound_split_or_none(counts, tested, capsys):
    assert len(split(files(counts))[1]) == tested
    assert ("no accuracy" in capsys.readouterr().err) == (tested == 0)


def test_a_subfolder_named_test_in_one_class_is_only_a_subject():
    test = split(files({"a": 30, "b": 26, "b/test": 4, "c": 30}))[1]
    assert {path[0] for path in test} == set("abc")


def test_a_subject_that_is_in_every_class_leaves_all_of_them():
    paths = [
        f"{c}/s{s}/{i}.png" for c in "abc" for s in range(20) for i in range(1 + ord(c) * s % 4)
    ]
    train, test = ({path.split("/")[1] for path in paths} for paths in split(paths))
    assert test and not train & test


@pytest.mark.parametrize(
    ("others", "is_tested"), [("ill/ill", True), ("ill", True), ("ill/p9", False)]
)
def test_a_lone_subfolder_is_a_subject_unless_it_has_the_classs_name(others, is_tested):
    paths = [
        f"{folder}/{i}.png"
        for folder in [others, *(f"well/p{n}" for n in range(5))]
        for i in range(10)
    ]
    assert len(split(paths)[1]) == 11 * is_tested


def test_folders_without_subfolders_keep_their_split():
    flat = split([f"{c}/{i}.png" for c in "ab" for i in range(30)])[1]
    wrapped = split([f"{c}/any/{i}.png" for c in "ab" for i in range(30)])[1]
    assert [path.replace("any/", "") for path in wrapped] == flat and len(flat) == 6


def test_subfolders_named_like_splits_are_the_splits(capsys):
    counts = {f"{c}/{name}": n for c in "ab" for name, n in dict(Train=5, test=4, val=1).items()}
    dataset = load(save_folder("photos", counts))
    assert (len(dataset.train), len(dataset.test)) == (10, 8)
    assert "val is not used" in capsys.readouterr().err


def test_a_class_that_cannot_be_split_gives_no_accuracy_and_is_named_at_the_start():
    folder = save_folder("photos", {"cat": 10, "dog/beagle": 5, "dog/poodle": 5})
    done = run("train_sup", "--dataset", folder, *QUICK, "--epochs", 0)
    assert "of them in dog" in done.stderr and "train/ and test/" in done.stderr
    assert "20 train, 0 test" in done.stdout and "linear" not in done.stdout


def scans(folder, patients=40):
    """Near-copies of one random picture for each patient, whose label is arbitrary."""
    rng = np.random.default_rng(0)
    for patient in range(patients):
        place = Path(folder, ["ill", "well"][patient % 2], f"p{patient}")
        place.mkdir(parents=True)
        picture = rng.integers(250, size=(2, 2, 3)).repeat(4, 0).repeat(4, 1)
        for i, noise in enumerate(rng.integers(5, size=(3, 8, 8, 3))):
            Image.fromarray((picture + noise).astype("uint8")).save(place / f"{patient}-{i}.png")
    return folder


@pytest.mark.parametrize(("inside", "flags"), [("", []), ("/train", ["--limit", 50])])
def test_the_line_on_the_data_counts_the_subfolders_held_out(inside, flags, capsys):
    scans(f"scans{inside}")
    dataset = load("scans", *flags)
    train, test = ({Path(name).parent for name in s.ids} for s in (dataset.train, dataset.test))
    said = capsys.readouterr()
    assert not train & test and "; 4 subfolders held out" in said.out and said.err == ""


def test_an_old_run_whose_split_leaked_gives_features_and_predictions_but_no_accuracy(monkeypatch):
    flags = ["--dataset", scans("scans"), *QUICK, "--image-size", 8, "--epochs", 1]
    with monkeypatch.context() as patch:  # as 0.3.0 split the folder
        patch.setattr(folders, "subjects", lambda paths, labels: [""] * len(paths))
        train("train_sup", *flags)
    saved = torch.load("out/checkpoint.pt")
    del saved["seen"], saved["unrecorded"], saved["fingerprint"]
    torch.save(saved | {"code": {"specl": "0.3.0"}}, "out/checkpoint.pt")

    assert "split it in another way" in refusal("train_sup", *flags, "--out", "out")
    for more in "", "--limit 50", "--export f.npz --predict scans --out p.csv":
        done = run("probe", "--checkpoint", "out", *more.split())
        assert "no accuracy" in done.stdout and not has_accuracy(done.stdout)
    assert Path("f.npz").exists() and Path("p.csv").exists()
    assert "linear" not in train("train_sup", *flags, "--init", "out", out="tuned")
    assert "%" not in run("probe", "--checkpoint", "tuned").stdout
