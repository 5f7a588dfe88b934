"""Run what a table of the paper needs, and print it as Markdown.

    python experiments/reproduce.py 6 --scale laptop --mu 1 --tau 0 0.5
    python experiments/reproduce.py 1 --dataset cifar10 --seed 0        # for a GPU
    python experiments/reproduce.py 1 --dry-run                         # for a scheduler

Finished runs are skipped, interrupted ones continue, and tables share the runs that they have in
common. Any other flag, such as --data-dir, goes to the scripts. After editing the code, add
--overwrite to train again.

To compare values of tau fairly, add --output-bn --clip 0. Gradient clipping slows training more at
a large tau than at tau = 0. With these flags the head ends in a BatchNorm, and the warm-up stays.
Both are as in HaoChen et al. (2021); the paper is silent about them.

Each run is one process. For several GPUs, take the lines of --dry-run, and write
`torchrun --nproc-per-node gpu` in place of python.
"""

import importlib
import json
import os
import shlex
import signal
import statistics
import subprocess
import sys
from argparse import Namespace
from itertools import pairwise
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from experiments.tables import NAMES, Table, table  # noqa: E402
from plumbing import flags, resuming  # noqa: E402
from plumbing.errors import Mistake, launch, warn  # noqa: E402

FILTERS = {"dataset": str, "tau": float, "mu": float, "noise": float}
MEASURES = {  # a key of result.json, and its name in a column's heading
    "linear": "linear",
    "linear_top5": "linear top-5",
    "knn": "kNN",
    "class_mean": "class mean",
    "last5_mean": "last five epochs",
}
STALE = "(stale)"
Cells = dict[tuple[str, str], list[list[str]]]  # (row, column): a command for each seed


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = flags.Parser(__doc__)
    add = parser.add
    parser.add_argument("table", choices=NAMES, help="a table of the paper, or one of ours")
    add("--scale", "paper", "laptop: a small network on small data", choices=["paper", "laptop"])
    for name, kind in FILTERS.items():
        add(f"--{name}", None, f"only these values of {name} (default: all)", nargs="+", type=kind)
    add("--seed", [0, 1, 2], "the seeds to average over", nargs="+", type=flags.between(int, 0))
    add("--runs", "runs", "the folder of the runs; for ours, give docs/results.jsonl and --report")
    add("--dry-run", False, "print the commands of unfinished runs", action="store_true")
    add("--report", False, "print the table as far as it is run", action="store_true")
    args, extra = parser.parse_known_args(argv)
    args.extra = extra
    if any(flag.partition("=")[0] == "--out" for flag in args.extra):
        raise Mistake("each run needs a folder of its own: use --runs, not --out")
    if args.report and "--overwrite" in args.extra:
        raise Mistake("--report trains nothing, so it cannot --overwrite")
    if Path(args.runs).is_file() and not args.report:
        raise Mistake(f"--runs {args.runs} is a file: add --report, or name a folder")
    return args


def plan(grid: Table, args: Namespace) -> Cells:
    """The command of each cell that the filters keep, for each seed. It ends in its --out."""
    in_use = " ".join([*grid.rows.values(), *(start for start, _ in grid.columns.values())]).split()
    for name, kind in FILTERS.items():
        values = {kind(value) for flag, value in pairwise(in_use) if flag == f"--{name}"}
        if getattr(args, name) and not values:
            raise Mistake(f"--{name} chooses among cells, and this table does not vary it")
        if missing := set(getattr(args, name) or []) - values:
            known = ", ".join(sorted(map(str, values)))
            raise Mistake(f"this table has no cell with --{name} {missing.pop()}; it has {known}")
    cells: Cells = {}
    passed = {word.partition("=")[0] for word in args.extra if word.startswith("--")}
    for row, row_flags in grid.rows.items():
        clashes = passed.intersection(row_flags.split())
        if clashes and row != "untrained":
            warn(f"the row {row} keeps its own {' and '.join(sorted(clashes))}: {row_flags}")
        for column, (start, key) in grid.columns.items():
            own = row_flags.format(source=key.partition("->")[0]).split()
            script, *words = *start.split(), *own
            if not wanted(words, args):
                continue
            cells[row, column] = []
            for seed in dict.fromkeys(args.seed):
                # A row keeps its own flags, or it would no longer be what its label says.
                last = own if clashes else []
                argv = [*words, "--seed", str(seed), *args.extra, *last]
                name = Path(importlib.import_module(script).parse_args(argv).out).name
                cells[row, column].append([script, *argv, "--out", str(Path(args.runs, name))])
    if not cells:
        raise Mistake("these filters leave no cell of the table")
    return cells


def wanted(words: list[str], args: Namespace) -> bool:
    """Whether a command passes the filters. A baseline, which lacks the flag, passes."""
    return all(
        kind(words[words.index(f"--{name}") + 1]) in getattr(args, name)
        for name, kind in FILTERS.items()
        if getattr(args, name) and f"--{name}" in words
    )


