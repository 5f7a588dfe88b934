"""Image files as arrays of bytes: decoded once, in parallel, and then cached."""

import contextlib
import hashlib
import multiprocessing
import os
import re
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError
from torch.utils.data import DataLoader

from plumbing.copies import THUMBNAIL, Looks, colours_of, hash_of
from plumbing.dataset import Dataset, Listing, assemble, check_size, sample
from plumbing.devices import cores, processes
from plumbing.display import live
from plumbing.errors import Mistake, some, warn
from plumbing.files import CannotWrite, atomic, locked
from plumbing.flags import digest
from plumbing.splits import number_classes

# Not all of Pillow's formats: for some it would start another program.
KINDS = "JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF", "JPEG2000", "QOI", "PCX", "TGA"
FORMATS = tuple(kind for kind in KINDS if kind in Image.registered_extensions().values())
UNSUPPORTED = {".heic": "HEIC", ".heif": "HEIF", ".jxl": "JPEG XL"}
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # an editor's history can be long
WHITES = 255, 1023, 4095, 16383, 65535  # of 8 to 16 bits; cameras save any of these in 16-bit files
OVERSHOOT = 0.25  # resizing leaves floats up to about this far outside 0 to 1; we clip those
NO_MEMORY = "does not fit in memory: make that image smaller, or move it away"


class Decoded(NamedTuple):
    pixels: np.ndarray  # 3 x size x size bytes
    original: int  # a hash of the image, which does not depend on the size
    white: int = 0  # if the file has integers of more than 8 bits: the value that became white


def square(image: Image.Image, size: int) -> Decoded:
    """The whole image, resized."""
    image = image if image.mode == "RGB" else image.convert("RGB")
    resized = image.resize((size, size), Image.Resampling.BILINEAR)
    return Decoded(np.asarray(resized).transpose(2, 0, 1), hash_of(image.tobytes()))


def smallest_white(brightest: float) -> int:
    return next((white for white in WHITES if white >= brightest), WHITES[-1])


def to_8_bits(image: Image.Image, white: int) -> tuple[Image.Image, int]:
    """A grey image of integers or floats as bytes, and its white. With a white of 0, we choose."""
    grey, tiff = np.asarray(image), getattr(image, "tag_v2", {})
    is_clear = grey == image.info.get("transparency", np.nan)
    low, high = grey.min(), grey.max(where=~is_clear, initial=0)
    if image.mode == "F":
        if not -OVERSHOOT <= low <= high <= 1 + OVERSHOOT:
            raise ValueError("its floats are not in 0 to 1")
        white, top = 0, 1
    else:
        if not 0 <= low <= high <= WHITES[-1]:
            raise ValueError(f"its values are not in 0 to {WHITES[-1]}")
        white = white or smallest_white(high)
        top = min(white, 4095) if tiff.get(258) == (12,) else white  # that tag counts the bits
    grey = grey.astype(np.float32).clip(0, top)
    if tiff.get(262) == 0:  # min-is-white, which Pillow inverts only up to 8 bits
        grey = top - grey
    grey[is_clear] = top
    return Image.fromarray((grey * np.float32(255 / top)).round().astype(np.uint8)), white


def decode(path: str, size: int, white: int) -> Decoded:
    """The picture that a viewer shows: upright, in RGB, over white."""
    image: Image.Image
    # Given a path, Pillow maps the file into memory, which scrambles a TIFF that is stored turned.
    with open(path, "rb") as file, Image.open(file, formats=FORMATS) as image:
        image.draft(None, (8 * size, 8 * size))  # a large JPEG is decoded at a fraction of its size
        image.load()
        is_jpeg = image.format in ("JPEG", "MPO")
        with contextlib.suppress(Exception):  # this can fail on odd tags, after turning the image
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I") or image.mode == "F":  # convert() would clip these at 255
            grey, white = to_8_bits(image, white)
            return Decoded(square(grey, size).pixels, hash_of(image.tobytes()), white)
        if image.has_transparency_data:
            layer = image.convert("RGBA")
            image = Image.new("RGB", layer.size, "white")
            image.paste(layer, mask=layer)
        decoded = square(image, size)
        if is_jpeg:  # its decoded pixels depend on the size, so hash the file
            file.seek(0)
            return decoded._replace(original=hash_of(file.read()))
        return decoded


