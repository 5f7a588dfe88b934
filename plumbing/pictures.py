"""views.png: what the network is shown."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn

from plumbing.dataset import floats
from plumbing.files import atomic


def draw_views(path: Path, train: Tensor, views: Sequence[Callable[[Tensor], Tensor]]) -> None:
    """Eight samples, each followed by its views. A table's row is drawn as a square."""
    x = floats(train[torch.randperm(len(train))[:8]])
    with torch.compiler.set_stance("force_eager"):
        tiles = torch.stack([x] + [view(x) for view in views for _ in range(2)], dim=1)
    per_sample, tiles = tiles.shape[1], tiles.flatten(0, 1)
    if x.ndim == 2:
        side = math.ceil(x.shape[1] ** 0.5)
        tiles = nn.functional.pad(tiles, (0, side**2 - x.shape[1])).view(-1, 1, side, side)
    tiles = nn.functional.interpolate(tiles, scale_factor=max(96 // tiles.shape[-1], 1))
    groups = [torchvision.utils.make_grid(row, pad_value=1) for row in tiles.split(per_sample)]
    with atomic(path) as file:
        torchvision.utils.save_image(groups, file, "png", nrow=2, padding=12, pad_value=1)
