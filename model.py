"""The networks and optimisers, and loading a trained encoder.

The paper's parts (Zhou et al., 2024, Appendix B.2) come first, and ours follow under a banner.
This file imports no other file of the project, so it can be pasted.
"""

import contextlib
import math
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

# To add a backbone, put its name here, and a branch into Encoder.
ARCHS = ["small", "pooled", "halves", "preact18", "resnet50", "mlp"]
BASELINES = ("ce", "focal", "gce")  # these losses take class scores, so their head is a classifier


def build(settings: dict[str, Any], shape: Sequence[int], classes: int) -> "Encoder":
    """The network for a run's flags. The scripts, probe.py and load all build it here.

    Pass a flag of your own as settings.get("dim", 128), since other runs do not have that flag.
    """
    return Encoder(
        settings["arch"],
        shape,
        width=settings["width"],
        depth=settings["depth"],
        output_bn=settings["output_bn"],
        classes=classes if settings["loss"] in BASELINES else None,
    )


class Encoder(nn.Module):
    """A backbone and a head. We keep the backbone's features; the loss sees the head's embeddings.

    shape is the shape of one sample: (3, side, side) or (columns,). Its values lie in 0 to 1.
    width sets the size of pooled, halves and the mlp. depth is the mlp's number of layers.
    If classes is given, the head is a linear classifier. The baselines use that.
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
        # head lists the widths of the head's input, of its hidden layers, and of its output.
        if arch == "preact18":  # B.2
            self.backbone, head = preact18(), [512, 2048, 1024]
        elif arch == "resnet50":  # B.2
            self.backbone, head = resnet50(), [2048, 4096, 4096]
        elif arch == "small":
            self.backbone, head = small(), [256, 512, 128]
        elif arch == "pooled":
            self.backbone, head = pooled(width), [4 * width, 512, 128]
        elif arch == "halves":
            self.backbone, head = halves(width), [8 * width, 512, 128]
        elif arch == "mlp":
            self.backbone, head = mlp(math.prod(shape), width, depth), [width, width, width, 128]
        else:
            raise ValueError(f"arch must be one of {', '.join(ARCHS)}, not {arch!r}")
        self.classifies = bool(classes)  # whether the head gives class scores, and not embeddings
        self.head: nn.Module
        self.head = nn.Linear(head[0], classes) if classes else projection(head, output_bn)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.backbone(x))

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode for a while. Each layer then gets its mode back, so frozen ones stay frozen."""
        modes = {layer: layer.training for layer in self.modules()}
        self.eval()
        yield
        for layer, mode in modes.items():
            layer.training = mode

    @torch.no_grad()
    def fingerprint(self, shape: Sequence[int]) -> dict[str, Tensor]:
        """The outputs for a fixed input. A checkpoint keeps them, to notice a later edit."""
        device = next(self.parameters()).device
        values = torch.arange(2 * math.prod(shape), dtype=torch.float64).square().sin().abs()
        with self.evaluating(), torch.autocast(device.type, enabled=False):
            features = self.backbone(values.float().view(2, *shape).to(device))
            return {"backbone": features.cpu(), "head": self.head(features).cpu()}

    def edited_parts(self, checkpoint: dict[str, Any]) -> list[str]:
        """Which of backbone and head no longer give the checkpoint's outputs. Load it first."""
        if "fingerprint" not in checkpoint:  # from before 0.4.0, or from another program
            return []
        then, now = checkpoint["fingerprint"], self.fingerprint(checkpoint["shape"])
        return [  # 5% allows for rounding, which differs between devices
            part
            for part, old in then.items()
            if now[part].shape != old.shape or (now[part] - old).norm() > 0.05 * old.norm()
        ]


# ---- The paper's networks and schedule (B.2)


def dense(widths: Sequence[int]) -> list[nn.Module]:
    """Linear, BatchNorm and ReLU from each width to the next."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]
    return layers


def projection(widths: Sequence[int], output_bn: bool) -> nn.Sequential:
    """The head: an MLP from the backbone's features to the embeddings."""
    head = nn.Sequential(*dense(widths[:-1]), nn.Linear(widths[-2], widths[-1]))
    # The paper does not say how its head ends. That of HaoChen et al. (2021) ends in a BatchNorm,
    # which makes the mean embedding zero at the start. Its bias can learn a mean later.
    # The scripts add it to preact18 and resnet50 by default.
    if output_bn:
        head.append(nn.BatchNorm1d(widths[-1]))
    return head


class Centre(nn.Module):
    """The image backbones' first layer. It brings pixels to about mean 0 and variance 1."""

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
        reshapes = stride > 1 or inputs != outputs  # then the shortcut must change shape too
        self.project = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if reshapes else None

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


def cosine(optimizer: torch.optim.Optimizer, steps: int, warmup: float = 0.0) -> LambdaLR:
    """The paper's cosine decay of the learning rate. We add a linear rise over warmup * steps."""
    rising = round(warmup * steps)

    def factor(step: int) -> float:
        if step < rising:
            return (step + 1) / rising
        return (1 + math.cos(math.pi * (step - rising) / max(steps - rising, 1))) / 2

    return LambdaLR(optimizer, factor)


