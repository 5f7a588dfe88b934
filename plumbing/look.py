"""One look at a data set, whatever its source, for what would make an accuracy mean nothing."""

import re
from collections.abc import Iterator

import numpy as np

from plumbing.dataset import Dataset
from plumbing.errors import some

SPLIT = re.compile(r"(?<![a-z])(train|test|e?val(?=id|set|data|[^a-z]|$)|dev(?![a-z])|holdout)")


def at_samples(dataset: Dataset) -> Iterator[str]:
    """A sentence for each thing that looks wrong, with its likely cause."""
    training = [split.x.numpy() for split in (dataset.train, dataset.unlabelled) if split]
    test = dataset.test.x.numpy()
    parts = [x for x in [*training, test] if len(x) > 0]
    if test.ndim == 2:  # many values a whole range outside, or in a dense column one ten outside
        many = [((x < -0.99) | (x > 1.99)).mean(axis=0) > 0.25 for x in parts]
        one = [((x < -10) | (x > 11)).any(axis=0) & ((x == 0).mean(axis=0) < 0.5) for x in parts]
        if columns := some(np.flatnonzero(np.any(many + one, axis=0)).tolist()):
            yield f"values far outside the training range in columns {columns}; in other units?"
    else:
        flat = np.concatenate([x[np.ptp(x, axis=(2, 3)).max(axis=1) <= 8, 0, 0, 0] for x in parts])
        if len(flat) > 0.02 * (total := sum(map(len, parts))):
            dim = "16-bit or float values that use little of their range? Stretch them to 0 to 255"
            why = "white on a transparent ground? Use a dark one" if flat.mean() > 200 else dim
            yield f"{len(flat):,} of {total:,} images are blank, or nearly. Are they {why}"
            return  # blank images would pass for copies of one another

    seen = {hash(sample.tobytes()) for x in training for sample in x}
    copies = sum(hash(sample.tobytes()) in seen for sample in test)
    # Rows of a few discrete values recur by chance, but then so do rows with shuffled columns.
    shuffled = np.random.default_rng(0).permuted(test, axis=0) if test.ndim == 2 else test[:0]
    if copies > 0.01 * len(test) + 2 * sum(hash(row.tobytes()) in seen for row in shuffled):
        yield f"{copies:,} of {len(test):,} test samples are also in training; remove the copies"


def at_classes(dataset: Dataset) -> Iterator[str]:
    classes = dataset.classes
    words = [match[0] for name in classes if (match := SPLIT.search(name.lower()))]
    if len(set(words)) > 1 and 2 * len(words) >= len(classes):
        yield f"{some(classes)} count as classes, but look like splits; name those train and test"
    if dataset.train.y is not None and len(classes) > 20:
        labels = [split.y for split in (dataset.train, dataset.test) if split.y is not None]
        once = (np.bincount(np.concatenate(labels)) == 1).sum()
        numbers = re.fullmatch(r"[-+.\d]+", "".join(classes))
        if once > (0.05 if numbers else 0.5) * len(classes):
            doubt = "they may not be classes, but ids or measurements; group them or leave them out"
            yield f"{once:,} of {len(classes):,} labels occur only once, so {doubt}"
