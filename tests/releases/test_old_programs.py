"""Programs written against 0.1.0 keep working. Never edit the files in release_0_1_0/."""

import importlib
import inspect
import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, interrupted_after, on_images, run, same_weights, train

import data
from plumbing import flags

COPY = "tests/release_0_1_0/train_ssl"
SIGNATURES = json.loads((ROOT / "tests/release_0_1_0/signatures.json").read_bytes())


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


@pytest.mark.parametrize("module", SIGNATURES)
def test_every_released_function_and_class_takes_the_same_arguments(module):
    for name, released in SIGNATURES[module].items():
        now = inspect.signature(getattr(importlib.import_module(module), name)).parameters
        assert list(now)[: len(released)] == released, name
        assert all(now[new].default is not now[new].empty for new in list(now)[len(released) :])


def test_the_released_parser_keeps_its_defaults_which_are_the_recipes():
    args = flags.shared("").parse_args([])
    released = dict(lr=0.1, weight_decay=5e-4, warmup=0.1, clip=1.0, width=256, depth=12)
    assert released.items() <= vars(args).items()
    assert released.items() <= data.recipe("cifar10").items()
