"""The docs' pictures are drawn from what the code computes."""

import math

import numpy as np
import pytest
from helpers import ROOT, finish, python
from PIL import Image

pytest.importorskip("matplotlib")

from experiments import figures, wrong_labels  # noqa: E402
from plumbing.errors import Mistake  # noqa: E402


def test_the_theory_pictures_are_those_of_the_docs(tmp_path):
    figures.main(["--out", str(tmp_path)])
    assert len(list(tmp_path.iterdir())) == 4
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
    Image.new("RGB", (4, 4)).save("runs/wrong-labels/wrong_labels.png")
    monkeypatch.setattr(wrong_labels, "draw", lambda results: None)
    with pytest.raises(Mistake, match="a file of yours"):
        wrong_labels.main(["--limit", "1024", "--batch-size", "64", "--precision", "fp32"])


def test_without_matplotlib_one_line_says_what_to_install(monkeypatch):
    monkeypatch.chdir(ROOT)
    hide = "import runpy, sys; sys.modules['matplotlib'] = None"
    program = f"{hide}; runpy.run_module('experiments.figures', run_name='__main__')"
    done = finish(python("-c", program))
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "pip install matplotlib" in line
