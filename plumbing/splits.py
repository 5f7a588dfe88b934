"""Numbering the classes, and holding out a test split that shares no sample with the training."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from plumbing import copies
from plumbing.copies import Looks
from plumbing.dataset import HeldOut, Listing
from plumbing.errors import Mistake, some, warn
from plumbing.scoring import NO_CLASS, takes_most_of_a_class


def number_classes(
    source: str,
    train: Listing,
    test: Listing | None,
    blank: tuple[str, ...] = ("",),
    taught: Sequence[str] = (),
) -> tuple[Listing, Listing, list[str]]:
    """Turn labels into class numbers, and blank labels into -1.

    A test sample stays if its class is among the training labels, or is taught by another domain.
    """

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
        if (set(tested) - set(classes)) & set(taught):
            classes = list(dict.fromkeys([*taught, *classes]))
        train = numbered(train, classes)
    else:  # test labels alone can still score a target domain
        train, classes = Listing(train.ids), tested if len(tested) > 1 else []
    if not classes:
        return train, Listing((test or train[:0]).ids), []
    if not test:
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
    if count := int(test.unlabelled.sum()):
        why = f"of classes not trained: {unknown}" if unknown else "that have no label"
        warn(f"{source}: left out {count} test samples {why}")
    return train, replace(test[~test.unlabelled], dropped=Counter({NO_CLASS: count})), classes


# ---- Holding out a test split


def hold_out(
    listing: Listing, looks: Looks, subject_of: np.ndarray | None = None
) -> tuple[np.ndarray, HeldOut]:
    """Marks the test samples, so that copies stay on one side. looks has no unlabelled sample."""
    is_labelled = ~listing.unlabelled
    subject_of = (np.full(len(listing), "") if subject_of is None else subject_of)[is_labelled]
    labelled = listing[is_labelled]
    assert labelled.y is not None
    y, (keys, colours) = labelled.y, looks

    plain = by_names(labelled, subject_of)
    is_test, leader = plain.copy(), np.arange(len(y))  # if copies are few, scoring.py drops them
    is_copy = np.isin(keys[plain], keys[~plain])
    if not copies.are_few(keys) or takes_most_of_a_class(is_copy, y[plain], least=1):
        leader = leaders(keys, y)  # split only the leaders, and let each copy follow its own
        rows = np.unique(leader)
        is_test[rows] = by_names(labelled[rows], subject_of[rows])

    in_order = []
    if colours is not None:
        loose = np.flatnonzero(~np.isin(y, y[subject_of != ""]))  # the classes without subfolders
        for members in copies.side_by_side(labelled[loose], colours[loose], leader[loose] == loose):
            first_block = loose[members[:, 0]]  # the other blocks are cut at the same place
            is_test[loose[members]] = last_tenth(colours[first_block])[:, None]
            in_order.append(int(y[first_block[0]]))
    is_test = is_test[leader]

    held = np.zeros(len(listing), dtype=bool)
    held[is_labelled] = is_test
    subfolders = {(y[i], subject_of[i]) for i in np.flatnonzero(is_test) if subject_of[i]}
    missing = np.setdiff1d(y[plain], y[is_test])
    untested = missing[np.bincount(y)[missing] >= 10].tolist()
    return held, HeldOut(in_order, len(subfolders), untested)


def leaders(keys: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For each sample, the first row that equals it.

    If equal rows have several labels, the class with the fewest distinct samples comes first.
    Otherwise that class could be left without a row of its own to hold out.
    """
    variety = np.bincount(np.unique(np.c_[y, keys], axis=0)[:, 0])
    order = np.argsort(variety[y], kind="stable")
    sorted_keys, first = np.unique(keys[order], return_index=True)
    return order[first][np.searchsorted(sorted_keys, keys)]


def last_tenth(colours: np.ndarray) -> np.ndarray:
    """Marks the last images of a class: a tenth, or up to a fifth.

    Within that range, we cut where two neighbours differ most. That is likely to be the place
    where the copies of one picture end.
    """
    n, tenth = len(colours), max(len(colours) // 10, 1)
    ends = np.arange(n - tenth - 1, n - 2 * tenth - 2, -1)  # where the training images may end
    to_next = copies.distances(copies.raw_and_standardised(colours), 1)
    return np.arange(n) > ends[to_next[ends].argmax()]


def by_names(listing: Listing, subject_of: np.ndarray) -> np.ndarray:
    """Marks a tenth of each class, or whole subjects where it has them."""
    assert listing.y is not None
    if (subject_of == "").all():
        return a_tenth(listing)
    held = whole_subjects(listing, subject_of.tolist(), up_to_half=False)
    if np.isin(listing.y[subject_of != ""], listing.y[held]).all():
        return held
    return whole_subjects(listing, subject_of.tolist(), up_to_half=True)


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
