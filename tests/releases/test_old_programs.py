"""Programs written against a release keep working. Never edit the files in tests/release_*/."""

import importlib
import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, interrupted_after, on_images, run, same_weights, train

import data
from plumbing import flags

COPY = "tests/release_0_1_0/train_ssl"
RELEASES = ["0_1_0", "0_2_0"]


def frozen(release, kind):
    """Each module of a release, with its names and what was recorded for each."""
    modules = json.loads((ROOT / f"tests/release_{release}/{kind}.json").read_bytes())
    for module, names in modules.items():
        for name, recorded in names.items():
            yield name, recorded, getattr(importlib.import_module(module), name)


def with_flag(release, line):
    """A copy of the release's train_ssl.py, with a line added to its flags."""
    text = (ROOT / f"tests/release_{release}/train_ssl.py").read_text()
    last = "    args = parser.parse_args(argv)"
    Path("mine.py").write_text(text.replace(last, f"    import pathlib; {line}\n{last}"))
    return Path("mine").resolve()


@pytest.mark.parametrize(
    "more", [[], ["--precision", "bf16"], ["--views", "simsiam+dacl", "--loss", "infonce"]]
)
def test_a_copy_of_the_released_script_learns_todays_weights(more):
    flags = [*on_images("train_ssl"), *more]
    old, new = train(COPY, *flags, out="old"), train("train_ssl", *flags, out="new")
    assert same_weights("old", "new") and old["linear"] == new["linear"]
    assert "already finished" in run(COPY, *flags, "--out", "old").stdout


def test_a_flag_that_a_student_adds_does_not_stop_the_runs_begun_without_it():
    flags = [*on_images("train_ssl"), "--out", "out"]
    shutil.copy(ROOT / f"{COPY}.py", script := Path("mine.py").resolve())
    with interrupted_after(1):
        run(script.with_suffix(""), *flags)
    last = "    args = parser.parse_args(argv)"
    script.write_text(script.read_text().replace(last, f'    add("--gamma", 2, "")\n{last}'))
    assert "--gamma 2 (now 3)" in run(script.with_suffix(""), *flags, "--gamma", 3).stderr
    assert "continuing" in run(script.with_suffix(""), *flags).stdout


@pytest.mark.parametrize("script", ["train_ssl", "train_uda"])
@pytest.mark.parametrize("more", [[], ["--recipe", "fast", "--arch", "pooled", "--width", 8]])
def test_a_copy_of_a_script_of_0_2_0_learns_todays_weights(script, more):
    flags = [*on_images(script), *more]
    train(f"tests/release_0_2_0/{script}", *flags, out="old")
    train(script, *flags, out="new")
    assert same_weights("old", "new")


@pytest.mark.parametrize(
    ("release", "name"),
    [
        *(("0_1_0", name) for name in ["checkpoint", "domains", *flags.NEW_IN_0_2_0]),
        *(("0_2_0", name) for name in ["checkpoint", "domains", "noise", "source", "predict"]),
    ],
)
def test_a_students_flag_may_have_any_name_that_their_script_did_not_define(release, name):
    np.savez("t.npz", x_train=np.random.default_rng(0).random((20, 3)), y_train=np.arange(20) % 2)
    flag = f"--{name.replace('_', '-')}"
    script = with_flag(release, f'add("{flag}", 1, "", type=int)')
    command = ["--dataset", "t.npz", "--depth", 1, "--epochs", 1, "--out", "out"]
    assert "no effect" not in run(script, *command, flag, 3).stderr
    assert "already finished" in run(script, *command, flag, 3).stdout
    assert f"{flag} 3 (now 4)" in run(script, *command, flag, 4).stderr
    probed = run("probe", "--checkpoint", "out")
    assert "test accuracy: linear" in probed.stdout and probed.stderr == ""


@pytest.mark.parametrize("release", RELEASES)
def test_a_students_flag_may_be_a_path(release):
    script = with_flag(release, 'add("--notes", pathlib.Path("n"), "", type=pathlib.Path)')
    command = [*on_images("train_ssl"), "--epochs", 1, "--notes", "../a/n"]
    assert run(script, *command).returncode == 0
    (out,) = Path("runs").iterdir()
    assert json.loads((out / "result.json").read_text())["args"]["notes"] == str(Path("../a/n"))
    assert "already finished" in run(script, *command).stdout
    assert "--notes" in run(script, *command, "--notes", "b/n", "--out", out).stderr


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_function_and_class_takes_the_same_arguments(release):
    for name, released, function in frozen(release, "signatures"):
        now = inspect.signature(function).parameters
        assert list(now)[: len(released)] == released, name
        assert all(now[new].default is not now[new].empty for new in list(now)[len(released) :])


def includes(now, released):
    """A table or a list may have grown, but it keeps what it had."""
    if isinstance(released, dict):
        return all(includes(now[key], value) for key, value in released.items())
    return set(released) <= set(now) if isinstance(released, list) else now == released


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_constant_keeps_its_value(release):
    for name, released, now in frozen(release, "constants"):
        assert released is None or includes(now, released), name  # None: not a plain value


def test_the_released_parser_keeps_its_defaults_which_are_the_recipes():
    args = flags.shared("").parse_args([])
    released = dict(lr=0.1, weight_decay=5e-4, warmup=0.1, clip=1.0, width=256, depth=12)
    assert released.items() <= vars(args).items()
    assert released.items() <= data.recipe("cifar10").items()
