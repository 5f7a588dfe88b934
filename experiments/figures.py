"""Draw the pictures of the docs from computation, or the curves of your own runs.

python experiments/figures.py                                # the docs' own, into docs/pictures/
python experiments/figures.py --runs runs/a runs/b --out .   # runs.png and class_cosines.png
"""

import json
import math
import re
import sys
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import test_specl as theory  # noqa: E402
from plumbing import checkpoints, flags  # noqa: E402
from plumbing.errors import Mistake, launch  # noqa: E402

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError:
    sys.exit("error: drawing needs matplotlib; install it with `pip install matplotlib`")

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7"]  # told apart by the colour-blind too


def figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), dpi=100, layout="constrained")


def tidy(ax: Axes, title: str, xlabel: str, ylabel: str = "") -> None:
    ax.set(title=title, xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)


# ---- The theory


def draw_simplex() -> Figure:
    """Theorem 3.3 with three classes, whose means fit in three dimensions."""
    r = 3
    graph = theory.same(torch.arange(r).repeat_interleave(3))

    def means(tau: float) -> Tensor:
        return theory.best_features(graph, r, tau).view(r, -1, r).mean(dim=1)

    def degrees(h: Tensor) -> float:
        return math.degrees(math.acos(torch.cosine_similarity(h[0], h[1], dim=0)))

    fig = figure(11, 2.8)
    grid = fig.add_gridspec(1, 4, width_ratios=[1, 1, 1, 1.25])
    for column, tau in enumerate([0, 0.7, 1]):
        h = means(tau)
        # The loss ignores rotations, so turn the means' plane to the horizontal.
        frame = torch.linalg.qr(torch.stack([h[0] - h[1], h[0] - h[2], h.mean(dim=0)], dim=1))
        h = h @ frame.Q * torch.where(frame.R.diag() < 0, -1, 1)
        space: Any = fig.add_subplot(grid[column], projection="3d", computed_zorder=False)
        circle = torch.linspace(0, 2 * math.pi, 100)
        space.plot(2**0.5 * circle.cos(), 2**0.5 * circle.sin(), 0, color="0.85", linewidth=1)
        space.plot(*h[[0, 1, 2, 0]].T, color="0.6", linewidth=1, linestyle=":")
        for tip, colour in zip(h.tolist(), COLOURS, strict=False):
            space.plot(*[[0, x] for x in tip], "-o", color=colour, linewidth=2.5, markevery=[1])
        space.plot(*h.mean(dim=0)[:, None], "x", color="black", label="mean of all features")
        space.set(xlim=(-1.4, 1.4), ylim=(-1.4, 1.4), zlim=(-0.3, 1.5))
        space.set_box_aspect((2.8, 2.8, 1.8), zoom=1.4)
        space.view_init(elev=20, azim=-5)
        space.set_axis_off()
        title = f"τ = {tau}\nclass means {degrees(h):.0f}° apart"
        space.text2D(0.5, 0.86, title, transform=space.transAxes, ha="center", fontsize=11)
        if column == 1:
            space.legend(loc="upper center", bbox_to_anchor=(0.5, 0.08), frameon=False)

    ax = fig.add_subplot(grid[3])
    fine, coarse = torch.linspace(0, 1, 100), [i / 10 for i in range(11)]
    formula = (-fine / (r - fine)).acos().rad2deg()
    ax.plot(fine, formula, color="0.4", label="Theorem 3.3")
    found = [degrees(means(tau)) for tau in coarse]
    ax.plot(coarse, found, "o", color=COLOURS[0], label="optimised features")
    tidy(ax, "", "τ of the theorems", "degrees between two classes")
    ax.legend(frameon=False)
    return fig


def draw_weights(ax: Axes, weights: Tensor, names: list[str], title: str) -> None:
    shares = weights / weights.sum(dim=1, keepdim=True)
    ax.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=1)
    for i, row in enumerate(shares.tolist()):
        for j, share in enumerate(row):
            colour = "white" if share > 0.6 else "black"
            ax.text(j, i, f"{share:z.0%}", ha="center", va="center", color=colour)
    ax.set_xticks(range(len(names)), names)
    ax.set_yticks(range(len(names)), names)
    ax.set_title(title, fontsize=11)


