"""probe.py's input and output: its flags, the samples of --predict, and the files it writes."""

import csv
import io
import itertools
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plumbing import arrays, checkpoints, copies, diagnosis, flags, folders, images, scoring
from plumbing.dataset import Dataset, Listing, Scaling, Split, check_size, checksum, union
from plumbing.display import left_out
from plumbing.domains import sources_and_targets
from plumbing.errors import Mistake, one_line, say, some, warn
from plumbing.files import atomic
from plumbing.scoring import Seen

BLOCK = 8192  # the number of samples whose features are in memory at once
KINDS = "give a folder, an image or an .npz"
ONE_IMAGE = "for a single image, save x_train=image[None]"
IN_PARTS = "split it, and predict each part"
# The places where a spreadsheet could see a formula begin. An apostrophe there makes it text.
# Some spreadsheets split a line at semicolons or tabs, so a cell can also begin after those.
FORMULA = re.compile(r"""^(?!-\d+\Z)(?=[\s"]*[-+=@]|[\t\r])|(?<=[;\t\r\n])(?=[\s"]*[-+=@])""")

# ---- The flags, and whether the run and the data belong together


def parse_args(doc: str | None, argv: list[str] | None, locate: Callable[[str], str]) -> Namespace:
    parser = flags.Parser(doc)
    add, own = parser.add, " (default: the run's)"
    add("--checkpoint", None, "a run's folder, or its checkpoint.pt", required=True)
    add("--device", "auto", "auto tries cuda, then mps, then cpu", choices=flags.DEVICES)

    parser.group("the data on which the probes are fitted and tested")
    add("--dataset", None, "a name, a folder or an .npz, as in training" + own, type=locate)
    add("--data-dir", None, "the folder in which data sets are downloaded and cached" + own)
    add("--limit", None, "fit on a random sample of this size" + own, type=flags.LIMIT)

    parser.group("files to write")
    add("--export", None, "also write the backbone's features to this .npz (default: no file)")
    add("--predict", None, "label a folder, an image or an .npz's rows (default: nothing)")
    add("--out", None, "the .csv that --predict writes (default: none)")

    parser.group("for a run of train_uda.py")
    add("--domains", None, "the run's domains, if they have moved" + own, nargs="+")
    add("--source", None, "the domain whose labels are used" + own)
    add("--head", None, "the classifier fitted on the source" + own, choices=["ridge", "linear"])

    args = parser.parse_args(argv)
    if bool(args.predict) != bool(args.out):
        raise Mistake("give --predict PATH and --out FILE.csv together")
    if args.dataset and (args.domains or args.source):
        raise Mistake("give either --dataset or --domains and --source, not both")
    if args.export:
        check_name(Path(args.export).expanduser(), "--export", ".npz")
    if args.out:
        check_name(Path(args.out).expanduser(), "--out", ".csv")
    return args


def flags_of(checkpoint: dict[str, Any]) -> Namespace:
    """A run's flags, for reading its data again. It writes to no --out, and needs no --init."""
    args = Namespace(**checkpoint["args"] | {"out": None, "init": None})
    args._scaling = Scaling(checkpoint["ranges"], checkpoint["white"])
    # In other scripts, a student may have given these names to flags of their own.
    if args.script != "train_uda":
        args.domains = None
    if args.script != "train_noisy":
        args.noise = None
    return args


def combine(checkpoint: dict[str, Any], given: Namespace) -> Namespace:
    """The run's flags, with those that were given to probe.py in their place."""
    args, epochs_done = flags_of(checkpoint), len(checkpoint["log"])
    if (given.domains or given.source) and not args.domains:
        raise Mistake("--domains and --source are for a run of train_uda.py; use --dataset")
    if given.head and (not args.domains or (args.loss == "ce" and not given.dataset)):
        warn("--head has no effect here: it is for a run of train_uda.py that was pre-trained")
    if given.dataset:  # one data set is no adaptation, so only a --head that is given counts
        args.head = None
    changes = {key: value for key, value in vars(given).items() if value is not None}
    vars(args).update(changes, out=None)
    if epochs_done < args.epochs:
        say(f"this run is unfinished: epoch {epochs_done} of {args.epochs}")
    if args.limit and not given.limit:
        say(f"taking at most {args.limit:,} training samples, as the run did; --limit changes that")
    return args


