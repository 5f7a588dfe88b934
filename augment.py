"""Views of a batch: SimSiam's for images (Appendix B.2), and DACL's for any data.

A view is a randomly changed copy of a sample. Two views of one sample are a positive pair.
Each function here takes a batch of floats in 0 to 1, and returns a batch on the same device.
Images must have three channels, so repeat a grey channel three times.

Every sample gets its own random changes. That is why we do not call torchvision's transforms:
given a batch, they change all of its images in the same way.

The last function, colour_map, is not a view. It gives one domain the colours of another.
"""

import math
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

View = Callable[[Tensor], Tensor]
# To add a view, put its name here, and its function into the dict in choose.
VIEWS = ["simsiam", "gaussian", "dacl", "dacl+", "binary"]


def choose(args: Namespace) -> list[View]:
    """The view that --views names, in a list. For simsiam+dacl the list has two views."""
    views: dict[str, View] = {
        "simsiam": partial(
            simsiam,
            flip=args.flip,
            scale=args.view_scale,
            blurred=args.blur,
            recolour=args.recolour,
        ),
        "gaussian": partial(gaussian, sigma=args.sigma),
        "dacl": partial(linear_mix, alpha=args.alpha),
        "dacl+": partial(any_mix, alpha=args.alpha, rho=args.rho),
        "binary": partial(binary_mix, rho=args.rho),
    }
    if args.views == "simsiam+dacl":
        return [views["simsiam"], views["dacl"]]
    return [views[args.views]]


# ---- The paper's views, from SimSiam (Chen and He, 2021). Images are N x 3 x side x side.

JITTER = 0.8  # the probability that a view's colours are jittered


def simsiam(
    images: Tensor,
    flip: bool = True,
    scale: float = 1.0,
    blurred: bool = True,
    recolour: bool = True,
) -> Tensor:
    """Crop, flip, colour jitter, grey and blur, each with SimSiam's ranges and probability.

    scale is not in the paper. Below 1, it makes views smaller than images, and training faster.
    Without recolour, the colours stay, and only the brightness and the contrast vary.
    """
    n, _, _, side = images.shape
    boxes, mirror = random_boxes(n, side, images.device), chance(images, 0.5 if flip else 0)
    images = crop(images, boxes, mirror, out=max(round(scale * side), 2))

    # Every step runs on the whole batch. An image that should skip a step gets the parameter that
    # changes nothing, such as a brightness factor of 1.
    jitter = chance(images, JITTER)
    images = brightness(images, 1 + jitter * uniform(images, -0.4, 0.4))
    images = contrast(images, 1 + jitter * uniform(images, -0.4, 0.4))
    if recolour:
        images = recoloured(images, jitter)
    if blurred:
        sigma = torch.where(chance(images, 0.5), uniform(images, 0.1, 2.0), 1e-3)
        images = blur(images, sigma)
    return images


def recoloured(images: Tensor, jitter: Tensor) -> Tensor:
    """The images marked by jitter get a random saturation and hue. A fifth of all turn grey."""
    images = saturation(images, 1 + jitter * uniform(images, -0.4, 0.4))
    images = hue(images, jitter * uniform(images, -0.1, 0.1))
    return saturation(images, 1 - chance(images, 0.2).float())  # a saturation of 0 is grey


def uniform(images: Tensor, low: float, high: float) -> Tensor:
    """A random number for each image, as N x 1 x 1 x 1."""
    return low + (high - low) * torch.rand(len(images), 1, 1, 1, device=images.device)


def chance(images: Tensor, p: float) -> Tensor:
    """For each image, True with probability p."""
    return uniform(images, 0, 1) < p


def random_boxes(n: int, side: int, device: torch.device) -> Tensor:
    """n boxes as (top, left, height, width): 0.2 to 1 of the area, at ratios of 3/4 to 4/3."""
    tries = 10  # a box may be wider or taller than the image, so draw ten and keep the first fit
    area = side**2 * (0.2 + 0.8 * torch.rand(n, tries, device=device))
    ratio = torch.exp(math.log(4 / 3) * (2 * torch.rand(n, tries, device=device) - 1))
    sizes = torch.stack([area / ratio, area * ratio], dim=2).sqrt().round()  # n x tries x 2
    first_fit = (sizes <= side).all(dim=2, keepdim=True).int().argmax(dim=1, keepdim=True)
    size = sizes.take_along_dim(first_fit, dim=1).squeeze(1).clamp(1, side)  # n x 2
    corner = (torch.rand(n, 2, device=device) * (side - size + 1)).floor()
    return torch.cat([corner, size], dim=1)


def crop(images: Tensor, boxes: Tensor, mirror: Tensor, out: int) -> Tensor:
    """Stretch each image's box to out x out, and mirror it where asked."""
    side = images.shape[-1]
    pixels = torch.arange(out, device=images.device)
    corner, size = boxes[:, :2, None], boxes[:, 2:, None]  # N x 2 x 1: vertical, horizontal
    # Where in the image each output row, and each output column, is read: N x 2 x out.
    source = corner + ((pixels + 0.5) * size / len(pixels) - 0.5).clamp(min=0).minimum(size - 1)
    rows, columns = source.unbind(dim=1)
    columns = torch.where(mirror.view(-1, 1), columns.flip(1), columns)
    grid = torch.stack(torch.broadcast_tensors(columns[:, None, :], rows[:, :, None]), dim=3)
    return F.grid_sample(images, (2 * grid + 1) / side - 1, align_corners=False)


