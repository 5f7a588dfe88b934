"""probe.py --predict: reading the new samples, and writing a line for each."""

import unicodedata
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from plumbing import arrays, export, folders, images, look
from plumbing.dataset import MAX_BYTES, Dataset, Listing, Split, size_in_bytes, union
from plumbing.errors import Mistake, one_line, say, warn

BLOCK = 8192  # the number of samples whose features are in memory at once
KINDS = "give a folder, an image or an .npz"
ONE_IMAGE = "for a single image, save x_train=image[None]"


def source_of(domains: dict[str, Dataset], source: str | None) -> Dataset:
    """The domain whose labels an adaptation run's predictions are learnt from."""
    names = [source] if source else [name for name, d in domains.items() if d.train.y is not None]
    if len(names) != 1:
        raise Mistake(f"--predict needs one --source with labels, among {', '.join(domains)}")
    return domains[names[0]]


def read_new(
    path: Path, args: Namespace, classes: list[str], ranges: Tensor | None
) -> tuple[Dataset, list[str]]:
    """All samples at this path as one training split, and the label that each came with, or ""."""
    if not path.exists():
        raise Mistake(f"--predict {path} does not exist: {KINDS}")
    is_array = path.is_file() and path.suffix.lower() == ".npz"
    is_table = is_array and len(arrays.shapes(path)["x_train"]) == 2
    if is_table and ranges is None:
        raise Mistake(f"this run was trained on images, but {path} is a table; {ONE_IMAGE}")
    if ranges is not None and not is_table:
        raise Mistake("this run was trained on a table, so --predict takes x_train in an .npz")

    if is_array:
        dataset, given = read_arrays(path, args.image_size, classes, ranges)
    else:
        dataset, given = read_files(path, args.image_size, classes, Path(args.data_dir))
    for doubt in look.at_samples(dataset):
        warn(f"{path}: {doubt}")
    return dataset, given


def check_size(path: Path, count: int, shape: tuple[int, ...], itemsize: int = 1) -> None:
    if (size := size_in_bytes(count, shape, itemsize)) > MAX_BYTES:
        raise Mistake(
            f"--predict {path} would take {size / 2**30:.1f} GiB, and the limit is 16:"
            " split it, and predict each part"
        )


def read_arrays(
    path: Path, size: int, classes: list[str], ranges: Tensor | None
) -> tuple[Dataset, list[str]]:
    shapes = arrays.shapes(path)
    if doubt := arrays.looks_like_one_image(shapes):
        raise Mistake(f"{path}: {doubt}")
    count = shapes["x_train"][0] + shapes.get("x_test", (0,))[0]
    if ranges is None:
        check_size(path, count, (3, size, size))
    else:
        check_size(path, count, shapes["x_train"][1:], itemsize=4)

    content, parts, given = arrays.load(path), [], []
    for split in "train", "test":
        x, y = content.get(f"x_{split}"), content.get(f"y_{split}")
        if x is None or len(x) == 0:
            continue
        arrays.check_values(str(path), f"x_{split}", x)  # here, so that an error names this array
        parts.append(arrays.build(str(path), {"x_train": x}, size, None, ranges))
        if y is None:
            given += [""] * len(x)
        else:
            given += map(str, arrays.plain_labels(str(path), f"y_{split}", y))
    dataset = union(parts)
    dataset.train.ids = np.arange(count)  # the rows of x_test are numbered after those of x_train
    if "-1" not in classes:  # then it means "no label"
        given = ["" if label == "-1" else label for label in given]
    return dataset, given


def read_files(
    path: Path, size: int, classes: list[str], data_dir: Path
) -> tuple[Dataset, list[str]]:
    root, names = (path, folders.pictures(path)) if path.is_dir() else (path.parent, [path.name])
    if not names or Path(names[0]).suffix.lower() not in folders.SUFFIXES:
        raise Mistake(f"--predict {path} has no images: {KINDS}")
    check_size(path, len(names), (3, size, size))
    data_dir = data_dir.expanduser()
    folders.keep_out(path.resolve(), {"--data-dir": str(data_dir)})

    files = Listing(np.array(names))
    dataset = images.read(
        f"--predict {path}", root, files, files[:0], [], size=size, limit=None, data_dir=data_dir
    )
    if len(dataset.skipped) > 5:  # the warnings so far have named only five
        warn(f"these files get no prediction: {', '.join(dataset.skipped)}")
    given = [label_of(name, classes) for name in dataset.train.ids]
    # If no folder has the name of a class, the folders are not labels.
    return dataset, given if set(given) & set(classes) else [""] * len(given)


def label_of(file: str, classes: list[str]) -> str:
    """Read a label from a path: train/cat/1.jpg gives cat. The label need not be among classes."""
    parts = unicodedata.normalize("NFC", file).split("/")[:-1]
    splits = [i for i, part in enumerate(parts) if part.lower() in folders.TRAIN + folders.TEST]
    if splits and (splits[0] < len(parts) - 1 or parts[-1] not in classes):  # train/ can be a class
        parts = parts[splits[0] + 1 :]
    if not parts or folders.UNLABELLED.search(file):
        return ""
    return next((part for part in parts if part in classes), parts[0])


def in_blocks(new: Split, probabilities: Callable[[Split], Tensor]) -> tuple[Tensor, Tensor]:
    """Each sample's largest probability and its class, computed a block at a time."""
    confidence, labels = torch.empty(len(new)), torch.empty(len(new), dtype=torch.long)
    for start in range(0, len(new), BLOCK):
        block = slice(start, start + BLOCK)
        best = probabilities(Split(new.x[block], None, new.ids[block])).cpu().max(dim=1)
        confidence[block], labels[block] = best.values, best.indices
    return confidence, labels


def rows_in(train: Split, new: Split) -> Tensor:
    """For each new sample, the row of train that has the same values, or -1."""
    row_of = {hash(sample.tobytes()): row for row, sample in enumerate(train.x.numpy())}
    return torch.tensor([row_of.get(hash(sample.tobytes()), -1) for sample in new.x.numpy()])


def write(
    path: Path, new: Split, labels: list[str], confidence: Tensor, given: list[str]
) -> dict[str, list]:
    """Write the CSV file, and return its columns."""
    columns = {
        "file" if new.ids.dtype.kind == "U" else "row": new.ids.tolist(),
        "label": labels,
        "confidence": [round(value, 4) for value in confidence.tolist()],
    }
    message = f"{len(new):,} predictions are in {path}"
    if any(given):
        columns["given"] = given
        differ = sum(old not in ("", label) for old, label in zip(given, labels, strict=True))
        message += f"; {differ:,} differ from the given label"
    export.write_csv(path, columns)
    say(one_line(message))
    return columns
