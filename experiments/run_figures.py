"""Pictures of the user's own runs, for `python experiments/figures.py --runs`."""

import json
import math
import statistics
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import data
import probe
from experiments.plotting import Axes, Figure, figure, tidy
from plumbing import checkpoints, flags, probe_io
from plumbing.dataset import Split, union
from plumbing.errors import Mistake

ACCURACIES = {
    "linear": "Linear probe",
    "knn": "kNN",
    "class_mean": "Nearest class mean",
    "average": "Average over the target domains",
}
SYMBOLS = {"tau": "τ", "mu": "μ"}
CURVES = {
    "loss": "Loss, without the constant μτ²",
    "r2": "r2, the squared length of the mean",
    "rank": "rank, the number of directions in use",
}


class Run(NamedTuple):
    folder: Path
    args: dict[str, Any]
    accuracies: dict[str, float]
    curves: dict[str, list[tuple[float, float]]]  # (epoch, value), for each key of CURVES
    classes: list[str]
    cosines: Tensor | None
    name: str = ""  # in a legend


# ---- Reading runs, and naming them by the settings in which they differ


def read_run(folder: Path) -> Run:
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
        if "script" in args:
            args = checkpoints.upgraded({"args": args})["args"]
        accuracies = {key: float(found[key]) for key in ACCURACIES if key in found}
        if args.get("loss") == "spectral":  # each term of the loss holds the constant mu * tau^2
            terms = args.get("ssl_weight", 1) + args.get("sup_weight", 0)
            terms *= 2 if args.get("views") == "simsiam+dacl" else 1
            constant = terms * args["mu"] * args["tau"] ** 2
            curves["loss"] = [(epoch, loss - constant) for epoch, loss in curves["loss"]]
        if found.get("class_cosines") is None:
            return Run(folder, args, accuracies, curves, [], None)
        classes = [str(c) for c in found["classes"]]
        cosines = torch.tensor(found["class_cosines"]).view(len(classes), len(classes))
        return Run(folder, args, accuracies, curves, classes, cosines)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError):
        raise Mistake(f"--runs: {reading} is not as a run writes it; leave it out") from None


def differing_settings(runs: list[Run]) -> list[str]:
    """The flags whose values differ. Those that only follow --recipe or --dataset are left out."""
    if not all("script" in run.args for run in runs):
        return []
    differing = []
    recipes = [recipe_of(run.args) for run in runs]
    for key in runs[0].args:
        if key in flags.FREE or not all(key in run.args for run in runs):
            continue
        values = [run.args[key] for run in runs]
        follows_recipes = values == [recipe.get(key) for recipe in recipes]
        if not follows_recipes and any(value != values[0] for value in values):
            differing.append(key)
    return sorted(differing, key=lambda key: (key == "seed", key not in SYMBOLS))


def recipe_of(args: dict[str, Any]) -> dict[str, Any]:
    choice = args.get("recipe")  # an old run may lack the flag, or use its name for something else
    return data.recipe(args["dataset"], choice=choice if choice in data.RECIPE_CHOICES else "paper")


def setting_name(key: str) -> str:
    return SYMBOLS.get(key, key.replace("_", "-"))


def shown(value: Any) -> str:
    if isinstance(value, list):
        return " + ".join(map(shown, value))
    return f"{value:g}" if isinstance(value, float) else "/".join(Path(str(value)).parts[-2:])


def values_of(runs: list[Run], key: str) -> list[str]:
    """The values of one setting among these runs, as text. Numbers are in rising order."""
    values = [run.args.get(key, "") for run in runs]
    if all(isinstance(value, int | float) for value in values):
        values.sort()
    return list(dict.fromkeys(map(shown, values)))


def describe(run: Run, keys: list[str]) -> str:
    return ", ".join(f"{setting_name(key)} = {shown(run.args[key])}" for key in keys)


def names_of(runs: list[Run], differing: list[str]) -> list[str]:
    """The differing settings of each run. If these do not tell the runs apart, their folders."""
    by_settings = [describe(run, differing) for run in runs]
    by_folder = [run.folder.resolve().name for run in runs]
    for names in by_settings, by_folder:
        if all(names) and len(set(names)) == len(runs):
            return names
    return [str(run.folder) for run in runs]


# ---- Drawing


def add_legend(fig: Figure, lines: list[Any], names: list[str]) -> None:
    # The names are set afterwards, since matplotlib drops a name that starts with "_".
    legend = fig.legend(lines, ["x"] * len(lines), loc="outside lower center", frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)


def panels(count: int) -> tuple[Figure, list[Axes]]:
    """A figure with this many square panels, in rows of three."""
    columns = min(count, 3)
    rows = math.ceil(count / columns)
    fig = figure(4.6 * columns + 1, 4.6 * rows)
    return fig, [fig.add_subplot(rows, columns, i + 1) for i in range(count)]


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
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    add_legend(fig, list(lines.values()), [runs[i].name for i in lines])
    return fig


def draw_cosines(runs: list[Run]) -> Figure:
    fig, axes = panels(len(runs))
    for ax, run in zip(axes, runs, strict=True):
        assert run.cosines is not None
        image = ax.imshow(run.cosines.numpy(), cmap="RdBu_r", vmin=-1, vmax=1)
        ticks = range(0, len(run.classes), math.ceil(len(run.classes) / 20))
        names = [c if len(c) <= 20 else c[:19] + "…" for c in run.classes[:: ticks.step]]
        ax.set_xticks(ticks, names, rotation=90, fontsize=8, parse_math=False)
        ax.set_yticks(ticks, names, fontsize=8, parse_math=False)
        ax.set_title(textwrap.fill(run.name, 44), fontsize=10, parse_math=False)
    fig.colorbar(
        image, ax=fig.axes, label="cosine between class means", shrink=3.2 / fig.get_figheight()
    )
    return fig


