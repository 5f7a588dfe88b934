"""The scripts on a GPU, where there is one. All other tests hide it."""

import json
import os
from pathlib import Path

import pytest
import torch
from helpers import SCRIPTS, finish, log, start, wait_for, weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ENV = {**os.environ, "OMP_NUM_THREADS": "1"}


def launch(script, *flags, out, processes=1):
    return start(script, *flags, "--epochs", 2, "--out", out, processes=processes, env=ENV)


def assert_they_learn_alike(**jobs):
    for done in [finish(job) for job in jobs.values()]:
        assert done.returncode == 0 and "| cuda" in done.stdout, done.stderr
    results = [json.loads(Path(out, "result.json").read_text()) for out in jobs]
    # After two epochs, the accuracy on a target depends too much on the random views.
    scores = [result.get("linear") or min(result["sources"].values()) for result in results]
    losses = [log(out)[1]["loss"] for out in jobs]
    assert all(log(out)[1]["loss"] < log(out)[0]["loss"] for out in jobs)
    assert max(losses) == pytest.approx(min(losses), rel=0.05) and max(scores) < min(scores) + 10


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_learns_alike_with_and_without_compile(script):
    assert_they_learn_alike(
        eager=launch(script, out="eager"), compiled=launch(script, "--compile", out="compiled")
    )


def test_every_precision_learns_alike():
    names = "fp32", "bf16", "fp16"
    assert_they_learn_alike(**{p: launch("train_ssl", "--precision", p, out=p) for p in names})


def test_a_process_group_learns_as_a_lone_process_does():
    assert_they_learn_alike(
        alone=launch("train_sup", out="alone"),
        nccl=launch("tests/machines/one_gpu", "nccl", "train_sup", out="nccl"),
        compiled=launch("tests/machines/one_gpu", "nccl", "train_sup", "--compile", out="compiled"),
        two=launch("tests/machines/one_gpu", "gloo", "train_sup", out="two", processes=2),
    )


def test_a_killed_run_continues_and_its_checkpoint_opens_on_either_device():
    flags = ["--limit", 1024, "--epochs", 40, "--out", "out"]
    first = start("train_ssl", *flags, env=ENV)
    wait_for("out/checkpoint.pt", first)
    first.kill()
    finish(first)
    done = finish(start("train_ssl", *flags, env=ENV))
    assert done.returncode == 0 and "continuing" in done.stdout, done.stderr
    assert all(weight.is_cpu for weight in weights().values())
    expected = json.loads(Path("out/result.json").read_text())["knn"]
    on_gpu = start("probe", "--checkpoint", "out", "--export", "features.npz", env=ENV)
    for probed in map(finish, [on_gpu, start("probe", "--checkpoint", "out")]):
        assert probed.returncode == 0, probed.stderr
        knn = float(probed.stdout.split("kNN ")[1].split("%")[0])
        assert knn == pytest.approx(expected, abs=0.5)
