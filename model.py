"""The networks and their optimisers: those of Appendix B.2 of Zhou et al. (2024), and ours."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

# A backbone of your own needs a name here, and a branch in Encoder.
ARCHS = ["small", "pooled", "preact18", "resnet50", "mlp"]


class Encoder(nn.Module):
    """A backbone, whose features are what we keep, and a head, whose output the loss sees.

    shape is that of one sample: (3, side, side) or (columns,). Values lie in 0 to 1.
    width and depth size the mlp, and width also the pooled backbone.
    With classes, the head is a linear classifier, for the baselines that train end to end.
    """

    def __init__(
        self,
        arch: str,
        shape: Sequence[int] = (3, 32, 32),
        width: int = 256,
        depth: int = 12,
        output_bn: bool = False,
        classes: int | None = None,
    ) -> None:
        super().__init__()
        # head lists widths: the backbone's features, the hidden layers, and the output.
        if arch == "small":
            self.backbone, head = small(), [256, 512, 128]
        elif arch == "pooled":
            self.backbone, head = pooled(width), [4 * width, 512, 128]
        elif arch == "preact18":
            self.backbone, head = preact18(), [512, 2048, 1024]
        elif arch == "resnet50":
            self.backbone, head = resnet50(), [2048, 4096, 4096]
        elif arch == "mlp":
            self.backbone, head = mlp(math.prod(shape), width, depth), [width, width, width, 128]
        else:
            raise ValueError(f"arch must be one of {', '.join(ARCHS)}, not {arch!r}")
        self.head = nn.Linear(head[0], classes) if classes else projection(head, output_bn)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.backbone(x))


def dense(widths: Sequence[int]) -> list[nn.Module]:
    """Linear, BatchNorm and ReLU from each width to the next."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]
    return layers


def projection(widths: Sequence[int], output_bn: bool) -> nn.Sequential:
    head = nn.Sequential(*dense(widths[:-1]), nn.Linear(widths[-2], widths[-1]))
    if output_bn:  # it centres the output only at first: its bias can learn the mean back
        head.append(nn.BatchNorm1d(widths[-1]))
    return head


class Centre(nn.Module):
    """Takes pixels in 0 to 1 to about zero mean and unit variance, whatever the data set."""

    def forward(self, images: Tensor) -> Tensor:
        # Channels-last is faster, but on MPS it spoils BatchNorm's gradient before torch 2.14.
        layout = torch.channels_last if images.is_cuda or images.is_cpu else torch.contiguous_format
        return (images.contiguous(memory_format=layout) - 0.5) / 0.25


def conv3x3(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel_size=3, stride=stride, padding=1, bias=False)


class PreActBlock(nn.Module):
    """A residual block with BatchNorm and ReLU before each convolution (He et al., 2016)."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), conv3x3(inputs, outputs, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), conv3x3(outputs, outputs)
        self.project = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        activated = F.relu(self.bn1(x), inplace=True)
        shortcut = x if self.project is None else self.project(activated)
        return shortcut + self.conv2(F.relu(self.bn2(self.conv1(activated)), inplace=True))


def preact18() -> nn.Sequential:
    """PreAct-ResNet-18, the paper's network for 32-pixel images."""
    layers: list[nn.Module] = [Centre(), conv3x3(3, 64)]
    for inputs, outputs, stride in (64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2):
        layers += [PreActBlock(inputs, outputs, stride), PreActBlock(outputs, outputs, 1)]
    layers += [nn.BatchNorm2d(512), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def resnet50() -> nn.Sequential:
    """ResNet-50, the paper's network for ImageNet-100 and DomainNet."""
    network = torchvision.models.resnet50()
    network.fc = nn.Identity()
    return nn.Sequential(Centre(), network)


def small() -> nn.Sequential:
    """Four convolutions, for laptops. It is not in the paper."""
    layers: list[nn.Module] = [Centre()]
    for inputs, outputs, stride in (3, 32, 1), (32, 64, 2), (64, 128, 2), (128, 256, 2):
        layers += [conv3x3(inputs, outputs, stride), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Average(nn.Module):
    """The mean over an image. AdaptiveAvgPool2d's gradient is not channels-last, and so slower."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).mean(dim=(1, 2))


def pooled(width: int = 256) -> nn.Sequential:
    """The fast recipe's backbone. Pooling comes before BatchNorm, which then has less to read."""
    layers: list[nn.Module] = [Centre()]
    c = math.ceil(width / 8)  # the channels are 32, 96, 192 and 1024 at the default width
    for inputs, outputs in (3, c), (c, 3 * c):
        layers += [conv3x3(inputs, outputs), nn.MaxPool2d(2, ceil_mode=True)]
        layers += [nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    for conv in conv3x3(3 * c, 6 * c), nn.Conv2d(6 * c, 4 * width, kernel_size=1, bias=False):
        layers += [conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, Average())


def mlp(inputs: int, width: int, depth: int) -> nn.Sequential:
    """A fully connected network, for tables and flattened images (Verma et al., 2021)."""
    return nn.Sequential(nn.Flatten(), *dense([inputs] + [width] * depth))


class Muon(torch.optim.Optimizer):
    """Momentum whose singular values are all set to about 1 (Jordan et al., 2024).

    So weak directions of the gradient advance as fast as strong ones. Each weight is held at a
    fixed length, in place of weight decay. (torch.optim.Muon takes only matrices, in bf16.)
    """

    def __init__(self, weights: Iterable[Tensor], lr: float, dtype: torch.dtype = torch.float32):
        super().__init__(weights, {"lr": lr})
        self.dtype = dtype  # of the matrix products

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            state = self.state[weight]
            state["momentum"] = weight.grad + 0.9 * state.get("momentum", 0)
            update = weight.grad.add(state["momentum"], alpha=0.9)  # Nesterov's look ahead
            update /= update.norm() + 1e-12  # now no singular value exceeds 1
            if weight.ndim > 1:
                update = orthogonalise(update.flatten(1).to(self.dtype)).reshape(weight.shape)
                weight *= len(weight) ** 0.5 / (weight.norm() + 1e-12)
            weight.sub_(update, alpha=group["lr"])


def orthogonalise(x: Tensor) -> Tensor:
    """Three Newton-Schulz steps. Each maps a singular value s to 3.44 s - 4.78 s^3 + 2.03 s^5."""
    if len(x) > x.shape[1]:
        return orthogonalise(x.T).T  # for the smaller Gram matrix
    for _ in range(3):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


def cosine(optimizer: torch.optim.Optimizer, steps: int, warmup: float = 0.0) -> LambdaLR:
    """Cosine decay of the learning rate, after a linear rise over the first warmup * steps."""
    rising = round(warmup * steps)

    def factor(step: int) -> float:
        if step < rising:
            return (step + 1) / rising
        return (1 + math.cos(math.pi * (step - rising) / max(steps - rising, 1))) / 2

    return LambdaLR(optimizer, factor)


def sgd(
    model: nn.Module, steps: int, lr: float, weight_decay: float, warmup: float = 0.0
) -> tuple[torch.optim.SGD, LambdaLR]:
    """The paper's optimiser (B.2): SGD with momentum 0.9, and its schedule."""
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=weight_decay)
    return optimizer, cosine(optimizer, steps, warmup)
