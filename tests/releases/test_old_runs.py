"""What a release wrote must open in every later one. Never write these files anew.

A renamed layer fails here until `checkpoints.read` migrates the old form.
"""

import hashlib
import shutil

import pytest
import torch
from helpers import ROOT, log, run

from model import Encoder

FLAGS = "--limit 64 --image-size 8 --arch mlp --width 2 --depth 1 --batch-size 32 --epochs 2"


@pytest.mark.parametrize("script", ["train_ssl", "train_sup", "train_noisy", "train_uda"])
def test_an_interrupted_run_of_format_1_is_probed_and_continued(script):
    shutil.copytree(ROOT / "tests/format1" / script, "out")
    (first,) = torch.load("out/checkpoint.pt", weights_only=True)["log"]
    probed = run("probe", "--checkpoint", "out")
    assert "test accuracy" in probed.stdout and probed.stderr == ""
    flags = [*FLAGS.split(), "--precision", "fp32", "--out", "out"]
    assert "--views simsiam (now dacl)" in run(script, *flags, "--views", "dacl").stderr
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
