import importlib
import json
import re
import shlex
from pathlib import Path

import pytest
from helpers import ROOT, finish, posix, refusal, run, start

from experiments import tables
from plumbing import VERSION, flags

PAPER = json.loads((ROOT / "experiments/paper.json").read_bytes())


def reproduce(command):
    done = run("experiments/reproduce", *command.split())
    assert done.returncode == 0, done.stderr
    return done


def planned(command):
    """The settings of each command of a dry run, as its script reads them."""
    lines = [shlex.split(line) for line in reproduce(f"{command} --dry-run").stdout.splitlines()]
    return [importlib.import_module(Path(file).stem).parse_args(argv) for _, file, *argv in lines]


def save_result(out, result):
    Path(out).mkdir(parents=True)
    Path(out, "result.json").write_text(json.dumps(result))


@pytest.mark.parametrize("scale", ["paper", "laptop"])
@pytest.mark.parametrize("name", tables.NAMES)
def test_every_command_passes_its_scripts_parser(name, scale):
    runs = planned(f"{name} --scale {scale} --seed 0")
    assert len({args.out for args in runs}) == len(runs) > 1
    archs = {args.arch for args in runs}
    is_small = scale == "laptop" or name == "heads"
    assert archs == {"pooled"} if "fast" in name else (archs == {"small"}) == is_small


@pytest.mark.parametrize("name", PAPER)
def test_the_papers_figures_fill_the_grid(name):
    grid = tables.table(name, laptop=False)
    assert list(PAPER[name]) == list(grid.rows)
    for row in PAPER[name].values():
        assert len(row) == len(grid.columns) + grid.average
        assert not grid.average or row[-1] == pytest.approx(sum(row[:-1]) / len(row[:-1]), abs=0.01)


def test_tables_share_runs_and_filters_choose_among_them():
    first, others = ({args.out for args in planned(n)} for n in ("1", "5 --mu 10"))
    assert len(first) == 90 and len(others) == 45 and others < first
    chosen = planned("1 --dataset svhn --tau 0.5 --seed 7")
    assert [(a.dataset, a.tau, a.seed) for a in chosen] == [("svhn", 0.5, 7)] * 2
    assert [args.tau for args in planned("4 --dataset svhn --tau 0.3 --seed 0")] == [0.3] * 2
    assert "no cell with --mu 2" in refusal("experiments/reproduce", "5", "--mu", "1", "2")
    assert "does not vary" in refusal("experiments/reproduce", "1", "--mu", "1", "--dry-run")


def test_an_average_is_over_the_papers_six_pairs_and_missing_runs_leave_gaps():
    keys = [key for _, key in tables.table("2", laptop=False).columns.values()]
    for args, value in zip(planned("2 --tau 0.1 --seed 0 1"), [60, 62], strict=True):
        pairs = dict.fromkeys(keys, value) | {"usps->svhn": 0}
        save_result(args.out, {"args": flags.stored(args), "pairs": pairs})
    text = reproduce("2 --report").stdout
    assert "61.00 ± 1.41 [2] (paper 76.60) |\n" in text and "| τ = 0 | – (paper 88.10)" in text
    assert "paper" not in reproduce("2 --report --scale laptop").stdout


def test_our_full_runs_stand_beside_the_papers_figures_in_a_table_of_their_own_head():
    args = planned("1 --dataset cifar10 --tau 0.5 --seed 0")[0]
    save_result(args.out, {"args": flags.stored(args), "linear": 50})
    own, stored = reproduce("1 --report --seed 0").stdout.split("docs/runs")
    assert "| τ = 0.5 | 50.00 (paper 87.15) | – (paper 56.37) |" in own and "88.74" not in own
    assert "| τ = 0.5 | 88.74 (paper 87.15) | 60.55 (paper 56.37) |" in stored
    assert "--no-output-bn" in stored and "50.00" not in stored
    assert "docs/runs" not in reproduce("1 --report --epochs 3").stdout


def test_a_run_from_when_the_head_had_no_batchnorm_is_found_only_with_that_head():
    command = "1 --dataset svhn --tau 0 --seed 0"
    args = planned(command)[0]
    save_result(args.out, {"args": flags.stored(args) | {"output_bn": False}, "linear": 50})
    assert "50.00" not in reproduce(f"{command} --report").stdout
    assert "50.00" in reproduce(f"{command} --report --no-output-bn").stdout


