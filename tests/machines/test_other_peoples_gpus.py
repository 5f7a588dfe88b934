"""GPUs that we cannot use, that are full or that differ. All of them are mocks."""

import importlib
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, on_images, refusal, run
from packaging.requirements import Requirement
from torch.torch_version import TorchVersion

import plumbing
from plumbing import devices, display
from plumbing.run import Run

CUDA = torch.device("cuda")
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update."


def gpus_that_fail(monkeypatch, error):
    def ones(*size, device=None, real=torch.ones, **options):
        if str(device).startswith("cuda"):
            raise error
        return real(*size, device=device, **options)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "ones", ones)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (RuntimeError(OLD_DRIVER), "too old (found version 12040)"),
        (RuntimeError("CUDA error: no kernel image is available\nSearch for"), "no kernel image"),
    ],
)
def test_a_gpu_that_we_cannot_use_stops_the_run_until_the_cpu_is_asked_for(
    error, cause, monkeypatch
):
    gpus_that_fail(monkeypatch, error)
    line = refusal("train_ssl", "--dataset", "cifar10")
    assert cause in line and "--device cpu" in line and not list(Path().iterdir())
    assert devices.choose("cpu").type == "cpu"


def test_a_torch_without_cuda_stops_on_a_machine_with_a_gpu_that_is_not_hidden(monkeypatch):
    gpus_that_fail(monkeypatch, AssertionError("Torch not compiled with CUDA enabled"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(devices.shutil, "which", lambda name: name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "not compiled with CUDA" in refusal("train_ssl")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose("auto").type == "cpu"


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
    args = SimpleNamespace(epochs=10**9, recipe="paper")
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
