"""A data set in memory, and the steps that lead there from any source: classes, splits, limit."""

import hashlib
import math
import zlib
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

import numpy as np
import torch
from torch import Tensor

from plumbing.errors import Mistake, warn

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
    ranges: Tensor | None = None  # of a table: each column's minimum and maximum, 2 x columns

    @property
    def testable(self) -> bool:
        return self.test.y is not None and len(self.test) > 0

    @property
    def shape(self) -> list[int]:
        return list(self.train.x.shape[1:])


def floats(x: Tensor) -> Tensor:
    """A batch as the views and the networks take it: floats in 0 to 1."""
    return x / 255 if x.dtype == torch.uint8 else x


def checksum(dataset: Dataset) -> int:
    """Tells whether a run meets the data that it began with."""
    value = 0
    for split in dataset.train, dataset.test:
        for tensor in split.x, split.y:
            if tensor is not None:
                value = zlib.crc32(tensor.contiguous().numpy().data, value)
    return value


@dataclass
class Listing:
    """A split before its samples are read."""

    ids: np.ndarray
    y: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: np.ndarray | slice) -> "Listing":
        return Listing(self.ids[index], None if self.y is None else self.y[index])

    def filled(self, x: np.ndarray) -> Split:
        y = None if self.y is None else torch.from_numpy(self.y).long()
        return Split(torch.from_numpy(x), y, self.ids)


def number_classes(
    source: str, train: Listing, test: Listing | None
) -> tuple[Listing, Listing, list[str]]:
    """Turn labels into class numbers, by name. Without a test split, hold one out."""
    names, y = np.unique([] if train.y is None else train.y, return_inverse=True)
    if len(names) == 1:
        warn(f"{source} has only one class, {names[0]}, so it counts as unlabelled")
    if len(names) < 2:
        return Listing(train.ids), Listing((test or train[:0]).ids), []
    classes = [str(name) for name in names]
    train = Listing(train.ids, y)
    if test is None:
        return *hold_out(train), classes
    if test.y is None:
        warn(f"{source}: the test split has no labels, so there will be no accuracy")
        return train, test, classes

    number = {name: i for i, name in enumerate(classes)}
    y = np.array([number.get(str(name), -1) for name in test.y], dtype=np.int64)
    if (y < 0).any():
        unknown = ", ".join(str(name) for name in np.unique(test.y[y < 0])[:10])
        if (y < 0).all():
            raise Mistake(f"{source}: no test class is a training class ({unknown}); rename them")
        warn(f"{source}: left out {(y < 0).sum()} test samples of classes not trained: {unknown}")
    return train, Listing(test.ids, y)[y >= 0], classes


def hold_out(listing: Listing) -> tuple[Listing, Listing]:
    """A tenth of each class for testing: at least one sample, but never a class's only one.

    The choice goes by a hash of each sample's name, so a file more or less moves few others.
    """
    assert listing.y is not None
    stems = (ascii(PurePosixPath(str(name)).stem).encode() for name in listing.ids)
    hashes = np.array([hashlib.sha256(stem).hexdigest()[:12] for stem in stems])
    order = np.lexsort((hashes, listing.y))
    held = np.zeros(len(listing), dtype=bool)
    for members in np.split(order, np.cumsum(np.bincount(listing.y))):
        if len(members) > 1:
            held[members[: max(len(members) // 10, 1)]] = True
    return listing[~held], listing[held]


def sample(listing: Listing, limit: int | None) -> Listing:
    """--limit: a uniform sample, blind to labels, and the same whatever --seed is."""
    if limit is None:
        return listing
    order = torch.randperm(len(listing), generator=torch.Generator().manual_seed(0))
    return listing[np.sort(order[:limit].numpy())]


def check_size(source: str, count: int, shape: tuple[int, ...], itemsize: int = 1) -> None:
    if (size := count * math.prod(shape) * itemsize) > MAX_BYTES:
        flags = "--limit or a lower --image-size" if len(shape) > 1 else "--limit"
        raise Mistake(f"{source} would take {size / 2**30:.1f} GiB, over our 16: use {flags}")


def union(parts: list[Dataset]) -> Dataset:
    """Data sets with the same classes, one after another."""

    def join(splits: list[Split]) -> Split:
        labels = [split.y for split in splits if split.y is not None]
        y = torch.cat(labels) if len(labels) == len(splits) else None
        ids = np.concatenate([split.ids for split in splits])
        return Split(torch.cat([split.x for split in splits]), y, ids)

    return Dataset(
        join([part.train for part in parts]),
        join([part.test for part in parts]),
        max((part.classes for part in parts), key=len),
        [name for part in parts for name in part.skipped],
        parts[0].ranges,
    )


def with_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    """The same data, with its classes numbered in the given order."""
    number = torch.tensor([classes.index(name) for name in dataset.classes])
    train, test = (
        split if split.y is None else replace(split, y=number[split.y])
        for split in (dataset.train, dataset.test)
    )
    return replace(dataset, train=train, test=test, classes=classes)
