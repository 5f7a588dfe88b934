"""What a person sees of a run: its lines of progress, its result, and two pictures of samples."""

import contextlib
import math
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from PIL import Image, PngImagePlugin
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from plumbing.dataset import floats
from plumbing.errors import is_main, one_line, say, warn
from plumbing.files import atomic

ACCURACIES = {
    "linear": "linear",
    "linear_top5": "linear top-5",
    "knn": "kNN",
    "class_mean": "class mean",
}
LARGE_MISMATCH = 0.25  # above this, adaptation has usually failed
SOFTWARE = "specl"  # written into each picture, to tell it from a file of the user's
quiet_since = math.inf

# ---- Progress


def live(text: str) -> None:
    """Show a line of progress, which the next call replaces. An empty text clears it.

    A pipe or a notebook cannot replace a line, so it gets a new one every 30 seconds.
    """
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
    parts += [f"test {name} {entry[key]:.2f}%" for key, name in ACCURACIES.items() if key in entry]
    return "  ".join([*parts, f"{entry['views_per_s']:,.0f} views/s", f"{duration(left)} left"])


# ---- A result


def report(result: dict[str, Any], pretrained: bool) -> None:
    """Print a result, and warn if adaptation failed. pretrained: the run has published weights."""
    say(summary(result))
    figures = result.get("matched", result)
    advice = "Try more --epochs, or views that make the domains look alike"
    if "matched" in result and not pretrained:  # only a run on images has that key
        advice += ". Photographs gain most from published weights as --init (docs/your-data.md)"
    for pair, mismatch in figures.get("mismatch", {}).items():
        is_refuted = figures["pairs"].get(pair, 0) > 100 * (1 - mismatch)  # by the target's labels
        if mismatch > LARGE_MISMATCH and not is_refuted:
            mismatch = round(mismatch, 2)
            warn(
                f"{pair} has a mismatch of {mismatch:.2f}. If each class is as common in the target"
                f" as in the source, at least {mismatch:.0%} of the predictions are wrong. {advice}"
            )


def summary(result: dict[str, Any]) -> str:
    if "pairs" in result:
        return transfer_summary(result)
    if "no_accuracy" in result:
        return f"no accuracy: {result['no_accuracy']}"
    if "linear" not in result:
        return "there is no test accuracy; probe.py --export and --predict work without one"
    scores = [f"{name} {result[key]:.2f}%" for key, name in ACCURACIES.items() if key in result]
    text = "test accuracy: " + ", ".join(scores) + sample_count(result)
    if "last5_mean" in result:
        text += f"\nlinear over the last epochs: {result['last5_mean']:.2f}%"
        text += f" +- {result['last5_std']:.2f}"
        text += f"; we changed {result['noise_rate']:.1%} of the labels"
    return text


def sample_count(result: dict[str, Any], name: str = "") -> str:
    """The words after an accuracy: " (2,000 test samples)".

    It adds the largest class's share if that is over half, as guessing would score that much.
    """
    share = result.get("largest_class", 0)
    skew = f", {share:.1f}% of them in the largest class" if share > 50 else ""
    count = result.get("left_out")
    rest = f"; {left_out(count, result.get('not_scored', {}))}" if count else ""
    return f" ({name}{result['test_size']:,} test samples{skew}{rest})"


def left_out(count: int, causes: dict[str, int]) -> str:
    """As in "5 more are left out: 3 repeated, 2 unreadable". An old result has no causes."""
    each = ", ".join(f"{number:,} {cause}" for cause, number in causes.items())
    return f"{count:,} more are left out" + (f": {each}" if each else "")


