"""A data set in memory, and the steps that all sources share: classes, a test split, --limit."""

import hashlib
import math
import zlib
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plumbing.errors import Mistake, some, warn

MAX_BYTES = 16 * 2**30


@dataclass
class Split:
    x: Tensor  # images as bytes, N x 3 x side x side; or a table scaled to 0 to 1, N x columns
    y: Tensor | None  # class numbers, if there are labels
    ids: np.ndarray  # each sample's file, or its row in the array that it came from

    def __len__(self) -> int:
        return len(self.x)

    @property
    def labels(self) -> Tensor:
        if self.y is None:
            raise Mistake("--dataset has no labels: give it class folders, or y_train in an .npz")
        return self.y

    def to(self, device: torch.device) -> "Split":
        return replace(self, x=self.x.to(device), y=None if self.y is None else self.y.to(device))


@dataclass
class Dataset:
    train: Split
    test: Split  # may be empty
    classes: list[str]  # empty without labels
    skipped: list[str] = field(default_factory=list)  # files that could not be decoded
    ranges: Tensor | None = None  # of a table: how its columns are scaled; see tables.py
    unlabelled: Split | None = None  # training samples without a label, beside those with one

    @property
    def has_test_labels(self) -> bool:
        return self.test.y is not None and len(self.test) > 0

    @property
    def testable(self) -> bool:
        return self.train.y is not None and self.has_test_labels

    @property
    def shape(self) -> list[int]:
        return list(self.train.x.shape[1:])


def floats(x: Tensor) -> Tensor:
    """A batch as the views and the networks take it: floats in 0 to 1."""
    return x / 255 if x.dtype == torch.uint8 else x


def checksum(dataset: Dataset) -> int:
    """A number that changes when the samples or their labels do."""
    value = 0
    for split in filter(None, [dataset.train, dataset.test, dataset.unlabelled]):
        for tensor in split.x, None if dataset.train.y is None else split.y:
            if tensor is not None:
                value = zlib.crc32(tensor.contiguous().numpy().data, value)
    return value


@dataclass
class Listing:
    """The file names or row numbers of a split, and its labels, before the samples are read."""

    ids: np.ndarray
    y: np.ndarray | None = None  # labels, or later class numbers, with -1 for no label

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: np.ndarray | slice) -> "Listing":
        return Listing(self.ids[index], None if self.y is None else self.y[index])

    @property
    def unlabelled(self) -> np.ndarray:
        return np.zeros(len(self), dtype=bool) if self.y is None else self.y == -1

    def filled(self, x: np.ndarray) -> Split:
        y = None if self.y is None else torch.from_numpy(self.y).long()
        return Split(torch.from_numpy(x), y, self.ids)

    def dataset(self, x: np.ndarray, test: Split, **fields: Any) -> Dataset:
        """The data set whose training samples are x. sample() has put the unlabelled ones last."""
        n = len(self) - self.unlabelled.sum()
        rest = Listing(self.ids[n:]).filled(x[n:]) or None
        return Dataset(self[:n].filled(x[:n]), test, unlabelled=rest, **fields)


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


def sample(listing: Listing, limit: int | None) -> Listing:
    """--limit: that many labelled samples, then that many unlabelled ones. It ignores --seed."""
    kept = []
    for rows in np.flatnonzero(~listing.unlabelled), np.flatnonzero(listing.unlabelled):
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        kept.append(rows[np.sort(order[:limit].numpy())])
    return listing[np.concatenate(kept)]


def random_part(split: Split, most: int) -> Split:
    """At most this many of the samples, without labels. Every call draws the same ones."""
    rows = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))[:most]
    return Split(split.x[rows.to(split.x.device)], None, rows.numpy())


def size_in_bytes(count: int, shape: tuple[int, ...], itemsize: int) -> int:
    return count * math.prod(shape) * itemsize


def check_size(source: str, count: int, shape: tuple[int, ...], itemsize: int = 1) -> None:
    if (size := size_in_bytes(count, shape, itemsize)) > MAX_BYTES:
        flags = "--limit or a lower --image-size" if len(shape) > 1 else "--limit"
        raise Mistake(
            f"{source} would take {size / 2**30:.1f} GiB, and the limit is 16: use {flags}"
        )


def join(splits: list[Split]) -> Split:
    labels = [split.y for split in splits if split.y is not None]
    y = torch.cat(labels) if len(labels) == len(splits) else None
    ids = np.concatenate([split.ids for split in splits])
    return Split(torch.cat([split.x for split in splits]), y, ids)


def union(parts: list[Dataset]) -> Dataset:
    """Data sets with the same classes, one after another."""
    return Dataset(
        join([part.train for part in parts]),
        join([part.test for part in parts]),
        max((part.classes for part in parts), key=len),
        [name for part in parts for name in part.skipped],
        parts[0].ranges,
        join(rest) if (rest := [part.unlabelled for part in parts if part.unlabelled]) else None,
    )


def with_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    """The same data, with its classes numbered in the given order."""
    number = torch.tensor([classes.index(name) for name in dataset.classes])
    train, test = (
        split if split.y is None else replace(split, y=number[split.y])
        for split in (dataset.train, dataset.test)
    )
    return replace(dataset, train=train, test=test, classes=classes)
