"""probe.py's files: features as an .npz table that --dataset reads, and predictions as a CSV."""

import csv
import io
import itertools
import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from plumbing.dataset import Dataset, Split, join
from plumbing.errors import Mistake, say
from plumbing.files import atomic

# The places where a spreadsheet could see a formula begin. An apostrophe there makes it text.
# Some spreadsheets split a line at semicolons or tabs, so a cell can also begin after those.
FORMULA = re.compile(r"""^(?!-\d+\Z)(?=[\s"]*[-+=@]|[\t\r])|(?<=[;\t\r\n])(?=[\s"]*[-+=@])""")


def check(path: Path, flag: str = "--export", suffix: str = ".npz") -> None:
    """Before any work is done, refuse a name with the wrong suffix, or one that is taken."""
    if path.suffix.lower() != suffix:
        raise Mistake(f"{flag} {path} must end in {suffix}")
    if path.exists():
        raise Mistake(f"{flag} {path} exists already; delete it, or choose another name")


def write_csv(path: Path, columns: dict[str, list]) -> None:
    """Write the columns for a spreadsheet, which needs UTF-8's byte order mark."""
    with atomic(path, replace=False) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", errors="backslashreplace", newline="")
        rows = itertools.chain([columns], zip(*columns.values(), strict=True))
        csv.writer(text).writerows([FORMULA.sub("'", str(cell)) for cell in row] for row in rows)
        text.detach()  # writes what is left, and leaves the file open


def write(path: Path, dataset: Dataset, f_train: Tensor, f_test: Tensor) -> None:
    """Write the features as an .npz. In f_train, any unlabelled samples follow the labelled."""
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
    with atomic(path, replace=False) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
    say(f"{len(f_train):,} + {len(f_test):,} rows are in {path}, as {', '.join(arrays)}")
