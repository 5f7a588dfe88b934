"""Run what a table of the paper needs, and print it as Markdown.

    python experiments/reproduce.py 6 --scale laptop --mu 1 --tau 0 0.5
    python experiments/reproduce.py 1 --dataset cifar10 --seed 0        # for a GPU
    python experiments/reproduce.py 1 --dry-run                         # for a scheduler

Below a table of the paper stand our own full runs, as far as docs/runs has any.

Finished runs are skipped, interrupted ones continue, and tables share the runs that they have in
common. Any other flag, such as --data-dir or --overwrite, goes to the scripts. Each run is one
process. For several GPUs, start the lines of --dry-run with `torchrun --nproc-per-node gpu`.
"""

import importlib
import json
import os
import re
import shlex
import signal
import statistics
import subprocess
import sys
from argparse import Namespace
from itertools import pairwise, product
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from experiments import results  # noqa: E402
from experiments.tables import ALWAYS_SMALL, NAMES, Table, table  # noqa: E402
from plumbing import flags, weights  # noqa: E402
from plumbing.errors import Mistake, launch, warn  # noqa: E402

FILTERS = {"dataset": str, "tau": float, "mu": float, "noise": float}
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
    args.extra, args.runs = extra, os.path.expanduser(args.runs)
    if extra and (argv or sys.argv[1:])[0] != args.table:  # --epochs 5 1 would mean Table 5
        raise Mistake("name the table first, and then the flags")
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
        if missing := set(getattr(args, name) or []) - values:
            known = f"has {', '.join(sorted(map(str, values)))}" if values else "does not vary that"
            raise Mistake(f"this table has no cell with --{name} {missing.pop()}; it {known}")
    cells: Cells = {}
    for row, (column, (start, key)) in product(grid.rows, grid.columns.items()):
        own = grid.rows[row].format(source=key.partition("->")[0]).split()
        script, *words = *start.split(), *own
        given = dict(pairwise(words))  # each flag, with the word after it
        filters = [name for name in FILTERS if getattr(args, name) and f"--{name}" in given]
        if all(FILTERS[name](given[f"--{name}"]) in getattr(args, name) for name in filters):
            own += ["--loss", given["--loss"]] if "--loss" in start else []  # a column's label
            words = keep_own_flags(script, [*words, *args.extra], own, row)
            for seed in dict.fromkeys(args.seed):
                argv = [*words, "--seed", str(seed)]
                out = Path(args.runs, Path(parse(script, argv).out).name)
                cells.setdefault((row, column), []).append([script, *argv, "--out", str(out)])
    if not cells:
        raise Mistake("these filters leave no cell of the table")
    return cells


def parse(script: str, words: list[str]) -> Namespace:
    try:
        return importlib.import_module(script).parse_args(words)
    except Mistake as error:
        raise Mistake(f"{script}.py: {error}") from error


def keep_own_flags(script: str, words: list[str], own: list[str], row: str) -> list[str]:
    """The flags in words, with the row's own added again if the user's flags overrode them."""
    given, kept = parse(script, words), parse(script, [*words, *own])
    for key, cause in flags.idle(kept).items():
        if f"--{key}" in own:
            raise Mistake(f"the row {row} needs --{key}, which has no effect with your --{cause}")
    if row == "untrained" and kept.init:
        raise Mistake("the row untrained cannot start from --init; compare such runs by figures.py")
    differs = flags.settings(given) != flags.settings(kept)
    if differs and row != "untrained":
        warn(f"the row {row} keeps its own {' '.join(own)}")
    return [*words, *own] if differs else words


def finished(runs: Path, commands: dict[str, list[str]]) -> dict[str, results.Result]:
    """The result of each command that has one, by its --out.

    runs is a folder of runs, or a file with a run on each line.
    """
    stored = stored_runs(runs) if runs.is_file() else {}
    found: dict[str, results.Result] = {}
    for out, (script, *words) in commands.items():
        name = Path(out).name
        # A run whose head was the default does not have that flag in its name.
        for folder in dict.fromkeys([name, re.sub("-output_bn=(True|False)", "", name)]):
            result = stored.get(folder) or result_in(runs / folder)
            if result and is_run_of(parse(script, words), result):
                found.setdefault(out, result)
    return found


def result_in(folder: Path) -> results.Result:
    """The result of the run in this folder, or {}."""
    if (file := folder / "result.json").exists():
        try:
            return results.read(file.read_bytes())
        except (OSError, *results.DAMAGE):
            warn(f"{file} cannot be read, which leaves a gap; delete it, and run again")
    return {}


def stored_runs(file: Path) -> dict[str, results.Result]:
    """The runs in a file, by name. We keep only the release of their code, so none is stale."""
    try:
        runs = map(results.read, filter(bytes.strip, file.read_bytes().splitlines()))
        return {
            run["run"]: run | {"code": {"specl": run["code"]["specl"]}, "stale": False}
            for run in runs
        }
    except results.DAMAGE as error:
        raise Mistake(f"--runs: {file} is not as specl writes it ({error})") from error


def is_run_of(args: Namespace, result: results.Result) -> bool:
    """Whether a result has these flags. Its folder's name cannot tell, as a default may change."""
    differing = flags.differing(args, result["args"])
    if differing.get("batch_size", 0) == result.get("train_size"):  # it shrank to fit the data
        del differing["batch_size"]
    for key in "epochs", "flip", "recolour":
        if getattr(args, key) is None:  # the data chose it
            differing.pop(key, None)
    return not differing and not weights.have_changed(args.init, result["init_digest"])