def decode_each(paths: list[str], size: int, white: int) -> list[Decoded | str]:
    """For each file its pixels, or the reason why there are none."""
    results: list[Decoded | str] = []
    for path in paths:
        try:
            with warnings.catch_warnings(action="ignore"):  # Pillow's, on odd metadata
                results.append(decode(path, size, white))
        except MemoryError:
            results.append(NO_MEMORY)
        except UnidentifiedImageError:
            suffix = Path(path).suffix.lower()
            if suffix in UNSUPPORTED:
                results.append(f"{UNSUPPORTED[suffix]} is unsupported; convert these files to JPEG")
            else:
                results.append(f"damaged, or an unsupported kind of {suffix} file")
        except Exception as error:  # Pillow's decoders raise many kinds
            reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
            results.append(re.sub(r" \(.*?\)", "", reason))  # so that equal reasons share a line
    return results


def count_workers(files: int) -> int:
    """The number of decoding processes. With 0, this process decodes.

    torch's number of threads follows OMP_NUM_THREADS, so a user can lower it in a container. But
    torchrun sets it to 1, although only one of its processes decodes while the others wait.
    Threads in place of processes are too slow on small files, where Python's own code dominates.
    """
    allowed = cores() if processes() > 1 else torch.get_num_threads()
    # A worker that is not forked takes seconds to start, so it must have more to do.
    files_each = 32 if multiprocessing.get_start_method() == "fork" else 4096
    workers = min(allowed, 8, files // files_each)
    return workers if workers > 1 else 0


def decode_all(paths: list[str], size: int, white: int) -> dict[str, np.ndarray]:
    """x holds the images that decode. The rest are in `bad`, by position, with `reasons`."""
    loader = DataLoader(
        paths,  # type: ignore[arg-type,var-annotated]
        batch_size=16,
        collate_fn=partial(decode_each, size=size, white=white),
        num_workers=count_workers(len(paths)),
    )
    x = np.empty((len(paths), 3, size, size), dtype=np.uint8)
    originals = np.empty(len(paths), dtype=np.int64)
    bad: dict[int, str] = {}
    whites = set()
    for i, result in enumerate(result for batch in loader for result in batch):
        if isinstance(result, str):
            if result == NO_MEMORY:
                raise Mistake(f"{paths[i]} {NO_MEMORY}")
            bad[i] = result
        else:
            x[i - len(bad)], originals[i - len(bad)] = result.pixels, result.original
            whites.add(result.white)
        if i % 64 == 0:
            live(f"decoded {i:,} of {len(paths):,} images")
    live("")
    return {
        "x": x[: len(paths) - len(bad)],
        "originals": originals[: len(paths) - len(bad)],
        "whites": np.array(sorted(whites - {0}), dtype=np.int64),
        "bad": np.array(list(bad), dtype=np.int64),
        "reasons": np.array(list(bad.values()), dtype=str),
    }


def cached(
    paths: list[str], size: int, white: int, cache: Path, doing: str = "decoding"
) -> dict[str, np.ndarray]:
    """decode_all, from the cache if that is sound and was made from these very files."""
    state = hashlib.sha256(b"5")  # count this up when decode() gives other pixels
    for path in paths:
        state.update(ascii(path).encode())
        with contextlib.suppress(OSError):  # a missing file is named when it fails to decode
            stat = os.stat(path)
            state.update(f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}".encode())

    def stored() -> dict[str, np.ndarray] | None:
        # The cache is rebuilt if it is missing or damaged, or if a skipped file can now be read.
        with contextlib.suppress(Exception), open(cache, "rb") as file, np.load(file) as old:
            again = (decode_each([paths[i]], size, white)[0] for i in old["bad"])
            if old["state"] == state.hexdigest() and all(isinstance(r, str) for r in again):
                return {key: old[key] for key in old if key != "state"}
        return None

    if arrays := stored():
        return arrays
    try:
        with locked(Path(f"{cache}.lock")):  # one process decodes, and the others find its cache
            if not (arrays := stored()):
                print(
                    f"{doing} {len(paths):,} images; later runs read them from a cache", flush=True
                )
                arrays = decode_all(paths, size, white)
                with atomic(cache) as out:
                    np.savez(out, state=state.hexdigest(), **arrays)  # type: ignore[arg-type]
    except CannotWrite as error:
        warn(f"the images will be decoded on every run: {error}")
    return arrays or decode_all(paths, size, white)


def look_at(root: Path, names: list[str], *, size: int, limit: int | None, data_dir: Path) -> Looks:
    """The looks of these files. A file that cannot be read equals no other."""
    check_size(str(root), min(len(names), limit or len(names)), (3, size, size))  # before the wait
    paths = [os.path.join(root, name) for name in names]
    cache = data_dir / "cache" / f"{digest(f'{root.resolve()} thumbnails')}.npz"
    arrays = cached(paths, THUMBNAIL, 0, cache, doing="looking for copies among")
    thumbnails = np.zeros((len(names), 3, THUMBNAIL, THUMBNAIL), dtype=np.uint8)
    keys = np.arange(len(names), dtype=np.int64)
    good = np.delete(keys, arrays["bad"])
    thumbnails[good], keys[good] = arrays["x"], arrays["originals"]
    return keys, colours_of(thumbnails)


def read(
    source: str,
    root: Path,
    train: Listing,
    test: Listing,
    classes: list[str],
    *,
    size: int,
    limit: int | None,
    data_dir: Path,
    white: int,
) -> Dataset:
    """The data set whose listings name files under root. Its white is at least the given one."""
    train = sample(train, limit)
    check_size(source, len(train) + len(test), (3, size, size))
    names = [*train.ids.tolist(), *test.ids.tolist()]
    key = digest(f"{source} {root.resolve()} {size} {limit}")
    paths = [os.path.join(root, name) for name in names]
    arrays = cached(paths, size, 0, data_dir / "cache" / f"{key}.npz")
    # Each deep file has chosen a white of its own, but all must have the same one.
    whites = arrays["whites"].tolist()
    white = max(white, *whites) if whites else 0
    if set(whites) - {white}:
        arrays = cached(paths, size, white, data_dir / "cache" / f"{key}-{white}.npz")

    report_skipped(source, paths, arrays["bad"], arrays["reasons"])
    good = np.ones(len(names), dtype=bool)
    good[arrays["bad"]] = False
    dropped = test.dropped + Counter(unreadable=int((~good[len(train) :]).sum()))
    listed, train, test = train, train[good[: len(train)]], test[good[len(train) :]]
    if train.unlabelled.all():
        raise Mistake(f"{source}: no {'training ' if len(test) else ''}image could be decoded")
    x_train, x_test = np.split(arrays["x"], [len(train)])
    train_hashes, test_hashes = np.split(arrays["originals"], [len(train)])

    lost = set() if listed.y is None or train.y is None else set(listed.y) - set(train.y) - {-1}
    if lost:
        empty = some([classes[number] for number in sorted(lost)])
        warn(f"{source}: left out the classes of which no training image could be read: {empty}")
        decoded = test.ids
        train, test, classes = number_classes(source, named(train, classes), named(test, classes))
        kept = np.isin(decoded, test.ids)
        x_test, test_hashes = x_test[kept], test_hashes[kept]
    test.dropped += dropped
    skipped = [names[i] for i in arrays["bad"]]
    splits = train.filled(x_train, train_hashes), test.filled(x_test, test_hashes)
    return assemble(*splits, classes, skipped=skipped, white=white)


def report_skipped(source: str, paths: list[str], bad: np.ndarray, reasons: np.ndarray) -> None:
    """Name the files that could not be read. If they are many, the rest is no fair sample."""
    lines = [
        f"{some([paths[i] for i in bad[reasons == reason]], 5)}: {reason}"
        for reason in np.unique(reasons)
    ]
    if len(bad) > max(len(paths) / 10, 5):
        raise Mistake(
            f"{source}: {len(bad):,} of {len(paths):,} images cannot be read; mend them, or move"
            f" them away. {'. '.join(lines)}"
        )
    for line in lines:
        warn(f"skipped {line}")


def named(listing: Listing, classes: list[str]) -> Listing:
    """The listing with class names in place of class numbers. -1 becomes the blank label."""
    if listing.y is None:
        return listing
    return Listing(listing.ids, np.array([*classes, ""])[listing.y])
