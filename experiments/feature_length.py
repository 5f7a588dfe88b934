"""Does tau help a probe only by making the features longer? A table and a picture.

    python experiments/feature_length.py runs/tau-0 runs/tau-0.5

Give finished runs that differ only in --tau, with one at --tau 0 for each script. Each run's
features are judged by a linear layer that SGD trains at several rates. They are judged again
after they are multiplied by one number, so that their mean length is that of the run at --tau 0.
Runs of train_uda.py need two --domains and a --source, and are tested on the target.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import probe  # noqa: E402
from classifiers import accuracy, fit_scheduled  # noqa: E402
from evaluate import embed  # noqa: E402
from experiments.methods import differences, read_runs  # noqa: E402
from experiments.plotting import COLOURS, Figure, figure, save, tidy  # noqa: E402
from experiments.results import Result, can_average, markdown  # noqa: E402
from plumbing import checkpoints, devices, flags, probe_io, scoring  # noqa: E402
from plumbing.dataset import Dataset, Split  # noqa: E402
from plumbing.errors import Mistake, launch  # noqa: E402

# B.4's classifier for the digits, and then 30 epochs without weight decay at each of four rates.
PROBES: dict[str, dict[str, Any]] = {"B.4's": dict(epochs=10, lr=0.005)}
PROBES |= {str(lr): dict(epochs=30, lr=lr, decay=0) for lr in (0.1, 1, 10, 30)}
Row = dict[str, Any]


def data_of(checkpoint: dict[str, Any]) -> tuple[Dataset, Split]:
    """The data set whose labels the probes are fitted on, and the samples to test them on."""
    args = probe_io.flags_of(checkpoint)
    if args.domains and not (args.source and len(args.domains) == 2):
        raise Mistake("a run of train_uda.py must have two --domains, and a --source")
    source, domains, seen, _ = probe.reopen(checkpoint, args, as_domains=bool(args.domains))
    test = source.test
    if domains:
        source = domains.pop(args.source)
        (test,) = map(scoring.as_target, domains.values())
    rows, problem, _ = scoring.scored(test, source, seen)
    if problem:
        raise Mistake(f"a run has no accuracy: {problem}")
    return source, test[rows]


def sgd_probes(f: Tensor, source: Dataset, f_test: Tensor, test: Split) -> list[float]:
    y, r = source.train.labels.to(f.device), len(source.classes)
    fitted = [fit_scheduled(f, y, r, batch_size=512, **settings) for settings in PROBES.values()]
    return [accuracy(classify(f_test), test.labels) for classify in fitted]


def measure(run: Result, reference: float | None, device: str) -> Row:
    """One run's figures. reference is the mean length at tau = 0, or None for that run itself."""
    checkpoint = checkpoints.read(run["folder"])
    model = probe.restore(checkpoint).to(devices.choose(device))
    source, test = data_of(checkpoint)
    f, f_test = embed(model, source.train), embed(model, test)
    length = f.norm(dim=1).mean().item()
    own = run.get("linear", run.get("average"))  # the accuracy that the run itself reported
    row = {"tau": run["args"]["tau"], "length": length, "own": own}
    row["as they are"] = sgd_probes(f, source, f_test, test)
    if reference:
        scale = reference / length
        row["rescaled"] = sgd_probes(scale * f, source, scale * f_test, test)
    return row


def compare(runs: list[Result], device: str) -> list[Row]:
    plain, *others = sorted(runs, key=lambda run: run["args"]["tau"])
    is_sweep = differences(runs) == {"tau"} and len({run["seed"] for run in runs}) == 1
    if not can_average(runs):
        raise Mistake("these runs differ in their code, data or --init; train them again")
    if plain["args"]["tau"] != 0 or not is_sweep or not all(run["scores"] for run in runs):
        raise Mistake("give runs with an accuracy that differ only in --tau, with one at --tau 0")
    first = measure(plain, None, device)
    return [first, *(measure(run, first["length"], device) for run in others)]


def table(found: dict[str, list[Row]]) -> str:
    lines = [["Run", "Length", "The run's own", *(f"SGD, {name}" for name in PROBES)]]
    for script, rows in found.items():
        for row in rows:
            name = f"{script}, τ = {row['tau']:g}"
            own = [f"{row['length']:.3f}", f"{row['own']:.2f}"]
            lines.append([name, *own, *(f"{x:.2f}" for x in row["as they are"])])
            if "rescaled" in row:
                lines.append([f"{name}, rescaled", "", "", *(f"{x:.2f}" for x in row["rescaled"])])
    return markdown(lines)


def draw(found: dict[str, list[Row]]) -> Figure:
    """For each script, what each tau gains over tau = 0 by each probe."""
    fig = figure(1 + 4.5 * len(found), 4)
    axes = fig.subplots(1, len(found), squeeze=False, sharey=True)[0]
    taus = sorted({row["tau"] for rows in found.values() for row in rows[1:]})
    for ax, (script, (plain, *rows)) in zip(axes, found.items(), strict=True):
        for row in rows:
            colour = COLOURS[taus.index(row["tau"]) % len(COLOURS)]
            label = f"τ = {row['tau']:g}: {row['length'] / plain['length']:.2f} times as long"
            gains = np.subtract(row["as they are"], plain["as they are"])
            rescaled_gains = np.subtract(row["rescaled"], plain["as they are"])
            ax.plot(list(PROBES), gains, "-o", color=colour, label=label)
            ax.plot(list(PROBES), rescaled_gains, ":x", color=colour)
        ax.axhline(0, color="0.6", linewidth=1)
        ax.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.18))
        tidy(ax, f"{script}.py", "the SGD probe's learning rate", "gain over τ = 0, in points")
    fig.suptitle("Solid: the features as they are. Dotted: rescaled to their length at τ = 0.")
    return fig


def main(argv: list[str] | None = None) -> dict[str, list[Row]]:
    parser = flags.Parser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="the folders of finished runs")
    parser.add("--out", Path("runs/pictures"), "the picture's folder", type=Path)
    parser.add("--device", "auto", "auto tries cuda, then mps, then cpu", choices=flags.DEVICES)
    args = parser.parse_args(argv)
    by_script: dict[str, list[Result]] = {}
    for run in read_runs(args.runs):
        by_script.setdefault(run["args"]["script"], []).append(run)
    found = {script: compare(runs, args.device) for script, runs in by_script.items()}
    print(table(found))
    save({"feature_length": draw(found)}, args.out)
    return found


if __name__ == "__main__":
    launch(main)