def luminance(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


# In the functions below, factor, turns and sigma are N x 1 x 1 x 1: one value for each image.


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return (images * factor).clamp(0, 1)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    mean = luminance(images).mean(dim=(2, 3), keepdim=True)
    return (images * factor + mean * (1 - factor)).clamp(0, 1)


def saturation(images: Tensor, factor: Tensor) -> Tensor:
    return (images * factor + luminance(images) * (1 - factor)).clamp(0, 1)


def hue(images: Tensor, turns: Tensor) -> Tensor:
    """Turn each pixel around the HSV colour wheel. Its highest and lowest channel values stay."""
    red, green, blue = images.split(1, dim=1)
    high, low = images.amax(dim=1, keepdim=True), images.amin(dim=1, keepdim=True)
    chroma = (high - low).clamp(min=1e-8)
    angle = torch.where(green == high, 2 + (blue - red) / chroma, 4 + (red - green) / chroma)
    angle = torch.where(red == high, (green - blue) / chroma, angle) / 6 + turns
    offset = angle - torch.arange(3, device=images.device).view(3, 1, 1) / 3  # from R, G and B
    distance = (offset - offset.round()).abs()  # the short way round
    # A channel is at its highest within 1/6 of a turn of its own hue, and lowest beyond 1/3.
    return low + chroma * (2 - 6 * distance).clamp(0, 1)


def blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Gaussian blur, with a kernel about a tenth of the side: down the rows, then across."""
    side = images.shape[-1]
    radius = max(side // 20, 1)
    offsets = torch.arange(-radius, radius + 1, device=images.device).view(-1, 1, 1, 1, 1)
    weights = torch.softmax(-((offsets / sigma) ** 2) / 2, dim=0)  # taps x N x 1 x 1 x 1
    images = F.pad(images, [radius] * 4, mode="reflect")
    for dim in 2, 3:
        blurred = weights[0] * images.narrow(dim, 0, side)
        for tap in range(1, 2 * radius + 1):
            blurred.addcmul_(weights[tap], images.narrow(dim, tap, side))
        images = blurred
    return images


# ---- DACL's views (Verma et al., 2021). x is a batch of any shape: images, or rows of a table.
# A mix blends each sample with a partner, which is another sample of the batch, drawn at random.
# Each mix repeats the line that draws the partners, so that it can be pasted alone.


def gaussian(x: Tensor, sigma: float = 0.1) -> Tensor:
    """DACL's baseline: x + N(0, sigma^2)."""
    return x + sigma * torch.randn_like(x)


def linear_mix(x: Tensor, alpha: float = 0.9) -> Tensor:
    """lambda * x + (1 - lambda) * partner, with lambda ~ U(alpha, 1)."""
    n = len(x)
    partner = x[(torch.arange(n, device=x.device) + torch.randint(1, n, [n], device=x.device)) % n]
    lam = alpha + (1 - alpha) * torch.rand([n] + [1] * (x.ndim - 1), device=x.device)
    return lam * x + (1 - lam) * partner


def geometric_mix(x: Tensor, alpha: float = 0.9) -> Tensor:
    """x^lambda * partner^(1 - lambda), with lambda ~ U(alpha, 1). A negative value counts as 0."""
    n = len(x)
    partner = x[(torch.arange(n, device=x.device) + torch.randint(1, n, [n], device=x.device)) % n]
    lam = alpha + (1 - alpha) * torch.rand([n] + [1] * (x.ndim - 1), device=x.device)
    return x.clamp(min=0) ** lam * partner.clamp(min=0) ** (1 - lam)


def binary_mix(x: Tensor, rho: float = 0.1) -> Tensor:
    """x, with each value taken from the partner with probability rho."""
    n = len(x)
    partner = x[(torch.arange(n, device=x.device) + torch.randint(1, n, [n], device=x.device)) % n]
    return torch.where(torch.rand(x.shape, device=x.device) < rho, partner, x)


def any_mix(x: Tensor, alpha: float = 0.9, rho: float = 0.1) -> Tensor:
    """DACL+: for each sample, one of the three mixes above."""
    mixes = torch.stack([linear_mix(x, alpha), geometric_mix(x, alpha), binary_mix(x, rho)])
    return mixes[torch.randint(3, [len(x)], device=x.device), torch.arange(len(x), device=x.device)]


# ---- Not in the paper: matching colours, for adaptation


def colour_map(target: Tensor, source: Tensor) -> Callable[[Tensor], Tensor]:
    """A function that gives the target's images the colours of the source's.

    It maps every pixel linearly, so that the mean and the 3 x 3 covariance of the target's pixels
    become the source's. Of all such maps, it moves the colours least (Pitié and Kokaram, 2007).
    """

    def check(images: Tensor) -> None:
        if ((images < -0.25) | (images > 1.25)).any():  # resizing can overshoot a little
            found = f"from {images.min():g} to {images.max():g}"
            raise ValueError(f"colour_map needs pixels in 0 to 1, and these run {found}")

    def moments(images: Tensor) -> tuple[Tensor, Tensor]:
        check(images)
        pixels = images.cpu().transpose(0, 1).flatten(1).double()  # 3 x all pixels
        return pixels.mean(dim=1), pixels.cov() + 1e-4 * torch.eye(3)  # invertible even for grey

    def power(matrix: Tensor, exponent: float) -> Tensor:
        values, vectors = torch.linalg.eigh(matrix)
        return (vectors * values**exponent) @ vectors.T

    (target_mean, t), (source_mean, s) = moments(target), moments(source)
    matrix = power(t, -0.5) @ power(power(t, 0.5) @ s @ power(t, 0.5), 0.5) @ power(t, -0.5)
    shift = source_mean - matrix @ target_mean

    def matched(images: Tensor) -> Tensor:
        check(images)
        pixels = F.linear(images.movedim(1, 3), matrix.to(images), shift.to(images))
        return pixels.movedim(3, 1).clamp(0, 1)

    return matched
