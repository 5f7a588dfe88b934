"""What a release wrote must open in every later one. Never write these files anew.

A renamed layer fails here until `checkpoints.read` migrates the old form.
"""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, SCRIPTS, log, on_images, refusal, run, same_weights, snapshot, train

import data
import model
from model import Encoder

pytestmark = pytest.mark.filterwarnings("ignore:.* is unfinished")
STORED = ROOT / "tests/stored_runs"
RELEASES = ["0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0"]
FLAGS = "--limit 64 --image-size 8 --arch mlp --width 2 --depth 1 --batch-size 32 --epochs 2"


@pytest.mark.parametrize("script", ["train_ssl", "train_sup", "train_noisy", "train_uda"])
def test_an_interrupted_run_of_format_1_is_probed_and_continued(script):
    shutil.copytree(STORED / "0.1.0" / script, "out")
    assert model.load("out")(torch.rand(3, 3, 8, 8)).shape == (3, 2)
    (first,) = torch.load("out/checkpoint.pt", weights_only=True)["log"]
    probed = run("probe", "--checkpoint", "out")
    assert "test accuracy" in probed.stdout
    assert all("mismatch" in line for line in probed.stderr.splitlines())  # it has barely learnt
    flags = [*FLAGS.split(), "--precision", "fp32", "--out", "out"]
    if script == "train_uda":  # its demo's defaults have changed
        flags += ["--view-scale", "1"]
        flags += refusal(script, *flags).partition("add ")[2].partition(". ")[0].split()
    assert "add --views simsiam --out out" in run(script, *flags, "--views", "dacl").stderr
    done = run(script, *flags)
    assert done.returncode == 0 and "another version of specl" in done.stderr
    assert log()[0] == first and len(log()) == 2


@pytest.mark.parametrize(
    ("arch", "digest"), [("small", "500417ed"), ("preact18", "5f244e36"), ("resnet50", "40723b36")]
)
def test_the_weights_keep_the_names_and_shapes_of_format_1(arch, digest):
    with torch.device("meta"):
        layout = [(key, *value.shape) for key, value in Encoder(arch).state_dict().items()]
    assert hashlib.sha256(repr(layout).encode()).hexdigest()[:8] == digest


def test_a_fast_run_of_0_2_0_gives_the_same_features_and_is_continued():
    shutil.copytree(STORED / "0.2.0/fast", "out")
    assert run("probe", "--checkpoint", "out", "--export", "f.npz").stderr == ""
    x = data.demo("demo", 8, 64).test.x[:16] / 255
    for features in np.load("f.npz")["x_test"][:16], model.load("out")(x):
        np.testing.assert_allclose(features, np.load("out/features.npy"), atol=1e-5)
    flags = "--recipe fast --limit 64 --image-size 8 --width 2 --batch-size 32 --epochs 2"
    done = run("train_ssl", *flags.split(), "--precision", "fp32", "--out", "out")
    assert "continuing" in done.stdout and "edited" not in done.stdout and len(log()) == 2


@pytest.mark.parametrize("name", ["interrupted", "finished"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_run_of_a_release_gives_the_same_features(release, name):
    shutil.copytree(STORED / release / name, "out")
    assert run("probe", "--checkpoint", "out", "--export", "f.npz").stderr == ""
    x = data.demo("demo", 8, 64).test.x[:16] / 255
    for features in np.load("f.npz")["x_test"][:16], model.load("out")(x):
        np.testing.assert_allclose(features, np.load("out/features.npy"), atol=1e-5)


@pytest.mark.parametrize("release", RELEASES)
def test_an_interrupted_run_of_a_release_is_continued(release):
    shutil.copytree(STORED / release / "interrupted", "out")
    (first,) = log()
    flags = [*FLAGS.split(), "--precision", "fp32", "--optimizer", "muon", "--out", "out"]
    assert "continuing" in run("train_noisy", *flags).stdout
    assert log()[0] == first and len(log()) == 2


@pytest.mark.parametrize("release", RELEASES)
def test_a_finished_run_of_a_release_prints_its_result_and_is_left_as_it_is(release):
    shutil.copytree(STORED / release / "finished", "out")
    before = snapshot("out")
    result = json.loads((STORED / release / "finished/result.json").read_text())
    done = run("train_sup", *FLAGS.split(), "--precision", "fp32", "--out", "out")
    assert "already finished" in done.stdout and f"linear {result['linear']:.2f}%" in done.stdout
    assert snapshot("out") == before


def test_a_tables_run_of_0_3_0_gives_the_same_features_and_is_continued():
    shutil.copytree(STORED / "0.3.0/table", "out")
    shutil.move("out/table.npz", ".")
    features = model.load("out")(np.load("table.npz")["x_train"][:16])
    np.testing.assert_allclose(features, np.load("out/features.npy"), atol=1e-5)
    assert "test accuracy" in run("probe", "--checkpoint", "out").stdout
    flags = "--dataset table.npz --width 4 --depth 1 --epochs 2 --batch-size 16 --precision fp32"
    line = refusal("train_sup", *flags.split(), "--out", "out")  # a table's defaults have changed
    advised = line.partition("add ")[2].partition(". ")[0]
    assert "continuing" in run("train_sup", *flags.split(), *advised.split()).stdout
    assert len(log()) == 2


def test_a_run_of_0_5_0_that_began_from_another_is_continued_with_what_it_inherited():
    shutil.copytree(STORED / "0.5.0/tuned", "out")
    flags = "--limit 64 --batch-size 32 --epochs 2 --precision fp32 --init finished --out out"
    assert "continuing" in run("train_ssl", *flags.split()).stdout and len(log()) == 2


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_copy_of_a_script_of_0_6_0_trains_the_same_weights_as_todays(script):
    command = ["git", "-C", ROOT, "show", f"a62545a:{script}.py"]
    if (
        not shutil.which("git")
        or (shown := subprocess.run(command, capture_output=True)).returncode
    ):
        pytest.skip("needs the repository's history")
    Path("mine.py").write_bytes(shown.stdout)
    copy = train(Path("mine").resolve(), *on_images(script), out="copy")
    assert copy.keys() == train(script, *on_images(script)).keys() and same_weights("copy", "out")
