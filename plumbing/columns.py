"""The columns of a table: scaling them to 0 to 1, and finding those that number the rows.

The scaling is stored as `ranges`, with one column for each column of the table. Its first two rows
are the minima and the maxima. If the table has outliers, two more hold the clip's bounds.
"""

import numpy as np

from plumbing.copies import distinct, hashes
from plumbing.dataset import Scaling
from plumbing.errors import Mistake, one_line, say, some, warn

KEEP = "if that is a measurement, such as a time, add 0.5 to it"


def ranges_of(
    source: str, x: np.ndarray, rows: np.ndarray, counters: list[int], scaling: Scaling
) -> np.ndarray:
    """The ranges of scaling, or else those of these rows. Row numbers count as constant."""
    if scaling.ranges is None:
        ranges = measure(source, x[rows])
        ranges[1, counters] = ranges[0, counters]
        if counters:
            say(one_line(f"{source}: ignoring the row numbers in column {some(counters)}; {KEEP}"))
        return ranges

    ranges = scaling.ranges.numpy()
    if ranges.shape[1] != x.shape[1]:
        raise Mistake(f"{source} has {x.shape[1]} columns, but {ranges.shape[1]} are needed")
    was_constant = ranges[0] == ranges[1]
    was_constant[counters] = False
    if not (scaling.may_add_ranges and was_constant.any()):
        return ranges
    # Measure only those columns. Pad both ranges to four rows, so that they can be combined.
    unclipped = np.full((2, x.shape[1]), [[-np.inf], [np.inf]])
    measured = measure(source, x[rows] * was_constant)
    then, now = (np.vstack([part, unclipped])[:4] for part in (ranges, measured))
    varies = now[1] > now[0]
    # The old constant must stay at 0, so that the earlier run's rows are known again. The other
    # values then lie within 0.5 of it.
    now[:2] = then[0], then[0] + 2 * np.abs(now[:2] - then[0]).max(axis=0)
    return np.where(varies, now, then)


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


def row_numbers(x: np.ndarray) -> list[int]:
    """The columns that number the rows. In a table that was sorted by label, they tell the label.

    A table that was oversampled can have an old numbering and a new one. So we search again
    without the columns that we have found, since those make every row distinct.
    """
    found: list[int] = []
    while True:
        rows = distinct(row_hashes(x, without=found))
        others = [j for j in range(x.shape[1]) if j not in found]
        more = [j for j in others if is_a_numbering(x[rows, j].astype(np.float64))]
        if more in ([], others):  # if all columns pass, their values are ranks
            return sorted(found)
        found += more


def row_hashes(x: np.ndarray, without: list[int]) -> np.ndarray:
    return hashes(np.delete(x, without, axis=1) if without else x)


def is_a_numbering(column: np.ndarray) -> bool:
    """Whether these are whole numbers that never repeat, perhaps shuffled or with gaps.

    A measurement never repeats only if its range is wide.
    """
    n = len(column)
    if (column % 1).any() or len(np.unique(column)) < n:
        return False
    repeats_by_chance = n * (n - 1) / 2 / (np.ptp(column) + 1)
    counts_up = n >= 5 and (np.diff(column) == 1).all()
    return repeats_by_chance > 10 or counts_up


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
