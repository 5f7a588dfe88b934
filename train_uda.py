"""Unsupervised domain adaptation by contrastive pre-training (Section 3.2, B.4; Tables 2, 10).

    python train_uda.py                                     # the demo's halves, one recoloured
    python train_uda.py --loss ce --source demo-original    # the source-only baseline
    torchrun train_uda.py --dataset digits --head linear    # the paper's scale, for a GPU

Pre-train on all domains without labels; then fit a head on one, and test it on the others.
The same command continues an interrupted run.
"""

import math
from argparse import Namespace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import augment
import data
import probe
from model import Encoder, sgd
from plumbing import devices, flags, runs
from plumbing.batches import batches, count_steps
from plumbing.dataset import union
from plumbing.devices import gather
from plumbing.errors import Mistake, is_main, launch
from plumbing.flags import NOT_NEGATIVE, POSITIVE
from specl import diagnostics, infonce_loss, spectral_loss


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = flags.shared(__doc__)
    add = parser.add
    add(
        "--loss",
        "spectral",
        "Table 7's, Eq. A.1's, or cross-entropy on --source alone (Table 10's ERM)",
        choices=["spectral", "infonce", "ce"],
    )
    add("--tau", 0.5, "the zero-mean regularisation; 0 is the plain loss", type=NOT_NEGATIVE)
    add("--mu", 10.0, "the weight of the spectral loss's negative term", type=POSITIVE)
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
    names = [data.locate(name) for name in args.domains or [args.dataset]]
    args.domains = data.DOMAINS.get(names[0], names) if len(names) == 1 else names
    args.dataset = args.domains[0]
    stems = [Path(name).stem for name in args.domains]
    if len(set(stems)) < max(len(stems), 2):
        raise Mistake(f"adaptation needs two or more --domains of different names, not {stems}")
    if args.source and args.source not in stems:
        args.source = Path(args.source).stem
    if args.source not in stems and (args.source or args.loss == "ce"):
        raise Mistake(f"--source must be one of {', '.join(stems)}")
    return flags.settle("train_uda", parser, args, data.recipe(*args.domains))


def criterion(z1: Tensor, z2: Tensor, args: Namespace) -> Tensor:
    if args.loss == "infonce":
        return infonce_loss(z1, z2, tau=args.tau, temperature=args.temperature)  # Eq. A.1
    return spectral_loss(z1, z2, tau=args.tau, mu=args.mu)  # Table 7


def main() -> None:
    args = parse_args()
    device = devices.start(args)

    domains = data.load_domains(args)
    probe.transfer_pairs(domains, args.source)  # if there is no pair to test, say so now
    baseline = args.loss == "ce"  # a classifier, which never sees a target's image
    dataset = domains[args.source] if baseline else union(list(domains.values()))
    train = dataset.train.to(device)
    steps = count_steps(train, args)
    (view,) = augment.choose(args.views, args.flip)  # the recipe's: SimSiam, or DACL for a table
    view = devices.compiled(view, args)

    torch.manual_seed(args.seed)
    classes = len(dataset.classes) if baseline else None
    model = Encoder(args.arch, dataset.shape, args.width, args.depth, args.output_bn, classes)
    encode, scaler = devices.accelerate(model, device, args)  # DDP and mixed precision
    optimizer, schedule = sgd(model, steps, args.lr, args.weight_decay, args.warmup)
    run = runs.start(args, dataset, [view], model, optimizer, schedule, scaler)  # or resumes

    for epoch in range(run.epoch, args.epochs):
        for x, rows in batches(train, epoch, args):
            view1, view2 = view(x), view(x)  # a positive pair
            z1, z2 = gather(encode(view1)), gather(encode(view2))  # from every process
            if baseline:
                labels = gather(train.labels[rows])
                loss = F.cross_entropy(torch.cat([z1, z2]).float(), labels.repeat(2))
            else:
                loss = criterion(z1, z2, args)

            optimizer.zero_grad()
            scaler.scale(loss).backward()  # the scaler does nothing unless this is fp16
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), args.clip or math.inf)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            runs.record(run, loss, **({} if baseline else diagnostics(z1, z2)))
        runs.end_epoch(run)

    if is_main():
        runs.finish(run, probe.transfer(model, domains, args))


if __name__ == "__main__":
    launch(main)
