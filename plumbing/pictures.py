"""Pictures of samples: the views that the network is shown, and what it takes for alike."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from plumbing.dataset import floats
from plumbing.files import atomic


def draw_views(path: Path, train: Tensor, views: Sequence[Callable[[Tensor], Tensor]]) -> None:
    """Eight samples, each followed by its views."""
    x = floats(train[torch.randperm(len(train))[:8]])
    draw_rows(path, [x] + [view(x) for view in views for _ in range(2)])


def draw_rows(path: Path, batches: list[Tensor]) -> None:
    """Sample i of every batch in a row, all at one size. A table's row is drawn as a square."""
    if batches[0].ndim == 2:
        side = math.ceil((columns := batches[0].shape[1]) ** 0.5)
        batches = [F.pad(x, (0, side**2 - columns)).view(-1, 1, side, side) for x in batches]
    size = batches[0].shape[-1] * max(96 // batches[0].shape[-1], 1)
    tiles = torch.stack([F.interpolate(floats(x), size) for x in batches], dim=1)
    groups = [torchvision.utils.make_grid(row, len(row), pad_value=1) for row in tiles]
    with atomic(path) as file:
        torchvision.utils.save_image(groups, file, "png", nrow=2, padding=12, pad_value=1)
