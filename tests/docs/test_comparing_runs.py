"""experiments/figures.py --runs: a report's table and plots, from any runs."""

import json
import re
import shutil
import statistics
import textwrap
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    DEMOS_NETWORK,
    QUICK,
    ROOT,
    on_images,
    output_of,
    refusal,
    run,
    save_images,
    train,
)
from PIL import Image

import train_ssl
from plumbing import edits, flags

pytest.importorskip("matplotlib")

from experiments import methods, run_figures  # noqa: E402

TODAY = edits.record(ROOT / "train_ssl.py")


def fake(command, linear=50, new_flags=None, **more):
    """The folder of a finished run with these flags, and a log of three epochs."""
    args = train_ssl.parse_args(command.split())
    folder = Path("runs", str(len(list(Path("runs").glob("*")))))
    folder.mkdir(parents=True)
    stored = flags.stored(args) | (new_flags or {})
    result = {"args": stored, "chosen": args._chosen, "code": TODAY, "linear": linear}
    (folder / "result.json").write_text(json.dumps(result | more))
    log = [{"epoch": e, "loss": 1 / e, "r2": 0.1, "knn": linear - 3 + e} for e in (1, 2, 3)]
    (folder / "log.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in log))
    return folder


def gathered():
    return methods.name_methods(methods.read_runs(sorted(Path("runs").iterdir())))[0]


def seeds():
    return {name: [run["seed"] for run in runs] for name, runs in gathered().items()}


def test_the_docs_job_goes_from_the_edit_to_the_table_and_works_a_second_time():
    for name in "plumbing", "experiments":
        shutil.copytree(ROOT / name, name)
    for file in ROOT.glob("*.py"):
        shutil.copy(file, ".")
    page = (ROOT / "docs/your-loss.md").read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.S)
    flag, branch = (textwrap.indent(block, "    ") for block in blocks)
    script = Path("train_ssl.py").read_text("utf-8")
    script = script.replace('"infonce"])\n', f'"infonce", "barlow"])\n{flag}')
    script = script.replace("    raise NotImpl", f"{branch}    raise NotImpl")
    Path("train_ssl.py").write_text(script, "utf-8")

    smaller = ["--dataset", save_images("a.npz", 32), "--width", "16", "--precision", "fp32"]
    lines = re.findall(r"^ +python train_ssl.py (.*)", page, re.M)
    commands = [line.replace("$seed", seed).split() + smaller for line in lines for seed in "01"]
    program = f"""
import glob, train_ssl
from experiments import figures
for command in {commands}:
    train_ssl.main(command)
for _ in range(2):
    figures.main(["--runs", *glob.glob("runs/*")])
"""
    rows = re.findall(r"^\| (.*?) \| 0, 1 \| (.*?) \|", output_of(program), re.M)
    names = {"untrained", "loss = barlow, lambd = 0.02"}
    names |= {"loss = spectral, τ = 0", "loss = spectral, τ = 0.5"}
    assert len(rows) == 8 and dict(rows).keys() == names
    x = [json.loads(f.read_text())["linear"] for f in Path("runs").glob("*barlow*/result.json")]
    expected = f"{statistics.mean(x):.2f} ± {statistics.stdev(x):.2f}"
    assert dict(rows)["loss = barlow, lambd = 0.02"] == expected
    assert {p.name for p in Path("runs/pictures").iterdir()} == set(re.findall(r"\w+\.png", page))


def test_a_flag_that_was_added_later_splits_no_seeds():
    fake("--tau 0")
    fake("--tau 0 --seed 1", new_flags={"lambd": 0.005})
    fake("--tau 1", new_flags={"lambd": 0.005})
    assert seeds() == {"τ = 0": [0, 1], "τ = 1": [0]}


def test_a_setting_that_differs_is_named_in_every_row_though_it_is_a_default():
    fake("--tau 0"), fake("--loss infonce --lr 0.2")
    assert list(seeds()) == [
        "loss = spectral, τ = 0, lr = 0.1",
        "loss = infonce, τ = 0.5, lr = 0.2",
    ]


def test_a_run_is_set_beside_our_full_runs_with_its_head_named_and_without_a_warning():
    stored = sorted(ROOT.glob("docs/runs/ssl-cifar10-*"))
    done = run("experiments/figures", "--runs", fake("--dataset cifar10"), *stored)
    rows = re.findall(r"^\| τ = (.*), output_bn = (\w+), specl", done.stdout, re.M)
    assert sorted(rows) == [("0", "False"), ("0.5", "False"), ("0.5", "True")]
    assert "warning" not in done.stderr and Path("runs/pictures/runs.png").exists()


def test_runs_from_other_code_or_with_the_same_seed_are_never_averaged():
    fake("--tau 0")
    fake("--tau 0 --seed 1", code=TODAY | {"specl.py": "before"})
    fake("--tau 1"), fake("--tau 1")
    first, second = (f"τ = 1, in {Path('runs', name)}" for name in "23")
    assert seeds() == {"τ = 0": [0], "τ = 0 (stale)": [1], first: [0], second: [0]}


