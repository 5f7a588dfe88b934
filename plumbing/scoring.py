"""Which test samples an accuracy may count, and when there can be no honest accuracy."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plumbing.copies import FEW, are_few, hashes, keys_of
from plumbing.dataset import Dataset, Split, join
from plumbing.errors import one_line, some

MAX_SCORES = 10**8  # training samples x classes; a probe holds several tables of that size
NO_CLASS = "in none of the training classes"  # a cause for which a sample is not scored


class Seen(NamedTuple):
    """A network's record of the samples whose labels it was trained on."""

    hashes: Tensor | None = None  # None if it was trained without labels
    doubt: str = ""  # if any sample may have been trained on: the reason, and the remedy


class Scored(NamedTuple):
    rows: np.ndarray = np.arange(0)  # of the test samples that count
    problem: str = ""  # if none counts: the cause, and the remedy
    not_scored: Counter[str] = Counter()  # or else the number of the others, for each cause


def record(split: Split, earlier: Tensor | None = None) -> Tensor:
    """The earlier hashes, plus these samples'. Images are hashed before and after resizing."""
    known = [hashes(split.x.numpy()), split.originals, earlier]
    return torch.cat([torch.as_tensor(part) for part in known if part is not None]).unique()


def among(split: Split, known: Tensor) -> np.ndarray:
    """Marks the samples that this record holds."""
    is_known = np.isin(hashes(split.x.numpy()), known)
    return is_known if split.originals is None else is_known | np.isin(split.originals, known)


def scored(test: Split, dataset: Dataset, seen: Seen) -> Scored:
    """The test samples that are in neither dataset.train nor the network's record.

    Each distinct sample counts once. But as in published data sets, a split that we did not make
    may keep a few repeats, and a few copies of training samples. Every accuracy uses this rule.
    """
    held_out = dataset.held_out if test is dataset.test else None
    if problem := seen.doubt or too_many_classes(dataset):
        return Scored(problem=problem)
    if held_out and held_out.untested:
        names = one_line(some([dataset.classes[c] for c in held_out.untested]))
        remedy = "Give it samples that differ, or leave it out"
        return Scored(problem=f"the class {names} has only copies of one sample. {remedy}")
    known = record(dataset.train, seen.hashes)
    is_copy = among(test, known)
    if dataset.held_out is None and is_copy.sum() <= FEW * len(test):
        is_copy[:] = False
    if is_copy.all() or takes_most_of_a_class(is_copy, test.labels.numpy(), least=5):
        return Scored(problem=why_copies(test[is_copy], test, dataset, known))

    new = np.flatnonzero(~is_copy)
    rows = new[once_each(test[new])] if held_out or not are_few(keys_of(test)[new]) else new
    causes = {"equal to a training sample": len(test) - len(new), "repeated": len(new) - len(rows)}
    return Scored(rows, not_scored=Counter(causes) + test.dropped)


def once_each(test: Split) -> np.ndarray:
    """One row of each distinct sample. If their labels differ, the hash picks one at random."""
    keys = keys_of(test)
    order = np.lexsort((test.labels.numpy(), keys))
    distinct, first, counts = np.unique(keys[order], return_index=True, return_counts=True)
    return np.sort(order[first + distinct % counts])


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


def why_copies(copied: Split, test: Split, dataset: Dataset, known: Tensor) -> str:
    count = f"{len(copied):,} of the {len(test):,} test samples"
    is_users_split = test is dataset.test and dataset.held_out is None
    if np.isin(keys_of(copied), known).mean() < 0.5:
        origin, remedy = "a training image once they are resized", "Raise --image-size"
    elif is_users_split and among(copied, record(dataset.train)).mean() > 0.5:
        origin = "a training sample"
        remedy = "Remove the test split, and we make one that keeps equal samples together"
    else:
        origin = "a training sample of the network or of the classifier"
        remedy = "Test on new samples, or train a network that has not seen these"
    return f"{count} equal {origin}. That takes most of a class. {remedy}"


def as_target(domain: Dataset) -> Split:
    """The samples on which a target is scored. If we made its split, we score both parts.

    There are none if the target has no test labels, or if domain.leak says that its split leaks.
    """
    test = join([domain.train, domain.test]) if domain.held_out else domain.test
    return test if test.has_labels and not domain.leak else test[:0]
