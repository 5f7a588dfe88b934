"""BatchNorm's running statistics: keeping good ones, and measuring them where they are poor."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from plumbing.dataset import floats


def unfrozen(network: nn.Module) -> list[Any]:
    """The BatchNorm layers that update their statistics. A frozen one is in eval mode."""
    layers = [layer for layer in network.modules() if isinstance(layer, _BatchNorm)]
    return [layer for layer in layers if layer.training and layer.track_running_stats]


def freeze(network: nn.Module) -> None:
    for layer in unfrozen(network):
        layer.eval()


@torch.no_grad()
def measure(network: nn.Module, batches: Iterable[Tensor]) -> None:
    """Replace the statistics of the layers that are not frozen by those of these batches."""
    momenta = {layer: layer.momentum for layer in unfrozen(network)}
    if not momenta:
        return
    for layer in momenta:
        layer.reset_running_stats()
        layer.momentum = None  # a plain average, and not a moving one
    for x in batches:
        network(floats(x))
    for layer, momentum in momenta.items():
        layer.momentum = momentum


def measure_if_new(network: nn.Module, batches: Iterable[Tensor]) -> None:
    """For a network that will not be trained. Layers that have statistics already are frozen."""
    for layer in unfrozen(network):
        if layer.running_mean.any():
            layer.eval()
    measure(network, batches)
