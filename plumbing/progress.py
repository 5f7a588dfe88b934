"""What a person sees while a run is under way and when it ends."""

import math
import shutil
import sys
import time
from typing import Any

from plumbing.errors import is_main, one_line, say

ACCURACIES = {
    "linear": "linear",
    "linear_top5": "linear top-5",
    "knn": "kNN",
    "class_mean": "class mean",
}
quiet_since = math.inf


def live(text: str) -> None:
    """A line that the next one replaces, until "". A pipe or a notebook gets one every 30 s."""
    global quiet_since
    now = time.monotonic()
    quiet_since = min(quiet_since, now) if text else math.inf
    if is_main() and sys.stdout.isatty():
        print(f"\r\033[K{text[: shutil.get_terminal_size().columns - 1]}", end="", flush=True)
    elif now > quiet_since + 30:
        say(text)
        quiet_since = now


def duration(seconds: float) -> str:
    for unit, length in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"


def epoch_line(entry: dict[str, float], epochs: int, left: float) -> str:
    parts = [f"epoch {entry['epoch']:{len(str(epochs))}}/{epochs}", f"loss {entry['loss']:.3f}"]
    if "r2" in entry:
        parts += [f"r0 {entry['r0']:.3f}", f"r2 {entry['r2']:.3f}", f"rank {entry['rank']:4.1f}"]
    if "linear" in entry:
        parts.append(f"linear {entry['linear']:.2f}%")
    return "  ".join([*parts, f"{entry['views_per_s']:,.0f} views/s", f"{duration(left)} left"])


def summary(result: dict[str, Any]) -> str:
    if result.get("pairs"):
        return transfer_table(result)
    if "linear" not in result:
        return "no accuracy without training and test labels; see probe.py --export and --predict"
    scores = [f"{name} {result[key]:.2f}%" for key, name in ACCURACIES.items() if key in result]
    text = "test accuracy: " + ", ".join(scores) + among(result)
    if "last5_mean" in result:
        text += f"\nlinear over the last epochs: {result['last5_mean']:.2f}%"
        text += (
            f" +- {result['last5_std']:.2f}; we changed {result['noise_rate']:.1%} of the labels"
        )
    return text


def among(result: dict[str, Any], name: str = "") -> str:
    """What an accuracy rests on. Always guessing the largest class would score its share."""
    share = result.get("largest_class", 0)
    skew = f", {share:.1f}% of them in the largest class" if share > 50 else ""
    return f" ({name}{result['test_size']:,} test samples{skew})" if "test_size" in result else ""


def transfer_table(result: dict[str, Any]) -> str:
    pairs, names = result["pairs"], result["domains"]
    rows = [["source \\ target", *map(one_line, names)]]
    for source in names:
        cells = [pairs.get(f"{source}->{target}") for target in names]
        if any(cell is not None for cell in cells):
            rows.append([one_line(source), *("-" if c is None else f"{c:.2f}" for c in cells)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    sizes = [among(test, f"{one_line(name)}: ") for name, test in result.get("tests", {}).items()]
    lines.append(f"average {result['average']:.2f}%{''.join(sizes)}")
    return "\n".join(["test accuracy, in percent:", *lines])
