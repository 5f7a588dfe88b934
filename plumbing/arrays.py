"""Arrays as a data set: the user's .npz of images or of a table. Nothing is unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from plumbing.columns import ranges_of, row_hashes, row_numbers, scaled
from plumbing.copies import THUMBNAIL, Looks, colours_of, keys_of
from plumbing.dataset import (
    MAX_BYTES,
    Dataset,
    Listing,
    Scaling,
    Split,
    assemble,
    check_size,
    sample,
)
from plumbing.errors import Mistake, some, warn
from plumbing.images import OVERSHOOT, WHITES, smallest_white, square
from plumbing.splits import hold_out, number_classes

KEYS = ("x_train", "y_train", "x_test", "y_test")
EXPORTED = ("files_", "rows_", "domains_")  # the further arrays in a file from probe.py --export
MISSING = ("nan", "NaN", "<NA>")  # what numpy and pandas make of a gap in text labels
NO_VOLUMES = "images must have one channel or three, and we read no volumes or videos"
SAVE = "np.savez('data.npz', x_train=x, y_train=y)"


@contextmanager
def readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise Mistake(f"{path} is damaged or no .npz ({error}); write it with {SAVE}") from error
    except MemoryError as error:
        raise Mistake(f"{path} does not fit in memory ({error}); save fewer samples") from error


def shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """The shape of each array, checked from the headers alone, before any data is read."""
    found, size = {}, 0
    with readable(path), zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            if not member.endswith(".npy"):
                continue
            with archive.open(member) as file:
                if np.lib.format.read_magic(file) == (1, 0):
                    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                else:
                    shape, _, dtype = np.lib.format.read_array_header_2_0(file)
            key = member.removesuffix(".npy")
            if dtype.hasobject or (key.startswith("x_") and dtype.kind not in "buif"):
                what = "pickled objects" if dtype.hasobject else f"{dtype}, not numbers"
                texts = f"np.array(['' if v is None else str(v) for v in {key}.flat])"
                mend = f"{key}.astype(float)" if key.startswith("x_") else texts
                raise Mistake(f"{path}: {key} holds {what}; save {mend}")
            found[key] = shape
            size += math.prod(shape) * dtype.itemsize if key in KEYS else 0
    if problem := misshapen(found):
        raise Mistake(f"{path}: {problem}")
    if size > MAX_BYTES:
        remedy = "save fewer samples, or save images as uint8"
        raise Mistake(f"{path} holds {size / 2**30:.1f} GiB, and the limit is 16: {remedy}")
    return found


def misshapen(found: dict[str, tuple[int, ...]]) -> str | None:
    """What is wrong with arrays of these shapes, and the line of numpy that mends it."""
    if "x_train" not in found:
        return f"there is no x_train among {list(found)}; write it with {SAVE}"
    for split in "train", "test":
        x, y = f"x_{split}", f"y_{split}"
        if x not in found:
            return f"there is {y} but no {x}" if y in found else None
        shape = found[x]
        if len(shape) > 4:
            return f"{x} is {shape}; {NO_VOLUMES}"
        if len(shape) < 2 or 0 in shape[1:] or found["x_train"][0] == 0:
            one_row = f" (for a single row, {x}[None])" if len(shape) == 1 else ""
            problem = f"{x} is {shape}, not N x H x W (x 3) or N x D{one_row}"
            return f"{problem}; try {x}.reshape(len({x}), -1)"
        if len(shape) == 4 and shape[3] not in (1, 3):
            return f"{x} is {shape}, not N x H x W x 3; {channel_advice(x, shape)}"
        if 2 in (len(shape), len(found["x_train"])) and shape[1:] != found["x_train"][1:]:
            return f"{x} is {shape} but x_train is {found['x_train']}; give both the same columns"
        if y in found and found[y] not in (shape[:1], (shape[0], 1)):
            problem = f"{y} is {found[y]}, but {x} needs {shape[0]} labels"
            if len(found[y]) != 2:
                return problem
            return (
                f"{problem}. A sample takes one label, so rows with no tag or several cannot be"
                f" used. Only if every row has exactly one 1, save {y}.argmax(1)"
            )
    return None


def channel_advice(x: str, shape: tuple[int, ...]) -> str:
    if shape[1] in (1, 3):
        return f"save {x}.transpose(0, 2, 3, 1)"
    if shape[3] == 4:
        return f"if the fourth channel is transparency, save {x}[..., :3]"
    if shape[1] == 4:
        return f"if the fourth channel is transparency, save {x}[:, :3].transpose(0, 2, 3, 1)"
    return NO_VOLUMES


def looks_like_one_image(found: dict[str, tuple[int, ...]]) -> str | None:
    """A sentence if an array without labels is H x W x 3, which we read as H very thin images."""
    for split in "train", "test":
        x, shape = f"x_{split}", found.get(f"x_{split}", ())
        if len(shape) == 3 and shape[2] in (1, 3, 4) and f"y_{split}" not in found:
            return (
                f"{x} is {shape}, which means {shape[0]} grey images that are {shape[2]} pixels"
                f" wide. If it is one image, save image[None]; if not, save {x}[..., None]"
            )
    return None


def sample_shape(found: dict[str, tuple[int, ...]], size: int) -> tuple[int, ...]:
    """The shape of one sample once it is loaded."""
    return found["x_train"][1:] if len(found["x_train"]) == 2 else (3, size, size)


def is_table(name: str) -> bool:
    path = Path(name)
    return path.is_absolute() and path.is_file() and len(shapes(path)["x_train"]) == 2


def read(
    path: Path,
    size: int,
    limit: int | None,
    scaling: Scaling | None = None,
    taught: Sequence[str] = (),
) -> Dataset:
    found = shapes(path)
    if unused := [key for key in found if key not in KEYS and not key.startswith(EXPORTED)]:
        warn(f"{path}: ignoring {', '.join(unused)}; the names we read are {', '.join(KEYS)}")
    if doubt := looks_like_one_image(found):
        warn(f"{path}: {doubt}")
    count = min(found["x_train"][0], limit or math.inf) + found.get("x_test", (0,))[0]
    check_size(str(path), int(count), sample_shape(found, size))
    return build(str(path), load(path), size, limit, scaling, taught)


def load(path: Path) -> dict[str, np.ndarray]:
    with readable(path), np.load(path) as archive:
        return {key: archive[key] for key in KEYS if key in archive}


def build(
    source: str,
    arrays: Mapping[str, np.ndarray],
    size: int,
    limit: int | None,
    scaling: Scaling | None = None,
    taught: Sequence[str] = (),
) -> Dataset:
    """The data set in these arrays. A table takes the ranges of scaling, or else its own."""
    check_values(source, arrays)
    listings = {}
    for split in "train", "test":
        if (x := arrays.get(f"x_{split}")) is not None and len(x) > 0:
            y = arrays.get(f"y_{split}")
            y = None if y is None else plain_labels(source, f"y_{split}", y)
            listings[split] = Listing(np.arange(len(x)), y)
    blank = blank_labels(source, [part.y for part in listings.values() if part.y is not None])
    train, test, classes = number_classes(
        source, listings["train"], listings.get("test"), blank, taught
    )
    x_train, held_out = arrays["x_train"], None
    counters = row_numbers(x_train) if x_train.ndim == 2 else []
    if "test" not in listings and classes:
        held, held_out = hold_out(train, look_at(x_train, train[~train.unlabelled], counters))
        train, test = train[~held], train[held]
    train = sample(train, limit)
    parts = (x_train, train), (arrays["x_test"] if "test" in listings else x_train, test)

    if x_train.ndim > 2:
        check_size(source, len(train) + len(test), (3, size, size))
        first, second = (resized(x, listing, size) for x, listing in parts)
        return assemble(first, second, classes, held_out=held_out)

    ranges = ranges_of(source, x_train, train.ids, counters, scaling or Scaling())
    leak = ""
    if in_use := [j for j in counters if ranges[1, j] > ranges[0, j]]:
        leak = (
            f"the network reads column {some(in_use)}, whose row numbers can give labels away."
            " Train a new one, without --init"
        )
    first, second = (part.filled(scaled(x, part.ids, ranges), None) for x, part in parts)
    as_stored = torch.from_numpy(ranges)
    return assemble(first, second, classes, ranges=as_stored, leak=leak, held_out=held_out)


def look_at(x: np.ndarray, listing: Listing, counters: list[int]) -> Looks:
    """The looks of these samples. Rows that differ only in their row numbers are equal."""
    if x.ndim > 2:
        thumbnails = resized(x, listing, THUMBNAIL)
        return keys_of(thumbnails), colours_of(thumbnails.x.numpy())
    return row_hashes(x, without=counters)[listing.ids], None


def check_values(source: str, arrays: Mapping[str, np.ndarray]) -> None:
    samples = {key: arrays[key] for key in ("x_train", "x_test") if len(arrays.get(key, ()))}
    spans = {key: (float(x.min()), float(x.max())) for key, x in samples.items()}  # or NaN
    for key, x in samples.items():
        if not np.isfinite(spans[key]).all():
            place = np.unravel_index(np.isfinite(x).argmin(), x.shape)
            where = f"row {place[0]}, column {place[1]}" if x.ndim == 2 else f"image {place[0]}"
            raise Mistake(
                f"{source}: {key} has {x[place]} in {where}, counted from 0; drop or fill it, as in"
                f" np.nan_to_num({key}, posinf=0, neginf=0)"
            )
    check_pixels(source, {key: x.dtype for key, x in samples.items() if x.ndim > 2}, spans)


def check_pixels(source: str, dtypes: dict[str, np.dtype], spans: dict[str, Any]) -> None:
    """Refuse images in other units. spans has each array's lowest and highest value."""
    wrong = []
    for key, dtype in dtypes.items():
        low, high = spans[key]
        if dtype.kind in "iu" and (low, high) == (0, 1):
            raise Mistake(f"{source}: as bytes, {key}'s 0 and 1 are both black; save {key} * 1.0")
        if low < -OVERSHOOT or high > (1 if dtype.kind == "f" else 255) + OVERSHOOT:
            wrong.append(key)
    if not wrong:
        return
    # One formula must serve both splits, or else the test images would be lighter or darker.
    low, high = min(spans[key][0] for key in wrong), max(spans[key][1] for key in wrong)
    if low >= 0 and high <= WHITES[-1]:
        formulas = [f"{key} / {smallest_white(high)}" for key in wrong]
    else:
        formulas = [f"({key} - {low}) / {high - low}" for key in wrong]
    raise Mistake(
        f"{source} has {dtypes[wrong[0]]} from {low:g} to {high:g}, but images are bytes, or floats"
        " in 0 to 1. For a trained run, scale them like its training images. For a new run, save"
        f" {' and '.join(formulas)}"
    )


