"""GPUs that we cannot use, that are full or that differ. All of them are mocks."""

import importlib
import os
import shutil
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, on_images, posix, refusal, run
from packaging.requirements import Requirement
from torch.torch_version import TorchVersion

import data
import plumbing
from plumbing import devices, display
from plumbing.errors import Mistake
from plumbing.run import Run

CUDA = torch.device("cuda")
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update."


def gpus_that_fail(monkeypatch, error):
    def ones(*size, device=None, real=torch.ones, **options):
        if error and str(device).startswith("cuda"):
            raise error
        return real(*size, **options)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "ones", ones)


MACHINES = {  # the GPUs that torch counts, what an operation raises, and what nvidia-smi does
    "no GPU": (0, None, None),
    "a good GPU": (2, None, "exit 0"),
    "a good GPU, in a container": (2, None, None),
    "an old chip": (2, RuntimeError("CUDA error: no kernel image is available\nSearch"), "exit 0"),
    "an old driver": (2, RuntimeError(OLD_DRIVER), None),
    "a broken driver": (0, RuntimeError("Error 804: forward compatibility"), "exit 18"),
    "a driver that hangs": (0, RuntimeError("No CUDA GPUs are available"), "sleep 600"),
    "a torch without CUDA": (0, AssertionError("Torch not compiled with CUDA enabled"), "exit 0"),
}
RUNS = {  # a command, and what it does without a GPU, beside a good one, and beside any other
    "train_ssl": "cpu cuda warns",
    "train_uda --recipe paper": "cpu cuda warns",
    "train_sup --dataset cifar10 --recipe photos": "cpu cuda warns",
    "train_noisy --dataset table.npz": "cpu cuda warns",
    "train_sup --dataset cifar10 --init published.pth": "cpu cuda warns",
    "train_ssl --dataset cifar10": "cpu cuda stops",
    "train_sup --dataset .": "cpu cuda stops",
    "train_noisy --dataset cifar10": "cpu cuda stops",
    "train_uda --dataset digits": "cpu cuda stops",
    "train_ssl --dataset cifar10 --device cpu": "cpu cpu cpu",
    "train_ssl --device cuda": "stops cuda stops",
    "train_ssl --seed 2 (two processes)": "cpu cuda stops",
}


def pretend(machine, monkeypatch):
    count, error, script = MACHINES[machine]
    gpus_that_fail(monkeypatch, error)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: None)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(devices, "shutil", shutil)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", os.getcwd())
    if script:
        Path("nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        Path("nvidia-smi").chmod(0o755)


@posix
@pytest.mark.parametrize("command", RUNS)
@pytest.mark.parametrize("machine", MACHINES)
def test_only_a_run_that_needs_a_gpu_stops_beside_one_that_we_cannot_use(
    machine, command, monkeypatch, capsys
):
    pretend(machine, monkeypatch)
    np.savez("table.npz", x_train=np.eye(3))
    torch.save({"conv1.weight": torch.ones(1)}, "published.pth")
    if "two processes" in command:
        for name, value in dict(RANK=0, WORLD_SIZE=2, MASTER_ADDR="-", MASTER_PORT=1).items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(dist, "init_process_group", mock.Mock())
    chosen, choose = [], devices.choose
    monkeypatch.setattr(devices, "choose", lambda name: chosen.append(choose(name)) or chosen[0])
    monkeypatch.setattr(data, "load", mock.Mock(side_effect=StopIteration))

    script, *flags = command.partition(" (")[0].split()
    with pytest.raises((StopIteration, Mistake)) as stop:
        importlib.import_module(script).main(flags)
    warnings = capsys.readouterr().err.splitlines()
    outcome = "stops" if stop.type is Mistake else "warns" if warnings else chosen[0].type

    error = MACHINES[machine][1]
    assert outcome == RUNS[command].split()[2 if error else int(machine != "no GPU")]
    if outcome == "warns":
        assert chosen[0].type == "cpu" and len(warnings) == 1 and str(error)[:25] in warnings[0]
    if outcome == "stops":
        assert "--device cpu" in str(stop.value) and str(error or "")[:25] in str(stop.value)


@posix
def test_a_gpu_that_the_user_has_hidden_is_no_gpu(monkeypatch, capsys):
    pretend("a broken driver", monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose("auto").type == "cpu" and not capsys.readouterr().err


def test_a_later_rank_whose_gpu_fails_stops_too(monkeypatch):
    gpus_that_fail(monkeypatch, RuntimeError("CUDA error: no kernel image is available"))
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    for name, value in dict(
        RANK=1, LOCAL_RANK=1, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=1
    ).items():
        monkeypatch.setenv(name, str(value))
    assert "GPU 1" in refusal("train_ssl")


def test_a_gpu_that_another_job_has_filled_is_out_of_memory(monkeypatch):
    gpus_that_fail(monkeypatch, torch.AcceleratorError("CUDA error: out of memory"))
    assert refusal("train_ssl").startswith("error: out of memory")


@pytest.mark.parametrize(("other", "agreed"), [(1.0, "bf16"), (0.0, "fp16")])
def test_bf16_is_taken_only_if_every_gpu_has_it(other, agreed, monkeypatch):
    tensor = torch.tensor
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    monkeypatch.setattr(torch, "tensor", lambda values, device: tensor(values))
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(devices, "gather", lambda mine: torch.cat([mine, tensor([other])]))
    assert devices.precision("auto", CUDA) == agreed


def test_only_the_samples_that_are_drawn_are_copied_to_the_cpu(monkeypatch):
    copied, cpu = [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: copied.append(x) or cpu(x))
    run("train_ssl", *on_images("train_ssl"), "--epochs", 0)
    assert [len(x) for x in copied if x.dtype == torch.uint8] == [8]


def test_a_gpu_evaluates_in_large_batches():
    assert devices.evaluation_batch(CUDA, (3, 32, 32)) >= 512
    assert devices.evaluation_batch(CUDA, (3, 64, 64)) >= 128


def test_a_long_run_on_a_gpu_is_told_its_time_alone():
    args = SimpleNamespace(epochs=10**9, recipe="paper", init=None)
    slow = mock.Mock(args=args, device=CUDA, epoch=0, steps=9, step=3, step_looked=2, looked=0)
    slow.sums, slow.norms = {"loss": torch.ones(())}, torch.ones(())
    Run.show_progress(slow)
    display.live("")
    text = slow.warn_once.call_args.args[1]
    assert "will take" in text and "laptop" not in text


def test_the_torch_of_nvidias_containers_is_accepted(monkeypatch):
    versions = {"torch": "2.10.0a0+b558c986e8.nv25.11", "torchvision": "0.25.0a0+7a13ad0f"}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = {need.name: need.specifier for need in map(Requirement, project["dependencies"])}
    assert all(needs[name].contains(versions[name], prereleases=True) for name in versions)
    monkeypatch.setattr(torch, "__version__", TorchVersion(versions["torch"]))
    importlib.reload(plumbing)  # which exits if torch is too old
