"""Unsupervised domain adaptation by contrastive pre-training (Section 3.2, B.4; Tables 2, 10).

    python train_uda.py                                     # the demo's halves, one recoloured
    python train_uda.py --loss ce --source demo-original    # the source-only baseline
    torchrun train_uda.py --dataset digits --head linear    # the paper's scale, for a GPU

Pre-train on all domains without labels; then fit a head on one, and test it on the others.
The learning rate, batch size and epochs are in RECIPES in data.py, the networks' sizes in model.py,
and the views' ranges in augment.py. The same command continues an interrupted run. After an edit
to the code, give --overwrite once, to begin again.
"""

import math
from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD

import augment
import data
import probe
from model import ARCHS, Encoder, Muon, cosine
from plumbing import devices, flags, runs
from plumbing.batches import batches, fit_batch_size
from plumbing.dataset import union
from plumbing.devices import gather
from plumbing.errors import Mistake, is_main, launch
from plumbing.flags import NOT_NEGATIVE, POSITIVE
from specl import diagnostics, infonce_loss, spectral_loss


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = data.training_flags(__doc__, ARCHS, augment.VIEWS)
    add = parser.add
    add(
        "--loss",
        "spectral",
        "Table 7's, Eq. A.1's, or cross-entropy on --source alone (Table 10's ERM)",
        choices=["spectral", "infonce", "ce"],
    )
    add("--tau", 0.5, "the zero-mean term: 0.1 to 1 in the paper; 0 is none", type=NOT_NEGATIVE)
    add("--mu", 10.0, "the weight of the spectral loss's negative term (B.2)", type=POSITIVE)
    add("--temperature", 0.5, "divides InfoNCE's cosines", type=POSITIVE)
    add(
        "--domains",
        None,
        "two or more data sets (default: those of --dataset, here only demo, digits or domainnet)",
        nargs="+",
    )
    add("--source", None, "the domain whose labels are used (default: each in turn)")
    add(
        "--head",
        "ridge",
        f"Eq. 3.4 with eta = {probe.ETA}, or a softmax head on B.4's schedule;"
        " probe.py --head fits the other one without training again",
        choices=["ridge", "linear"],
    )
    args = parser.parse_args(argv)

    if args.domains and args.dataset != parser.get_default("dataset"):
        raise Mistake("give either --dataset or --domains, not both")
    args.domains, args.source = data.locate_domains(args.domains or [args.dataset], args.source)
    args.dataset = args.domains[0]
    if args.loss == "ce" and not args.source:
        raise Mistake(f"--loss ce needs a --source: {', '.join(data.domain_names(args.domains))}")
    recipe = data.recipe(*args.domains, fast=args.recipe == "fast")
    return flags.resolve("train_uda", parser, args, recipe)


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

    domains = data.load_domains(args)
    probe.transfer_pairs(domains, args.source)  # if no source has labels, say so now
    baseline = args.loss == "ce"  # a classifier, which never sees a target's image
    dataset = domains[args.source] if baseline else union(list(domains.values()))
    train = (data.labelled_samples(dataset) if baseline else data.all_samples(dataset)).to(device)
    args.batch_size = fit_batch_size(train, args)  # of all processes together
    steps = args.epochs * (len(train) // args.batch_size)
    (view,) = augment.choose(
        args.views, args.flip, args.alpha, args.rho, args.sigma, args.view_scale, args.blur
    )

    torch.manual_seed(args.seed)
    classes = len(dataset.classes) if baseline else None
    model = Encoder(args.arch, dataset.shape, args.width, args.depth, args.output_bn, classes)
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
        network, view = torch.compile(network), torch.compile(view)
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
        args, dataset, [view], model, optimizer, schedule, scaler, leave=False, train=train
    )
    if run.result:  # it was finished before; an interrupted run continues at run.epoch
        return run.result
    with run:
        for epoch in range(run.epoch, args.epochs):
            for x, rows in batches(train, epoch, args):  # this process's share of a batch
                view1, view2 = view(x), view(x)  # a positive pair
                with torch.autocast(device.type, dtype, enabled=mixed, cache_enabled=False):
                    z1, z2 = network(view1), network(view2)
                # Every other sample of the batch is a negative, so each process needs all rows.
                # Gradients flow back through gather, and end up as one process's would.
                z1, z2 = gather(z1), gather(z2)
                if baseline:
                    labels = gather(train.labels[rows])
                    loss = F.cross_entropy(torch.cat([z1, z2]).float(), labels.repeat(2))
                else:
                    loss = criterion(z1, z2, args)

                optimizer.zero_grad()
                scaler.scale(loss).backward()  # keeps fp16's gradients from rounding to 0
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), args.clip or math.inf)  # ours too
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
                runs.record(run, loss, **({} if baseline else diagnostics(z1, z2)))
            runs.end_epoch(run)

        if not is_main():  # the first process alone evaluates
            return {}
        probe.draw_neighbours(model, train, run.out / "neighbours.png")
        return runs.finish(run, probe.transfer(model, domains, args))


if __name__ == "__main__":
    launch(main)
