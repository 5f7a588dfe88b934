"""The look that all of our pictures share, and saving them."""

import sys
from pathlib import Path

from plumbing.display import SOFTWARE, is_our_picture
from plumbing.errors import Mistake

try:
    from matplotlib import rc_context as rc_context
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError:
    sys.exit("error: drawing needs matplotlib; install it with `pip install matplotlib`")

DOCS = Path(__file__).resolve().parents[1] / "docs" / "pictures"
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7"]  # colour-blind readers can tell them apart


def figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), dpi=200, layout="constrained")


def tidy(ax: Axes, title: str, xlabel: str, ylabel: str = "") -> None:
    ax.set(title=title, xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)


def save(pictures: dict[str, Figure], out: Path) -> None:
    """Write each picture under its name. In the docs' folder, all pictures are ours."""
    files = {out / f"{name}.png": fig for name, fig in pictures.items()}
    for file in files:
        if out != DOCS and file.exists() and not is_our_picture(file):
            raise Mistake(f"{file} may be a file of yours; move it away, or use another --out")
    if out.is_file():
        raise Mistake(f"--out {out} is a file; name a folder")
    out.mkdir(parents=True, exist_ok=True)
    for file, fig in files.items():
        fig.savefig(file, bbox_inches="tight", metadata={"Software": SOFTWARE})
        print(f"wrote {file}")
