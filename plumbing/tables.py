"""Scaling the columns of a table to 0 to 1.

The scaling is stored as `ranges`, with one column for each column of the table. Its first two rows
are the minima and the maxima. If the table has outliers, two more rows are the bounds to clip to.
"""

from argparse import Namespace
from pathlib import Path

import numpy as np
from torch import Tensor

from plumbing import checkpoints, flags
from plumbing.errors import Mistake, one_line, say, some, warn


def check_arch(arch: str, name: str) -> None:
    """Refuse a table for one of our convolutional backbones."""
    if arch in ("small", "pooled", "halves", "preact18", "resnet50"):
        raise Mistake(f"--arch {arch} needs images, and {name} is a table: use --arch mlp")


def measure(source: str, x: np.ndarray) -> np.ndarray:
    """The ranges of a table. Outliers do not count toward a column's minimum and maximum."""
    ranges = np.empty((4, x.shape[1]))
    for j in range(x.shape[1]):
        column = without_rounding_errors(x[:, j])
        usual = without_outliers(column)
        low, high = usual.min(), usual.max()
        margin = high - low if len(usual) < len(column) else np.inf
        ranges[:, j] = low, high, low - margin, high + margin

    clipped = np.flatnonzero(np.isfinite(ranges[3])).tolist()
    if not clipped:
        return ranges[:2]
    warn(
        f"{source}: clipped outliers in columns {some(clipped)}, counted from 0."
        " Do values such as 999 mean 'missing'?"
    )
    return ranges


def without_rounding_errors(column: np.ndarray) -> np.ndarray:
    """The column in float64, with values that miss the median only by rounding set to the median.

    A column of sums that should all be 1 then counts as constant. Otherwise its rounding errors
    would be stretched to 0 to 1.
    """
    values = column.astype(np.float64)
    if column.dtype not in (np.float32, np.float64):
        return values
    median = np.median(values)
    last_digits = 32 if column.dtype == np.float64 else 4  # float32 has few digits to spare
    tolerance = last_digits * float(np.finfo(column.dtype).eps) * abs(median)
    return np.where(np.abs(values - median) <= tolerance, median, values)


def without_outliers(column: np.ndarray) -> np.ndarray:
    """The values before the first large jump in the distance from the median."""
    distance = np.abs(column - np.median(column))
    ordered = np.sort(distance[distance > 0])
    # A column that is mostly one value, such as a pixel's, has wide gaps without any outlier.
    is_sparse = 2 * len(ordered) <= len(column)
    factor = 50 if is_sparse else 10
    # Three quarters of the distances, and 20 at least, must lie before the jump.
    tail = ordered[max(3 * len(ordered) // 4, 20) - 1 :]
    before_a_jump = tail[:-1][tail[1:] > factor * tail[:-1]]
    return column[distance <= before_a_jump.min(initial=np.inf)]


def scaled(x: np.ndarray, rows: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """These rows of x, scaled. A column that was constant in training becomes 0."""
    low, high, *bounds = ranges
    span = np.where(high > low, high - low, np.inf)
    table = np.empty((len(rows), x.shape[1]), dtype=np.float32)
    for start in range(0, len(rows), 4096):  # in blocks, since the arithmetic is in float64
        part = x[rows[start : start + 4096]]
        table[start : start + 4096] = ((part.clip(*bounds) if bounds else part) - low) / span
    return table


def stored_ranges(args: Namespace, columns: int) -> Tensor | None:
    """The ranges that the weights were trained with: those of the run to continue, or of --init."""
    if run := args.out if flags.begun(args) else flags.ours(args, "init"):
        saved = checkpoints.read(Path(run).expanduser())
        if saved["shape"] == [columns]:
            say(one_line(f"scaling the columns as {run} did"))
            return saved["ranges"]
    return None