def check_data(checkpoint: dict[str, Any], names: list[str], flag: str) -> None:
    """Refuse the run's own data if it is gone, and any data of another kind than the run's."""
    own = flags.data_names(flags_of(checkpoint))
    for name in names:
        path = Path(name).expanduser()
        if name in own and path.is_absolute() and not path.exists():
            raise Mistake(f"this run's data is no longer at {name}; give its new place as {flag}")
        is_npz = path.suffix.lower() == ".npz"
        if is_npz and not path.exists():
            continue  # reading it gives the error
        if (is_npz and arrays.is_table(str(path.resolve()))) != (checkpoint["ranges"] is not None):
            kind = "images" if checkpoint["ranges"] is None else "a table"
            raise Mistake(f"this run was trained on {kind}, so {flag} must be that too")


def check_white(dataset: Dataset, args: Namespace) -> None:
    """Refuse images whose values exceed the run's white. The network has never seen such."""
    if 0 < (white := args._scaling.white) < dataset.white:
        raise Mistake(
            f"this run's images had values of 0 to {white}, but these need 0 to {dataset.white}."
            " Scale them to the run's range, or train on both kinds"
        )


def check_source(
    checkpoint: dict[str, Any], domains: dict[str, Dataset], source: str | None
) -> None:
    """A source-only run's classifier has one output for each class that its source had then."""
    is_renamed = source and checksum(domains[source]) == checkpoint["checksum"]
    if source is None or not (source == checkpoint["args"]["source"] or is_renamed):
        raise Mistake(f"this run's classifier was trained on {checkpoint['args']['source']} alone")
    if domains[source].classes != checkpoint["classes"]:
        raise Mistake(
            f"the classes of {source} have changed since this run's classifier was trained."
            f" They were: {', '.join(checkpoint['classes'])}. Restore those names, or train again"
        )


def report_changes(dataset: Dataset, checkpoint: dict[str, Any], args: Namespace) -> None:
    """Say so if the run's own data is no longer as it was."""
    if args.limit == checkpoint["args"]["limit"] and checksum(dataset) != checkpoint["checksum"]:
        cause = checkpoints.why_data_differs(checkpoint)
        say(f"these are not the run's own figures: {cause}, or its script changed the data")


# ---- The samples of --predict


def source_of(domains: dict[str, Dataset], source: str | None) -> Dataset:
    """The domain whose labels an adaptation run's predictions are learnt from."""
    names = list(sources_and_targets(domains, source))
    if len(names) != 1:
        raise Mistake(f"--predict needs one --source with labels, among {', '.join(domains)}")
    return domains[names[0]]


def read_new(path: Path, args: Namespace, known: Dataset) -> tuple[Split, list[str]]:
    """All samples at this path, and the label that each came with, or "".

    They are scaled like the known data, on which the classifier is fitted.
    """
    ranges = known.ranges
    if not path.exists():
        raise Mistake(f"--predict {path} does not exist: {KINDS}")
    is_array = path.is_file() and path.suffix.lower() == ".npz"
    is_table = is_array and len(arrays.shapes(path)["x_train"]) == 2
    if is_table and ranges is None:
        raise Mistake(f"this run was trained on images, but {path} is a table; {ONE_IMAGE}")
    if ranges is not None and not is_table:
        raise Mistake("this run was trained on a table, so --predict takes x_train in an .npz")

    if is_array:
        dataset, given = read_arrays(path, args.image_size, known.classes, ranges)
    else:
        dataset, given = read_files(path, args, known)
    check_white(dataset, args)
    for doubt in diagnosis.doubts_about_samples(dataset):
        warn(f"{path}: {doubt}")
    if ranges is None:  # equal rows of a table often have different labels
        name_contradictions(dataset.train, given)
    return dataset.train, given


def name_contradictions(new: Split, given: list[str]) -> None:
    """Warn of each picture that lies in two classes."""
    first: dict[int, int] = {}
    pairs = []
    for row, key in enumerate(copies.keys_of(new).tolist()):
        if given[row] and given[other := first.setdefault(key, row)] != given[row]:
            pairs.append(f"{new.ids[other]} = {new.ids[row]}")
    if pairs:
        warn(f"the same picture lies in two classes: {some(pairs)}")


