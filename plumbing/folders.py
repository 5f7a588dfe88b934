"""Which files of a folder are samples, and of which split and class."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from plumbing import splits
from plumbing.copies import Looks
from plumbing.dataset import HeldOut, Listing
from plumbing.errors import Mistake, some, warn
from plumbing.splits import number_classes, subjects

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif"}
SUFFIXES |= {".avif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".tga", ".pcx", ".qoi"}
SUFFIXES |= {".heic", ".heif", ".jxl"}  # we cannot read these, and say so
LITTER = re.compile(
    r"\.|[@#$](recycle|(recently-)?snapshot)"
    r"|(__MACOSX|@eaDir|@__thumb|lost\+found|System Volume Information)$",
    re.I,
)
FILE_NAME = re.compile(r".*\.[a-z]\w{1,3}", re.I)  # notes.txt, but not 001.albatross
UNLABELLED = re.compile(r"(^|/)unlabell?ed/.*", re.I)
TRAIN, TEST = ("train", "training"), ("test", "testing", "val", "valid", "validation")
# The training files, the test files, the classes, and how we held the test files out, if we did.
Layout = tuple[Listing, Listing, list[str], HeldOut | None]
Look = Callable[[list[str]], Looks]  # reads these files, to compare them


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """What a folder holds, less what operating systems, file servers and notebooks leave."""
    with os.scandir(folder) as found:
        visible = [entry for entry in found if not LITTER.match(entry.name)]
    return sorted(visible, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if entry.is_dir()]


def pictures(folder: Path) -> list[str]:
    """The image files at any depth, relative to the folder."""
    found = list(walk(folder, above=()))
    if dead := [name for name in found if name.endswith("/")]:
        raise Mistake(f"in {folder}, these links lead nowhere: {some(dead)}; mend or delete them")
    return found


def walk(folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
    """The image files, and with a / any dead link to a folder. It follows links, except loops."""
    if (real := folder.resolve()) in above:
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in walk(Path(entry), (*above, real)))
        elif os.path.splitext(entry.name)[1].lower() in SUFFIXES:
            yield entry.name
        elif not (FILE_NAME.fullmatch(entry.name) or os.path.exists(entry)):
            yield f"{entry.name}/"


def by_class(root: Path, split: str, classes: list[str] | None = None) -> Listing:
    """The images in root/split, labelled by their subfolders. classes can choose among those."""
    folder = root / split
    if classes is None:
        classes, names = subfolders(folder), pictures(folder)
    else:
        classes = sorted(set(classes) & set(subfolders(folder)))
        names = [f"{name}/{file}" for name in classes for file in pictures(folder / name)]
    # By file name first, so that the order of the samples says nothing about their labels.
    names.sort(key=lambda name: (name.rpartition("/")[2], name))

    loose = sum("/" not in name for name in names)
    others = sum(not UNLABELLED.search(name) for name in names) - loose
    y = None
    if loose < others:
        if loose:
            warn(f"{folder}: left out {loose} images that are in no class folder")
        names = [name for name in names if "/" in name]
        for name in sorted(set(classes) - {name.partition("/")[0] for name in names}):
            warn(f"{folder / name} has no images, so it is no class there")
        y = np.array([label_of(name) for name in names])
    elif others:
        warn(f"{folder} counts as unlabelled: {loose} of {len(names)} images are in no class")
    return Listing(np.array([posixpath.join(split, name) for name in names], dtype=str), y)


def label_of(path: str) -> str:
    """Read a label from a path that begins at the class: cat/tom/1.jpg gives cat."""
    if "/" not in path or UNLABELLED.search(path):
        return ""
    # macOS encodes accented letters differently from other systems.
    return unicodedata.normalize("NFC", path.partition("/")[0])


def labels_of(root: Path, files: list[str]) -> dict[str, str]:
    """The label that training would read for each of root's files, if it is in a split."""
    _, _, inner, tests = find_splits(root, files)
    return {
        file: label_of(file.removeprefix(folder))
        for folder in (inner, *tests.values())
        for file in files
        if file.startswith(folder)
    }


def unwrap(names: list[str], folder: str = "") -> str:
    """Skip folders that only wrap the data: for archive/pets/cat/1.jpg, return archive/pets/."""
    inside = [name.removeprefix(folder) for name in names if name.startswith(folder)]
    paths = [UNLABELLED.sub(r"\1", name).split("/")[:-1] for name in inside]
    common = os.path.commonprefix([path for path in paths if path])
    deeper = [name.count("/") > len(common) for name in inside if not UNLABELLED.search(name)]
    return posixpath.join(folder, *common, "") if 2 * sum(deeper) > len(deeper) else folder


