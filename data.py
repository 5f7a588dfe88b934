"""The papers' data sets as tensors, their recipes (Appendix B.1, B.2), and label noise (B.5)."""

import os
import unicodedata
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plumbing import arrays, checkpoints, downloads, flags, folders, images, look
from plumbing.dataset import Dataset, Listing, Split, join, number_classes, union, with_classes
from plumbing.errors import Mistake, one_line, say, warn

# The defaults that a data set brings. Every flag overrides them.
EVERY: dict[str, Any] = {
    "optimizer": "sgd",  # B.2, with momentum 0.9 and cosine decay
    "lr": 0.1,  # B.2
    "weight_decay": 5e-4,  # B.2
    "warmup": 0.1,  # ours, as is the clip: without them, features collapse in the first steps
    "clip": 1.0,
    "views": "simsiam",  # B.2
    "blur": True,  # B.2
    "image_size": 32,  # B.1
    "view_scale": 1.0,
    "alpha": 0.9,  # this and the rest are for DACL's views and its mlp: see docs/dacl.md
    "rho": 0.1,
    "sigma": 0.1,
    "width": 256,
    "depth": 12,
}
RECIPES: dict[str, dict[str, Any]] = {
    # The paper's (B.2):
    "small images": EVERY | dict(arch="preact18", batch_size=512, epochs=200),
    "large images": EVERY | dict(arch="resnet50", batch_size=1536, epochs=200, image_size=64),
    # Ours:
    "demo": EVERY | dict(arch="small", batch_size=256, epochs=10),
    "table": EVERY | dict(arch="mlp", batch_size=256, epochs=50, views="dacl"),
    # Ours too: --recipe fast lays one of these over the data's row. See docs/performance.md.
    "fast": dict(
        optimizer="muon",
        arch="pooled",
        image_size=20,
        view_scale=0.8,
        blur=False,
        batch_size=256,
        epochs=12,
    ),
    "fast table": dict(optimizer="muon", width=512, depth=3, views="binary", rho=0.3, epochs=10),
}

# To train_uda.py these names mean their domains. Elsewhere the last two mean their union.
DOMAINS = {
    "demo": ["demo-original", "demo-synthetic"],
    "digits": ["svhn", "mnist", "usps", "mnist-m"],
    "domainnet": [f"domainnet-{name}" for name in ("clipart", "painting", "real", "sketch")],
}
DIGITS = ["digits", *DOMAINS["digits"]]
DEMOS = ["demo", *DOMAINS["demo"]]
LARGE = ["imagenet100", "domainnet", *DOMAINS["domainnet"]]
NAMES = [*DEMOS, "cifar10", "cifar100", "fashion-mnist", *DIGITS, *LARGE]


