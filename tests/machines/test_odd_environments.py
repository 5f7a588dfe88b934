"""Other people's machines: old versions, odd settings, narrow encodings and notebooks."""

import signal
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from helpers import (
    ENV,
    QUICK,
    ROOT,
    finish,
    interrupted_after,
    on_images,
    posix,
    python,
    refusal,
    run,
    save_folder,
    start,
    wait_for,
)

from model import Centre
from plumbing import devices, display, files


@pytest.mark.parametrize(
    "old", ["sys.version_info = 3, 10", "torch.__version__ = Version('2.9.1')"]
)
def test_an_old_python_or_torch_gets_one_line(old, monkeypatch):
    monkeypatch.chdir(ROOT)
    program = "import runpy, sys, torch, torchvision, typing; del typing.Self"  # new in 3.11
    program += "; from torch.torch_version import TorchVersion as Version"
    program += f"; {old}; runpy.run_module('train_ssl', run_name='__main__')"
    done = finish(python("-c", program))
    (line,) = done.stderr.splitlines()
    assert line == "error: specl needs Python 3.11 or later, and torch 2.10 or later"


@pytest.mark.parametrize("stray", ["RANK", "WORLD_SIZE"])
@pytest.mark.parametrize("command", ["train_ssl", "probe --checkpoint out"])
def test_a_stray_variable_of_torchruns_is_named(stray, command, monkeypatch):
    monkeypatch.setenv(stray, "2")
    assert "unset them" in refusal(*command.split())


def test_ctrl_c_promises_only_what_holds():
    flags = [*on_images("train_ssl"), "--out", "out"]
    for epoch, more, promise in [
        (0, [], ""),
        (1, [], ": the same command continues the run after epoch 1"),
        (
            1,
            ["--overwrite"],
            ": the same command without --overwrite continues the run after epoch 1",
        ),
    ]:
        with interrupted_after(epoch):
            assert run("train_ssl", *flags, *more).stderr == f"\ninterrupted{promise}\n"


def test_a_narrow_encoding_stops_neither_a_run_nor_a_table():
    env = ENV | {"PYTHONIOENCODING": "cp1252"}
    folder = save_folder("写真", {"猫a": 10, "犬b": 10})
    training = start("train_ssl", "--dataset", folder, *QUICK, env=env)
    table = start("experiments/reproduce", 6, "--report", env=env)
    assert "test accuracy" in finish(training).stdout and "= 0.5 |" in finish(table).stdout


@posix
def test_ending_reproduce_ends_its_run():
    flags = ["--scale", "laptop", "--limit", 64, "--image-size", 8, "--epochs", 100_000]
    untrained = Path("runs/ssl-demo-epochs=0-image_size=8-limit=64")  # which then counts as done
    untrained.mkdir(parents=True)
    (untrained / "result.json").write_text("{}")
    process = start("experiments/reproduce", 8, *flags, "--tau", 0, "--seed", 0)
    folder = Path("runs/ssl-demo-epochs=100000-image_size=8-limit=64-tau=0.0")
    wait_for(folder / "views.png", process)
    process.send_signal(signal.SIGTERM)
    assert finish(process).returncode == 130
    with FileLock(folder / ".lock", timeout=30):  # which a living run would hold
        assert not (folder / "result.json").exists()


def test_only_cuda_and_the_cpu_get_channels_last():
    layouts = [devices.layout(torch.device(name)) for name in ("cuda", "cpu", "mps")]
    assert layouts == [torch.channels_last, torch.channels_last, torch.contiguous_format]
    images = torch.empty(2, 3, 4, 4, device="meta", memory_format=torch.channels_last)
    assert Centre()(images).is_contiguous() and not Centre()(torch.rand(2, 3, 4, 4)).is_contiguous()


def test_a_pipe_gets_a_line_of_progress_every_half_minute(monkeypatch, capsys):
    display.live("")
    for now in range(0, 100, 8):
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        display.live(f"at {now}")
    display.live("")
    assert capsys.readouterr().out == "at 32\nat 64\nat 96\n"


def test_an_empty_variable_of_torchruns_counts_as_not_set(monkeypatch):
    for name in "RANK", "WORLD_SIZE", "LOCAL_RANK":
        monkeypatch.setenv(name, "")
    assert "test accuracy" in run("train_ssl", *on_images("train_ssl"), "--epochs", 0).stdout


def test_a_lock_that_is_held_is_named_so_that_a_stale_one_can_be_deleted(monkeypatch, capsys):
    Path("out").mkdir()
    with FileLock("out/.lock"):
        assert ".lock" in refusal("train_ssl", *on_images("train_ssl"), "--out", "out")
    held = FileLock("data.lock")
    held.acquire()
    monkeypatch.setattr(files, "PATIENCE", 0)
    monkeypatch.setattr(files, "warn", lambda text: (print(text), held.release()))
    with files.locked(Path("data.lock")):
        assert "data.lock" in capsys.readouterr().out