def test_a_table_is_run_by_the_real_script_and_only_once():
    command = "8 --scale laptop --tau 0 --seed 0 --limit 32 --image-size 8 --epochs 1"
    first, second = finish(start("experiments/reproduce", *command.split())), reproduce(command)
    assert "run 2 of 2: python " in first.stderr and second.stderr == ""
    assert "demo top-1, linear" in first.stdout and "in percent." in first.stdout
    assert first.stdout == second.stdout
    for file in Path("runs").glob("*/result.json"):
        result = json.loads(file.read_text())
        row = "τ = 0" if result["args"]["epochs"] else "untrained"
        assert f"| {row} | {result['linear']:.2f} |" in first.stdout


def test_a_run_from_before_an_edit_is_marked_and_overwrite_runs_it_again():
    command = "8 --scale laptop --tau 0 --seed 0"
    for args, version in zip(planned(command), ["0.2.0", VERSION], strict=True):
        code = {"specl": version, "train_ssl.py": "before"}
        save_result(args.out, {"args": flags.stored(args), "linear": 50, "code": code})
    save_result("runs/other", "no result")
    text = reproduce(command).stdout
    assert "| untrained | 50.00 |" in text and "| τ = 0 | 50.00 (stale) |" in text
    assert planned(command) == [] and len(planned(f"{command} --overwrite")) == 2


def test_a_run_fills_no_row_of_another_tau_after_the_default_has_changed(monkeypatch):
    args = planned("8 --scale laptop --tau 0.5 --seed 0")[1]
    save_result(args.out, {"args": flags.stored(args), "linear": 50})
    assert "| τ = 0.5 | 50.00 |" in reproduce("8 --scale laptop --seed 0 --report").stdout

    add = flags.Parser.add

    def with_another_default(parser, flag, default, *rest, **options):
        add(parser, flag, 0.1 if (flag, default) == ("--tau", 0.5) else default, *rest, **options)

    monkeypatch.setattr(flags.Parser, "add", with_another_default)
    assert planned("8 --scale laptop --tau 0.1 --seed 0")[1].out == args.out
    assert "| τ = 0.1 | – |" in reproduce("8 --scale laptop --tau 0.1 --seed 0 --report").stdout


@pytest.mark.parametrize(
    ("name", "sizes"), [("2", [7000] * 2), ("2-fast", [7000] * 3), ("10-fast", [4000] * 2)]
)
def test_the_source_only_baseline_gets_at_least_as_many_steps(name, sizes):
    runs = planned(f"{name} --scale laptop --seed 0")
    baseline = min(args.epochs * (sizes[0] // 256) for args in runs if args.loss == "ce")
    assert baseline >= max(args.epochs * (sum(sizes) // 256) for args in runs if args.loss != "ce")


@posix
def test_the_benchmark_runs_each_kind_of_row():
    flags = ["--tasks", "small", "--turns", 1, "--batch-size", 4]
    skipped = ["--skip", "ours --compile", "lightly", "kornia"]
    done = finish(start("experiments/benchmark", *flags, *skipped))
    assert done.returncode == 0, done.stderr
    assert re.findall(r"\| (\w+) \| [\d,]+ \(", done.stdout) == ["ours", "plain", "limit"]


def test_a_row_keeps_the_flags_that_its_label_stands_for():
    command = "3 --scale laptop --noise 0.6 --tau 0 --seed 0 --loss infonce"
    assert [args.loss for args in planned(command)] == ["infonce", "ce", "focal", "gce", "infonce"]
    assert "CE keeps its own --loss" in reproduce(f"{command} --dry-run").stderr


def test_a_flag_of_the_users_puts_no_other_run_under_a_label():
    assert [a.flip for a in planned("flips --seed 0 --no-flip")] == [False, True]
    losses = [a.loss for a in planned("dacl --scale laptop --seed 0 --loss infonce")]
    assert losses.count("spectral") == losses.count("infonce") == 6
    assert [a.tau for a in planned("8 --scale laptop --tau 0 --seed 0 --epochs 3")][1:] == [0]


def test_the_number_of_runs_is_said_first_and_a_flags_error_names_its_script():
    assert "90 runs" in reproduce("1 --dry-run").stderr
    assert "train_ssl.py" in refusal("experiments/reproduce", "1", "--noise-type", "pair")
    assert "table first" in refusal("experiments/reproduce", "--epochs", "5", "1")
