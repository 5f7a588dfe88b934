"""Self-supervised training with the zero-mean spectral loss (Tables 1, 4, 5, 8, 9, 12).

    python train_ssl.py                                 # the demo: minutes on a laptop
    torchrun train_ssl.py --dataset cifar10 --tau 0.5   # the paper's scale, for a GPU
    python train_ssl.py --dataset table.npz             # a table, with DACL's mixup views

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
from plumbing.errors import Mistake, is_main, launch
from plumbing.flags import FRACTION, NOT_NEGATIVE, POSITIVE
from specl import diagnostics, infonce_loss, spectral_loss


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = flags.shared(__doc__)
    add = parser.add
    add("--loss", "spectral", "Table 7's or Eq. A.1's, with --tau", choices=["spectral", "infonce"])
    add("--tau", 0.5, "the zero-mean regularisation; 0 is the plain loss", type=NOT_NEGATIVE)
    add("--mu", 10.0, "the weight of the spectral loss's negative term", type=POSITIVE)
    add("--temperature", 0.5, "divides InfoNCE's cosines", type=POSITIVE)
    add(
        "--views",
        None,
        "how a sample becomes a positive pair (default: simsiam, or dacl for a table)",
        choices=["simsiam", "gaussian", "dacl", "dacl+", "simsiam+dacl"],
    )
    add("--alpha", None, "DACL's least lambda (default: 0.9; simsiam+dacl 0.7)", type=FRACTION)
    add("--rho", 0.1, "the share of features that DACL+'s binary mix swaps", type=FRACTION)
    add("--sigma", 0.1, "the deviation of the gaussian views' noise", type=NOT_NEGATIVE)
    args = parser.parse_args(argv)

    args.dataset = data.locate(args.dataset)
    recipe = data.recipe(args.dataset) | {"alpha": 0.7 if args.views == "simsiam+dacl" else 0.9}
    if recipe["views"] == "dacl" and args.views in ("simsiam", "simsiam+dacl"):
        raise Mistake(f"--views {args.views} needs images: use --views dacl, dacl+ or gaussian")
    return flags.settle("train_ssl", parser, args, recipe)


def criterion(z1: Tensor, z2: Tensor, args: Namespace) -> Tensor:
    if args.loss == "infonce":
        return infonce_loss(z1, z2, tau=args.tau, temperature=args.temperature)  # Eq. A.1
    return spectral_loss(z1, z2, tau=args.tau, mu=args.mu)  # Table 7


def main() -> None:
    args = parse_args()
    device = devices.start(args)

    dataset = data.load(args.dataset, args)
    train = dataset.train.to(device)
    steps = count_steps(train, args)
    views = augment.choose(args.views, args.flip, args.alpha, args.rho, args.sigma)
    views = [devices.compiled(view, args) for view in views]  # one; two for simsiam+dacl

    torch.manual_seed(args.seed)
    model = Encoder(args.arch, dataset.shape, args.width, args.depth, args.output_bn)
    encode, scaler = devices.accelerate(model, device, args)  # DDP and mixed precision
    optimizer, schedule = sgd(model, steps, args.lr, args.weight_decay, args.warmup)
    run = runs.start(args, dataset, views, model, optimizer, schedule, scaler)  # or resumes

    for epoch in range(run.epoch, args.epochs):
        for x, _ in batches(train, epoch, args):
            loss = x.new_zeros(())
            for view in views:
                view1, view2 = view(x), view(x)  # a positive pair
                z1, z2 = gather(encode(view1)), gather(encode(view2))  # from every process
                loss = loss + criterion(z1, z2, args)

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