def read_arrays(
    path: Path, size: int, classes: list[str], ranges: Tensor | None
) -> tuple[Dataset, list[str]]:
    shapes = arrays.shapes(path)
    if doubt := arrays.looks_like_one_image(shapes):
        raise Mistake(f"{path}: {doubt}")
    count = shapes["x_train"][0] + shapes.get("x_test", (0,))[0]
    check_size(f"--predict {path}", count, arrays.sample_shape(shapes, size), IN_PARTS)

    content, parts, given = arrays.load(path), [], []
    arrays.check_values(str(path), content)  # here, so that an error names the right array
    for split in "train", "test":
        x, y = content.get(f"x_{split}"), content.get(f"y_{split}")
        if x is None or len(x) == 0:
            continue
        parts.append(arrays.build(str(path), {"x_train": x}, size, None, Scaling(ranges)))
        if y is None:
            given += [""] * len(x)
        else:
            given += map(str, arrays.plain_labels(str(path), f"y_{split}", y))
    dataset = union(parts)
    dataset.train.ids = np.arange(count)  # the rows of x_test are numbered after those of x_train
    if "-1" not in classes:  # then it means "no label"
        given = ["" if label == "-1" else label for label in given]
    return dataset, given


def read_files(path: Path, args: Namespace, known: Dataset) -> tuple[Dataset, list[str]]:
    size, data_dir = args.image_size, Path(args.data_dir).expanduser()
    root, names = (path, folders.pictures(path)) if path.is_dir() else (path.parent, [path.name])
    if not names or Path(names[0]).suffix.lower() not in folders.SUFFIXES:
        raise Mistake(f"--predict {path} has no images: {KINDS}")
    check_size(f"--predict {path}", len(names), (3, size, size), IN_PARTS)
    folders.keep_out(path.resolve(), {"--data-dir": str(data_dir)})

    files, classes = Listing(np.array(names)), known.classes
    dataset = images.read(
        f"--predict {path}",
        root,
        files,
        files[:0],
        [],
        size=size,
        limit=None,
        data_dir=data_dir,
        white=args._scaling.white or known.white,
    )
    if len(dataset.skipped) > 5:  # the warnings so far have named only five
        warn(f"these files get no prediction: {', '.join(dataset.skipped)}")
    labels = folders.labels_of(root, names) if path.is_dir() else {}
    given = [labels.get(name, "") for name in dataset.train.ids]
    if set(given) & set(classes):
        return dataset, given
    if any(map(folders.label_of, names)):  # the images lie in folders, which are not labels
        need = f"it must hold two or more folders that are named like the classes {some(classes)}"
        say(one_line(f"we found no labels in {path}: for those, {need}"))
    return dataset, [""] * len(given)


def in_blocks(new: Split, probabilities: Callable[[Split], Tensor]) -> tuple[Tensor, Tensor]:
    """Each sample's largest probability and its class, computed a block at a time."""
    confidence, labels = torch.empty(len(new)), torch.empty(len(new), dtype=torch.long)
    for start in range(0, len(new), BLOCK):
        block = slice(start, start + BLOCK)
        best = probabilities(new[block]).cpu().max(dim=1)
        confidence[block], labels[block] = best.values, best.indices
    return confidence, labels


def report_agreement(
    new: Split, labels: list[str], given: list[str], known: Dataset, seen: Seen, is_own_data: bool
) -> None:
    """Say how often the prediction is the given label. On the run's data, take its test split."""
    if not set(given) & set(known.classes):
        found = some(sorted(set(given) - {""}))
        say(one_line(f"no accuracy: the labels are {found}, but the classes {some(known.classes)}"))
        return
    number = {name: i for i, name in enumerate(known.classes)}
    y = np.array([number.get(name, -1) for name in given])
    agree = (np.array(labels) == np.array(given))[y >= 0]
    new = replace(new, y=torch.from_numpy(y))[y >= 0]

    if is_own_data and known.testable:
        rows, problem, _ = scoring.scored(known.test, known, seen)
        rows = places_in(new, known.test[rows])
        causes = Counter({"not among the run's scored test samples": len(new) - len(rows)})
    else:
        rows, problem, causes = scoring.scored(new, known, seen)
    causes = causes + Counter({scoring.NO_CLASS: sum(map(bool, given)) - len(new)})
    if len(rows) == 0:
        say(f"no accuracy: {problem or 'this is the training data, without its test split'}")
    else:
        rest = f"; {left_out(causes.total(), causes)}" if causes else ""
        share = 100 * agree[rows].mean()
        say(f"{share:.2f}% agree with the given label, of the {len(rows):,} labelled samples{rest}")


