"""Self-supervised training with the zero-mean spectral loss (Tables 1, 4, 5, 8, 9, 12).

    python train_ssl.py                                 # the demo: minutes on a laptop
    torchrun train_ssl.py --dataset cifar10 --tau 0.5   # the paper's scale, for a GPU
    python train_ssl.py --dataset photos/ --recipe fast # our recipe, for a laptop
    python train_ssl.py --dataset table.npz             # a table, with DACL's mixup views

The learning rate, batch size and epochs are in RECIPES in data.py, the networks' sizes in model.py,
and the views' ranges in augment.py. The same command continues an interrupted run. After an edit
to the code, give --overwrite once, to begin again.
"""

import math
from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD

import augment
import data
import probe
from model import ARCHS, Encoder, Muon, cosine
from plumbing import devices, flags, runs
from plumbing.batches import batches, fit_batch_size
from plumbing.devices import gather
from plumbing.errors import is_main, launch
from plumbing.flags import NOT_NEGATIVE, POSITIVE
from specl import diagnostics, infonce_loss, spectral_loss


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = data.training_flags(__doc__, ARCHS, [*augment.VIEWS, "simsiam+dacl"])
    add = parser.add
    add("--loss", "spectral", "Table 7's or Eq. A.1's, with --tau", choices=["spectral", "infonce"])
    add("--tau", 0.5, "the zero-mean term: 0.1 to 1 in the paper; 0 is none", type=NOT_NEGATIVE)
    add("--mu", 10.0, "the weight of the spectral loss's negative term (B.2)", type=POSITIVE)
    add("--temperature", 0.5, "divides InfoNCE's cosines", type=POSITIVE)
    args = parser.parse_args(argv)

    args.dataset = data.locate(args.dataset)
    recipe = data.recipe(args.dataset, fast=args.recipe == "fast")
    if args.views == "simsiam+dacl":
        recipe["alpha"] = 0.7  # DACL's best beside image views
    return flags.resolve("train_ssl", parser, args, recipe)


def criterion(z1: Tensor, z2: Tensor, args: Namespace) -> Tensor:
    """z1 and z2 are N x d, not normalised, and in bf16 or fp16 under mixed precision.

    For a loss of your own, add a branch here and its name to the choices of --loss above.
    """
    if args.loss == "spectral":
        return spectral_loss(z1, z2, tau=args.tau, mu=args.mu)  # Table 7
    if args.loss == "infonce":
        return infonce_loss(z1, z2, tau=args.tau, temperature=args.temperature)  # Eq. A.1
    raise NotImplementedError(f"criterion has no branch for --loss {args.loss}")


def main(argv: list[str] | None = None) -> dict[str, Any]:
    args = parse_args(argv)
    device = devices.choose(args.device)
    # `torchrun --nproc-per-node 2` starts this script twice, once for each of two GPUs.
    if devices.processes() > 1 and not dist.is_initialized():
        backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        dist.init_process_group(backend, timeout=devices.PATIENCE, device_id=gpu)

    dataset = data.load(args.dataset, args)
    train = data.all_samples(dataset).to(device)  # with a label or without
    args.batch_size = fit_batch_size(train, args)  # of all processes together
    steps = args.epochs * (len(train) // args.batch_size)
    views = augment.choose(
        args.views, args.flip, args.alpha, args.rho, args.sigma, args.view_scale, args.blur
    )

    torch.manual_seed(args.seed)
    model = Encoder(args.arch, dataset.shape, args.width, args.depth, args.output_bn)
    if args.init and not flags.begun(args):
        probe.initialise(model, args, dataset.classes)
    model.to(device, memory_format=devices.layout(device))  # type: ignore[call-overload]
    network: Any = model  # the same weights, wrapped for training
    if dist.is_initialized():
        if device.type == "cuda":  # BatchNorm over all GPUs' samples; the CPU has no such layer
            network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
        network = DistributedDataParallel(network)  # averages the processes' gradients
        # Copying BatchNorm's buffers between two views would spoil the first one's backward pass.
        network.broadcast_buffers = network.forward_sync_buffers = False  # old and new name
    if args.compile:
        network, views = torch.compile(network), [torch.compile(view) for view in views]
    dtype = devices.DTYPES[devices.precision(args.precision, device)]
    mixed = dtype != torch.float32  # without autocast's cache, the views' gradients add in float32
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    optimizer = (
        SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=args.weight_decay)  # B.2
        if args.optimizer == "sgd"
        else Muon(model.parameters(), args.lr, dtype)
    )
    schedule = cosine(optimizer, steps, args.warmup)  # the warm-up is ours, not the paper's

    run = runs.start(
        args, dataset, views, model, optimizer, schedule, scaler, leave=False, train=train
    )
    if run.result:  # it was finished before; an interrupted run continues at run.epoch
        return run.result
    with run:
        for epoch in range(run.epoch, args.epochs):
            for x, _ in batches(train, epoch, args):  # this process's share of a batch
                loss = x.new_zeros(())
                for view in views:  # one, but two for simsiam+dacl
                    view1, view2 = view(x), view(x)  # a positive pair
                    with torch.autocast(device.type, dtype, enabled=mixed, cache_enabled=False):
                        z1, z2 = network(view1), network(view2)
                    # Every other sample of the batch is a negative, so each process needs all rows.
                    # Gradients flow back through gather, and end up as one process's would.
                    z1, z2 = gather(z1), gather(z2)
                    loss = loss + criterion(z1, z2, args)

                optimizer.zero_grad()
                scaler.scale(loss).backward()  # keeps fp16's gradients from rounding to 0
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), args.clip or math.inf)  # ours too
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
                runs.record(run, loss, **diagnostics(z1, z2))
            runs.end_epoch(run)

        if not is_main():  # the first process alone evaluates
            return {}
        probe.draw_neighbours(model, train, run.out / "neighbours.png")
        return runs.finish(run, probe.evaluate(model, dataset))


if __name__ == "__main__":
    launch(main)