def layout(root: Path, look: Look, taught: Sequence[str] = ()) -> Layout:
    """A user's folder, by the rules in docs/data.md. number_classes explains taught."""
    files = pictures(root)
    top, train_folder, inner, test_folders = find_splits(root, files)
    train = by_class(root, inner)
    if len(train) == 0:
        raise Mistake(f"--dataset: no images in {root / train_folder}")
    classes = set() if train.y is None else set(train.y) - {""}

    usable = {}
    for folder, classes_at in test_folders.items():
        listing = by_class(root, classes_at)
        if is_test_split(listing, classes):
            usable[folder] = listing
    # Prefer a folder with labels, so a labelled val/ wins over an unlabelled test/.
    test_folder = min(usable, key=lambda folder: usable[folder].y is None, default=inner)
    if test_folders and not usable and len(classes) > 1:
        warn(
            f"{root / next(iter(test_folders))} has no class folders, so we hold out a part of"
            f" {root / train_folder}. To label its images, give it to probe.py as --predict. For"
            " their features, give it as --dataset, with --export"
        )

    # Of the remaining files, those under unlabelled/ join the training. The others get a warning.
    handled = (inner, test_folder, *([] if usable else test_folders))
    remaining = {file for file in files if not file.startswith(handled)}
    outside_tests = [file for file in remaining if not file.startswith(tuple(test_folders))]
    unlabelled = sorted(filter(UNLABELLED.search, outside_tests))
    unused = {
        file.removeprefix(train_folder).removeprefix(top).split("/")[0]
        for file in remaining.difference(unlabelled)
    }
    if unused:
        verb = "is" if len(unused) == 1 else "are"
        used = " and ".join(dict.fromkeys([inner or "./", test_folder or "./"]))
        warn(f"{root}: {some(sorted(unused))} {verb} not used; we read {used}")

    y = None if train.y is None else np.array([*train.y, *[""] * len(unlabelled)])
    train = Listing(np.array([*train.ids, *unlabelled]), y)
    if usable or len(classes) < 2:
        return *number_classes(str(root), train, usable.get(test_folder), taught=taught), None
    return hold_out(root, inner, train, look, taught)


def hold_out(
    root: Path, inner: str, files: Listing, look: Look, taught: Sequence[str] = ()
) -> Layout:
    """layout's result for class folders without a test folder. They lie in root/inner."""
    assert files.y is not None
    paths = [name.removeprefix(inner) for name in files.ids.tolist()]
    subject_of = np.array(subjects(paths, files.y.tolist()))
    lower, labels = np.char.lower(subject_of), set(files.y) - {""}
    if tests := [word for word in TEST if set(files.y[lower == word]) == labels]:  # cat/test/
        if unused := some([word for word in TEST if word != tests[0] and word in lower]):
            warn(f"{root}: a class's {unused} is not used; we test on its {tests[0]}")
        train, test = files[~np.isin(lower, TEST)], files[lower == tests[0]]
        return *number_classes(str(root), train, test, taught=taught), None

    files, _, classes = number_classes(str(root), files, None)
    if files.y is None:
        return files, files[:0], classes, None
    looks = look(files[~files.unlabelled].ids.tolist())
    held, held_out = splits.hold_out(files, looks, subject_of)
    untested = sorted(set(files.y[subject_of != ""]) - set(files.y[held]))
    if not untested:
        return files[~held], files[held], classes, held_out
    warn(
        f"{root}: with no test split, there is no accuracy on this data. We test on whole"
        " subfolders, since one subject's images are near-copies, and there are too few of them in"
        f" {some([classes[number] for number in untested])}. Make train/ and test/ yourself. Or, if"
        " the subfolders are not subjects, move their images up into the class's folder"
    )
    return files, files[:0], classes, HeldOut()


def find_splits(root: Path, files: list[str]) -> tuple[str, str, str, dict[str, str]]:
    """Where the splits lie, relative to root. For zip/train/images/cat/1.jpg, we return:

    - the folder that holds the splits: zip/
    - the folder of the training files: zip/train/
    - the folder that holds their classes: zip/train/images/
    - each folder that may hold test files, with the folder that holds its classes
    """
    top = unwrap(files)
    found = subfolders(root / top)
    trains = [f"{top}{name}/" for name in found if name.lower() in TRAIN]
    tests = [f"{top}{name}/" for word in TEST for name in found if name.lower() == word]
    # Beside bus/ and car/, a train/ that holds only images is a class.
    if not (trains and (tests or subfolders(root / trains[0]))):
        trains, tests = [top], []
    inner = unwrap(files, trains[0])
    is_wrapped = inner != trains[0]
    return top, trains[0], inner, {t: unwrap(files, t) if is_wrapped else t for t in tests}


def is_test_split(listing: Listing, classes: set[str]) -> bool:
    """Whether a folder such as test/ or val/ can serve as the test split.

    If the training images have classes, it needs labels too. Loose images have none, and nor has
    a single subfolder that is no class.
    """
    labels = set() if listing.y is None else set(listing.y)
    has_labels = len(labels) > 1 or bool(labels & classes)
    return len(listing) > 0 and (has_labels or len(classes) < 2)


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
