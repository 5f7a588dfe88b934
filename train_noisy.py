"""Learning from noisy labels with L_ssl + 0.5 L_sup (Appendix B.5; Tables 3, 11).

    python train_noisy.py --noise 0.6                                   # the demo
    python train_noisy.py --noise 0.6 --loss ce                         # a baseline
    torchrun train_noisy.py --dataset cifar10 --noise 0.8 --tau 0.1     # for a GPU

Whatever is fitted, the final classifier too, sees only the noisy labels.
The same command continues an interrupted run.
"""

import math
import statistics
from argparse import Namespace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import augment
import data
import probe
from model import Encoder, sgd
from plumbing import devices, flags, runs
from plumbing.batches import batches, count_steps
from plumbing.devices import gather
from plumbing.errors import is_main, launch
from plumbing.flags import FRACTION, NOT_NEGATIVE, POSITIVE
from specl import diagnostics, focal_loss, gce_loss, infonce_loss, spectral_loss


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = flags.shared(__doc__)
    add = parser.add
    add(
        "--loss",
        "spectral",
        "Table 7's, Eq. A.1's, or a baseline: cross-entropy, focal (gamma 2) or GCE (q 0.7)",
        choices=["spectral", "infonce", "ce", "focal", "gce"],
    )
    add("--tau", 0.5, "the zero-mean regularisation; 0 is the plain loss", type=NOT_NEGATIVE)
    add("--mu", 10.0, "the weight of the spectral loss's negative term", type=POSITIVE)
    add("--temperature", 0.5, "divides InfoNCE's cosines", type=POSITIVE)
    add("--noise", 0.4, "the probability that a training label is wrong", type=FRACTION)
    add(
        "--noise-type",
        "symmetric",
        "a wrong label is any other class, as in the paper, or (pair) the next one by name",
        choices=["symmetric", "pair"],
    )
    add("--sup-weight", 0.5, "the weight of L_sup beside L_ssl", type=NOT_NEGATIVE)
    args = parser.parse_args(argv)

    args.dataset = data.locate(args.dataset)
    return flags.settle("train_noisy", parser, args, data.recipe(args.dataset))


def criterion(z1: Tensor, z2: Tensor, labels: Tensor, args: Namespace) -> Tensor:
    logits, targets = torch.cat([z1, z2]), labels.repeat(2)  # a baseline classifies both views
    if args.loss == "ce":
        return F.cross_entropy(logits.float(), targets)
    if args.loss == "focal":
        return focal_loss(logits, targets)
    if args.loss == "gce":
        return gce_loss(logits, targets)
    if args.loss == "infonce":
        contrast = partial(infonce_loss, tau=args.tau, temperature=args.temperature)
    else:
        contrast = partial(spectral_loss, tau=args.tau, mu=args.mu)
    return contrast(z1, z2) + args.sup_weight * contrast(z1, z2, labels)  # B.5


def main() -> None:
    args = parse_args()
    device = devices.start(args)

    dataset = data.load(args.dataset, args)
    dataset, noise_rate = data.add_noise(dataset, args.noise, args.noise_type, args.seed)
    train, labels = dataset.train.to(device), dataset.train.labels.to(device)
    steps = count_steps(train, args)
    (view,) = augment.choose(args.views, args.flip)  # the recipe's: SimSiam, or DACL for a table
    view = devices.compiled(view, args)

    torch.manual_seed(args.seed)
    baseline = args.loss in probe.BASELINES  # then the head is a classifier
    classes = len(dataset.classes) if baseline else None
    model = Encoder(args.arch, dataset.shape, args.width, args.depth, args.output_bn, classes)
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
            runs.record(run, loss, **({} if baseline else diagnostics(z1, z2)))

        # Table 11 averages the last five epochs. The very last is evaluated below.
        if is_main() and dataset.testable and args.epochs - 5 <= epoch < args.epochs - 1:
            runs.end_epoch(run, linear=probe.evaluate(model, dataset, baseline)["linear"])
        else:
            runs.end_epoch(run)

    if is_main():
        scores = probe.evaluate(model, dataset, baseline)
        if last5 := [entry["linear"] for entry in [*run.log, scores] if "linear" in entry]:
            scores |= {"last5_mean": statistics.mean(last5), "last5_std": statistics.pstdev(last5)}
        runs.finish(run, scores | {"noise_rate": noise_rate})


if __name__ == "__main__":
    launch(main)
