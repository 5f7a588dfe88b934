"""Which files of a folder are samples, and of which split and class."""

import os
import unicodedata
from pathlib import Path

import numpy as np

from plumbing.dataset import Listing, number_classes
from plumbing.errors import Mistake, warn

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif"}
SUFFIXES |= {".ppm", ".pgm", ".heic", ".heif", ".avif"}  # the last three, to be named as skipped
TRAIN, TEST = ("train", "training"), ("test", "testing", "val", "valid", "validation")


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """What a folder holds, less what operating systems and notebooks leave there."""
    with os.scandir(folder) as found:
        visible = [e for e in found if not e.name.startswith(".") and e.name != "__MACOSX"]
    return sorted(visible, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if entry.is_dir()]


def pictures(folder: Path, above: tuple[Path, ...] = ()) -> list[str]:
    """The image files at any depth, relative to the folder. Links are followed, but not round."""
    if (real := folder.resolve()) in above:
        return []
    names = []
    for entry in entries(folder):
        if entry.is_dir():
            below = pictures(folder / entry.name, (*above, real))
            names += [f"{entry.name}/{name}" for name in below]
        elif os.path.splitext(entry.name)[1].lower() in SUFFIXES:
            names.append(entry.name)
    return names


def by_class(root: Path, split: str, classes: list[str] | None = None) -> Listing:
    """The images of root/split, labelled by their folders (all, or the given ones) if any."""
    folder = root / split
    if classes is None:
        classes, names = subfolders(folder), pictures(folder)
    else:
        classes = sorted(set(classes) & set(subfolders(folder)))
        names = [f"{name}/{file}" for name in classes for file in pictures(folder / name)]
    # By file name first, so that the order of the samples says nothing about their labels.
    names.sort(key=lambda name: (name.rpartition("/")[2], name))

    loose = sum("/" not in name for name in names)
    labels = None
    if 2 * loose < len(names):
        if loose:
            warn(f"{folder}: left out {loose} images that are in no class folder")
        names = [name for name in names if "/" in name]
        labels = [name.partition("/")[0] for name in names]
        for name in sorted(set(classes) - set(labels)):
            warn(f"{folder / name} has no images, so it is no class there")
    elif loose < len(names):
        warn(
            f"{folder} counts as unlabelled: {loose} of {len(names)} images are in no class folder"
        )
    ids = np.array([f"{split}/{name}" if split else name for name in names], dtype=str)
    if labels is None:
        return Listing(ids)
    # macOS and other systems spell an accent differently.
    return Listing(ids, np.array([unicodedata.normalize("NFC", label) for label in labels]))


def layout(root: Path) -> tuple[Listing, Listing, list[str]]:
    """A user's folder: given splits, class folders, or images alone."""
    found = subfolders(root)
    trains = [name for name in found if name.lower() in TRAIN]
    tests = [name for word in TEST for name in found if name.lower() == word]
    # Beside bus/ and car/, a train/ that holds only images is a class.
    split = trains[0] if trains and (tests or subfolders(root / trains[0])) else ""
    train, test = by_class(root, split), None
    if len(train) == 0:
        raise Mistake(f"--dataset: no images in {root / split}")

    if split:
        others = {name: by_class(root, name) for name in tests}
        # A labelled val/ goes before an unlabelled test/.
        best = min(tests, key=lambda n: (len(others[n]) == 0, others[n].y is None), default=None)
        test = others[best] if best and len(others[best]) > 0 else None
        for name in found:
            if name not in (split, best) and pictures(root / name):
                warn(f"{root / name} is not used; the splits are train/, and test/ or else val/")
    elif any("train" in name.lower() and subfolders(root / name) for name in found):
        warn(f"{root}: {', '.join(found[:5])} count as classes; name splits train/ and test/")
    return number_classes(str(root), train, test)


def keep_out(folder: Path, outputs: dict[str, str | None]) -> None:
    """Refuse to write into the user's folder, where our files would pass for samples."""
    for flag, path in outputs.items():
        if path and Path(path).resolve().is_relative_to(folder):
            raise Mistake(f"{flag} {path} lies in the data's folder; set {flag} outside {folder}")


def from_list(file: Path, prefix: str, classes: int, advice: str) -> Listing:
    """A published list, with lines of `path label`. The advice says where to get it."""
    if not file.is_file():
        raise Mistake(f"{file} is missing. {advice}")
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
        rows = [line.strip().rsplit(maxsplit=1) for line in lines if line.strip()]
        ids, y = zip(*[(prefix + path, int(label)) for path, label in rows], strict=True)
    except ValueError as error:
        raise Mistake(f"{file} must have lines of `path label`. {advice}") from error
    if not 0 <= min(y) <= max(y) < classes:
        raise Mistake(f"{file} must have labels from 0 to {classes - 1}. {advice}")
    if not (images := (file.parent / ids[0]).parent).is_dir():
        raise Mistake(f"{images} is missing. {advice}")
    return Listing(np.array(ids), np.array(y))
