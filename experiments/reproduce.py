"""Run what a table of the paper needs, and print it as Markdown.

    python experiments/reproduce.py 6 --scale laptop --mu 1 --tau 0 0.5
    python experiments/reproduce.py 1 --dataset cifar10 --seed 0        # for a GPU
    python experiments/reproduce.py 1 --dry-run                         # for a scheduler

Finished runs are skipped, interrupted ones continue, and tables share the runs that they have in
common. Any other flag, such as --data-dir or --compile, goes to the scripts. Each run is one
process; for several GPUs, take the lines of --dry-run, and put `torchrun --nproc-per-node gpu`
in place of python.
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
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from experiments.tables import NAMES, Table, table  # noqa: E402
from plumbing import flags  # noqa: E402
from plumbing.errors import Mistake, launch  # noqa: E402

FILTERS = {"dataset": str, "tau": float, "mu": float, "noise": float}
Cells = dict[tuple[str, str], list[list[str]]]  # (row, column): a command for each seed


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = flags.Parser(__doc__)
    add = parser.add
    parser.add_argument("table", choices=NAMES, help="a table of the paper, or one of ours")
    add("--scale", "paper", "laptop: a small network on small data", choices=["paper", "laptop"])
    for name, kind in FILTERS.items():
        add(f"--{name}", None, f"only cells with this {name} (default: all)", nargs="+", type=kind)
    add("--seed", [0, 1, 2], "the seeds to average over", nargs="+", type=flags.between(int, 0))
    add("--runs", "runs", "the folder that holds the runs; for --report also docs/results.jsonl")
    add("--dry-run", False, "print the commands of unfinished runs", action="store_true")
    add("--report", False, "print the table as far as it is run", action="store_true")
    args, extra = parser.parse_known_args(argv)
    args.extra = extra
    if any(flag.partition("=")[0] == "--out" for flag in args.extra):
        raise Mistake("each run needs a folder of its own: use --runs, not --out")
    if Path(args.runs).is_file() and not args.report:
        raise Mistake(f"--runs {args.runs} is a file: add --report, or name a folder")
    return args


def plan(grid: Table, args: Namespace) -> Cells:
    """The command of each cell that the filters keep, for each seed. It ends in its --out."""
    in_use = " ".join([*grid.rows.values(), *(start for start, _ in grid.columns.values())]).split()
    for name in FILTERS:
        if getattr(args, name) and f"--{name}" not in in_use:
            raise Mistake(f"--{name} chooses among cells, and this table does not vary it")
    cells: Cells = {}
    for row, row_flags in grid.rows.items():
        for column, (start, key) in grid.columns.items():
            script, *words = f"{start} {row_flags.format(source=key.partition('->')[0])}".split()
            if not wanted(words, args):
                continue
            cells[row, column] = []
            for seed in dict.fromkeys(args.seed):
                # The row's --epochs 0 must stand, whatever else the user passes on.
                last = row_flags.split() if row == "untrained" and args.extra else []
                argv = [*words, "--seed", str(seed), *args.extra, *last]
                name = Path(importlib.import_module(script).parse_args(argv).out).name
                cells[row, column].append([script, *argv, "--out", str(Path(args.runs, name))])
    if not cells:
        raise Mistake("these filters leave no cell of the table")
    return cells


def wanted(words: list[str], args: Namespace) -> bool:
    """A filter passes over cells that lack its flag, so baselines stay."""
    return all(
        kind(words[words.index(f"--{name}") + 1]) in getattr(args, name)
        for name, kind in FILTERS.items()
        if getattr(args, name) and f"--{name}" in words
    )


def results(runs: Path) -> dict[str, dict[str, Any]]:
    """Each finished run by name: from a folder of runs, or from a file with a line a run."""
    file = runs if runs.is_file() else Path(f"{runs}.jsonl")
    try:
        if file.is_file() and not runs.is_dir():
            lines = filter(bytes.strip, file.read_bytes().splitlines())
            return {result["run"]: result for result in map(json.loads, lines)}
        found = {}
        for file in runs.glob("*/result.json"):
            found[file.parent.name] = json.loads(file.read_bytes())
        return found
    except (ValueError, KeyError, TypeError) as error:
        raise Mistake(f"--runs: {file} is not as specl writes it ({error})") from error


def score(command: list[str], key: str, found: dict[str, dict[str, Any]]) -> float | None:
    result = found.get(Path(command[-1]).name, {})
    return result.get("pairs", result).get(key)


def spread(scores: list[float | None]) -> str:
    known = [value for value in scores if value is not None]
    if not known:
        return "–"
    text = f"{statistics.mean(known):.2f}"
    text += f" ± {statistics.stdev(known):.2f}" if len(known) > 1 else ""
    return text + (f" [{len(known)}]" if len(known) < len(scores) else "")


def markdown(grid: Table, cells: Cells, args: Namespace) -> str:
    printed = json.loads((ROOT / "experiments" / "paper.json").read_bytes())
    paper = printed.get(args.table, {}) if args.scale == "paper" else {}
    rows, columns = (list(dict.fromkeys(labels)) for labels in zip(*cells, strict=True))
    found = results(Path(args.runs))
    every = [*grid.columns, "average"]
    columns += ["average"] if grid.average else []

    name = f"Table {args.table}" if args.table in printed else args.table
    scale = "the paper's scale" if args.scale == "paper" else "laptop scale"
    lines = [f"**{name}, {scale}: {grid.title}** {shlex.join(args.extra)}".strip(), ""]
    lines += ["| | " + " | ".join(columns) + " |", "|---" * (len(columns) + 1) + "|"]
    for row in rows:
        scores = {
            column: [score(run, grid.columns[column][1], found) for run in cells[row, column]]
            for column in columns
            if (row, column) in cells
        }
        scores["average"] = [
            None if None in seed else statistics.mean(seed)
            for seed in zip(*scores.values(), strict=True)
        ]
        texts = [
            spread(scores.get(column, []))
            + (f" (paper {paper[row][every.index(column)]:.2f})" if row in paper else "")
            for column in columns
        ]
        lines.append(f"| {row} | " + " | ".join(texts) + " |")
    seeds = ", ".join(map(str, args.seed))
    return "\n".join(
        [*lines, "", f"Mean ± deviation over seeds {seeds}; [n]: n of them; –: not run."]
    )


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    grid = table(args.table, laptop=args.scale == "laptop")
    cells = plan(grid, args)
    by_seed = zip(*cells.values(), strict=True)  # a whole table first, and then its other seeds
    commands = {command[-1]: command for seed in by_seed for command in seed}
    for out, (script, *words) in commands.items():
        if args.report or Path(out, "result.json").exists():
            continue
        words = [os.path.relpath(ROOT / f"{script}.py"), *words]
        print(shlex.join(["python", *words]), file=sys.stdout if args.dry_run else sys.stderr)
        if not args.dry_run and subprocess.call([sys.executable, *words], stdout=sys.stderr):
            print(f"warning: {out} failed, which leaves a gap", file=sys.stderr)
    if not args.dry_run:
        print(markdown(grid, cells, args))
    if not (args.dry_run or args.report or all(Path(o, "result.json").exists() for o in commands)):
        sys.exit(1)


if __name__ == "__main__":
    # As an exception, the signal makes subprocess.call end the run that is under way.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    launch(main)
