"""Which samples are for testing. No accuracy may come from a sample that was trained on."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plumbing.dataset import Dataset, Listing, Split
from plumbing.errors import Mistake, some, warn

# The name of a folder that only wraps a class's pictures, as in cat/images/.
WRAPPER = re.compile(r"(image|img|photo|picture|pic|file|jpe?g|png)s?|data|raw|all", re.I)

# ---- Holding out a test split


def number_classes(
    source: str, train: Listing, test: Listing | None, blank: tuple[str, ...] = ("",)
) -> tuple[Listing, Listing, list[str]]:
    """Turn labels into class numbers, and blank labels into -1. If test is None, hold one out."""

    def names(listing: Listing | None) -> list[str]:
        found = np.unique([] if listing is None or listing.y is None else listing.y)
        return [str(name) for name in found if str(name).strip() not in blank]

    def numbered(listing: Listing, classes: list[str]) -> Listing:
        assert listing.y is not None
        number = {name: i for i, name in enumerate(classes)}
        return Listing(listing.ids, np.array([number.get(str(name), -1) for name in listing.y]))

    classes, tested = names(train), names(test)
    if len(classes) == 1:
        warn(f"{source} has only one class, {classes[0]}, so it counts as unlabelled")
    if len(classes) > 1:
        train = numbered(train, classes)
    else:  # test labels alone can still score a target domain
        train, classes = Listing(train.ids), tested if len(tested) > 1 else []
    if not classes:
        return train, Listing((test or train[:0]).ids), []
    if test is None:
        held = a_tenth(train)
        return train[~held], train[held], classes
    if len(test) == 0:
        return train, train[:0], classes
    if not tested:
        warn(
            f"{source}: the test split has no labels, so there is no accuracy. Remove that split,"
            " and we test on a tenth of the training samples"
        )
        return train, Listing(test.ids), classes

    test, unknown = numbered(test, classes), some(sorted(set(tested) - set(classes)))
    if test.unlabelled.all():
        raise Mistake(f"{source}: no test class is a training class ({unknown}); rename them")
    if count := test.unlabelled.sum():
        why = f"of classes not trained: {unknown}" if unknown else "that have no label"
        warn(f"{source}: left out {count} test samples {why}")
    return train, test[~test.unlabelled], classes


def a_tenth(listing: Listing) -> np.ndarray:
    """Marks a tenth of each class: at least one sample, but never a class's only one.

    A hash of each sample's name decides. So adding or removing a file hardly changes the split.
    """
    assert listing.y is not None
    hashes = np.array([shuffle_key(PurePosixPath(str(name)).stem) for name in listing.ids])
    order = np.lexsort((hashes, listing.y))
    held = np.zeros(len(listing), dtype=bool)
    for members in np.split(order, np.cumsum(np.bincount(listing.y + 1)))[1:]:  # not the -1s
        if len(members) > 1:
            held[members[: max(len(members) // 10, 1)]] = True
    return held


def shuffle_key(name: str) -> str:
    """A key that sorts names into a random order, which is the same on every machine."""
    return hashlib.sha256(ascii(name).encode()).hexdigest()[:12]


def groups(paths: list[str], labels: list[str]) -> list[str]:
    """Each file's subfolder at the first level at which its class branches, or "" for none.

    The paths begin at the class. cat/images/tom/day1/1.jpg gives tom, if images/ holds other cats.
    Files in one subfolder may be near-copies, so they must not be on both sides of a split.
    """
    folders = [path.split("/")[:-1] for path in paths]
    members = defaultdict(list)
    for label, folder in zip(labels, folders, strict=True):
        if label:
            members[label].append(folder)
    shared = {label: os.path.commonprefix(members[label]) for label in members}
    level = {label: len(shared[label]) for label in members}

    # If other classes have a subfolder for each patient, ill/patient1/ alone is one patient.
    branching = {level[c] for c in members if any(len(f) > level[c] for f in members[c])}
    for label, names in shared.items():
        for depth in sorted(branching & set(range(len(names)))):
            if names[depth] != names[0] and not WRAPPER.fullmatch(names[depth]):
                level[label] = depth
                break
    return [
        folder[level[label]] if label and len(folder) > level[label] else ""
        for label, folder in zip(labels, folders, strict=True)
    ]


def whole_groups(listing: Listing, group_of: list[str]) -> np.ndarray:
    """Marks about a tenth of each class, in whole groups, and never over a third.

    A loose file is a group of its own. A class without subfolders is left to a_tenth. A class
    whose groups are all too large gets no mark.
    """
    assert listing.y is not None
    labels = listing.y.tolist()
    nested = {label for label, group in zip(labels, group_of, strict=True) if group}
    names = [group or file for group, file in zip(group_of, listing.ids.tolist(), strict=True)]
    sizes: dict[str, Counter[int]] = defaultdict(Counter)  # of each group, in each class
    for name, label in zip(names, labels, strict=True):
        if label in nested:
            sizes[name][label] += 1

    total, taken, chosen = Counter(labels), Counter[int](), set()
    order = sorted(sizes, key=shuffle_key)
    # A subject may appear in several classes. So first take names that can leave all of theirs.
    for name in order:
        is_needed = any(taken[c] < max(total[c] // 10, 1) for c in sizes[name])
        if is_needed and all(3 * (taken[c] + n) <= total[c] for c, n in sizes[name].items()):
            taken.update(sizes[name])
            chosen |= {(name, c) for c in sizes[name]}
    for name in order:
        for c, n in sizes[name].items():
            if taken[c] == 0 and 3 * n <= total[c]:
                taken[c] = n
                chosen.add((name, c))

    held = np.array([pair in chosen for pair in zip(names, labels, strict=True)])
    return np.where(np.isin(listing.y, list(nested)), held, a_tenth(listing))


# ---- Leaving out the test samples whose labels were trained on


class Seen(NamedTuple):
    """A network's record of the samples whose labels it was trained on."""

    hashes: Tensor | None = None
    is_complete: bool = True  # if it is not, any sample may have been trained on


def hash_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def hashes(x: np.ndarray) -> np.ndarray:
    """A hash of each sample's values. Adding 0 turns -0.0 into 0.0."""
    return np.array([hash_of((sample + 0).tobytes()) for sample in x], dtype=np.int64)


def record(split: Split, earlier: Tensor | None) -> Tensor:
    """The earlier hashes, plus these samples'. Images are hashed before and after resizing."""
    known = [hashes(split.x.cpu().numpy()), split.originals, earlier]
    return torch.cat([torch.as_tensor(part) for part in known if part is not None]).unique()


def unseen(test: Split, dataset: Dataset, seen: Seen) -> np.ndarray:
    """The rows of test that may be scored: those in neither dataset.train nor the record.

    Published data sets have a few copies, and rows of a few discrete values recur by chance. So
    if the copies are under 1%, or about as many as by chance, all samples are scored.
    """
    if not seen.is_complete:
        return np.arange(0)
    known = record(dataset.train, seen.hashes)
    is_copy, by_chance = np.isin(hashes(test.x.numpy()), known), 0
    if test.originals is not None:
        is_copy |= np.isin(test.originals, known)
    if test.x.ndim == 2:  # shuffling each column shows how often rows recur by chance
        shuffled = np.random.default_rng(0).permuted(test.x.numpy(), axis=0)
        by_chance = int(np.isin(hashes(shuffled), known).sum())
    if is_copy.sum() <= 0.01 * len(test) + 2 * by_chance:
        return np.arange(len(test))
    return np.flatnonzero(~is_copy)
