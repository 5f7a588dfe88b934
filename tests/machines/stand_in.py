"""A stand-in for a GPU, on which test_stand_in_device.py runs commands: `stand_in.py COMMAND...`.

Its tensors hold CPU tensors. It raises where CUDA or MPS would, and at a copy or a wait in a step.
It knows nothing of autocast, DDP or real kernels, and rests on a private interface of torch.
"""

import contextlib
import importlib
import sys
from pathlib import Path

import torch
from torch.utils import _pytree as tree
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).parents[2]))

from plumbing import dataset, devices, run  # noqa: E402

aten = torch.ops.aten
WAITS = {aten._local_scalar_dense, aten.nonzero, aten.bincount}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        self = cls._make_wrapper_subclass(
            cls,
            held.shape,
            held.stride(),
            held.storage_offset(),
            dtype=held.dtype,
            device="standin:0",
        )
        assert held.dtype != torch.float64, "MPS has no float64"
        self.held = held
        return self

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, *call):
        return Device.__torch_dispatch__(None, *call)


class Device(TorchDispatchMode):
    in_step = False
    interrupts = True  # each command is interrupted once, after its first epoch

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, kind = dict(kwargs or {}), op.overloadpacket
        if Remote not in types and kwargs.get("device") is None:  # all is on the CPU
            return op(*args, **kwargs)
        tensors = [t for t in tree.tree_leaves([args, kwargs]) if torch.is_tensor(t)]
        remote = {id(t.held): t for t in tensors if isinstance(t, Remote)}
        local = any(t.ndim > 0 and not isinstance(t, Remote) for t in tensors)
        arrives = bool(remote)
        if kind is aten.copy_:
            arrives = isinstance(args[0], Remote)
        elif kwargs.get("device") is not None:
            arrives, kwargs["device"] = kwargs["device"].type == "standin", torch.device("cpu")
        if local and remote:
            assert kind is aten.copy_ or (kind is aten.index and isinstance(args[0], Remote)), op
        crosses = (arrives and local) or (remote and (kind in WAITS or not arrives))
        assert not (crosses and Device.in_step), f"{op} copies or waits in a step"

        args, kwargs = tree.tree_map_only(Remote, lambda t: t.held, (args, kwargs))
        if kind is aten.convolution_overrideable:
            op = aten.convolution
        elif kind is aten.convolution_backward_overrideable:
            op, args = aten.convolution_backward, (*args[:3], None, *args[3:])
        result = op(*args, **kwargs)
        if not arrives:
            return result
        return tree.tree_map_only(
            torch.Tensor, lambda t: remote[id(t)] if id(t) in remote else Remote(t), result
        )


def watched_batches(train, size, seed, epoch, real=dataset.batches):
    if epoch == 1 and Device.interrupts:
        raise KeyboardInterrupt
    for batch in real(train, size, seed, epoch):
        Device.in_step = True
        yield batch


def record(*args, real=run.Run.record):
    Device.in_step = False  # the log may wait, about once a second
    real(*args)


if __name__ == "__main__":
    backend_registration._setup_privateuseone_for_python_backend("standin")
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.autocast = lambda *args, **kwargs: contextlib.nullcontext()
    devices.choose = lambda name: torch.device("standin:0")
    dataset.batches, run.Run.record = watched_batches, record
    with Device(), torch.autograd.set_multithreading_enabled(False):
        for script, *argv in map(str.split, sys.argv[1:]):
            main = importlib.import_module(script).main
            try:
                Device.interrupts = True
                main(argv)
            except KeyboardInterrupt:
                Device.interrupts = False
                main(argv)