def transfer_summary(result: dict[str, Any]) -> str:
    """The accuracies of an adaptation run, its mismatches, and the domains without an accuracy."""
    names, problems = result.get("domains", []), result.get("no_accuracy", {})
    lines = ["test accuracy, in percent:"] if accuracies(result) else []
    lines += transfer_figures(result)
    if result.get("mismatch"):
        lines[-1] += " (how far the predicted classes' shares are from the source's; 0 is best)"
    if "matched" in result:
        lines.append("with the colours matched to the source's, which is what --predict gives:")
        sources = result["sources"] if result["pairs"] else {}  # matching does not change these
        lines += transfer_figures(result["matched"] | {"domains": names, "sources": sources})
        if unchanged := ", ".join(map(one_line, result["matched"].get("unchanged", []))):
            lines.append(
                f"matching does not seem to help, so these keep their colours: {unchanged}"
            )
    lines += [f"{one_line(pair)} has no accuracy: {text}" for pair, text in problems.items()]
    cells = accuracies(result) | problems
    unscored = [one_line(b) for b in names if not any(f"{a}->{b}" in cells for a in names)]
    if unscored and "sources" in result:
        lines.append(f"nothing to test on, so no accuracy, on {', '.join(unscored)}")
    for pair, count in result.get("left_out", {}).items():
        causes = result.get("not_scored", {}).get(pair, {})
        lines.append(f"beside the test samples of {one_line(pair)}, {left_out(count, causes)}")
    return "\n".join(lines) or summary({})


def accuracies(result: dict[str, Any]) -> dict[str, float]:
    """An adaptation run's pairs, and each source's accuracy on its own test split as "a->a"."""
    own = {f"{name}->{name}": value for name, value in result.get("sources", {}).items()}
    return result["pairs"] | own


def transfer_figures(result: dict[str, Any]) -> list[str]:
    """The lines of the table of accuracies, of their average, and of the mismatches."""
    pairs, names = accuracies(result), result["domains"]
    rows = [["source \\ target", *map(one_line, names)]]
    for source in names:
        cells = [pairs.get(f"{source}->{target}") for target in names]
        if any(cell is not None for cell in cells):
            rows.append([one_line(source), *("-" if c is None else f"{c:.2f}" for c in cells)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows] if pairs else []
    if "average" in result:
        tests = result.get("tests", {})
        sizes = "".join(sample_count(test, f"{one_line(name)}: ") for name, test in tests.items())
        lines.append(f"average {result['average']:.2f}% on the targets{sizes}")
    if mismatches := result.get("mismatch"):
        values = ", ".join(f"{one_line(pair)} {value:.2f}" for pair, value in mismatches.items())
        lines.append(f"mismatch: {values}")
    return lines


# ---- Pictures


def draw_views(path: Path, train: Tensor, views: Sequence[Callable[[Tensor], Tensor]]) -> None:
    """Eight samples, each followed by its views."""
    x = floats(train[torch.randperm(len(train))[:8].to(train.device)].cpu())
    draw_rows(path, [x] + [view(x) for view in views for _ in range(2)])


def draw_rows(path: Path, batches: list[Tensor]) -> None:
    """Sample i of every batch in a row, all at one size. A table's row is drawn as a square."""
    if batches[0].ndim == 2:
        side = math.ceil((columns := batches[0].shape[1]) ** 0.5)
        batches = [F.pad(x, (0, side**2 - columns)).view(-1, 1, side, side) for x in batches]
    size = batches[0].shape[-1] * max(96 // batches[0].shape[-1], 1)
    tiles = torch.stack([F.interpolate(floats(x), size) for x in batches], dim=1)
    groups = [torchvision.utils.make_grid(row, len(row), pad_value=1) for row in tiles]
    grid = torchvision.utils.make_grid(groups, nrow=2, padding=12, pad_value=1).clamp(0, 1)
    mark = PngImagePlugin.PngInfo()
    mark.add_text("Software", SOFTWARE)
    with atomic(path) as file:
        to_pil_image(grid.cpu()).save(file, "png", pnginfo=mark)


def is_our_picture(path: Path) -> bool:
    """Whether specl drew this file, and so may replace it."""
    with contextlib.suppress(OSError), Image.open(path, formats=["PNG"]) as image:
        return image.info.get("Software") == SOFTWARE
    return False
