"""An epoch's batches, the same whether or not the run was interrupted before it."""

from argparse import Namespace
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from plumbing.dataset import Split, floats
from plumbing.devices import processes, rank
from plumbing.errors import Mistake, warn


def fit_batch_size(train: Split, args: Namespace) -> int:
    """The batch size, checked. A default that exceeds the data shrinks to fit it."""
    n, share, size = len(train), processes(), args.batch_size
    if n < 2 * share:
        raise Mistake(f"--dataset has {n} training samples, but each process needs 2 at least")
    if size > n:
        if args.batch_size_given:
            raise Mistake(f"--batch-size {size} exceeds the {n} samples: lower it")
        size = n - n % share
        warn(f"there are only {n} training samples, so the batch size is {size}")
    if size % share or size < 2 * share:
        raise Mistake(
            f"--batch-size {size} must divide among {share} processes, at least 2 to each:"
            f" try {max(size // share, 2) * share}"
        )
    return size


def count_steps(train: Split, args: Namespace) -> int:
    """The steps of the whole run. Kept for copies of 0.1.0's scripts; it changes args."""
    args.batch_size = fit_batch_size(train, args)
    return args.epochs * (len(train) // args.batch_size)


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
