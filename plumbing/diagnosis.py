"""What looks wrong in the user's data or in training, with its likely cause."""

import os
import re
from argparse import Namespace
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from plumbing.dataset import Dataset
from plumbing.errors import Mistake, one_line, say, some, warn

# Matches the names that people give to the folders of splits.
SPLIT = re.compile(r"(?<![a-z])(train|test|e?val(?=id|set|data|[^a-z]|$)|dev(?![a-z])|holdout)")
GENTLER = "start a new run with a lower --lr, or with --warmup and --clip if they were off"
BLANK = "the likely cause is the blank images, which an earlier warning counted"

# ---- The data


def data_path(name: str, known: Collection[str]) -> str:
    """The absolute path of a folder or an .npz. Any other file is refused, with advice."""
    path = Path(os.path.expanduser(name))
    suffix = path.suffix.lower()
    if name and (path.is_dir() or (path.is_file() and suffix == ".npz")):
        return str(path.resolve())
    if suffix in (".csv", ".tsv") and path.is_file():
        raise Mistake(f"--dataset takes a table as an .npz. {csv_advice(path)}")
    if suffix == ".npy":
        raise Mistake(
            "--dataset takes arrays as an .npz, with any labels as y_train:"
            f" np.savez('data.npz', x_train=np.load({name!r}))"
        )
    if suffix in (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar"):
        raise Mistake(f"{name} is an archive: unpack it, and give --dataset the folder")
    raise Mistake(
        f"data set {name!r} is not a folder, an .npz file, or one of these: {', '.join(known)}"
    )


def csv_advice(path: Path) -> str:
    """The line of numpy that converts this file. With semicolons, a comma is the decimal point."""
    with open(path, "rb") as file:
        header = file.readline(2**16)
    delimiter = "\t" if b"\t" in header else ";" if b";" in header else ","
    cells = "np.char.replace(t[:, :-1], ',', '.')" if delimiter == ";" else "t[:, :-1]"
    return (
        "For a header line and labels in the last column:"
        f" t = np.loadtxt({str(path)!r}, str, delimiter={delimiter!r}, skiprows=1, quotechar='\"',"
        " comments=None, encoding='utf-8');"
        f" np.savez('table.npz', x_train={cells}.astype(float), y_train=t[:, -1])"
    )


def examined(dataset: Dataset, name: str, title: str) -> Dataset:
    """Print a line on what the data set holds, and a warning for each thing that looks wrong."""
    words = [match[0] for label in dataset.classes if (match := SPLIT.search(label.lower()))]
    if len(set(words)) > 1 and 2 * len(words) >= len(dataset.classes):
        doubt = f"the classes {some(dataset.classes)} look like splits; name those train and test"
        dataset = replace(dataset, leak=doubt)
    say(one_line(title + describe(dataset)))
    if dataset.held_out and dataset.held_out.in_order:
        names = some([dataset.classes[c] for c in dataset.held_out.in_order])
        cause = "neighbouring images look like copies of each other"
        say(one_line(f"{title}we test on the last images of the classes {names}, since {cause}"))
    if dataset.leak:
        warn(f"{name} gets no accuracy: {dataset.leak}")
    for doubt in *doubts_about_classes(dataset), *doubts_about_samples(dataset):
        warn(f"{name}: {doubt}")
    return dataset


def report_views(plain: float, errors: dict[str, float], keeps: dict[str, bool]) -> None:
    """The outcome of the test of the views. errors and keeps are by the flags' names."""
    words = {"recolour": "recoloured", "flip": "mirrored"}
    found = ", ".join(f"{errors[name]:.0f}% {words[name]}" for name in errors)
    off = " ".join(f"--no-{name}" for name in keeps if not keeps[name])
    verdict = f"so we train with {off}" if off else "so the views stay as they are"
    if not keeps:
        verdict = "with so many errors we cannot tell, and keep the defaults. Check views.png"
    say(f"views tested on training labels: {plain:.0f}% errors unchanged, {found}; {verdict}")


def report_noise(dataset: Dataset, args: Namespace) -> None:
    """Say what may come as a surprise in train_noisy.py's labels."""
    if args.noise == 0:  # then the labels are noisy already
        say("if your test labels have errors too, every accuracy below understates the truth")
    if args.noise_type == "pair" and args.noise > 0:  # folders sort by name, so 10 follows 1
        pairs = zip(dataset.classes, dataset.classes[1:] + dataset.classes[:1], strict=True)
        say(one_line("pair noise moves " + some([f"{a} -> {b}" for a, b in pairs], 20)))
    wrong = 1 if args.noise_type == "pair" else len(dataset.classes) - 1  # labels to move to
    if dataset.train.has_labels and args.noise >= (limit := wrong / (wrong + 1)):
        cause = f"from --noise {limit:.3g} on, a wrong label is at least as likely as the true one"
        warn(f"{cause}, so the true classes cannot be learnt. Lower --noise")


def describe(dataset: Dataset) -> str:
    """The classes with their numbers of training samples, and how many samples have no label."""
    classes, unlabelled = dataset.classes, len(dataset.unlabelled or ())
    if dataset.train.y is None:
        return f"no training labels: {len(dataset.train) + unlabelled:,} unlabelled"
    counts = dataset.train.y.bincount(minlength=len(classes)).tolist()
    if len(classes) <= 12:
        sizes = ", ".join(f"{name} ({n:,})" for name, n in zip(classes, counts, strict=True))
    else:
        each = " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))
        sizes = f"{classes[0]} to {classes[-1]}, with {each} each"
    rest = f"; {unlabelled:,} unlabelled" if unlabelled else ""
    subfolders = dataset.held_out.subfolders if dataset.held_out else 0
    held = f"; {subfolders:,} subfolders held out to test" if subfolders else ""
    return f"{len(classes):,} classes: {sizes}{rest}{held}"


def doubts_about_samples(dataset: Dataset) -> Iterator[str]:
    """A sentence for each thing in the samples that looks wrong, with its likely cause."""
    if len(dataset.shape) == 1:
        if columns := some(columns_out_of_range(dataset)):
            yield (
                f"values far outside the training range in columns {columns}."
                " Are they in other units?"
            )
    elif doubt := blank_images(dataset):
        yield doubt


def samples_by_split(dataset: Dataset) -> list[np.ndarray]:
    return [split.x.numpy() for split in (dataset.train, dataset.unlabelled, dataset.test) if split]


def columns_out_of_range(dataset: Dataset) -> list[int]:
    """The columns whose scaled values lie far outside 0 to 1."""
    suspect = np.zeros(dataset.shape, dtype=bool)
    for x in samples_by_split(dataset):
        many_outside = ((x < -0.99) | (x > 1.99)).mean(axis=0) > 0.25
        one_far_outside = ((x < -10) | (x > 11)).any(axis=0)
        is_dense = (x == 0).mean(axis=0) < 0.5  # in a sparse column, one large value is normal
        suspect |= many_outside | (one_far_outside & is_dense)
    return np.flatnonzero(suspect).tolist()


def blank_images(dataset: Dataset) -> str:
    """A sentence on the blank images if they are over 2% of all, or else ""."""
    if len(dataset.shape) == 1:
        return ""
    shades, total = [], 0
    for x in samples_by_split(dataset):
        is_blank = np.ptp(x, axis=(2, 3)).max(axis=1) <= 8  # no channel varies by more, of 255
        shades += x[is_blank, 0, 0, 0].tolist()
        total += len(x)
    if len(shades) <= 0.02 * total:
        return ""
    if np.mean(shades) > 200:
        cause = "white on a transparent background? Save them on a dark one"
    else:
        cause = "values that use little of their range? Stretch them to 0 to 255"
    return f"{len(shades):,} of {total:,} images are blank, or nearly. Are they {cause}"


def doubts_about_classes(dataset: Dataset) -> Iterator[str]:
    """A sentence if the labels do not seem to be classes."""
    classes = dataset.classes
    if dataset.train.y is not None and len(classes) > 20:
        labels = [split.y for split in (dataset.train, dataset.test) if split.y is not None]
        once = (np.bincount(np.concatenate(labels)) == 1).sum()
        are_numbers = re.fullmatch(r"[-+.\d]+", "".join(classes))
        if once > (0.05 if are_numbers else 0.5) * len(classes):
            doubt = "they may not be classes, but ids or measurements; group them or leave them out"
            yield f"{once:,} of {len(classes):,} labels occur only once, so {doubt}"


# ---- Training


def collapse(entry: dict[str, float], args: Namespace, dataset: Dataset) -> str:
    """A sentence if this epoch's embeddings are over 80% their mean, or use too few directions."""
    # With a weak push, a tiny batch or two classes, very few directions can be the right answer.
    spreads = args.loss == "spectral" and args.mu >= 5 and args.batch_size >= 32
    fewest = 3 if spreads else 1 if len(dataset.classes) == 2 else 1.5
    if entry["r2"] <= 0.8 and entry["rank"] >= fewest:
        return ""
    if blank_images(dataset):
        cure = BLANK
    elif args.loss == "spectral" and 1 / args.mu - args.tau > 0.5:  # r2 at the minimum, at most
        cure = "with so weak a push, that can be the loss's minimum: raise --tau or --mu"
    else:
        cure = GENTLER
    return f"the embeddings have collapsed onto {entry['rank']:.1f} directions; {cure}"


def cure_for_nan(dataset: Dataset, precision: str) -> str:
    if blank_images(dataset):
        return BLANK
    if precision == "fp32":
        return GENTLER
    return f"{precision} may be the cause, so try --precision fp32. If that fails, {GENTLER}"
