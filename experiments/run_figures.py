"""The table and the pictures of `python experiments/figures.py --runs`."""

import io
import math
import sys
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import evaluate
import probe
from experiments.methods import SYMBOLS, Methods, differences, name_methods, read_runs, shown
from experiments.plotting import COLOURS, Axes, Figure, figure, rc_context, save, tidy
from experiments.results import Result, escaped, markdown, same_code, spread
from plumbing import checkpoints, probe_io
from plumbing.dataset import random_part
from plumbing.errors import Mistake, warn

PALETTE = [*COLOURS, "#E69F00", "#56B4E9", "#332288", "#882255", "#999933", "#000000", "#AA44DD"]
CURVES = {
    "knn": "kNN test accuracy, %",
    "loss": "Loss: {}",
    "r2": "r2, the mean's squared length",
    "rank": "rank, the directions in use",
}


def style(name: str, methods: Methods) -> dict[str, Any]:
    """A method's colour, which is the same in each picture."""
    if name == "untrained":
        return {"color": "0.5", "linestyle": ":"}
    lap, number = divmod([n for n in methods if n != "untrained"].index(name), len(PALETTE))
    return {"color": PALETTE[number], "linestyle": ["-", "--", "-."][lap % 3]}


def panels(
    count: int, width: float, height: float, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    """A figure with this many panels of this size, at most four in a row."""
    rows = math.ceil(count / 4)
    columns = math.ceil(count / rows)
    fig = figure(width * columns + 1, height * rows + 0.5)
    fig.set_dpi(150)
    axes = list(fig.subplots(rows, columns, squeeze=False, sharey=sharey).flat)
    for ax in axes[count:]:
        ax.remove()
    return fig, axes[:count]


def over_seeds(values: list[Any]) -> tuple[Any, Any]:
    """The mean and the standard deviation. One seed has no deviation."""
    mean = np.mean(values, axis=0)
    return mean, np.std(values, axis=0, ddof=1) if len(values) > 1 else mean * np.nan


def curve(run: Result, key: str) -> dict[int, float]:
    """A value of the log in each epoch."""
    return {epoch: entry[key] for epoch, entry in run["log"].items() if key in entry}


def draw_curves(methods: Methods) -> Figure:
    """The accuracy of --eval-every, then each kind of loss, then r2 and rank."""
    found: dict[str, dict[str, list[dict[int, float]]]] = {}  # a panel, a method, and its curves
    for (key, title), name in product(CURVES.items(), methods):
        if curves := [values for run in methods[name] if (values := curve(run, key))]:
            loss = methods[name][0]["args"]["loss"]
            loss = "spectral, with its constant μτ²" if loss == "spectral" else loss
            found.setdefault(title.format(loss), {})[name] = curves

    fig, axes = panels(len(found), 3.2, 3 + len(methods) / 30)
    lines = {}
    for ax, title in zip(axes, found, strict=True):
        for name, curves in found[title].items():
            epochs = [epoch for epoch in curves[0] if all(epoch in c for c in curves)]
            mean, deviation = over_seeds([[c[epoch] for epoch in epochs] for c in curves])
            look = style(name, methods)
            (lines[name],) = ax.plot(epochs, mean, marker="." if len(epochs) < 20 else "", **look)
            ax.fill_between(epochs, mean - deviation, mean + deviation, alpha=0.15, lw=0, **look)
        tidy(ax, title, "epoch")
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    drawn = {fill(name, 50): lines[name] for name in methods if name in lines}
    fig.legend(drawn.values(), drawn, loc="outside lower center", ncols=3, frameon=False)
    return fig


def draw_accuracies(methods: Methods, measures: list[str]) -> Figure:
    """Accuracy against a setting, if only one number varies. Otherwise each method has a row."""
    trained = [runs[0] for runs in methods.values() if not runs[0]["untrained"]]
    varied = differences(trained)
    along = varied.pop() if len(varied) == 1 else ""
    values = [run["settings"].get(along) for run in trained]
    is_number = all(type(value) in (int, float) for value in values)
    is_sweep = is_number and same_code(trained) and len(set(values)) == len(values) > 1

    labels = [fill(name, 45) for name in methods]
    lines = max(len(label.splitlines()) for label in labels)
    height = 3 if is_sweep else 1.2 + 0.2 * (lines + 1) * len(methods)
    fig, axes = panels(len(measures), 3.2, height, sharey=not is_sweep)
    for ax, measure in zip(axes, measures, strict=True):
        for row, (name, runs) in enumerate(methods.items()):
            mean, deviation = over_seeds([run["scores"].get(measure, np.nan) for run in runs])
            look = style(name, methods)
            if not is_sweep:
                ax.errorbar(mean, row, xerr=deviation, fmt="o", capsize=3, **look)
            elif runs[0]["untrained"]:
                ax.axhline(mean, **look)
                ax.annotate(name, (0, mean), (0, 3), textcoords="offset points", color="0.4")
            else:
                place = sorted(values).index(runs[0]["settings"][along])
                ax.errorbar(place, mean, yerr=deviation, fmt="o", capsize=3, **look)
        ax.grid(axis="y", color="0.92")
        if is_sweep:
            ax.set_xticks(range(len(values)), map(shown, sorted(values)))
            tidy(ax, measure, SYMBOLS.get(along, along), "test accuracy, %")
        else:
            ax.set_yticks(range(len(methods)), labels)
            ax.set_ylim(len(methods) - 0.5, -0.5)
            tidy(ax, measure, "test accuracy, %")
    return fig


def draw_cosines(runs: dict[str, Result]) -> Figure:
    fig, axes = panels(len(runs), 3.3, 3.3)
    for ax, (name, run) in zip(axes, runs.items(), strict=True):
        image = ax.imshow(run["class_cosines"], cmap="RdBu_r", vmin=-1, vmax=1)
        ticks = range(0, len(run["classes"]), math.ceil(len(run["classes"]) / 20))
        names = [c if len(c) <= 20 else c[:19] + "…" for c in run["classes"][:: ticks.step]]
        ax.set_xticks(ticks, names, rotation=90, fontsize=8)
        ax.set_yticks(ticks, names, fontsize=8)
        ax.set_title(fill(name, 32), fontsize=10)
    fig.colorbar(image, ax=axes, label="cosine", shrink=2.5 / fig.get_figheight())
    return fig


def embeddings(folder: Path) -> tuple[Tensor, Tensor | None, list[str]]:
    """The head's output for up to 2,000 test samples, at length 1, with labels and class names."""
    checkpoint = checkpoints.read(folder)
    args = probe_io.flags_of(checkpoint)
    model = probe.restore(checkpoint)
    if model.classifies:
        raise Mistake("its head is a classifier")
    with redirect_stdout(io.StringIO()):
        dataset = probe.reopen(checkpoint, args, as_domains=bool(args.domains)).dataset
    split = dataset.test or dataset.train
    part = random_part(split, 2000)  # its ids are its rows in split
    z = evaluate.project(model, evaluate.embed(model, part))
    return F.normalize(z, dim=1), None if split.y is None else split.y[part.ids], dataset.classes


def scatter(ax: Axes, z: Tensor, labels: Tensor | None, classes: list[str], legend: bool) -> None:
    """Unit vectors, seen along their two strongest directions, with their mean."""
    points = z @ torch.linalg.svd(z).Vh[:2].T
    points *= torch.where(points.mean(dim=0) < 0, -1, 1)  # so that the mean lies to the right
    if labels is None or len(classes) > 10:  # there are only ten colours
        ax.scatter(points[:, 0], points[:, 1], s=5, color="C0", lw=0)
    else:
        for number, name in enumerate(classes):
            x, y = points[labels == number].T
            ax.scatter(x, y, s=5, color=f"C{number}", label=name, lw=0)
    circle = torch.linspace(0, 2 * torch.pi, 100)
    ax.plot(circle.cos(), circle.sin(), color="0.8", linewidth=1)
    ax.plot(0, 0, "+", color="0.4", label="origin")
    ax.plot(*points.mean(dim=0), "x", color="black", markersize=9, mew=2, label="mean of all")
    ax.set(aspect="equal", xticks=[], yticks=[], frame_on=False)
    if legend:
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)


