"""The look that all of our pictures share."""

import sys

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError:
    sys.exit("error: drawing needs matplotlib; install it with `pip install matplotlib`")

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7"]  # colour-blind readers can tell them apart


def figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), dpi=100, layout="constrained")


def tidy(ax: Axes, title: str, xlabel: str, ylabel: str = "") -> None:
    ax.set(title=title, xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
