"""Kills, full disks, damaged checkpoints, and runs that meet."""

import errno
import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import (
    TINY,
    Trap,
    finish,
    interrupted_after,
    on_images,
    posix,
    refusal,
    run,
    same_weights,
    save_images,
    snapshot,
    start,
    took_a_step,
    train,
    wait_for,
)


@posix
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT"])
def test_a_live_run_keeps_its_folder_and_a_killed_one_continues_bit_for_bit(name):
    stop = getattr(signal, name)
    flags = [*on_images("train_ssl"), *TINY, "--epochs", 12]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    process = start("train_ssl", *flags, "--out", "out")
    wait_for("out/checkpoint.pt", process)
    process.send_signal(signal.SIGSTOP)
    try:
        assert "another run is alive" in refusal("train_ssl", *flags, "--out", "out")
    finally:
        process.send_signal(stop)
        process.send_signal(signal.SIGCONT)
    stopped = finish(process)
    assert stopped.returncode != 0 and "Traceback" not in stopped.stderr
    assert ("same command continues" in stopped.stderr) == (stop == signal.SIGINT)

    Path("out/.checkpoint.pt.partial").write_bytes(b"what a kill during a write leaves")
    assert "continuing" in run("train_ssl", *flags, "--out", "out").stdout
    train("train_ssl", *flags, out="whole")
    assert same_weights("out", "whole") and not list(Path("out").glob(".*.partial"))
    assert took_a_step()


def test_a_full_disk_leaves_the_previous_checkpoint(monkeypatch):
    flags = on_images("train_ssl")
    with interrupted_after(1):
        run("train_ssl", *flags, "--out", "out")
    before = Path("out/checkpoint.pt").read_bytes()

    def fsync(file):
        if os.fstat(file).st_size > len(before) / 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        done = run("train_ssl", *flags, "--out", "out")
    assert "cannot write out/checkpoint.pt: No space" in done.stderr
    assert Path("out/checkpoint.pt").read_bytes() == before
    assert "continuing" in run("train_ssl", *flags, "--out", "out").stdout


def test_a_finished_run_repeats_its_result_and_refuses_other_flags_or_data():
    flags = [*on_images("train_ssl"), "--out", "out"]
    first, before = run("train_ssl", *flags), snapshot("out")
    again = run("train_ssl", *flags)
    assert again.returncode == 0 and again.stdout.splitlines()[-2] in first.stdout
    line = refusal("train_ssl", *flags, "--tau", 0.1, "--weight-decay", 0)
    assert "--tau 0.5" in line and "--weight-decay" in line
    assert "train_ssl.py" in refusal("train_sup", *flags)
    save_images("a.npz", seed=5)
    assert "data has changed" in refusal("train_ssl", *flags)
    assert snapshot("out") == before


def test_a_run_continues_and_is_probed_on_data_that_has_moved():
    flags = [*on_images("train_noisy"), "--out", "out"]
    with interrupted_after(1):
        run("train_noisy", *flags)
    Path("moved").mkdir()
    moved = ["--dataset", Path("a.npz").rename("moved/a.npz")]
    assert "noisy labels" in run("probe", "--checkpoint", "out", *moved).stdout
    assert "continuing" in run("train_noisy", *flags, *moved).stdout


def test_a_run_with_a_flag_of_a_newer_version_is_not_continued_without_it():
    flags = [*on_images("train_ssl"), "--out", "out"]
    with interrupted_after(1):
        run("train_ssl", *flags)
    checkpoint = torch.load("out/checkpoint.pt")
    checkpoint["args"]["momentum"] = 0.5
    torch.save(checkpoint, "out/checkpoint.pt")
    assert "newer specl" in refusal("train_ssl", *flags)


def test_a_result_whose_checkpoint_was_deleted_is_not_overwritten():
    train("train_ssl", *on_images("train_ssl"))
    Path("out/checkpoint.pt").unlink()
    assert "result.json" in refusal("train_ssl", *on_images("train_ssl"), "--out", "out")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (flip_a_bit, "damaged"),
        (lambda path: torch.save({"state_dict": {}}, path), "not a checkpoint of specl"),
        (lambda path: torch.save(torch.ones(3), path), "not a checkpoint of specl"),
        (lambda path: torch.save(torch.load(path) | {"args": {}}, path), "not a checkpoint"),
        (lambda path: torch.save(torch.load(path) | {"format": 2}, path), "format 2"),
        (lambda path: torch.save({"format": 1, "args": Trap()}, path), "pickled"),
    ],
)
def test_a_bad_checkpoint_gets_one_line_and_is_left_alone(spoil, words):
    flags = [*on_images("train_ssl"), "--epochs", 0]
    train("train_ssl", *flags)
    spoil(Path("out/checkpoint.pt"))
    before = snapshot("out")
    assert words in refusal("train_ssl", *flags, "--out", "out")
    assert words in refusal("probe", "--checkpoint", "out")
    assert snapshot("out") == before and not Path("unpickled").exists()


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_too_little_memory_on_any_device_gets_one_line(error, monkeypatch):
    monkeypatch.setattr("specl.spectral_loss", mock.Mock(side_effect=error))
    line = refusal("train_ssl", *on_images("train_ssl"))
    assert "--batch-size" in line and "--lr" in line