def results(runs: Path, names: set[str]) -> dict[str, dict[str, Any]]:
    """Finished runs by name: from a folder of runs, or from a file with a run on each line."""
    file = runs if runs.is_file() else Path(f"{runs}.jsonl")
    if file.is_file() and not runs.is_dir():
        try:
            lines = filter(bytes.strip, file.read_bytes().splitlines())
            return {result["run"]: result for result in map(json.loads, lines)}
        except (ValueError, KeyError, TypeError) as error:
            raise Mistake(f"--runs: {file} is not as specl writes it ({error})") from error
    found = {}
    for name in sorted(names):
        if (file := runs / name / "result.json").exists():
            try:
                result = json.loads(file.read_bytes())
                found[name] = result | {"stale": is_stale(result)}
            except (OSError, ValueError, TypeError, AttributeError):
                warn(f"{file} cannot be read, which leaves a gap; delete it, and run again")
    return found


def is_stale(result: dict[str, Any]) -> bool:
    """Whether the code has been edited since this run. For another version, we cannot tell."""
    then = result.get("code", {"specl": "0.1.0"})
    script = next((name for name in then if name.startswith("train_")), "train_ssl.py")
    return bool(resuming.edited(then, resuming.code(ROOT / script)))


def spread(scores: list[float | None]) -> str:
    known = [value for value in scores if value is not None]
    if not known:
        return "–"
    text = f"{statistics.mean(known):.2f}"
    text += f" ± {statistics.stdev(known):.2f}" if len(known) > 1 else ""
    return text + (f" [{len(known)}]" if len(known) < len(scores) else "")


def heading(column: str, grid: Table) -> str:
    """The column's label, with the name of its accuracy."""
    name = MEASURES.get(grid.columns[column][1], "accuracy") if column in grid.columns else ""
    return column if name in column else f"{column}, {name}"


def legend(table: str, seeds: list[int]) -> str:
    """An explanation of each mark that the table has."""
    listed = ", ".join(map(str, seeds))
    marks = {
        "±": f"Mean ± standard deviation over seeds {listed}.",
        "]": "[n]: only n of the seeds are finished.",
        "–": "–: not run.",
        STALE: f"{STALE}: from before you edited the code; --overwrite trains again.",
    }
    used = [text for mark, text in marks.items() if mark in table]
    return " ".join(["Test accuracy in percent.", *used])


def markdown(grid: Table, cells: Cells, args: Namespace) -> str:
    printed = json.loads((ROOT / "experiments" / "paper.json").read_bytes())
    paper = printed.get(args.table, {}) if args.scale == "paper" else {}
    rows, columns = (list(dict.fromkeys(labels)) for labels in zip(*cells, strict=True))
    names = {cell: [Path(command[-1]).name for command in cells[cell]] for cell in cells}
    found = results(Path(args.runs), set().union(*names.values()))
    every = [*grid.columns, "average"]
    columns += ["average"] if grid.average else []

    lines = ["| | " + " | ".join(heading(column, grid) for column in columns) + " |"]
    lines.append("|---" * (len(columns) + 1) + "|")
    for row in rows:
        scores, stale = {}, set()
        for column in columns:
            if (row, column) in cells:
                runs = [found.get(name, {}) for name in names[row, column]]
                key = grid.columns[column][1]
                scores[column] = [run.get("pairs", run).get(key) for run in runs]
                if any(run.get("stale") for run in runs):
                    stale |= {column, "average"}
        scores["average"] = [
            None if None in seed else statistics.mean(seed)
            for seed in zip(*scores.values(), strict=True)
        ]
        texts = [
            spread(scores.get(column, []))
            + (f" {STALE}" if column in stale else "")
            + (f" (paper {paper[row][every.index(column)]:.2f})" if row in paper else "")
            for column in columns
        ]
        lines.append(f"| {row} | " + " | ".join(texts) + " |")

    name = f"Table {args.table}" if args.table in printed else args.table
    is_small = args.scale == "laptop" or args.table.endswith("-fast")
    scale = "laptop scale" if is_small else "the paper's scale"
    extra = shlex.join(word for word in args.extra if word != "--overwrite")
    title, table = f"**{name}, {scale}: {grid.title}** {extra}".strip(), "\n".join(lines)
    return "\n\n".join([title, table, legend(table, args.seed)])


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    grid = table(args.table, laptop=args.scale == "laptop", taus=args.tau or [])
    cells = plan(grid, args)
    by_seed = zip(*cells.values(), strict=True)  # a whole table first, and then its other seeds
    commands = {command[-1]: command for seed in by_seed for command in seed}
    again = "--overwrite" in args.extra
    to_run = [out for out in commands if again or not Path(out, "result.json").exists()]

    failed = False
    for number, out in enumerate([] if args.report else to_run, start=1):
        script, *words = commands[out]
        words = [os.path.relpath(ROOT / f"{script}.py"), *words]
        if args.dry_run:
            print(shlex.join(["python", *words]))
            continue
        print(f"run {number} of {len(to_run)}: {shlex.join(['python', *words])}", file=sys.stderr)
        if subprocess.call([sys.executable, *words], stdout=sys.stderr):
            warn(f"{out} failed")
            failed = True
    if not args.dry_run:
        print(markdown(grid, cells, args))
    if failed:
        sys.exit(1)


if __name__ == "__main__":
    # As an exception, the signal makes subprocess.call end the run that is under way.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    launch(main)
