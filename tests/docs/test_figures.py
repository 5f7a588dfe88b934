"""experiments/figures.py draws what it computes, and copes with every kind of run folder."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, on_images, run, train
from PIL import Image

pytest.importorskip("matplotlib")

from experiments import figures, run_figures, wrong_labels  # noqa: E402
from plumbing.errors import Mistake  # noqa: E402

CLASSES = ["cat", r"$\nonsense$", "café"]  # the second would stop mathtext
COSINES = [[1, -0.2, 0.1], [-0.2, 1, -0.5], [0.1, -0.5, 1]]


def make_run(folder, contrastive=True, result=None):
    folder.mkdir(parents=True)
    terms = {"r0": 0.5, "r2": 0.1, "rank": 7.0} if contrastive else {}
    lines = [json.dumps({"epoch": epoch, "loss": 1 / epoch} | terms) for epoch in (1, 2, 3)]
    (folder / "log.jsonl").write_text("\n".join(lines) + "\n")
    if result is not None:
        (folder / "result.json").write_text(json.dumps(result))
    return folder


def python(*args, cwd=ROOT):
    return subprocess.run([sys.executable, *args], cwd=cwd, capture_output=True, text=True)


def test_the_theory_pictures_are_those_of_the_docs(tmp_path):
    figures.main(["--out", str(tmp_path)])
    assert len(list(tmp_path.iterdir())) == 5
    for path in tmp_path.iterdir():
        with Image.open(path) as new, Image.open(ROOT / "docs/pictures" / path.name) as shown:
            assert new.size == pytest.approx(shown.size, rel=0.05)
            # Coarsely, since fonts vary: each patch has the same colour, to a twentieth.
            first, second = (np.asarray(p.convert("RGB").resize((48, 12))) for p in (new, shown))
            assert np.abs(first.astype(int) - second).max() < 13
        assert any(
            f"(pictures/{path.name})" in p.read_text("utf-8") for p in ROOT.glob("docs/*.md")
        )


def test_the_optimised_angles_lie_on_the_curve_of_theorem_3_3():
    _, dots = figures.draw_simplex().axes[-1].lines
    for tau, angle in dots.get_xydata():
        assert angle == pytest.approx(math.degrees(math.acos(-tau / (3 - tau))), abs=1e-3)


def test_runs_of_every_kind_are_drawn_together_and_names_stay_text(tmp_path):
    finished = {"classes": CLASSES, "class_cosines": COSINES}
    folders = [
        make_run(tmp_path / r"_a $\nonsense$", result=finished),
        make_run(tmp_path / "unlabelled", result={"classes": []}),
        make_run(tmp_path / "unfinished baseline", contrastive=False),
    ]
    pictures = figures.draw_runs(folders)
    curves, cosines = pictures["runs"], pictures["class_cosines"]
    assert [len(ax.lines) for ax in curves.axes] == [3, 2, 2]
    assert list(curves.axes[0].lines[0].get_ydata()) == [1, 1 / 2, 1 / 3]
    assert [text.get_text() for text in curves.legends[0].texts] == [f.name for f in folders]
    assert [text.get_text() for text in cosines.axes[0].get_xticklabels()] == CLASSES
    assert cosines.axes[0].images[0].get_array()[1, 2] == -0.5
    figures.main(["--runs", *map(str, folders), "--out", str(tmp_path / "new/out")])
    assert {p.name for p in (tmp_path / "new/out").iterdir()} == {"runs.png", "class_cosines.png"}


def test_a_loss_is_drawn_without_its_constant(tmp_path):
    args = {"loss": "spectral", "tau": 0.5, "mu": 10}
    curves = figures.draw_runs([make_run(tmp_path / "a", result={"args": args})])["runs"]
    assert curves.axes[0].lines[0].get_ydata()[0] == 1 - 2.5


def test_accuracy_is_drawn_against_the_setting_that_differs_with_seeds_as_error_bars(tmp_path):
    folders = []
    for tau, seed, linear in (1.0, 0, 70), (0.0, 0, 60), (0.0, 1, 64):
        args = dict(script="train_ssl", dataset="demo", loss="spectral", mu=10, tau=tau, seed=seed)
        folders.append(make_run(tmp_path / f"{linear}", result={"args": args, "linear": linear}))
    pictures = figures.draw_runs(folders)
    names = [text.get_text() for text in pictures["runs"].legends[0].texts]
    assert names == ["τ = 1, seed = 0", "τ = 0, seed = 0", "τ = 0, seed = 1"]
    (ax,) = pictures["accuracy"].axes
    means, _, (bars,) = ax.containers[0]
    assert ax.get_xlabel() == "τ" and [t.get_text() for t in ax.get_xticklabels()] == ["0", "1"]
    assert list(means.get_ydata()) == [62, 70]
    assert bars.get_segments()[0][:, 1] == pytest.approx([62 - 8**0.5, 62 + 8**0.5])


def test_runs_with_equal_flags_are_not_averaged_as_seeds(tmp_path):
    args = dict(script="train_ssl", dataset="demo", seed=0)
    runs = [make_run(tmp_path / f"{n}", result={"args": args, "linear": n}) for n in (60, 70)]
    (ax,) = figures.draw_runs(runs)["accuracy"].axes
    assert [list(line.get_ydata()) for line, _, _ in ax.containers] == [[60], [70]]


def test_the_embeddings_are_the_heads_whose_mean_tau_removes():
    for tau in 0, 1:
        train("train_ssl", *on_images("train_ssl"), "--mu", 1, "--tau", tau, out=f"{tau}")
    z, _, _ = run_figures.embeddings(Path("0"))
    assert z.shape == (40, 128)  # the backbone has 256 features
    axes = figures.draw_runs([Path("0"), Path("1")])["embeddings"].axes
    plain, with_tau = (np.linalg.norm(ax.lines[-1].get_xydata()) for ax in axes)
    assert [ax.get_title() for ax in axes] == ["τ = 0", "τ = 1"] and with_tau < plain


def test_the_demonstration_sets_the_formula_beside_runs_of_the_real_script(monkeypatch, capsys):
    monkeypatch.setattr(wrong_labels, "NOISES", [0.6])
    results = wrong_labels.main(["--limit", "1024", "--batch-size", "64", "--precision", "fp32"])
    plain, cured = (results[loss, 0.6][0] for loss in (wrong_labels.PLAIN, wrong_labels.WITH_TAU))
    assert wrong_labels.predicted_r2(0.6, mu=1, tau=0) == pytest.approx(0.9)
    assert plain["r2"] > 0.7 and cured["r2"] < 0.1 and cured["class_mean"] > plain["class_mean"]
    said = capsys.readouterr()
    assert f"| 0.90 | {plain['r2']:.2f} | {plain['class_mean']:.2f} |" in said.out
    assert "raise --tau or --mu" in said.err and "--lr" not in said.err
    assert Image.open("runs/wrong-labels/wrong_labels.png").width > 1000


def test_a_line_that_is_still_being_written_is_left_out(tmp_path):
    run = make_run(tmp_path / "run", contrastive=False)
    with open(run / "log.jsonl", "a") as log:
        log.write('{"epoch": 4, "lo')
    (ax,) = figures.draw_runs([run])["runs"].axes
    assert list(ax.lines[0].get_xdata()) == [1, 2, 3]


def test_an_untrained_run_has_cosines_and_no_curves(tmp_path):
    run = make_run(tmp_path / "run", result={"classes": CLASSES, "class_cosines": COSINES})
    (run / "log.jsonl").unlink()
    assert list(figures.draw_runs([run])) == ["class_cosines"]


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("log.jsonl", "", "nothing to draw"),
        ("log.jsonl", "not JSON\n", "log.jsonl"),
        ("log.jsonl", "[1]\n", "log.jsonl"),
        ("result.json", '{"classes": ["a", "b"], "class_cosines": [[1]]}', "result.json"),
        ("notes.txt", "", "has no log.jsonl"),
    ],
)
def test_a_folder_that_cannot_be_drawn_is_named(tmp_path, file, text, message):
    (tmp_path / file).write_text(text)
    with pytest.raises(Mistake, match=message):
        figures.main(["--runs", str(tmp_path), "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_an_out_that_is_a_file_is_refused(tmp_path):
    run = make_run(tmp_path / "run")
    with pytest.raises(Mistake, match="--out"):
        figures.main(["--runs", str(run), "--out", str(run / "log.jsonl")])


def test_a_missing_folder_gets_one_line_when_run_as_a_script():
    done = run("experiments/figures", "--runs", "absent")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "absent is not a folder" in line


def test_without_matplotlib_one_line_says_what_to_install():
    hide = "import runpy, sys; sys.modules['matplotlib'] = None"
    done = python("-c", f"{hide}; runpy.run_module('experiments.figures', run_name='__main__')")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "pip install matplotlib" in line
