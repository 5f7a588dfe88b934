"""A data set in memory, and the batches that training draws from it."""

import math
import zlib
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plumbing.devices import processes, rank
from plumbing.errors import Mistake, warn

MAX_BYTES = 16 * 2**30


@dataclass
class Split:
    x: Tensor  # images as bytes, N x 3 x side x side; or a table scaled to 0 to 1, N x columns
    y: Tensor | None  # class numbers, if there are labels
    ids: np.ndarray  # each sample's file, or its row in the array that it came from
    originals: np.ndarray | None = None  # of images: a hash of each, from before it was resized
    dropped: Counter[str] = field(default_factory=Counter)  # test samples lost in loading, by cause

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: np.ndarray | slice) -> "Split":
        y = None if self.y is None else self.y[rows]
        originals = None if self.originals is None else self.originals[rows]
        return Split(self.x[rows], y, self.ids[rows], originals)

    @property
    def has_labels(self) -> bool:
        return self.y is not None and len(self) > 0

    @property
    def labels(self) -> Tensor:
        assert self.y is not None, "these samples have no labels"
        return self.y

    def to(self, device: torch.device) -> "Split":
        return replace(self, x=self.x.to(device), y=None if self.y is None else self.y.to(device))


class HeldOut(NamedTuple):
    """About a test split that we made."""

    in_order: Sequence[int] = ()  # the classes that are tested on their last images
    subfolders: int = 0  # how many whole subfolders it has
    untested: Sequence[int] = ()  # the classes whose ten or more samples are all copies of one


@dataclass
class Dataset:
    train: Split
    test: Split  # may be empty
    classes: list[str]  # empty without labels
    skipped: list[str] = field(default_factory=list)  # files that could not be decoded
    ranges: Tensor | None = None  # of a table: how its columns are scaled; see columns.py
    white: int = 0  # of image files with more than 8 bits: the value that became white
    unlabelled: Split | None = None  # training samples without a label, beside those with one
    held_out: HeldOut | None = None  # None if the test split came with the data
    lacks_classes: bool = False  # of a domain: whether another domain has more classes
    leak: str = ""  # if a test accuracy would be too good to be true: the reason
    as_loaded: int = 0  # the checksum before any label noise; in adaptation, that of all domains

    @property
    def testable(self) -> bool:
        return self.train.y is not None and self.test.has_labels and not self.leak

    @property
    def shape(self) -> list[int]:
        return list(self.train.x.shape[1:])


class Scaling(NamedTuple):
    """How a run's data was brought to 0 to 1. New data for its network must be scaled alike."""

    ranges: Tensor | None = None
    white: int = 0
    may_add_ranges: bool = False  # whether a column that was constant gets one, as in a new run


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


def checksum_with_test_labels(dataset: Dataset) -> int:
    """checksum leaves out the test labels of data that has no training labels, such as a target."""
    y = dataset.test.y
    return zlib.crc32(b"" if y is None else y.numpy().tobytes(), checksum(dataset))


@dataclass
class Listing:
    """The file names or row numbers of a split, and its labels, before the samples are read."""

    ids: np.ndarray
    y: np.ndarray | None = None  # labels, or later class numbers, with -1 for no label
    dropped: Counter[str] = field(default_factory=Counter)  # as in Split

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: np.ndarray | slice) -> "Listing":
        return Listing(self.ids[index], None if self.y is None else self.y[index])

    @property
    def unlabelled(self) -> np.ndarray:
        return np.zeros(len(self), dtype=bool) if self.y is None else self.y == -1

    def filled(self, x: np.ndarray, originals: np.ndarray | None) -> Split:
        y = None if self.y is None else torch.from_numpy(self.y).long()
        return Split(torch.from_numpy(x), y, self.ids, originals, self.dropped)


def assemble(train: Split, test: Split, classes: list[str], **fields: Any) -> Dataset:
    """A data set, with the unlabelled training samples set apart. sample() has put them last."""
    n = len(train) if train.y is None else int((train.y != -1).sum())
    return Dataset(
        train[:n], test, classes, unlabelled=replace(train[n:], y=None) or None, **fields
    )