def test_seeds_from_two_releases_get_a_row_each():
    fake("--tau 0", code={"specl": "0.3.0"}), fake("--tau 0 --seed 1")
    assert list(seeds().values()) == [[0], [1]] and next(iter(seeds())).endswith("specl 0.3.0")


def test_an_unfinished_run_is_named_and_gives_no_figure():
    fake("--tau 0"), (fake("--tau 1") / "result.json").unlink()
    done = run("experiments/figures", "--runs", "runs/0", "runs/1")
    assert "1 is unfinished" in done.stderr and done.stdout.count("50.00") == 1


def test_curves_show_the_mean_over_seeds_with_accuracy_first_and_each_loss_on_its_own_axes():
    fake("--tau 1", 60), fake("--tau 1 --seed 1", 64), fake("--loss infonce")
    knn, spectral, infonce, _ = run_figures.draw_curves(gathered()).axes
    assert "kNN" in knn.get_title() and list(knn.lines[0].get_ydata()) == [60, 61, 62]
    assert knn.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(62 + 8**0.5)
    assert [ax.lines[0].get_ydata()[0] for ax in (spectral, infonce)] == [
        1,
        1,
    ]  # as they were logged
    colours = [line.get_color() for line in knn.lines]
    assert colours == [spectral.lines[0].get_color(), infonce.lines[0].get_color()]


def test_accuracy_is_drawn_against_a_setting_only_if_one_number_varies():
    fake("--tau 1", 70), fake("--tau 0", 60), fake("--tau 0 --seed 1", 64)
    (ax,) = run_figures.draw_accuracies(gathered(), ["linear"]).axes
    assert ax.get_xlabel() == "τ" and [t.get_text() for t in ax.get_xticklabels()] == ["0", "1"]
    assert sorted(tuple(point.get_xydata()[0]) for point, _, _ in ax.containers) == [
        (0, 62),
        (1, 70),
    ]
    fake("--mu 1")
    (ax,) = run_figures.draw_accuracies(gathered(), ["linear"]).axes
    names = ["τ = 0.5, μ = 1", "τ = 0, μ = 10", "τ = 1, μ = 10"]
    assert [t.get_text() for t in ax.get_yticklabels()] == names


def test_the_users_text_stays_text_and_the_users_picture_is_kept():
    odd = r"a|$\nonsense$"
    fake("--tau 0", new_flags={"note": odd}, chosen=["note"], classes=[odd], class_cosines=[[1]])
    fake("--tau 1")
    assert (
        r"note = a\|\$\\nonsense\$ |"
        in run("experiments/figures", "--runs", "runs/0", "runs/1").stdout
    )
    Image.new("RGB", (4, 4)).save("runs/pictures/runs.png")
    done = run("experiments/figures", "--runs", "runs/0")
    assert "--out" in done.stderr and Image.open("runs/pictures/runs.png").size == (4, 4)


def test_the_embeddings_are_the_heads_whose_mean_tau_removes():
    for tau in 0, 1:
        flags = [*on_images("train_ssl"), *DEMOS_NETWORK, "--mu", 1, "--tau", tau]
        train("train_ssl", *flags, out=f"{tau}")
    found = {name: run_figures.embeddings(Path(name)) for name in "01"}
    assert found["0"][0].shape == (40, 128)  # the backbone has 256 features
    axes = run_figures.draw_embeddings(found).axes
    plain, with_tau = (np.linalg.norm(ax.lines[-1].get_xydata()) for ax in axes)
    assert with_tau < plain


def test_runs_of_every_script_and_release_share_one_table():
    train("train_uda", *on_images("train_uda"), out="uda")
    train("train_noisy", "--dataset", "a.npz", *QUICK, "--loss", "ce", out="ce")
    stored = [file.parent for file in ROOT.glob("tests/stored_runs/**/result.json")]
    found, _ = methods.name_methods(methods.read_runs([Path("uda"), Path("ce"), *stored]))
    assert stored and sum(map(len, found.values())) == len(stored) + 2
    Path("b.npz").unlink()  # which costs only that run's embeddings
    done = run("experiments/figures", "--runs", "uda", "ce")
    assert done.returncode == 0 and "| a → b |" in done.stdout and "| kNN |" in done.stdout


@pytest.mark.parametrize(
    ("file", "text"), [("log.jsonl", "not JSON\n"), ("log.jsonl", "[1]\n"), ("result.json", "{}")]
)
def test_a_damaged_run_or_a_missing_folder_gets_one_line(file, text):
    (fake("--tau 0") / file).write_text(text)
    assert str(Path("runs/0")) in refusal("experiments/figures", "--runs", "runs/0")
    assert "absent is not a folder" in refusal("experiments/figures", "--runs", "absent")


def test_long_names_do_not_overlap_in_the_picture_of_accuracies():
    found, _ = methods.name_methods(methods.read_runs(sorted(ROOT.glob("docs/runs/*"))))
    renamed = {name + ", a_setting = 1" * 8: runs for name, runs in found.items()}
    fig = run_figures.draw_accuracies(renamed, ["linear", "kNN"])
    fig.draw_without_rendering()
    boxes = [label.get_window_extent() for label in fig.axes[0].get_yticklabels()]
    assert len(boxes) == 4 and all(box.count_overlaps(boxes) == 1 for box in boxes)
