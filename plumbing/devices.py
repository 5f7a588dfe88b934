"""The device, its precision, and the processes that torchrun starts."""

import ctypes
import math
import os
import platform
import shutil
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from plumbing.errors import Mistake, from_torchrun, is_out_of_memory, warn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# How long processes wait for one another. It is long, since one of them may be decoding or
# evaluating alone. If a process dies, torchrun ends the job without this wait.
PATIENCE = timedelta(hours=6)
MEND_GPU = "To use the GPU, install a driver and a torch that suit it (https://pytorch.org)"


def rank() -> int:
    return from_torchrun("RANK", 0)


def processes() -> int:
    return from_torchrun("WORLD_SIZE", 1)


def cores() -> int:
    """The CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def choose(name: str) -> torch.device:
    """The device behind --device. On CUDA, each process of a machine takes its own GPU.

    If we cannot use the machine's GPU, auto takes the CPU. A job of several processes stops.
    """
    launched = all(map(os.environ.get, ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]))
    if (rank(), processes()) != (0, 1) and not launched:
        raise Mistake("RANK or WORLD_SIZE is set, but not by torchrun: unset them, or use torchrun")
    present = {
        "cuda": has_gpu(),
        "mps": torch.backends.mps.is_available() and processes() == 1,
        "cpu": True,
    }
    kind = next(kind for kind in present if present[kind]) if name == "auto" else name
    if not present[kind]:
        raise Mistake(f"--device {kind}: {kind.upper()} is not available here; use --device cpu")
    if kind != "cuda":
        return torch.device(kind)
    if from_torchrun("LOCAL_WORLD_SIZE", 1) > (gpus := torch.cuda.device_count()) > 0:
        remedy = f"use --nproc-per-node {gpus}, or --device cpu"
        raise Mistake(f"there are more processes than GPUs: {remedy}")

    gpu = torch.device("cuda", from_torchrun("LOCAL_RANK", 0))
    if problem := try_gpu(gpu):
        if name == "cuda" or processes() > 1:
            raise Mistake(f"{problem}. {MEND_GPU}; on Kaggle, choose the T4. Or use --device cpu")
        warn(f"{problem}, so this runs on the CPU. {MEND_GPU}")
        return torch.device("cpu")
    torch.backends.cudnn.benchmark = True
    return gpu


def has_gpu() -> bool:
    """Whether this machine has a GPU that the user has not hidden, even one that we cannot use.

    We only look for nvidia-smi, and never start it: beside a broken driver, it can hang.
    """
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return torch.cuda.device_count() > 0 or (bool(shutil.which("nvidia-smi")) and not is_hidden)


def try_gpu(gpu: torch.device) -> str:
    """Try one operation on this GPU. Returns what went wrong, or ""."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's, which repeat the error at length
            torch.ones(1, device=gpu).add(1).item()
        torch.cuda.set_device(gpu)
    except (RuntimeError, AssertionError) as error:  # the second, from a torch without CUDA
        if is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0].split(". ")[0]
        return f"torch {torch.__version__} cannot use this machine's GPU {gpu.index} ({cause})"
    return ""


def precision(asked: str, device: torch.device) -> str:
    """auto takes bf16 only where the hardware has it: emulated, it is far slower than fp32."""
    if asked != "auto":
        return asked
    if device.type == "cuda":
        has_bf16, otherwise = torch.cuda.is_bf16_supported(including_emulation=False), "fp16"
    else:
        has_bf16, otherwise = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported(), "fp32"
    if dist.is_initialized():  # the processes exchange embeddings, so all need the same precision
        has_bf16 = bool(gather(torch.tensor([float(has_bf16)], device=device)).all())
    return "bf16" if has_bf16 else otherwise


def precision_for(model: nn.Module, args: Namespace) -> str:
    """The precision in which this model trains.

    On a CPU, a strided convolution of a 1 x 1 map gets a wrong gradient in bf16 (torch 2.14). So
    auto takes fp32 if the views are small enough to shrink to that.
    """
    device = next(model.parameters()).device
    chosen = precision(args.precision, device)
    if (args.precision, chosen, device.type) == ("auto", "bf16", "cpu"):
        side = max(round(args.view_scale * args.image_size), 2)
        return "fp32" if 1 in strided_inputs(model, side) else chosen
    return chosen


@torch.no_grad()
def strided_inputs(model: Any, side: int) -> list[int]:
    """For an image of this side, the sides of the maps that reach the strided convolutions."""
    sides: list[int] = []
    strided = [c for c in model.modules() if isinstance(c, nn.Conv2d) and c.stride != (1, 1)]
    hooks = [
        c.register_forward_pre_hook(lambda _, x: sides.append(x[0].shape[-1])) for c in strided
    ]
    if strided:
        with model.evaluating():
            model.backbone(torch.zeros(1, 3, side, side))
    for hook in hooks:
        hook.remove()
    return sides


def evaluation_batch(device: torch.device, shape: Sequence[int]) -> int:
    """How many samples to embed at once. A CPU wants them in its cache, and a GPU wants many."""
    values = 2**21 if device.type == "cuda" else 2**18
    return min(math.ceil(values / math.prod(shape)), 1024)


def layout(device: torch.device) -> torch.memory_format:
    """Channels-last is faster, but on MPS it spoils BatchNorm's gradient before torch 2.14.

    See https://github.com/pytorch/pytorch/issues/175189.
    """
    return torch.channels_last if device.type in ("cuda", "cpu") else torch.contiguous_format


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{name}, {torch.get_num_threads()} threads" if device.type == "cpu" else name


def keep_freed_memory() -> None:
    """Tell glibc to keep the memory of freed tensors, which speeds up training on the CPU.

    By default it returns each large tensor to the system, and must fetch it again at the next step.
    Now it keeps tensors under 64 MiB (32 with an older glibc), and up to 512 MiB of unused memory.
    """
    if platform.libc_ver()[0] == "glibc":
        trim, mmap = -1, -3  # malloc.h's numbers for the two thresholds
        for threshold, size in (trim, 2**29), (mmap, 2**25), (mmap, 2**26):
            ctypes.CDLL(None).mallopt(threshold, size)


class Gather(torch.autograd.Function):
    """all_gather, with a backward pass.

    Every process computes the loss of the whole batch. The backward pass sums their gradients for
    this process's rows, which gives the true gradient times the number of processes. DDP then
    divides by that number. So the weights get the gradient that a single process would compute.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        parts = [torch.empty_like(rows) for _ in range(processes())]
        dist.all_gather(parts, rows)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        gradient = gradient.contiguous().clone()
        dist.all_reduce(gradient)
        return gradient.chunk(processes())[rank()]


def gather(rows: Tensor) -> Tensor:
    """The rows of all processes, in the order of their ranks. Gradients flow back through it."""
    return Gather.apply(rows.contiguous()) if dist.is_initialized() else rows
