"""The answers in docs/exercises.md, pasted where the exercises say."""

import ast
import inspect
import re
import shutil
import textwrap
from pathlib import Path

import pytest
import torch
from helpers import ROOT, finish, python

import augment
from specl import optimal_shares

PAGE = (ROOT / "docs/exercises.md").read_text("utf-8")


def exercise(number):
    return re.split(r"^\d+\. (?=\*\*)", PAGE, flags=re.M)[number]


def code_of(number):
    (block,) = re.findall(r"```python\n(.*?) *```", exercise(number), re.S)
    return textwrap.dedent(block)


def check_loss(body):
    """Run exercise 1's check on a copy of specl.py, in which spectral_loss has this body."""
    source = (ROOT / "specl.py").read_text("utf-8")
    (loss,) = [s for s in ast.parse(source).body if getattr(s, "name", "") == "spectral_loss"]
    lines = source.splitlines(keepends=True)
    lines[loss.body[0].lineno - 1 : loss.end_lineno] = [textwrap.indent(body, "    ")]
    Path("specl.py").write_text("".join(lines), "utf-8")
    shutil.copy(ROOT / "test_specl.py", ".")
    command = re.search(r"`python (test_specl.py.*?)`", exercise(1))[1].split()
    return finish(python(*command))


def test_the_loss_of_exercise_1_passes_its_check_with_and_without_labels():
    done = check_loss(code_of(1))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok   Table 7 at" in done.stdout and "ok   Table 7 with labels" in done.stdout


def test_the_check_of_exercise_1_fails_for_a_loss_that_ignores_the_labels():
    done = check_loss("labels = None\n" + code_of(1))
    assert done.returncode == 1 and "FAIL Table 7 with labels" in done.stdout


def test_the_answer_to_exercise_3_is_the_formulas():
    eigenvalues = torch.tensor([1] + [(1 - 0.45 * 10 / 9) ** 2] * 9)
    tau = float(re.search(r"τ = ([\d.]+) halves", exercise(3))[1])
    plain, halved = (optimal_shares(eigenvalues, 128, tau=t, mu=2)[0].item() for t in (0, tau))
    assert f"`r2` = {plain:.2f}" in exercise(3) and halved == pytest.approx(plain / 2, abs=0.005)


def test_tau_opens_the_angles_of_exercise_6_but_cannot_part_the_joined_clouds():
    pytest.importorskip("matplotlib").use("agg")
    source = (ROOT / "examples/graph.py").read_text("utf-8")
    exec(source.split("# %% A network")[0], toy := {})

    def angles():
        _, f = toy["solve"](toy["noisy"], tau=0.8)
        means = torch.nn.functional.normalize(f.view(3, 100, 3).mean(dim=1), dim=1)
        return (means * means.roll(-1, dims=0)).sum(dim=1).acos().rad2deg().tolist()

    answer = int(re.search(r"(\d+)°", exercise(6))[1])
    assert angles() == pytest.approx([answer] * 3, abs=1.5)
    exec(code_of(6), toy)
    joined, *others = angles()
    assert joined < min(others) - 10


def test_the_step_of_exercise_8_fits_into_simsiam_after_the_crop():
    source = inspect.getsource(augment.simsiam)
    end = re.search(r"^    images = crop\(.*\n", source, re.M).end()
    step = textwrap.indent(code_of(8), "    ")
    exec(source[:end] + step + source[end:], edited := dict(vars(augment)))
    torch.manual_seed(0)
    black = torch.zeros(64, 3, 8, 8)
    assert augment.simsiam(black).max() < 0.01 < 0.3 < edited["simsiam"](black).mean()