def draw_embeddings(found: dict[str, tuple[Tensor, Tensor | None, list[str]]]) -> Figure:
    fig, axes = panels(len(found), 3.3, 3.5)
    same_classes = len({tuple(classes) for _, _, classes in found.values()}) == 1
    for ax, (name, (z, labels, classes)) in zip(axes, found.items(), strict=True):
        scatter(ax, z, labels, classes, legend=ax is axes[-1] or not same_classes)
        ax.set_title(fill(name, 32), fontsize=10)
        ax.set_xlabel(f"r2 = {z.mean(dim=0).square().sum():.2f}")
    return fig


def draw(methods: Methods, measures: list[str], shared: str) -> dict[str, Figure]:
    """Each picture that these methods allow, by its file's name."""
    first = {name: runs[0] for name, runs in methods.items()}
    pictures, found = {}, {}
    if any(run["log"] for run in first.values()):
        pictures["runs"] = draw_curves(methods), "Mean ± standard deviation over seeds"
    if measures:
        pictures["accuracy"] = draw_accuracies(methods, measures), "Mean ± standard deviation"
    if labelled := {name: run for name, run in first.items() if run.get("class_cosines")}:
        pictures["class_cosines"] = draw_cosines(labelled), "Class means of the first seed"
    for name, run in first.items():
        if not (run["folder"] / "checkpoint.pt").exists():  # as in docs/runs
            continue
        try:
            found[name] = embeddings(run["folder"])
        except Mistake as error:
            warn(f"{run['folder']}: no embeddings are drawn, since {error}")
    if found:
        pictures["embeddings"] = draw_embeddings(found), "Embeddings of the first seed, in 2D"
    for fig, title in pictures.values():
        fig.suptitle(f"{title}\n{fill(shared, int(11 * fig.get_figwidth()))}", size=10)
    return {name: fig for name, (fig, _) in pictures.items()}


def compare(folders: list[Path], out: Path) -> None:
    """Print the table, and save the pictures. Only the table goes to stdout."""
    methods, shared = name_methods(read_runs(folders))
    measures = list(dict.fromkeys(name for runs in methods.values() for name in runs[0]["scores"]))
    rows = [["Method", "Seeds", *measures]]
    for name, runs in methods.items():
        cells = [spread([run["scores"].get(measure) for run in runs]) for measure in measures]
        rows.append([name, ", ".join(str(run["seed"]) for run in runs), *cells])
    print(markdown(rows) + (f" Shared: {escaped(shared)}." if shared else ""))
    with redirect_stdout(sys.stderr), rc_context({"text.parse_math": False}):  # a $ stays text
        save(draw(methods, measures, shared), out)