def places_in(new: Split, wanted: Split) -> np.ndarray:
    """The rows of new that hold the wanted samples. Of equal rows, take one with the same label."""

    def samples(split: Split) -> list[tuple[int, int]]:
        return list(zip(copies.keys_of(split).tolist(), split.labels.tolist(), strict=True))

    with_label = {sample: row for row, sample in enumerate(samples(new))}
    by_content = {key: row for (key, _), row in with_label.items()}
    rows = [with_label.get((key, y), by_content.get(key)) for key, y in samples(wanted)]
    return np.array([row for row in rows if row is not None], dtype=int)


# ---- The files that probe.py writes


def write_predictions(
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
    write_csv(path, columns)
    say(one_line(message))
    shares = [f"{name} ({n / len(new):.0%})" for name, n in Counter(labels).most_common()]
    say(one_line(f"the commonest predictions: {some(shares, 3)}"))
    return columns


def check_name(path: Path, flag: str, suffix: str) -> None:
    """Before any work is done, refuse a name with the wrong suffix, or one that is taken."""
    if path.suffix.lower() != suffix:
        raise Mistake(f"{flag} {path} must end in {suffix}")
    if path.exists():
        raise Mistake(f"{flag} {path} exists already; delete it, or choose another name")


def write_csv(path: Path, columns: dict[str, list]) -> None:
    """Write the columns for a spreadsheet, which needs UTF-8's byte order mark."""
    with atomic(path, replace=False) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", errors="backslashreplace", newline="")
        rows = itertools.chain([columns], zip(*columns.values(), strict=True))
        csv.writer(text).writerows([FORMULA.sub("'", str(cell)) for cell in row] for row in rows)
        text.detach()  # writes what is left, and leaves the file open


def export(path: Path, parts: dict[str, Dataset], f_train: Tensor, f_test: Tensor) -> None:
    """Write the features of one data set, or of an adaptation run's domains, as an .npz.

    f_train has the rows of each part's train, and then those of each part's unlabelled.
    """
    train = [(name, part.train) for name, part in parts.items()]
    train += [(name, part.unlabelled) for name, part in parts.items() if part.unlabelled]
    test = [(name, part.test) for name, part in parts.items() if part.test]
    names = np.array(max((part.classes for part in parts.values()), key=len))
    if all(name.removeprefix("-").isdecimal() and str(int(name)) == name for name in names):
        names = np.array([int(name) for name in names]) if names.itemsize <= 4 * 18 else names
    if any(split.y is None for _, split in train + test):
        numbers = names.dtype.kind == "i" and names.min() >= 0 and names.max() > 1
        names = np.array([*names, -1 if numbers else ""])  # what --dataset reads as no label

    content = {}
    for key, named_splits, features in ("train", train, f_train), ("test", test, f_test):
        if not named_splits:
            continue
        domains, splits = zip(*named_splits, strict=True)
        ids = np.concatenate([split.ids for split in splits])
        content[f"x_{key}"] = features.cpu().numpy()
        content[f"{'files' if ids.dtype.kind == 'U' else 'rows'}_{key}"] = ids
        if len(parts) > 1:
            content[f"domains_{key}"] = np.repeat(domains, [len(split) for split in splits])
        if any(split.has_labels for split in splits):
            y = [np.full(len(split), -1) if split.y is None else split.y for split in splits]
            content[f"y_{key}"] = names[np.concatenate(y)]
    with atomic(path, replace=False) as file:
        np.savez(file, **content)  # type: ignore[arg-type]
    say(f"{len(f_train):,} + {len(f_test):,} rows are in {path}, as {', '.join(content)}")