def draw_accuracies(runs: list[Run], differing: list[str]) -> Figure:
    """Accuracy against the setting with the most values. Other settings get a line each."""
    varied = [key for key in differing if key != "seed"]
    along = max(varied, key=lambda key: len(values_of(runs, key)), default="")
    places = values_of(runs, along)
    # Runs with equal flags, as from before and after an edit, are not seeds: each gets a line.
    are_distinct = len({describe(run, differing) for run in runs}) == len(runs)
    others = [key for key in varied if key != along]
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(describe(run, others) if are_distinct else run.name, []).append(run)

    keys = [key for key in ACCURACIES if any(key in run.accuracies for run in runs)]
    fig = figure(3.7 * len(keys) + 1, 3.6 + 0.22 * len(groups))
    lines = {}
    for ax, key in zip(fig.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        for i, (name, group) in enumerate(groups.items()):
            by_place: dict[int, list[float]] = {}
            for run in group:
                if key in run.accuracies:
                    place = places.index(shown(run.args.get(along, "")))
                    by_place.setdefault(place, []).append(run.accuracies[key])
            x = sorted(by_place)
            means = [statistics.mean(by_place[at]) for at in x]
            bars = [statistics.stdev(by_place[at]) if by_place[at][1:] else math.nan for at in x]
            lines[name] = ax.errorbar(x, means, bars, fmt="-o", capsize=4, color=f"C{i}")
        ax.set_xticks(range(len(places)), places, parse_math=False)
        ax.set_xlim(-0.5, len(places) - 0.5)
        tidy(ax, ACCURACIES[key], setting_name(along), "test accuracy, %")
    if "seed" in differing and are_distinct:
        fig.suptitle("Mean and standard deviation over seeds")
    if len(groups) > 1:
        add_legend(fig, list(lines.values()), list(lines))
    return fig


def embeddings(folder: Path) -> tuple[Tensor, Tensor | None, list[str]]:
    """The head's output for up to 2,000 test samples, at length 1, with labels and class names."""
    checkpoint = checkpoints.read(folder)
    args = probe_io.flags_of(checkpoint)
    if args.loss in probe.BASELINES:
        raise Mistake("its head is a classifier")
    if args.domains:
        dataset = union(list(data.load_domains(args, checkpoint["ranges"]).values()))
    else:
        dataset = data.read(data.locate(args.dataset), args, checkpoint["ranges"])
    split = dataset.test or dataset.train
    rows = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))[:2000]
    model = probe.restore(checkpoint)
    z = probe.project(model, probe.embed(model, Split(split.x[rows], None, rows.numpy())))
    return F.normalize(z, dim=1), None if split.y is None else split.y[rows], dataset.classes


def scatter(ax: Axes, z: Tensor, labels: Tensor | None, classes: list[str]) -> None:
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


def add_class_legend(ax: Axes) -> None:
    handles = [*ax.collections, *ax.lines[1:]]
    handles = [handle for handle in handles if not str(handle.get_label()).startswith("_child")]
    legend = ax.legend(handles, ["x"] * len(handles), loc="center left", bbox_to_anchor=(1, 0.5))
    legend.set_frame_on(False)
    for text, handle, mark in zip(legend.texts, handles, legend.legend_handles, strict=True):
        text.set(text=handle.get_label(), parse_math=False)
        if mark is not None and hasattr(mark, "set_sizes"):
            mark.set_sizes([40])


def draw_embeddings(found: list[tuple[str, tuple[Tensor, Tensor | None, list[str]]]]) -> Figure:
    fig, axes = panels(len(found))
    fig.suptitle("The head's embeddings, in their two strongest directions")
    same_classes = len({tuple(classes) for _, (_, _, classes) in found}) == 1
    for ax, (name, (z, labels, classes)) in zip(axes, found, strict=True):
        scatter(ax, z, labels, classes)
        ax.set_title(textwrap.fill(name, 44), fontsize=10, parse_math=False)
        ax.set_xlabel(f"r2 = {z.mean(dim=0).square().sum():.2f}")
        if not same_classes or ax is axes[:3][-1]:
            add_class_legend(ax)
    return fig


def draw_runs(folders: list[Path]) -> dict[str, Figure]:
    """Each picture that these runs allow, by its file's name."""
    runs = [read_run(folder) for folder in folders]
    differing = differing_settings(runs)
    names = names_of(runs, differing)
    runs = [run._replace(name=name) for run, name in zip(runs, names, strict=True)]

    pictures = {}
    if any(any(run.curves.values()) for run in runs):
        pictures["runs"] = draw_curves(runs)
    if scored := [run for run in runs if run.accuracies]:
        pictures["accuracy"] = draw_accuracies(scored, differing)
    if labelled := [run for run in runs if run.cosines is not None]:
        pictures["class_cosines"] = draw_cosines(labelled)
    if not pictures:
        raise Mistake("--runs: there is nothing to draw yet; wait for the first epoch to end")

    found = []
    for run in runs:
        if run.cosines is None:
            print(f"{run.folder}: no cosines between class means are drawn, as its result has none")
        try:
            found.append((run.name, embeddings(run.folder)))
        except Mistake as error:
            print(f"{run.folder}: no embeddings are drawn, since {error}")
    if found:
        pictures["embeddings"] = draw_embeddings(found)
    return pictures