def plain_labels(source: str, key: str, y: np.ndarray) -> np.ndarray:
    """Labels as a vector of integers or of strings. A missing one becomes ""."""
    y = y.reshape(-1)
    if y.dtype.kind == "S":
        y = np.char.decode(y, errors="backslashreplace")
    if y.dtype.kind == "U":
        return np.where(np.isin(y, MISSING), "", y)
    if y.dtype.kind in "iu":
        return y
    if y.dtype.kind in "bf" and not np.isinf(y).any() and not np.nan_to_num(np.mod(y, 1)).any():
        numbers, gaps = np.nan_to_num(y).astype(np.int64), np.isnan(y)
        return np.where(gaps, "", numbers.astype(str)) if gaps.any() else numbers
    raise Mistake(f"{source}: {key} must be classes, as integers or strings ('' for no label)")


def blank_labels(source: str, labels: list[np.ndarray]) -> tuple[str, ...]:
    """The values that mean "no label": "", and -1 (as in scikit-learn) unless it is a class."""
    names = {str(name) for y in labels for name in np.unique(y)}
    others = names - {"-1", ""}
    numbers = [int(name) for name in others if name.removeprefix("-").isdecimal()]
    # -1 is a class if there is only one other, or if another is negative too.
    if "-1" not in names or len(others) < 2 or min(numbers, default=0) < 0:
        return ("",)
    if max(numbers, default=0) <= 1:
        raise Mistake(
            f"{source}: is -1 a class, or does it mean no label? For a class, save"
            " np.where(y.astype(str) == '-1', 'minus', y.astype(str)). For no label, write '' in"
            " place of 'minus'"
        )
    warn(f"{source}: -1 is read as no label; if it is a class, save y.astype(int) + 1")
    return "", "-1"


def resized(x: np.ndarray, listing: Listing, size: int) -> Split:
    images = np.empty((len(listing), 3, size, size), dtype=np.uint8)
    originals = np.empty(len(listing), dtype=np.int64)
    for i, row in enumerate(listing.ids):
        pixels = x[row, ..., 0] if x.shape[3:] == (1,) else x[row]
        if x.dtype.kind in "bf":
            pixels = (pixels * np.float32(255)).round().clip(0, 255)
        image = square(Image.fromarray(pixels.astype(np.uint8)), size)
        images[i], originals[i] = image.pixels, image.original
    return listing.filled(images, originals)
