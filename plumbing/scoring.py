"""Which test samples an accuracy may count, and when there can be no honest accuracy."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plumbing.copies import FEW, hashes
from plumbing.dataset import Dataset, Split, join
from plumbing.errors import one_line, some

MAX_SCORES = 10**8  # training samples x classes; a probe holds several tables of that size
FEW_SAMPLES = (
    "most test samples are copies of fewer than ten distinct ones, which is no test."
    " Collect more samples that differ or, for a table, more columns"
)


class Seen(NamedTuple):
    """A network's record of the samples whose labels it was trained on."""

    hashes: Tensor | None = None  # None if it was trained without labels
    doubt: str = ""  # if any sample may have been trained on: the reason, and the remedy


class Scored(NamedTuple):
    rows: np.ndarray  # of the test samples that count
    problem: str = ""  # if none counts: the cause, and the remedy


def record(split: Split, earlier: Tensor | None = None) -> Tensor:
    """The earlier hashes, plus these samples'. Images are hashed before and after resizing."""
    known = [hashes(split.x.numpy()), split.originals, earlier]
    return torch.cat([torch.as_tensor(part) for part in known if part is not None]).unique()


def among(split: Split, known: Tensor) -> np.ndarray:
    """Marks the samples that this record holds."""
    is_known = np.isin(hashes(split.x.numpy()), known)
    return is_known if split.originals is None else is_known | np.isin(split.originals, known)


def trained_on_test(dataset: Dataset, known: Tensor) -> bool:
    """Whether we made the split, and this record holds a test sample that training lacks."""
    is_new = ~among(dataset.test, record(dataset.train))
    return bool(dataset.held_out and among(dataset.test, known)[is_new].any())


def scored(test: Split, dataset: Dataset, seen: Seen) -> Scored:
    """The test samples that are in neither dataset.train nor the network's record.

    If we did not make the split, a few copies may stay, as in published data sets.
    """
    nothing = np.arange(0)
    if problem := seen.doubt or too_many_classes(dataset):
        return Scored(nothing, problem)
    if test is dataset.test and dataset.held_out and dataset.held_out.untested:
        names = one_line(some([dataset.classes[c] for c in dataset.held_out.untested]))
        remedy = "Give it samples that differ, or leave it out"
        return Scored(nothing, f"the class {names} has only copies of one sample. {remedy}")
    is_copy = among(test, record(dataset.train, seen.hashes))
    if dataset.held_out is None and is_copy.sum() <= FEW * len(test):
        is_copy[:] = False
    if is_copy.all() or takes_most_of_a_class(is_copy, test.labels.numpy(), least=5):
        return Scored(nothing, why_copies(test[is_copy], test, dataset))

    rows = np.flatnonzero(~is_copy)
    counts = np.unique(hashes(test.x.numpy())[rows], return_counts=True)[1]
    repeats = (np.sort(counts)[-9:] - 1).sum()  # of the nine commonest samples
    return Scored(nothing, FEW_SAMPLES) if 2 * repeats > len(rows) else Scored(rows)


def too_many_classes(dataset: Dataset) -> str:
    """A sentence if a classifier for this data would be past our limit, or else ""."""
    n, r = len(dataset.train), len(dataset.classes)
    if n * r <= MAX_SCORES:
        return ""
    return (
        f"{n:,} samples times {r:,} classes is over the classifiers' limit of {MAX_SCORES:,}."
        f" probe.py --limit {MAX_SCORES // r} fits them on fewer samples"
    )


def takes_most_of_a_class(is_taken: np.ndarray, y: np.ndarray, least: int) -> bool:
    """Whether the marked samples are over half of some class, or of all, and `least` or more."""
    classes = np.unique(y, return_inverse=True)[1]
    taken = np.append(np.bincount(classes, weights=is_taken), is_taken.sum())
    sizes = np.append(np.bincount(classes), len(y))
    return bool(((2 * taken > sizes) & (taken >= least)).any())


def why_copies(copied: Split, test: Split, dataset: Dataset) -> str:
    count = f"{len(copied):,} of the {len(test):,} test samples"
    is_users_split = test is dataset.test and dataset.held_out is None
    if is_users_split and among(copied, record(dataset.train)).mean() > 0.5:
        origin = "a training sample"
        remedy = "Remove the test split, and we make one that keeps equal samples together"
    else:
        origin = "a sample that the network or the classifier was trained on"
        remedy = "Test on new samples, or train a network that has not seen these"
    return f"{count} equal {origin}. That takes most of a class. {remedy}"


def as_target(domain: Dataset) -> Split:
    """The samples on which a target is scored. If we split it, that is all that have a label."""
    return join([domain.train, domain.test]) if domain.held_out else domain.test