def draw_graph(ax: Axes, weights: Tensor, title: str) -> None:
    """Two domains by two classes. An edge's number is its share of a node's weight."""
    shares = weights / weights.sum(dim=1, keepdim=True)
    places = torch.tensor([[0.0, 1.0], [0.0, 0.0], [1.0, 1.0], [1.0, 0.0]])
    box = {"facecolor": "white", "edgecolor": "none", "pad": 1.5}
    for i, j in torch.combinations(torch.arange(4)).tolist():
        wrong, share = i + j == 3, shares[i, j].item()  # another domain and another class
        colour = "#C00000" if wrong else "0.45"
        ax.plot(*places[[i, j]].T, color=colour, linewidth=20 * share, zorder=1)
        x, y = places[i].lerp(places[j], 0.3 if wrong else 0.5).tolist()
        ax.text(x, y, f"{share:.0%}", ha="center", va="center", color=colour, bbox=box)
    for i, (x, y) in enumerate(places.tolist()):
        ax.plot(x, y, "os"[i // 2], color=COLOURS[i % 2], markersize=32)
        ax.text(x, y, f"{shares[i, i]:.0%}", ha="center", va="center", color="white")
    ax.set(xlim=(-0.2, 1.2), ylim=(-0.2, 1.2), aspect="equal")
    ax.set_title(title, fontsize=11)
    ax.set_axis_off()


def draw_reduction() -> Figure:
    """Figures 1 and 3: subtracting one number from all weights costs the weak ones most."""
    fig = figure(11, 3.2)
    axes = fig.subplots(1, 4)
    graph, _, _ = theory.block_model(n=1, p=2, r=2)
    names = [str(c + 1) for c in range(theory.R)]
    for column, (graph_tau, noise_tau) in enumerate([(0, 0), (0.25, 0.4)]):
        draw_graph(axes[column], theory.reduced(graph, graph_tau), f"Graph at τ = {graph_tau}")
        noise = theory.reduced(theory.NOISE, noise_tau)
        title = f"Labels at τ = {noise_tau}: {1 - noise.trace() / noise.sum():.0%} wrong"
        draw_weights(axes[2 + column], noise, names, title)
        axes[2 + column].set(xlabel="true class", ylabel="label")
    return fig


def draw_features(ax: Axes, alpha: float) -> None:
    """Figure 2: optimised features, seen along the source's class axis and the domain axis."""
    graph, domains, labels = theory.block_model(n=1, p=2, r=2, alpha=alpha)
    f = theory.best_features(graph, 3, tau=0.2)
    head = theory.ridge_head(f[domains == 0], labels[domains == 0])
    score = f @ (head[:, 0] - head[:, 1])
    across = f[domains == 1].mean(dim=0) - f[domains == 0].mean(dim=0)
    position = f @ across / across.norm()
    for x, y, domain, label in zip(position, score, domains, labels, strict=True):
        ax.plot(x, y, "os"[domain], color=COLOURS[label], markersize=14)
        name = f"{['source', 'target'][domain]}\nclass {label + 1}"
        ax.annotate(name, (x, y), (0, -32), textcoords="offset points", ha="center", fontsize=9)
    ax.axhline(0, color="0.4", linestyle="--", linewidth=1)
    ax.margins(0.4)
    error = theory.target_error(f, domains, labels)
    title = f"α {'>' if alpha > theory.GAMMA else '<'} γ: target error {error:.0%}"
    tidy(ax, title, "domain direction", "head's score for class 1 over 2")


def sampled_errors(n: int, tau: float, graphs: int) -> Tensor:
    """The target error in percent on each of several graphs, the same ones for every tau."""
    expected, domains, labels = theory.block_model(n)
    samples = (theory.sample_graph(expected, seed) for seed in range(graphs))
    errors = [theory.target_error(theory.eigen_features(a, tau), domains, labels) for a in samples]
    return 100 * torch.tensor(errors)


def draw_transfer(graphs: int = 30) -> Figure:
    fig = figure(12, 3.2)
    transfers, fails, by_n, by_tau = fig.subplots(1, 4)
    draw_features(transfers, alpha=0.35)
    draw_features(fails, alpha=0.05)

    def curve(ax: Axes, x: list[Any], errors: list[Tensor], label: str, colour: str) -> None:
        table = torch.stack(errors)
        bars = table.std(dim=1) / math.sqrt(graphs)  # the standard error of the mean
        ax.errorbar(x, table.mean(dim=1), bars, fmt="-o", markersize=4, label=label, color=colour)

    sizes, taus = [3, 5, 7, 10, 14, 20], [0, 0.2, 0.4, 0.6, 0.8, 1]
    for tau, colour in zip([0, 0.5], COLOURS, strict=False):
        curve(by_n, sizes, [sampled_errors(n, tau, graphs) for n in sizes], f"τ = {tau}", colour)
    for n, colour in zip([5, 10], COLOURS[2:], strict=True):
        curve(by_tau, taus, [sampled_errors(n, tau, graphs) for tau in taus], f"n = {n}", colour)
    tidy(by_n, "Sampled graphs, by size", "n, nodes of a class in a domain", "target error, %")
    tidy(by_tau, "Sampled graphs, by τ", "τ of the theorems", "target error, %")
    for ax in (by_n, by_tau):
        ax.set_ylim(0, 65)
        ax.legend(frameon=False, ncols=2, loc="upper right")
    return fig


def draw_minutes() -> Figure:
    """The first table of docs/performance.md."""
    page = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (paper|fast) \| `(.*?)` \| \d+ \| ([\d.]+) \| ([\d.]+)", page, re.M)
    fig = figure(6, 3.2)
    ax = fig.subplots()
    names = {"fast": "--recipe fast (ours)", "paper": "the paper's recipe, with a small network"}
    for (recipe, name), colour in zip(names.items(), COLOURS, strict=False):
        points = [(row[1], float(row[2]), float(row[3])) for row in rows if row[0] == recipe]
        ax.plot(*list(zip(*points, strict=True))[1:], "-o", color=colour, label=name)
        for options, minutes, accuracy in points:
            label = options.removeprefix("--recipe fast").strip().replace(" --", "\n--")
            ax.annotate(label, (minutes, accuracy), (6, -2), textcoords="offset points", va="top")
    tidy(ax, "CIFAR-10 (JPEG copy), without labels", "minutes on two cores", "linear accuracy, %")
    ax.margins(0.35, 0.45)
    ax.set_xlim(left=0)
    ax.legend(loc="upper left")
    return fig


# ---- The user's runs

CURVES = {
    "loss": "Loss, less any constant μτ²",
    "r2": "‖E z‖², the squared mean",
    "rank": "Rank, the directions in use",
}


class Run(NamedTuple):
    name: str
    curves: dict[str, list[tuple[float, float]]]  # (epoch, value), for each key of CURVES
    classes: list[str]
    cosines: Tensor | None


def read_run(folder: Path, name: str) -> Run:
    log, result = folder / "log.jsonl", folder / "result.json"
    if not folder.is_dir():
        raise Mistake(f"--runs: {folder} is not a folder; name a training run's --out")
    if not log.exists() and not result.exists():
        raise Mistake(f"--runs: {folder} has no log.jsonl; name a training run's --out")
    reading = log
    try:
        lines = log.read_text(encoding="utf-8").splitlines(keepends=True) if log.exists() else []
        if lines and not lines[-1].rstrip().endswith("}") and not lines[-1].endswith("\n"):
            lines.pop()  # a run in progress is still writing it
        epochs = [json.loads(line) for line in lines if line.strip()]
        curves = {
            key: [(float(e["epoch"]), float(e[key])) for e in epochs if e.get(key) is not None]
            for key in CURVES
        }
        reading = result
        found = json.loads(result.read_text(encoding="utf-8")) if result.exists() else {}
        args = found.get("args", {})
        if not found and (folder / "checkpoint.pt").exists():
            args = checkpoints.read(folder)["args"]
        if args.get("loss") in ("spectral", "infonce"):
            name += f" (τ = {args['tau']:g})"
        if args.get("loss") == "spectral":  # each term of the loss holds the constant mu * tau^2
            terms = args.get("ssl_weight", 1) + args.get("sup_weight", 0)
            terms *= 2 if args.get("views") == "simsiam+dacl" else 1
            constant = terms * args["mu"] * args["tau"] ** 2
            curves["loss"] = [(epoch, loss - constant) for epoch, loss in curves["loss"]]
        if found.get("class_cosines") is None:
            return Run(name, curves, [], None)
        classes = [str(c) for c in found["classes"]]
        cosines = torch.tensor(found["class_cosines"]).view(len(classes), len(classes))
        return Run(name, curves, classes, cosines)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError):
        raise Mistake(f"--runs: {reading} is not as a run writes it; leave it out") from None


def draw_curves(runs: list[Run]) -> Figure:
    keys = [key for key in CURVES if any(run.curves[key] for run in runs)]
    fig = figure(11, 3.2 + 0.22 * len(runs))
    lines = {}
    for ax, key in zip(fig.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        for i, run in enumerate(runs):
            if run.curves[key]:
                epochs, values = zip(*run.curves[key], strict=True)
                style = ["-", "--", ":", "-."][i // 10 % 4]  # there are ten colours
                (lines[i],) = ax.plot(epochs, values, color=f"C{i}", linestyle=style, marker=".")
        tidy(ax, CURVES[key], "epoch")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    # The names go in afterwards: a legend may drop one that starts with "_".
    legend = fig.legend(lines.values(), ["run"] * len(lines), loc="outside lower center")
    legend.set_frame_on(False)
    for text, i in zip(legend.get_texts(), lines, strict=True):
        text.set(text=runs[i].name, parse_math=False)
    return fig


def draw_cosines(runs: list[Run]) -> Figure:
    columns = min(len(runs), 3)
    rows = math.ceil(len(runs) / columns)
    fig = figure(4.6 * columns + 1, 4.6 * rows)
    for i, run in enumerate(runs):
        assert run.cosines is not None
        ax = fig.add_subplot(rows, columns, i + 1)
        image = ax.imshow(run.cosines.numpy(), cmap="RdBu_r", vmin=-1, vmax=1)
        ticks = range(0, len(run.classes), math.ceil(len(run.classes) / 20))
        names = [c if len(c) <= 20 else c[:19] + "…" for c in run.classes[:: ticks.step]]
        ax.set_xticks(ticks, names, rotation=90, fontsize=8, parse_math=False)
        ax.set_yticks(ticks, names, fontsize=8, parse_math=False)
        ax.set_title(textwrap.fill(run.name, 44), fontsize=10, parse_math=False)
    fig.colorbar(image, ax=fig.axes, label="cosine between class means", shrink=0.7 / rows)
    return fig


def draw_runs(folders: list[Path]) -> dict[str, Figure]:
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    runs = [read_run(folder, name) for folder, name in zip(folders, names, strict=True)]
    pictures = {}
    if any(any(run.curves.values()) for run in runs):
        pictures["runs"] = draw_curves(runs)
    if labelled := [run for run in runs if run.cosines is not None]:
        pictures["class_cosines"] = draw_cosines(labelled)
    if not pictures:
        raise Mistake("--runs: there is nothing to draw yet; wait for the first epoch to end")
    for run in runs:
        if run.cosines is None:
            print(f"{run.name}: no cosines between class means in its result, so none are drawn")
    return pictures


def main(argv: list[str] | None = None) -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument(
        "--runs", nargs="+", type=Path, metavar="DIR", help="draw these runs, not the theory"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="default: docs/pictures; with --runs, runs/pictures"
    )
    args = parser.parse_args(argv)
    if args.runs:
        out, pictures = args.out or Path("runs/pictures"), draw_runs(args.runs)
    else:
        out = args.out or ROOT / "docs" / "pictures"
        pictures = dict(
            simplex=draw_simplex(),
            reduction=draw_reduction(),
            transfer=draw_transfer(),
            minutes=draw_minutes(),
        )
    if out.is_file():
        raise Mistake(f"--out {out} is a file; name a folder")
    out.mkdir(parents=True, exist_ok=True)
    for name, fig in pictures.items():
        fig.savefig(out / f"{name}.png", bbox_inches="tight", pil_kwargs={"optimize": True})
        print(f"wrote {out / name}.png")


if __name__ == "__main__":
    launch(main)
