"""Recognising copies: equal samples by their hashes, and edited images by lying side by side."""

import hashlib
import re

import numpy as np

from plumbing.dataset import Listing, Split

FEW = 0.01  # published data sets have copies too, but no more than this share
THUMBNAIL = 16  # pixels. We compare colours at one size, so that --image-size changes no split.
Looks = tuple[np.ndarray, np.ndarray | None]  # a hash of each sample, and the colours of images

# ---- Equal samples


def hash_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def hashes(x: np.ndarray) -> np.ndarray:
    """A hash of each sample's values. Adding 0 turns -0.0 into 0.0."""
    return np.array([hash_of((sample + 0).tobytes()) for sample in x], dtype=np.int64)


def keys_of(split: Split) -> np.ndarray:
    """A hash of each sample's content. An image's is from before it was resized."""
    return hashes(split.x.numpy()) if split.originals is None else split.originals


def distinct(keys: np.ndarray) -> np.ndarray:
    """The rows in which a key occurs for the first time."""
    return np.sort(np.unique(keys, return_index=True)[1])


def are_few(keys: np.ndarray) -> bool:
    """Whether these keys have no more repeats than a published data set."""
    return len(keys) - len(np.unique(keys)) <= FEW * len(keys)


# ---- Edited copies, and the frames of a video


def colours_of(images: np.ndarray) -> np.ndarray:
    """32 of each channel's values in sorted order, which a mirror leaves alone."""
    colours = np.empty((len(images), 3, 32), dtype=np.float32)
    places = ((np.arange(32) + 0.5) / 32 * images.shape[-1] ** 2).astype(int)
    for start in range(0, len(images), 1024):
        block = images[start : start + 1024]
        ordered = np.sort(block.reshape(len(block), 3, -1), kind="stable")
        colours[start : start + 1024] = ordered[..., places]
    return colours.reshape(len(images), -1)


def side_by_side(listing: Listing, colours: np.ndarray, is_first: np.ndarray) -> list[np.ndarray]:
    """The row numbers of each class whose edited copies lie side by side, shaped by in_order.

    An image is far closer to its copy than to a distant image. That must hold for 40% of all
    successors, or for 50% of those in one class. Without copies, it holds for about 20%.
    is_first is False for each exact copy. Exact copies keep their place, so that the blocks stay
    equally long, but we do not compare their colours.
    """
    assert listing.y is not None
    names = [as_people_sort(str(name)) for name in listing.ids]
    order = np.array(sorted(range(len(names)), key=names.__getitem__), dtype=int)
    order = order[np.argsort(listing.y[order], kind="stable")]
    classes = np.split(order, np.flatnonzero(np.diff(listing.y[order])) + 1)
    classes = [rows[in_order(colours[rows])] for rows in classes if is_first[rows].sum() >= 4]
    classes = [rows[is_first[rows].any(axis=1)] for rows in classes]  # drop lines of exact copies
    close = [successor_is_close(colours[rows[is_first[rows]]]) for rows in classes]
    if close and is_above(0.4, np.concatenate(close)):
        return classes
    return [rows for rows, of_class in zip(classes, close, strict=True) if is_above(0.5, of_class)]


def in_order(colours: np.ndarray) -> np.ndarray:
    """The places of a class's images, in the order that puts the most similar ones side by side.

    Copies often come in blocks: dark_1 ... dark_n, and then flip_1 ... flip_n. So we try up to ten
    blocks of ten or more images. The result has a column for each block.
    """
    n, both = len(colours), raw_and_standardised(colours)
    counts = [k for k in range(1, 11) if k == 1 or (n % k == 0 and n // k >= 10)]
    orders = [np.arange(n).reshape(k, -1).T for k in counts]
    return min(orders, key=lambda order: distances(both[order.ravel()], 1).mean())


def as_people_sort(name: str) -> list[str | int]:
    """A key that puts 9.png before 10.png."""
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def raw_and_standardised(colours: np.ndarray) -> np.ndarray:
    """N x 2 x 96: the colours as they are, and without each image's brightness and contrast."""
    centred = colours - colours.mean(axis=1, keepdims=True)
    deviation = np.abs(centred).mean(axis=1, keepdims=True)
    return np.stack([colours, centred / (deviation + 1)], axis=1)  # + 1: never divide by 0


def distances(both: np.ndarray, offset: int) -> np.ndarray:
    """How unlike each image is to the one this many places on. The first follows the last.

    This is the geometric mean of the distances in both forms of raw_and_standardised.
    """
    raw, standardised = np.abs(both - np.roll(both, -offset, axis=0)).sum(axis=2).T
    return np.sqrt(raw * standardised)


def successor_is_close(colours: np.ndarray) -> np.ndarray:
    """For each image: how often its successor is under half as far as a distant image, of eight."""
    both = raw_and_standardised(colours)
    offsets = np.linspace(2, len(both) - 1, 10)[1:-1].astype(int)
    to_successor = distances(both, 1)
    return np.mean([to_successor < distances(both, offset) / 2 for offset in offsets], axis=0)


def is_above(share: float, close: np.ndarray) -> bool:
    """Whether the mean is above this share, and three standard errors above the usual 20%."""
    return close.mean() > max(share, 0.2 + 3 * 0.5 / len(close) ** 0.5)


def folds_without_leaks(images: Split) -> tuple[Split, np.ndarray]:
    """For the test of the views: drop exact copies, and give each image one of five folds.

    Edited copies share a fold, from 0 to 4. An image that may go into any fold gets -1.
    """
    keys, colours = hashes(images.x.numpy()), colours_of(images.x.numpy())
    is_first, folds = np.ones(len(images), dtype=bool), np.full(len(images), -1)
    if not are_few(keys):
        is_first = np.isin(np.arange(len(images)), distinct(keys))
    for rows in side_by_side(Listing(images.ids, images.labels.numpy()), colours, is_first):
        folds[rows] = np.arange(len(rows))[:, None] * 5 // len(rows)
    return (images, folds) if is_first.all() else (images[is_first], folds[is_first])
