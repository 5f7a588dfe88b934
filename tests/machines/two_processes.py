"""What test_distributed.py runs under torchrun. One launch serves many checks."""

import os
import sys
from argparse import Namespace
from pathlib import Path

import torch
import torch.distributed as dist

sys.path[:0] = map(str, Path(__file__).parents[1:3])  # tests/ and the project

from helpers import interrupted_after  # noqa: E402

from plumbing import batches, devices, errors  # noqa: E402
from specl import spectral_loss  # noqa: E402


def gradient():
    """The gradient of a model without BatchNorm, from this process's share of one batch."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3)
    model = torch.nn.Sequential(*layers).double()
    args = Namespace(precision="fp32", compile=False)
    encode, _ = devices.accelerate(model, torch.device("cpu"), args)
    batch = *torch.randn(2, 8, 5).double(), torch.arange(8) % 3
    view1, view2, labels = (part.chunk(devices.processes())[devices.rank()] for part in batch)
    z1, z2 = devices.gather(encode(view1)), devices.gather(encode(view2))
    spectral_loss(z1, z2, devices.gather(labels), tau=0.5).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def main_of(script, *flags):
    sys.modules.pop(script, None)
    __import__(script).main(list(flags))


def everything(commands):
    devices.start(Namespace(device="cpu"))
    torch.save(gradient(), f"gradient{devices.rank()}.pt")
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

    if devices.rank() == 1 and how == "dies":
        batches.batches = fail
    elif devices.rank() == 1:
        data.load = fail
    main_of("train_ssl", *flags)


if __name__ == "__main__":
    if sys.argv[1] == "everything":
        errors.launch(lambda: everything(sys.argv[2:]))
    else:
        errors.launch(lambda: second_process_fails(sys.argv[1], sys.argv[2:]))
