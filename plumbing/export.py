"""probe.py's files: features as an .npz table that --dataset reads, and predictions as a CSV."""

import csv
import io
import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from plumbing.dataset import Dataset, Split, join
from plumbing.errors import Mistake, say
from plumbing.files import atomic


def check(path: Path, flag: str = "--export", suffix: str = ".npz") -> None:
    """Refuse, before any work, a name that would cost the user a file."""
    if path.suffix.lower() != suffix:
        raise Mistake(f"{flag} {path} must end in {suffix}")
    if path.exists():
        raise Mistake(f"{flag} {path} exists already; delete it, or choose another name")


def write_csv(path: Path, columns: dict[str, list]) -> None:
    """A spreadsheet needs the mark of UTF-8, and an apostrophe before what looks like a formula."""
    formula, text = re.compile(r"^(?!-\d+$)(?=\s*[-+=@]|[\t\r])"), io.StringIO()
    rows = [columns, *zip(*columns.values(), strict=True)]
    csv.writer(text).writerows([formula.sub("'", str(cell)) for cell in row] for row in rows)
    with atomic(path) as file:
        file.write(text.getvalue().encode("utf-8-sig", errors="backslashreplace"))


def write(path: Path, dataset: Dataset, f_train: Tensor, f_test: Tensor) -> None:
    """f_train has the features of the labelled samples and then, if it is longer, of the rest."""
    names = np.array(dataset.classes)
    if all(name.removeprefix("-").isdecimal() and str(int(name)) == name for name in names):
        names = np.array([int(name) for name in names]) if names.itemsize <= 4 * 18 else names
    arrays, train = {}, dataset.train
    if (rest := dataset.unlabelled) and len(f_train) > len(train):
        numbers = names.dtype.kind == "i" and names.min() >= 0 and names.max() > 1
        names = np.array([*names, -1 if numbers else ""])  # what --dataset reads as no label
        train = join([train, Split(rest.x, torch.full((len(rest),), -1), rest.ids)])
    for key, split, features in ("train", train, f_train), ("test", dataset.test, f_test):
        if len(split) > 0:
            arrays[f"x_{key}"] = features.cpu().numpy()
            arrays[f"{'files' if split.ids.dtype.kind == 'U' else 'rows'}_{key}"] = split.ids
            if split.y is not None:
                arrays[f"y_{key}"] = names[split.y.numpy()]
    with atomic(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
    say(f"{len(f_train):,} + {len(f_test):,} rows are in {path}, as {', '.join(arrays)}")
