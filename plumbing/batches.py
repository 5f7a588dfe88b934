"""An epoch's batches, the same whether or not the run was interrupted before it."""

from argparse import Namespace
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from plumbing.dataset import Split, floats
from plumbing.devices import processes, rank
from plumbing.errors import Mistake, warn


def count_steps(train: Split, args: Namespace) -> int:
    """The steps of the whole run. A default batch size first shrinks to fit small data."""
    n, share = len(train), processes()
    if n < 2 * share:
        raise Mistake(f"--dataset has {n} training samples, but each process needs 2 at least")
    if args.batch_size > n:
        if args.batch_size_given:
            raise Mistake(f"--batch-size {args.batch_size} exceeds the {n} samples: lower it")
        args.batch_size = n - n % share
        warn(f"there are only {n} training samples, so the batch size is {args.batch_size}")
    if args.batch_size % share or args.batch_size < 2 * share:
        raise Mistake(
            f"--batch-size {args.batch_size} must divide among {share} processes, at least 2 to"
            f" each: try {max(args.batch_size // share, 2) * share}"
        )
    return args.epochs * (n // args.batch_size)


def batches(train: Split, epoch: int, args: Namespace) -> Iterator[tuple[Tensor, Tensor]]:
    """This process's share of each full batch: its samples as floats, and their row numbers.

    The order and torch's generator, which draws the views, are seeded anew for each epoch.
    So a checkpoint needs no random state, and suits any number of processes.
    """
    seeds = np.random.SeedSequence([args.seed, epoch]).generate_state(1 + processes()).tolist()
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(seeds[0]))
    torch.manual_seed(seeds[1 + rank()])
    order = order[: len(train) - len(train) % args.batch_size].to(train.x.device)
    for rows in order.view(-1, processes(), args.batch_size // processes())[:, rank()]:
        yield floats(train.x[rows]), rows
