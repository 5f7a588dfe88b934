"""Learning from noisy labels with L_ssl + 0.5 L_sup (Appendix B.5; Tables 3, 11).

    python train_noisy.py --noise 0.6                                   # the demo
    python train_noisy.py --noise 0.6 --loss ce                         # a baseline
    python train_noisy.py --dataset mine/ --noise 0 --recipe fast       # labels that are wrong
    torchrun train_noisy.py --dataset cifar10 --noise 0.8 --tau 0.1     # for a GPU

Whatever is fitted, the final classifier too, sees only the noisy labels.
The learning rate, batch size and epochs are in RECIPES in data.py, the networks' sizes in model.py,
and the views' ranges in augment.py. The same command continues an interrupted run. After an edit
to the code, give --overwrite once, to begin again.
"""

import math
import statistics
from argparse import Namespace
from functools import partial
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
from plumbing.devices import gather
from plumbing.errors import Mistake, is_main, launch, one_line, say, some, warn
from plumbing.flags import FRACTION, NOT_NEGATIVE, POSITIVE
from specl import diagnostics, focal_loss, gce_loss, infonce_loss, spectral_loss


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = data.training_flags(__doc__, ARCHS, augment.VIEWS)
    add = parser.add
    add(
        "--loss",
        "spectral",
        "Table 7's, Eq. A.1's, or a baseline: cross-entropy, focal (gamma 2) or GCE (q 0.7)",
        choices=["spectral", "infonce", "ce", "focal", "gce"],
    )
    add("--tau", 0.5, "the zero-mean term: 0.1 to 1 in the paper; 0 is none", type=NOT_NEGATIVE)
    add("--mu", 10.0, "the weight of the spectral loss's negative term (B.2)", type=POSITIVE)
    add("--temperature", 0.5, "divides InfoNCE's cosines", type=POSITIVE)
    add("--noise", 0.4, "the share of training labels that we make wrong", type=FRACTION)
    add(
        "--noise-type",
        "symmetric",
        "a wrong label is any other class, as in the paper, or (pair) the next one by name",
        choices=["symmetric", "pair"],
    )
    add("--ssl-weight", 1.0, "the weight of L_ssl; at 0 only labels connect", type=NOT_NEGATIVE)
    add("--sup-weight", 0.5, "the weight of L_sup beside L_ssl", type=NOT_NEGATIVE)
    args = parser.parse_args(argv)

    if args.ssl_weight == args.sup_weight == 0:
        raise Mistake("--ssl-weight and --sup-weight are both 0, which leaves nothing to learn")
    args.dataset = data.locate(args.dataset)
    recipe = data.recipe(args.dataset, fast=args.recipe == "fast")
    return flags.resolve("train_noisy", parser, args, recipe)


def criterion(z1: Tensor, z2: Tensor, labels: Tensor, args: Namespace) -> Tensor:
    """z1 and z2 are N x d, not normalised, and in bf16 or fp16 under mixed precision.

    For a loss of your own, add a branch here and its name to the choices of --loss above.
    If it takes a classifier's logits, name it in probe.BASELINES too.
    """
    logits, targets = torch.cat([z1, z2]), labels.repeat(2)  # a baseline classifies both views
    if args.loss == "ce":
        return F.cross_entropy(logits.float(), targets)
    if args.loss == "focal":
        return focal_loss(logits, targets)
    if args.loss == "gce":
        return gce_loss(logits, targets)
    if args.loss == "spectral":
        contrast = partial(spectral_loss, tau=args.tau, mu=args.mu)
    elif args.loss == "infonce":
        contrast = partial(infonce_loss, tau=args.tau, temperature=args.temperature)
    else:
        raise NotImplementedError(f"criterion has no branch for --loss {args.loss}")
    return args.ssl_weight * contrast(z1, z2) + args.sup_weight * contrast(z1, z2, labels)  # B.5


def main(argv: list[str] | None = None) -> dict[str, Any]:
    args = parse_args(argv)
    device = devices.choose(args.device)
    # `torchrun --nproc-per-node 2` starts this script twice, once for each of two GPUs.
    if devices.processes() > 1 and not dist.is_initialized():
        backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        dist.init_process_group(backend, timeout=devices.PATIENCE, device_id=gpu)

    dataset = data.load(args.dataset, args)
    dataset, noise_rate = data.add_noise(dataset, args.noise, args.noise_type, args.seed)
    if args.dataset not in data.NAMES:  # the user's own labels may be noisy as they are
        if args.noise > 0:
            warn(f"we change {noise_rate:.0%} of your training labels; --noise 0 leaves them alone")
        say("if your test labels have errors too, every accuracy below understates the truth")
    if args.noise_type == "pair" and args.noise > 0:  # by name, so a folder 1 is followed by 10
        pairs = zip(dataset.classes, dataset.classes[1:] + dataset.classes[:1], strict=True)
        say(one_line("pair noise moves " + some([f"{a} -> {b}" for a, b in pairs], 20)))
    train, labels = data.labelled_samples(dataset).to(device), dataset.train.labels.to(device)
    args.batch_size = fit_batch_size(train, args)  # of all processes together
    steps = args.epochs * (len(train) // args.batch_size)
    (view,) = augment.choose(
        args.views, args.flip, args.alpha, args.rho, args.sigma, args.view_scale, args.blur
    )

    torch.manual_seed(args.seed)
    baseline = args.loss in probe.BASELINES  # then the head is a classifier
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

    run = runs.start(args, dataset, [view], model, optimizer, schedule, scaler, leave=False)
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
                loss = criterion(z1, z2, gather(labels[rows]), args)

                optimizer.zero_grad()
                scaler.scale(loss).backward()  # keeps fp16's gradients from rounding to 0
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), args.clip or math.inf)  # ours too
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
                runs.record(run, loss, **({} if baseline else diagnostics(z1, z2)))

            # Table 11 averages the last five epochs. The very last is evaluated below.
            if is_main() and dataset.testable and args.epochs - 5 <= epoch < args.epochs - 1:
                runs.end_epoch(run, linear=probe.evaluate(model, dataset, baseline)["linear"])
            else:
                runs.end_epoch(run)

        if not is_main():  # the first process alone evaluates
            return {}
        probe.draw_neighbours(model, train, run.out / "neighbours.png")
        scores = probe.evaluate(model, dataset, baseline)
        if last5 := [entry["linear"] for entry in [*run.log, scores] if "linear" in entry]:
            scores |= {"last5_mean": statistics.mean(last5), "last5_std": statistics.pstdev(last5)}
        return runs.finish(run, scores | {"noise_rate": noise_rate})


if __name__ == "__main__":
    launch(main)