# ---- Not in the paper: backbones for a laptop and for tables, and our recipes' optimiser


def small() -> nn.Sequential:
    """The demo's backbone: four convolutions."""
    layers: list[nn.Module] = [Centre()]
    for inputs, outputs, stride in (3, 32, 1), (32, 64, 2), (64, 128, 2), (128, 256, 2):
        layers += [conv3x3(inputs, outputs, stride), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Average(nn.Module):
    """Each channel's mean over the image: AdaptiveAvgPool2d(1), with a faster backward pass."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).mean(dim=(1, 2))


def pooled(width: int = 256) -> nn.Sequential:
    """The fast recipe's backbone. It pools before BatchNorm, so that BatchNorm has less to do."""
    layers: list[nn.Module] = [Centre()]
    c = math.ceil(width / 8)  # the channels are 32, 96, 192 and 1024 at the default width
    for inputs, outputs in (3, c), (c, 3 * c):
        layers += [conv3x3(inputs, outputs), nn.MaxPool2d(2, ceil_mode=True)]
        layers += [nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    for conv in conv3x3(3 * c, 6 * c), nn.Conv2d(6 * c, 4 * width, kernel_size=1, bias=False):
        layers += [conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, Average())


class TopAndBottom(nn.Module):
    """Each channel's mean over the top half of the image, and its mean over the bottom half."""

    def forward(self, x: Tensor) -> Tensor:
        rows = x.permute(0, 2, 3, 1).mean(dim=2)  # N x height x channels
        half = (rows.shape[1] + 1) // 2  # a middle row belongs to both halves
        return torch.cat([rows[:, :half].mean(dim=1), rows[:, -half:].mean(dim=1)], dim=1)


def halves(width: int = 256) -> nn.Sequential:
    """The backbone of --recipe photos. Unlike pooled's, its features tell top from bottom."""
    backbone = pooled(width)
    backbone[-1] = TopAndBottom()
    return backbone


def mlp(inputs: int, width: int, depth: int) -> nn.Sequential:
    """A fully connected network, for tables and flattened images (Verma et al., 2021)."""
    return nn.Sequential(nn.Flatten(), *dense([inputs] + [width] * depth))


class Muon(torch.optim.Optimizer):
    """SGD with momentum, but each step is made about orthogonal first (Jordan et al., 2024).

    That brings the step's singular values closer together. So a layer also learns in the weak
    directions of its gradient. In place of weight decay, each matrix of weights is held at a fixed
    norm. torch.optim.Muon does not suit us: it takes no convolutions, and always computes in bf16.
    """

    def __init__(self, weights: Iterable[Any], lr: float, dtype: torch.dtype = torch.float32):
        super().__init__(weights, {"lr": lr})
        self.dtype = dtype  # the precision of the matrix products in orthogonalise

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                state["momentum"] = weight.grad + 0.9 * state.get("momentum", 0)
                update = weight.grad.add(state["momentum"], alpha=0.9)  # Nesterov's momentum
                update /= update.norm() + 1e-12  # now no singular value exceeds 1
                if weight.ndim > 1:
                    update = orthogonalise(update.flatten(1).to(self.dtype)).reshape(weight.shape)
                    weight *= len(weight) ** 0.5 / (weight.norm() + 1e-12)
                weight.sub_(update, alpha=group["lr"])


def orthogonalise(x: Tensor) -> Tensor:
    """Three steps of Newton-Schulz: X <- a X + (b G + c G^2) X, where G = X X^T.

    A step maps each singular value s to a s + b s^3 + c s^5. Small values grow about 3.4 times
    in a step, and large ones stay between about 0.7 and 1.2.
    """
    if len(x) > x.shape[1]:
        return orthogonalise(x.T).T  # the same result, with a smaller G
    a, b, c = 3.4445, -4.7750, 2.0315
    for _ in range(3):
        g = x @ x.T
        # addmm(M, A, B, beta, alpha) is beta M + alpha A B, in one operation.
        polynomial = torch.addmm(g, g, g, beta=b, alpha=c)  # b G + c G^2
        x = torch.addmm(x, polynomial, x, beta=a)  # a X + (b G + c G^2) X
    return x


# ---- Not in the paper: using a trained run in a program of your own


def load(path: str | Path) -> "Features":
    """The backbone of a run, ready to use. path is the run's folder, or its checkpoint.pt."""
    path = Path(path).expanduser()
    file = path / "checkpoint.pt" if path.is_dir() else path
    with open(file, "rb") as stream:
        try:
            if zipfile.ZipFile(stream).testzip():  # torch.load ignores the archive's checksums
                raise zipfile.BadZipFile
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged archive raises many kinds
            raise ValueError(f"{file} is damaged, or is not a checkpoint of specl") from error
    if not isinstance(checkpoint, dict) or checkpoint.get("format") != 1:
        raise ValueError(f"{file} is not a checkpoint of specl, or it needs a newer version")

    args, weights = checkpoint["args"], checkpoint["model"]
    model = build(args, checkpoint["shape"], len(checkpoint["classes"]))
    backbone = {
        k.removeprefix("backbone."): weights[k] for k in weights if k.startswith("backbone.")
    }
    edited = f"model.py no longer builds the network that {file} was trained with; undo the edit"
    try:
        model.backbone.load_state_dict(backbone)
    except RuntimeError as error:
        raise ValueError(edited) from error
    if "backbone" in model.edited_parts(checkpoint):
        raise ValueError(edited)
    if (done := len(checkpoint["log"])) < args["epochs"]:
        warnings.warn(f"{file} is unfinished: epoch {done} of {args['epochs']}", stacklevel=2)
    features = Features(model.backbone, checkpoint["shape"], checkpoint["ranges"])
    return features.eval().requires_grad_(False)


class Features(nn.Module):
    """A trained backbone that prepares its input as training did, and returns N x features.

    For a run on images, call it with a list of PIL images, or with N x 3 x H x W floats in 0 to 1.
    Do not normalise them. For a run on a table, call it with the rows in their original units.
    """

    def __init__(self, backbone: nn.Module, shape: list[int], ranges: Tensor | None) -> None:
        super().__init__()
        self.backbone, self.shape, self.ranges = backbone, shape, ranges

    def train(self, mode: bool = True) -> "Features":
        """A frozen encoder stays in eval mode, so that BatchNorm's statistics do not change.

        The exception is torch's update_bn, which resets them and needs train mode to measure them.
        """
        means = [mean for name, mean in self.named_buffers() if name.endswith("running_mean")]
        are_reset = bool(means) and not any(mean.any() for mean in means)
        is_frozen = not any(weight.requires_grad for weight in self.parameters())
        return super().train(mode and (are_reset or not is_frozen))

    def forward(self, samples: Any) -> Tensor:
        if self.ranges is not None:
            x = scale_rows(samples, self.ranges)
        elif isinstance(samples, list | tuple) and samples:
            x = torch.stack([read_image(image, self.shape[-1]) for image in samples])
        else:
            x = resize_floats(samples, self.shape[-1])
        device = next(self.parameters()).device
        # Parts save memory. But in train mode, BatchNorm must see the whole batch.
        parts = [x] if self.backbone.training else x.split(256)
        return torch.cat([self.backbone(part.to(device)) for part in parts])


def read_image(image: Image.Image, side: int) -> Tensor:
    """An image as training saw it: upright, over white, and resized to 3 x side x side floats."""
    if not isinstance(image, Image.Image):
        raise ValueError(f"the list must hold PIL images, not {type(image).__name__}")
    if image.mode.startswith(("I", "F")):
        raise ValueError(f"need an 8-bit image, not mode {image.mode}; use probe.py --export")
    if image.format == "TIFF" and (path := getattr(image, "filename", "")):
        with Image.open(path) as stored:  # loading an image deletes its tag for the orientation
            if stored.getexif().get(274, 1) > 4:  # opened by its path, Pillow scrambles such a file
                raise ValueError("open a turned TIFF as Image.open(open(path, 'rb'))")
    upright = image.convert("RGBA")
    with contextlib.suppress(Exception):  # this can fail on odd tags, after turning the image
        ImageOps.exif_transpose(upright, in_place=True)
    flat = Image.new("RGB", upright.size, "white")
    flat.paste(upright, mask=upright)
    resized = flat.resize((side, side), Image.Resampling.BILINEAR)
    return torchvision.transforms.functional.to_tensor(resized)


def resize_floats(x: Any, side: int) -> Tensor:
    expected = "need a list of PIL images, or a tensor of N x 3 x H x W floats in 0 to 1"
    if not isinstance(x, Tensor) or x.ndim != 4 or x.shape[1] != 3 or len(x) == 0:
        raise ValueError(f"{expected}, not {type(x).__name__} {list(getattr(x, 'shape', []))}")
    if not (x.is_floating_point() and x.min() >= -1e-3 and x.max() <= 1 + 1e-3):
        raise ValueError(f"{expected}, not {x.dtype} from {x.min():g} to {x.max():g}")
    return F.interpolate(x.float(), (side, side), mode="bilinear", antialias=True)


def scale_rows(rows: Any, ranges: Tensor) -> Tensor:
    """Scale each column as training did. plumbing/columns.py explains ranges."""
    low, high, *bounds = ranges
    expected = f"need a tensor or array of N x {len(low)} finite numbers, as in the run's table"
    if isinstance(rows, Tensor):
        rows = rows.cpu()  # before the cast: on MPS, doing both at once can give zeros
    try:
        x = torch.as_tensor(rows, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError) as error:
        raise ValueError(expected) from error
    if x.ndim != 2 or x.shape[1] != len(low) or not x.isfinite().all():
        raise ValueError(f"{expected}; these have the shape {list(x.shape)}")
    if bounds:
        x = x.clamp(*bounds)
    return ((x - low) / torch.where(high > low, high - low, torch.inf)).float()