def sample(listing: Listing, limit: int | None) -> Listing:
    """--limit: that many labelled samples, then that many unlabelled ones. It ignores --seed."""
    kept = []
    for rows in np.flatnonzero(~listing.unlabelled), np.flatnonzero(listing.unlabelled):
        kept.append(rows[np.sort(random_rows(len(rows), limit).numpy())])
    return listing[np.concatenate(kept)]


def random_rows(count: int, most: int | None) -> Tensor:
    """At most this many of the numbers below count. Every call draws the same ones."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:most]


def random_part(split: Split, most: int) -> Split:
    """At most this many of the samples, without labels."""
    rows = random_rows(len(split), most)
    return Split(split.x[rows.to(split.x.device)], None, rows.numpy())


def check_size(source: str, count: int, shape: Sequence[int], remedy: str = "") -> None:
    """Refuse more samples than MAX_BYTES holds. A pixel takes one byte, and a table's cell four."""
    is_table = len(shape) == 1
    if (size := count * math.prod(shape) * (4 if is_table else 1)) > MAX_BYTES:
        remedy = remedy or ("use --limit" if is_table else "use --limit or a lower --image-size")
        raise Mistake(f"{source} would take {size / 2**30:.1f} GiB, and the limit is 16: {remedy}")


def join(splits: list[Split]) -> Split:
    if len(splits) == 1:  # no need to copy it
        return splits[0]
    labels = [split.y for split in splits if split.y is not None]
    y = torch.cat(labels) if len(labels) == len(splits) else None
    ids = np.concatenate([split.ids for split in splits])
    hashes = [split.originals for split in splits if split.originals is not None]
    originals = np.concatenate(hashes) if len(hashes) == len(splits) else None
    dropped = sum((split.dropped for split in splits), Counter[str]())
    return Split(torch.cat([split.x for split in splits]), y, ids, originals, dropped)


def union(parts: list[Dataset]) -> Dataset:
    """Data sets with the same classes, one after another."""
    unlabelled = [part.unlabelled for part in parts if part.unlabelled]
    return Dataset(
        train=join([part.train for part in parts]),
        test=join([part.test for part in parts]),
        classes=max((part.classes for part in parts), key=len),
        skipped=[name for part in parts for name in part.skipped],
        ranges=parts[0].ranges,
        white=max(part.white for part in parts),
        unlabelled=join(unlabelled) if unlabelled else None,
        leak=next((part.leak for part in parts if part.leak), ""),
        held_out=next((part.held_out for part in parts if part.held_out), None),
        as_loaded=parts[0].as_loaded,
    )


def with_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    """The same data, with its classes numbered in the given order."""
    number = torch.tensor([classes.index(name) for name in dataset.classes])
    train, test = (
        split if split.y is None else replace(split, y=number[split.y])
        for split in (dataset.train, dataset.test)
    )
    lacks = len(dataset.classes) < len(classes)
    return replace(dataset, train=train, test=test, classes=classes, lacks_classes=lacks)


# ---- An epoch's batches


def fit_batch_size(train: Split, args: Namespace) -> int:
    """The batch size, checked. A default that exceeds the data shrinks to fit it."""
    n, share, size = len(train), processes(), args.batch_size
    if n < 2 * share:
        raise Mistake(f"--dataset has {n} training samples, but each process needs 2 at least")
    if size > n:
        if args.batch_size_given:
            raise Mistake(f"--batch-size {size} exceeds the {n} samples: lower it")
        size = n - n % share
        warn(f"there are only {n} training samples, so the batch size is {size}")
    if size % share or size < 2 * share:
        raise Mistake(
            f"--batch-size {size} must divide among {share} processes, at least 2 to each:"
            f" try {max(size // share, 2) * share}"
        )
    return size


def batches(train: Split, size: int, seed: int, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
    """This process's share of each full batch: its samples as floats, and their row numbers.

    The order and torch's generator, which draws the views, are seeded anew for each epoch.
    So a checkpoint needs no random state, and suits any number of processes.
    """
    seeds = np.random.SeedSequence([seed, epoch]).generate_state(1 + processes()).tolist()
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(seeds[0]))
    torch.manual_seed(seeds[1 + rank()])
    order = order[: len(train) - len(train) % size].to(train.x.device)
    for rows in order.view(-1, processes(), size // processes())[:, rank()]:
        yield floats(train.x[rows]), rows