def cell_text(seeds: list[list[results.Result]], keys: list[str]) -> str:
    """The mean over seeds. Each seed has a run for each key: one, or several for an average."""
    runs = [run for seed in seeds for run in seed if run]
    by_key = [[run for run in of_key if run] for of_key in zip(*seeds, strict=True)]
    if not (results.same_code(runs) and all(map(results.can_average, by_key))):
        return "(mixed)"
    means = []
    for seed in seeds:  # an adaptation run keeps its accuracies under "pairs"
        scores = [run.get("pairs", run).get(key) for run, key in zip(seed, keys, strict=True)]
        means.append(None if None in scores else statistics.mean(scores))
    text = results.spread(means)
    return text + (" (stale)" if runs and runs[0]["stale"] else "")


def table_text(
    grid: Table, cells: Cells, found: dict[str, results.Result], paper: dict[str, list[float]]
) -> str:
    """The table in Markdown. paper has the figures to show beside ours, for each row."""
    rows, columns = (list(dict.fromkeys(labels)) for labels in zip(*cells, strict=True))
    parts = {column: [column] for column in columns}  # a heading, and the columns that it averages
    if grid.average:
        parts["average"] = columns

    measures = {column: results.MEASURES.get(key, "") for column, (_, key) in grid.columns.items()}
    lines = [["", *(c if measures.get(c, "") in c else f"{c}, {measures[c]}" for c in parts)]]
    for row in rows:
        lines.append([row])
        for column, averaged in parts.items():
            by_seed = zip(*(cells[row, part] for part in averaged), strict=True)
            seeds = [[found.get(command[-1], {}) for command in seed] for seed in by_seed]
            text = cell_text(seeds, [grid.columns[part][1] for part in averaged])
            if row in paper:
                text += f" (paper {paper[row][[*grid.columns, 'average'].index(column)]:.2f})"
            lines[-1].append(text)
    return results.markdown(lines)


def our_full_runs(grid: Table, cells: Cells, paper: dict[str, list[float]]) -> list[str]:
    """The cells that the runs in docs/runs fill, with a title and a table for each kind of head."""
    stored = [result_in(folder) for folder in sorted((ROOT / "docs" / "runs").glob("*/"))]
    wanted = {command[-1]: command for seeds in cells.values() for command in seeds}
    settings = {out: parse(script, words) for out, (script, *words) in wanted.items()}
    parts = []
    for output_bn, head in (True, "--output-bn"), (False, "--no-output-bn"):
        found = {}
        for (out, args), run in product(settings.items(), filter(None, stored)):
            args.output_bn = output_bn
            if is_run_of(args, run):
                found[out] = run
        filled = [cell for cell in cells if any(command[-1] in found for command in cells[cell])]
        if filled:
            rows, columns = map(set, zip(*filled, strict=True))
            kept = {(r, c): seeds for (r, c), seeds in cells.items() if r in rows and c in columns}
            parts.append(f"**Our runs in docs/runs, with {head}**")
            parts.append(table_text(grid, kept, found, paper))
    return parts


def report(grid: Table, cells: Cells, found: dict[str, results.Result], args: Namespace) -> str:
    printed = json.loads((ROOT / "experiments" / "paper.json").read_bytes())
    paper = printed.get(args.table, {}) if args.scale == "paper" else {}
    name = f"Table {args.table}" if args.table in printed else args.table
    is_small = args.scale == "laptop" or args.table in ALWAYS_SMALL
    title = f"**{name}, {'laptop' if is_small else 'full'} scale: {grid.title}**"
    if extra := shlex.join(word for word in args.extra if word != "--overwrite"):
        title += f" with {results.escaped(extra)}, unless a label says otherwise"
    parts = [title, table_text(grid, cells, found, paper)]
    if matched := {out: run | run["matched"] for out, run in found.items() if "matched" in run}:
        parts.append("**With the colours matched to the source's (not in the paper)**")
        parts.append(table_text(grid, cells, matched, paper={}))
    parts[-1] += f" Seeds: {', '.join(map(str, args.seed))}."
    parts += sorted({results.escaped(run["note"]) for run in found.values() if "note" in run})
    return "\n\n".join(parts + (our_full_runs(grid, cells, paper) if paper else []))


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    grid = table(args.table, laptop=args.scale == "laptop", taus=args.tau or [])
    cells = plan(grid, args)
    by_seed = zip(*cells.values(), strict=True)  # a whole table first, and then its other seeds
    commands = {command[-1]: command for seed in by_seed for command in seed}
    found = {} if "--overwrite" in args.extra else finished(Path(args.runs), commands)
    to_run = [] if args.report else [out for out in commands if out not in found]
    if args.dry_run or to_run:
        print(f"this table needs {len(commands)} runs; {len(to_run)} remain", file=sys.stderr)

    failed = False
    for number, out in enumerate(to_run, start=1):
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
        found |= finished(Path(args.runs), {out: commands[out] for out in to_run})
        print(report(grid, cells, found, args))
    if failed:
        sys.exit(1)


if __name__ == "__main__":
    # As an exception, the signal makes subprocess.call end the run that is under way.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    launch(main)
