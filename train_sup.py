"""Supervised training with the zero-mean spectral loss (Eq. 3.8; Tables 1, 4, 6, 9, 12).

    python train_sup.py                                 # the demo: minutes on a laptop
    torchrun train_sup.py --dataset cifar10 --tau 0.5   # the paper's scale, for a GPU

All samples of a class are positives of one another.
The same command continues an interrupted run.
"""

import math
from argparse import Namespace

import torch
from torch import Tensor

import augment
import data
import probe
from model import Encoder, sgd
from plumbing import devices, flags, runs
from plumbing.batches import batches, count_steps
from plumbing.devices import gather
from plumbing.errors import is_main, launch
from plumbing.flags import NOT_NEGATIVE, POSITIVE
from specl import diagnostics, infonce_loss, spectral_loss


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = flags.shared(__doc__)
    add = parser.add
    add("--loss", "spectral", "Table 7's or Eq. A.1's, with --tau", choices=["spectral", "infonce"])
    add("--tau", 0.5, "the zero-mean regularisation; 0 is the plain loss", type=NOT_NEGATIVE)
    add("--mu", 10.0, "the weight of the spectral loss's negative term", type=POSITIVE)
    add("--temperature", 0.5, "divides InfoNCE's cosines", type=POSITIVE)
    args = parser.parse_args(argv)

    args.dataset = data.locate(args.dataset)
    return flags.settle("train_sup", parser, args, data.recipe(args.dataset))


def criterion(z1: Tensor, z2: Tensor, labels: Tensor, args: Namespace) -> Tensor:
    if args.loss == "infonce":
        return infonce_loss(z1, z2, labels, tau=args.tau, temperature=args.temperature)  # Eq. A.1
    return spectral_loss(z1, z2, labels, tau=args.tau, mu=args.mu)  # Eq. 3.8


def main() -> None:
    args = parse_args()
    device = devices.start(args)

    dataset = data.load(args.dataset, args)
    train, labels = dataset.train.to(device), dataset.train.labels.to(device)
    steps = count_steps(train, args)
    (view,) = augment.choose(args.views, args.flip)  # the recipe's: SimSiam, or DACL for a table
    view = devices.compiled(view, args)

    torch.manual_seed(args.seed)
    model = Encoder(args.arch, dataset.shape, args.width, args.depth, args.output_bn)
    encode, scaler = devices.accelerate(model, device, args)  # DDP and mixed precision
    optimizer, schedule = sgd(model, steps, args.lr, args.weight_decay, args.warmup)
    run = runs.start(args, dataset, [view], model, optimizer, schedule, scaler)  # or resumes

    for epoch in range(run.epoch, args.epochs):
        for x, rows in batches(train, epoch, args):
            view1, view2 = view(x), view(x)  # a positive pair
            z1, z2 = gather(encode(view1)), gather(encode(view2))  # from every process
            loss = criterion(z1, z2, gather(labels[rows]), args)

            optimizer.zero_grad()
            scaler.scale(loss).backward()  # the scaler does nothing unless this is fp16
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), args.clip or math.inf)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            runs.record(run, loss, **diagnostics(z1, z2))
        runs.end_epoch(run)

    if is_main():
        runs.finish(run, probe.evaluate(model, dataset))


if __name__ == "__main__":
    launch(main)
