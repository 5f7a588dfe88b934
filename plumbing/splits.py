"""Which samples are for training, and which for testing."""

import hashlib
from pathlib import PurePosixPath

import numpy as np

from plumbing.dataset import Listing
from plumbing.errors import Mistake, some, warn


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
        return *hold_out(train), classes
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


def hold_out(listing: Listing) -> tuple[Listing, Listing]:
    """A tenth of each class for testing: at least one sample, but never a class's only one.

    A hash of each sample's name decides. So adding or removing a file hardly changes the split.
    """
    assert listing.y is not None
    stems = (ascii(PurePosixPath(str(name)).stem).encode() for name in listing.ids)
    hashes = np.array([hashlib.sha256(stem).hexdigest()[:12] for stem in stems])
    order = np.lexsort((hashes, listing.y))
    held = np.zeros(len(listing), dtype=bool)
    for members in np.split(order, np.cumsum(np.bincount(listing.y + 1)))[1:]:  # not the -1s
        if len(members) > 1:
            held[members[: max(len(members) // 10, 1)]] = True
    return listing[~held], listing[held]
