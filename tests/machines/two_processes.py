"""What test_several_processes.py runs under torchrun. One launch serves many checks."""

import os
import runpy
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

sys.path[:0] = map(str, Path(__file__).parents[1:3])  # tests/ and the project

from helpers import ROOT, SCRIPTS, interrupted_after  # noqa: E402

from model import Encoder  # noqa: E402
from plumbing import dataset, devices, errors  # noqa: E402


def network_without_batchnorm(*args, **kwargs):
    """On a CPU each process has its own BatchNorm statistics, which would change the gradient."""
    network = Encoder("mlp", [3, 8, 8], width=7, depth=1)
    network.backbone[2] = torch.nn.Identity()
    network.head = torch.nn.Sequential(torch.nn.Linear(7, 3))
    return network


def train_alike(script, flags, out):
    """Run a script so that its weights do not depend on the number of processes."""
    flags = [*flags, "--views", "gaussian", "--sigma", "0", "--clip", "0", "--lr", "0.01"]
    with mock.patch("model.Encoder", network_without_batchnorm):
        main_of(script, *flags, "--out", out)


def main_of(script, *flags):
    """Run a fresh copy of the script, which sees what a test has patched."""
    runpy.run_path(str(ROOT / f"{script}.py"))["main"](list(flags))


def everything(commands):
    for script in SCRIPTS:
        flags = next(command for command in commands if command.startswith(script)).split()[1:]
        train_alike(script, flags, out=f"two-{script}")
    for i, command in enumerate(commands):
        main_of(*command.split(), "--out", f"whole{i}")
        dist.barrier()
        try:
            with interrupted_after(1):
                main_of(*command.split(), "--out", f"resumed{i}")
        except KeyboardInterrupt:
            pass
        dist.barrier()
        main_of(*command.split(), "--out", f"resumed{i}")
        dist.barrier()


def second_process_fails(how, flags):
    import data

    def fail(*args):
        if how == "dies":
            os.kill(os.getpid(), 9)
        raise OSError("the second machine's disk is gone")

    errors.time = mock.Mock(sleep=lambda seconds: time.sleep(seconds / 5))  # before it reports
    if devices.rank() == 1 and how == "dies":
        dataset.batches = fail
    elif devices.rank() == 1:
        data.load = fail
    main_of("train_ssl", *flags)


if __name__ == "__main__":
    if sys.argv[1] == "everything":
        errors.launch(lambda: everything(sys.argv[2:]))
    else:
        errors.launch(lambda: second_process_fails(sys.argv[1], sys.argv[2:]))
