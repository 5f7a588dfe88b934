"""Compare your own runs in a table and pictures, or draw the pictures of the docs.

    python experiments/figures.py --runs runs/*    # prints a table, and draws into runs/pictures/
    python experiments/figures.py                  # the docs' pictures, into docs/pictures/

This file draws the docs' pictures, and run_figures.py draws runs.
"""

import math
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import augment  # noqa: E402
import data  # noqa: E402
import test_specl as theory  # noqa: E402
from experiments.plotting import COLOURS, DOCS, Axes, Figure, figure, save, tidy  # noqa: E402
from experiments.run_figures import compare  # noqa: E402
from plumbing import flags  # noqa: E402
from plumbing.errors import launch  # noqa: E402


def draw_views() -> Figure:
    """Four of the demo's images, each with two of its views."""
    torch.manual_seed(0)
    images = data.demo("demo", size=32, limit=4).train.x / 255
    columns = {"image": images} | {f"view {n}": augment.simsiam(images) for n in (1, 2)}
    fig = figure(11, 1.3)
    for i, group in enumerate(fig.subfigures(1, 4, squeeze=False, wspace=0.12)[0]):
        for ax, (name, batch) in zip(group.subplots(1, 3), columns.items(), strict=True):
            ax.imshow(batch[i].permute(1, 2, 0).clamp(0, 1).numpy())
            ax.set_title(name, fontsize=10)
            ax.set_axis_off()
    return fig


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
        space.plot(*h.mean(dim=0)[:, None], "x", color="black", label="mean of all embeddings")
        space.set(xlim=(-1.4, 1.4), ylim=(-1.4, 1.4), zlim=(-0.3, 1.5))
        space.set_box_aspect((2.8, 2.8, 1.8), zoom=1.4)
        space.view_init(elev=20, azim=-5)
        space.set_axis_off()
        title = f"theorems' τ = {tau}\nclass means {degrees(h):.0f}° apart"
        space.text2D(0.5, 0.86, title, transform=space.transAxes, ha="center", fontsize=11)
        if column == 1:
            space.legend(loc="upper center", bbox_to_anchor=(0.5, 0.08), frameon=False)

    ax = fig.add_subplot(grid[3])
    fine, coarse = torch.linspace(0, 1, 100), [i / 10 for i in range(11)]
    formula = (-fine / (r - fine)).acos().rad2deg()
    ax.plot(fine, formula, color="0.4", label="Theorem 3.3")
    found = [degrees(means(tau)) for tau in coarse]
    ax.plot(coarse, found, "o", color=COLOURS[0], label="optimised embeddings")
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
        draw_graph(
            axes[column], theory.reduced(graph, graph_tau), f"Graph, theorems' τ = {graph_tau}"
        )
        noise = theory.reduced(theory.NOISE, noise_tau)
        taken, wrong = noise_tau / theory.R, 1 - noise.trace() / noise.sum()
        effect = f"{taken:.0%} off each leaves " if taken else ""
        title = f"Labels, theorems' τ = {noise_tau}\n{effect}{wrong:.0%} wrong"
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
    fig = figure(12, 3.4)
    transfers, fails, by_n, by_tau = fig.subplots(1, 4)
    draw_features(transfers, alpha=0.35)
    draw_features(fails, alpha=0.05)
    key = "An edge between domains has the chance α within a class, and γ between classes."
    fig.supxlabel(f"{key} τ is the theorems' τ.", fontsize=10)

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


def main(argv: list[str] | None = None) -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("--runs", nargs="+", type=Path, metavar="DIR", help="compare these runs")
    parser.add("--out", None, "the pictures' folder (default: as above)", type=Path, metavar="DIR")
    args = parser.parse_args(argv)
    if args.runs:
        return compare(args.runs, args.out or Path("runs/pictures"))
    pictures = dict(
        views=draw_views(),
        simplex=draw_simplex(),
        reduction=draw_reduction(),
        transfer=draw_transfer(),
    )
    save(pictures, args.out or DOCS)


if __name__ == "__main__":
    launch(main)
