"""Which samples are for testing. Copies of training samples are not scored, unless they are few."""

import hashlib
from collections import Counter, defaultdict
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plumbing.dataset import Dataset, Listing, Split
from plumbing.errors import Mistake, some, warn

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


def subjects(paths: list[str], labels: list[str]) -> list[str]:
    """Each file's subject, or "" for a loose file. The paths begin at the class.

    The subjects are the subfolders of a class: cat/tom/day1/1.jpg gives tom. A level is skipped if
    it has the class's own name (cat/cat/), or the same name in every class (images/).
    """
    folders = [path.split("/")[:-1] for path in paths]
    members = defaultdict(list)
    for label, folder in zip(labels, folders, strict=True):
        if label:
            members[label].append([name.lower() for name in folder])

    level = dict.fromkeys(members, 1)  # the level at which each class's subjects lie
    while True:
        names = {c: {"".join(f[level[c] : level[c] + 1]) for f in members[c]} for c in members}
        everywhere = set().union(*names.values())
        own = [c for c in members if names[c] == {members[c][0][0]}]
        if not own and (len(everywhere) > 1 or everywhere == {""}):
            break
        for c in own or members:
            level[c] += 1

    found = [
        folder[level[label]] if label and len(folder) > level[label] else ""
        for label, folder in zip(labels, folders, strict=True)
    ]
    spelling = {name.lower(): name for name in found}  # Tom and tom are one subject
    return [spelling[name.lower()] for name in found]


def whole_subjects(listing: Listing, subject_of: list[str], up_to_half: bool) -> np.ndarray:
    """Marks about a tenth of each class. A subject is marked in all of its classes, or in none.

    At most a third of a class is marked. up_to_half allows half, if the class has three subjects.
    A loose file is a subject of its own. A class without subfolders is left to a_tenth.
    """
    assert listing.y is not None
    labels = listing.y.tolist()
    nested = {label for label, subject in zip(labels, subject_of, strict=True) if subject}
    names = [name or file for name, file in zip(subject_of, listing.ids.tolist(), strict=True)]
    sizes: dict[str, Counter[int]] = defaultdict(Counter)  # of each subject, in each class
    for name, label in zip(names, labels, strict=True):
        if label in nested:
            sizes[name][label] += 1

    total, count = Counter(labels), Counter(c for classes in sizes.values() for c in classes)
    most = {c: total[c] / (2 if up_to_half and count[c] >= 3 else 3) for c in nested}
    taken, chosen = Counter[int](), set()
    for name in sorted(sizes, key=shuffle_key):
        is_needed = any(taken[c] < max(total[c] // 10, 1) for c in sizes[name])
        if is_needed and all(taken[c] + n <= most[c] for c, n in sizes[name].items()):
            taken.update(sizes[name])
            chosen.add(name)
    held = np.array([name in chosen for name in names])
    return np.where(np.isin(listing.y, list(nested)), held, a_tenth(listing))


# ---- Leaving out the test samples whose labels were trained on


class Seen(NamedTuple):
    """A network's record of the samples whose labels it was trained on."""

    hashes: Tensor | None = None  # None if it was trained without labels
    is_complete: bool = True  # if it is not, any sample may have been trained on


def hash_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def hashes(x: np.ndarray) -> np.ndarray:
    """A hash of each sample's values. Adding 0 turns -0.0 into 0.0."""
    return np.array([hash_of((sample + 0).tobytes()) for sample in x], dtype=np.int64)


def record(split: Split, earlier: Tensor | None) -> Tensor:
    """The earlier hashes, plus these samples'. Images are hashed before and after resizing."""
    known = [hashes(split.x.numpy()), split.originals, earlier]
    return torch.cat([torch.as_tensor(part) for part in known if part is not None]).unique()


def unseen(test: Split, dataset: Dataset, seen: Seen) -> np.ndarray:
    """The rows of test that may be scored: those in neither dataset.train nor the record.

    All rows are scored if only a few are copies: up to 1%, as in published data sets. If a table's
    rows recur by chance, a test row matches a training row about as often as training rows match
    one another. So the limit is then 1%, plus 1.5 times that share.
    """
    if not seen.is_complete:
        return np.arange(0)
    known = record(dataset.train, seen.hashes)
    is_copy = np.isin(hashes(test.x.numpy()), known)
    if test.originals is not None:
        is_copy |= np.isin(test.originals, known)
    if is_copy.sum() <= (0.01 + 1.5 * dataset.twins) * len(test):
        return np.arange(len(test))
    return np.flatnonzero(~is_copy)


def twins_by_chance(table: np.ndarray) -> float:
    """The share of the rows that have an equal row, if rows recur by chance. Otherwise 0.

    In a survey, two people give the same answers by chance. Then one row's left part, joined to
    another's right part, is often a known row too. In a table that was doubled, it hardly ever is.
    """
    # A row's key is a random weighted sum of its cells' bits, so a part's key is a partial sum.
    rng = np.random.default_rng(0)
    weights = rng.integers(2**64, size=table.shape[1:], dtype=np.uint64)
    blocks = np.array_split(table, table.size // 2**20 + 1)
    keys = np.concatenate([(block + 0).view(np.uint32) @ weights for block in blocks])
    known, distinct, counts = np.unique(keys, return_index=True, return_counts=True)
    if len(known) in (1, len(table)):
        return 0.0

    left = rng.integers(len(known), size=2000)
    right = (left + rng.integers(1, len(known), size=2000)) % len(known)  # another row
    joined = known[right]
    for column in range(table.shape[1] - 1):  # move the cut past this column
        a, b = ((table[distinct[rows], column] + 0).view(np.uint32) for rows in (left, right))
        joined += (a.astype(np.uint64) - b) * weights[column]
        nearest = known[np.searchsorted(known, joined) % len(known)]
        if (nearest == joined).mean() <= 0.01:
            return 0.0
    return float(counts[counts > 1].sum() / len(table))