def locate(name: str) -> str:
    """The name of a known data set as it is; a folder or an .npz as its absolute path."""
    if name in NAMES:
        return name
    path = Path(os.path.expanduser(name))
    if name and (path.is_dir() or (path.is_file() and path.suffix.lower() == ".npz")):
        return str(path.resolve())
    if path.suffix.lower() in (".csv", ".tsv"):
        delimiter = "," if path.suffix.lower() == ".csv" else "\t"
        raise Mistake(
            f"--dataset takes a table as an .npz. For a header line and labels in the last column:"
            f" t = np.loadtxt({name!r}, str, delimiter={delimiter!r}, skiprows=1, quotechar='\"',"
            " comments=None, encoding='utf-8');"
            " np.savez('table.npz', x_train=t[:, :-1].astype(float), y_train=t[:, -1])"
        )
    if path.suffix.lower() == ".npy":
        raise Mistake(
            "--dataset takes arrays as an .npz, with any labels as y_train:"
            f" np.savez('data.npz', x_train=np.load({name!r}))"
        )
    if path.suffix.lower() in (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar"):
        raise Mistake(f"{name} is an archive: unpack it, and give --dataset the folder")
    raise Mistake(f"data set {name!r} is no folder, no .npz file, and none of {', '.join(NAMES)}")


def recipe(*names: str, fast: bool = False) -> dict[str, Any]:
    """The first data set's recipe. Unlike the paper, we never mirror digits by default."""
    if names[0] in DEMOS:
        kind = "demo"
    elif names[0] in LARGE:
        kind = "large images"
    else:
        kind = "table" if arrays.is_table(names[0]) else "small images"
    faster = RECIPES["fast table" if kind == "table" else "fast"] if fast else {}
    return RECIPES[kind] | faster | {"flip": not any(name in DIGITS for name in names)}


def training_flags(doc: str | None, archs: Collection[str], views: Collection[str]) -> flags.Parser:
    """The flags that the four scripts share. A new one's default must be what 0.1.0 did."""
    parser = flags.shared(doc, archs)
    add = parser.add
    add("--overwrite", False, "begin again in the run's folder", action="store_true")
    init = "start from a run's weights, or from those of torchvision's ResNet-50 (default: none)"
    add("--init", None, init, type=os.path.normpath)
    add(
        "--recipe",
        "paper",
        "the paper's with a warm-up and a clip, or ours for a laptop",
        choices=["paper", "fast"],
    )
    add("--optimizer", None, "the paper's, or the fast recipe's", choices=["sgd", "muon"])
    add("--view-scale", None, "a crop's side over --image-size", type=flags.between(float, 0.1, 1))
    add("--blur", None, "blur half of the image views", action=BooleanOptionalAction)
    add("--views", None, "how a sample becomes a positive pair", choices=views)
    add("--alpha", None, "DACL's least lambda; 0.7 with simsiam+dacl", type=flags.FRACTION)
    add("--rho", None, "the share of features that the binary mix swaps", type=flags.FRACTION)
    add("--sigma", None, "the deviation of the gaussian views' noise", type=flags.NOT_NEGATIVE)
    return parser


def load(name: str, args: Namespace, ranges: Tensor | None = None, title: str = "") -> Dataset:
    """A data set on the CPU, with a line on what it holds and a warning for what looks wrong."""
    dataset = read(name, args, ranges)
    say(one_line(title + describe(dataset)))
    for doubt in *look.at_classes(dataset), *look.at_samples(dataset):
        warn(f"{name}: {doubt}")
    return dataset


def read(name: str, args: Namespace, ranges: Tensor | None = None) -> Dataset:
    """A table's columns are scaled by ranges, or by those of the run in --out, or by their own."""
    root, size, limit = Path(os.path.expanduser(args.data_dir)), args.image_size, args.limit
    if name in DEMOS:
        return demo(name, size, limit)
    if name in DOMAINS:
        return union([read(domain, args) for domain in DOMAINS[name]])
    if name in downloads.SOURCES:
        return arrays.build(name, downloads.fetch(name, root), size, limit)
    if name not in NAMES and Path(name).is_file():
        shape = arrays.shapes(Path(name))["x_train"]
        if len(shape) == 2 and "checkpoint" in args and ranges is None:  # in probe.py
            raise Mistake(f"this checkpoint was trained on images, and {name} is a table")
        if len(shape) == 2 and args.arch in ("small", "pooled", "preact18", "resnet50"):
            raise Mistake(f"--arch {args.arch} needs images, and {name} is a table: use --arch mlp")
        if len(shape) == 2 and ranges is None:
            ranges = stored_ranges(args, columns=shape[1])
        return arrays.read(Path(name), size, limit, ranges)

    if name == "mnist-m":
        folder = root / "mnist_m"
        train, test, classes = mnist_m(folder)
    elif name == "imagenet100":
        folder = root / "imagenet"
        train, test, classes = imagenet100(folder)
    elif name in DOMAINS["domainnet"]:
        folder = root / "domainnet"
        train, test, classes = domainnet(folder, name.removeprefix("domainnet-"))
    else:
        folder = Path(name)
        folders.keep_out(folder, {"--data-dir": str(root), "--out": args.out})
        train, test, classes = folders.layout(folder)
    return images.read(name, folder, train, test, classes, size=size, limit=limit, data_dir=root)


def describe(dataset: Dataset) -> str:
    """The classes with their numbers of training samples, and how many samples have no label."""
    classes, rest = dataset.classes, len(dataset.unlabelled or ())
    if dataset.train.y is None:
        return f"no training labels: {len(dataset.train) + rest:,} unlabelled"
    counts = dataset.train.y.bincount(minlength=len(classes)).tolist()
    sizes = ", ".join(f"{name} {count:,}" for name, count in zip(classes, counts, strict=True))
    if len(classes) > 12:
        each = " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))
        sizes = f"{classes[0]} to {classes[-1]}, with {each} each"
    return f"{len(classes):,} classes: {sizes}" + (f"; {rest:,} unlabelled" if rest else "")


def all_samples(dataset: Dataset) -> Split:
    """What self-supervised training sees: the labelled samples, and then the unlabelled ones."""
    return join([dataset.train, dataset.unlabelled]) if dataset.unlabelled else dataset.train


def labelled_samples(dataset: Dataset) -> Split:
    """What a loss that needs labels sees."""
    if dataset.unlabelled:
        say(f"leaving out {len(dataset.unlabelled):,} unlabelled samples: this run needs labels")
    return dataset.train


def stored_ranges(args: Namespace, columns: int) -> Tensor | None:
    """The scaling that the weights are used to: that of the run to continue, or of --init."""
    if run := args.out if flags.begun(args) else getattr(args, "init", None):
        saved = checkpoints.read(Path(run).expanduser())
        if saved["shape"] == [columns]:
            say(one_line(f"scaling the columns as {run} did"))
            return saved["ranges"]
    return None


def read_new(
    path: Path, args: Namespace, classes: list[str], ranges: Tensor | None
) -> tuple[Dataset, list[str]]:
    """Every sample of a folder, an image or an .npz as one split, and each one's label or ""."""
    if not path.exists():
        raise Mistake(f"--predict {path} does not exist: give a folder, an image or an .npz")
    is_array = path.is_file() and path.suffix.lower() == ".npz"
    if (is_array and len(arrays.shapes(path)["x_train"]) == 2) != (ranges is not None):
        kind = "images" if ranges is None else "a table, as x_train in an .npz"
        raise Mistake(f"this run was trained on {kind}, so --predict must be that too")
    if is_array:
        found, parts, given = arrays.load(path), [], []
        for split in filter(lambda split: len(found.get(f"x_{split}", ())), ("train", "test")):
            x, y = found[f"x_{split}"], found.get(f"y_{split}")
            parts.append(arrays.build(str(path), {"x_train": x}, args.image_size, None, ranges))
            given += [""] * len(x) if y is None else list(arrays.plain_labels(str(path), "y", y))
        dataset = union(parts)
        dataset.train.ids = np.arange(len(given))  # x_test's rows count on from x_train's
        return dataset, ["" if str(y) == "-1" and "-1" not in classes else str(y) for y in given]

    root, names = (path, folders.pictures(path)) if path.is_dir() else (path.parent, [path.name])
    if not names or Path(names[0]).suffix.lower() not in folders.SUFFIXES:
        raise Mistake(f"--predict {path} has no images: give a folder, an image or an .npz")
    files, size, cache = Listing(np.array(names)), args.image_size, Path(args.data_dir).expanduser()
    folders.keep_out(path.resolve(), {"--data-dir": str(cache)})
    source = f"all of {path}"
    dataset = images.read(source, root, files, files[:0], [], size=size, limit=None, data_dir=cache)
    if len(dataset.skipped) > 5:  # more than the warnings above have named
        warn(f"these get no line: {', '.join(dataset.skipped)}")
    given = [label_of(name, classes) for name in dataset.train.ids]
    return dataset, given if set(given) & set(classes) else [""] * len(given)


def label_of(file: str, classes: list[str]) -> str:
    """The class that a file's folders name, past any that name a split. It may be a new one."""
    parts = unicodedata.normalize("NFC", file).split("/")[:-1]
    splits = [i for i, part in enumerate(parts) if part.lower() in folders.TRAIN + folders.TEST]
    if splits and (splits[0] < len(parts) - 1 or parts[-1] not in classes):  # train/ can be a class
        parts = parts[splits[0] + 1 :]
    if not parts or folders.UNLABELLED.search(file):
        return ""
    return next((part for part in parts if part in classes), parts[0])


def demo(name: str, size: int, limit: int | None) -> Dataset:
    """10,000 images of Fashion-MNIST. Its two domains are disjoint halves, one recoloured."""
    whole = arrays.load(Path(__file__).parent / "assets" / "demo.npz")
    if name != "demo":
        whole = {key: array[DOMAINS["demo"].index(name) :: 2] for key, array in whole.items()}
    if name == "demo-synthetic":  # from white on black to yellow on blue
        background, ink = [30, 60, 130], [250, 210, 80]
        for key in "x_train", "x_test":
            grey = whole[key][..., None] / 255
            whole[key] = (grey * ink + (1 - grey) * background).round().astype("uint8")
    return arrays.build(name, whole, size, limit)


def mnist_m(folder: Path) -> tuple[Listing, Listing, list[str]]:
    advice = (
        "MNIST-M has no stable address: find mnist_m.tar.gz of Ganin et al., 2016 (md5"
        f" 859df31c91afe82e80e5012ba928f279), and unpack it in {folder.parent}"
    )
    train, test = (
        folders.from_list(folder / f"mnist_m_{split}_labels.txt", f"mnist_m_{split}/", 10, advice)
        for split in ("train", "test")
    )
    return train, test, [str(digit) for digit in range(10)]


def imagenet100(folder: Path) -> tuple[Listing, Listing, list[str]]:
    """The first 100 classes in sorted order (B.1), not the list that others give this name."""
    for split in "train", "val":
        if not (folder / split).is_dir() or not folders.subfolders(folder / split):
            raise Mistake(
                f"{folder / split} has no class folders: get ILSVRC2012 from https://image-net.org"
                f" and lay it out as {folder}/{{train,val}}/<wnid>/*.JPEG"
            )
    first = folders.subfolders(folder / "train")[:100]
    train, test = (folders.by_class(folder, split, first) for split in ("train", "val"))
    return number_classes(str(folder), train, test)


def domainnet(folder: Path, domain: str) -> tuple[Listing, Listing, list[str]]:
    """Labels are the lists' 345 numbers, since painting's training list lacks a class."""
    advice = (
        f"Get the cleaned {domain}.zip, {domain}_train.txt and {domain}_test.txt from"
        f" https://ai.bu.edu/M3SDA/ and unpack them in {folder}"
    )
    train, test = (
        folders.from_list(folder / f"{domain}_{split}.txt", "", 345, advice)
        for split in ("train", "test")
    )
    return train, test, [str(number) for number in range(345)]


def domain_names(paths: list[str]) -> list[str]:
    """Each domain's stem. Namesakes, such as amazon/images and dslr/images, go by what differs."""
    names = []
    for path in map(Path, paths):
        places = set()  # counted from the end: where this path first differs from each namesake
        for other in map(Path, paths):
            if other != path and other.stem == path.stem:
                places.add(len(os.path.commonprefix([path.parts[::-1], other.parts[::-1]])))
        names.append("-".join(path.parts[-1 - i] for i in sorted(places)[::-1]) or path.stem)
    return names


def locate_domains(names: list[str], source: str | None) -> tuple[list[str], str | None]:
    """--domains, with a group's name spelt out, and --source by its short name."""
    names = [locate(name) for name in names]
    domains = DOMAINS.get(names[0], names) if len(names) == 1 else names
    stems = domain_names(domains)
    if len(set(stems)) < max(len(stems), 2):
        raise Mistake(f"adaptation needs two or more --domains of different names, not {stems}")
    if source and source not in stems:
        path = Path(os.path.expanduser(source))
        source = dict(zip(domains, stems, strict=True)).get(str(path.resolve()), path.stem)
    if source and source not in stems:
        raise Mistake(f"--source must be one of {', '.join(stems)}")
    return domains, source


def load_domains(args: Namespace, ranges: Tensor | None = None) -> dict[str, Dataset]:
    """The --domains by their short names, with one numbering of their classes."""
    paths = dict(zip(domain_names(args.domains), args.domains, strict=True))
    domains: dict[str, Dataset] = {}
    # The source comes first: if these are tables, its ranges scale them all.
    for name in sorted(paths, key=lambda name: name != args.source):
        domains[name] = load(paths[name], args, ranges, title=f"{name}: ")
        ranges = domains[name].ranges
    domains = {name: domains[name] for name in paths}
    if len({tuple(dataset.shape) for dataset in domains.values()}) > 1:
        raise Mistake("--domains must be all images or all tables")

    labelled = {name: dataset for name, dataset in domains.items() if dataset.classes}
    first = min(labelled, key=lambda name: labelled[name].train.y is None, default="")
    for name, dataset in labelled.items():
        ours, theirs = set(dataset.classes), set(labelled[first].classes)
        # A domain with test labels alone need not have every class.
        if odd := sorted(ours - theirs if dataset.train.y is None else ours ^ theirs):
            raise Mistake(
                f"--domains must have the same classes, but {first} and {name} differ in"
                f" {', '.join(odd[:5])}"
            )
        domains[name] = with_classes(dataset, labelled[first].classes)
    return domains


def add_noise(dataset: Dataset, rate: float, kind: str, seed: int) -> tuple[Dataset, float]:
    """The data with noisy training labels in place of the clean ones, and the share that moved.

    With probability rate, a label moves to one of the other classes (symmetric, B.5) or to the
    next class (pair). Test labels stay clean.
    """
    labels, r = dataset.train.labels, len(dataset.classes)
    generator = torch.Generator().manual_seed(seed)
    moves = torch.rand(len(labels), generator=generator) < rate
    shift = 1 if kind == "pair" else torch.randint(1, r, labels.shape, generator=generator)
    noisy = replace(dataset.train, y=(labels + moves * shift) % r)
    return replace(dataset, train=noisy), moves.double().mean().item()
