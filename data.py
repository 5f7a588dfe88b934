"""The recipes (Appendix B.2), label noise (B.5), the papers' data sets (B.1), and loading.

A recipe leaves some defaults open for your own data. your_data.py chooses them.
"""

import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from plumbing import arrays, diagnosis, domains, downloads, folders, images
from plumbing.dataset import (
    Dataset,
    Listing,
    Scaling,
    Split,
    checksum_with_test_labels,
    join,
    union,
)
from plumbing.errors import Mistake, say
from plumbing.splits import number_classes

# ---- The recipes: the defaults that a data set brings. A flag on the command line overrides them.

# The defaults that every data set shares.
EVERY: dict[str, Any] = {
    # The paper's (B.1, B.2):
    "recipe": "paper",
    "optimizer": "sgd",  # with momentum 0.9 and cosine decay
    "lr": 0.1,
    "weight_decay": 5e-4,
    "views": "simsiam",
    "flip": True,
    "recolour": True,
    "blur": True,
    "image_size": 32,
    # Not in the paper. They keep the first steps from collapsing the embeddings (erratum 10).
    "warmup": 0.1,  # the learning rate rises over the first tenth of the run
    "clip": 1.0,  # the largest norm of a gradient
    # Whether the head ends in a BatchNorm. The paper does not say. None means: see WITH_OUTPUT_BN.
    "output_bn": None,
    # Not in the paper: settings of our own backbones, and of DACL's views (docs/dacl.md).
    "view_scale": 1.0,  # a view's side, divided by the image's
    "alpha": 0.9,  # DACL's mix of two samples keeps at least this share of the first
    "rho": 0.1,  # the share of values that DACL's binary mix swaps
    "sigma": 0.1,  # the standard deviation of the gaussian views
    "width": 256,  # of the backbones pooled, halves and mlp
    "depth": 12,  # the mlp's number of layers
}
# Trained from scratch, these networks end their head in a BatchNorm. Without it, tau costs accuracy
# (docs/results.md). The demo's network has none, so that you can watch tau remove the mean.
WITH_OUTPUT_BN = ("preact18", "resnet50")
RECIPES: dict[str, dict[str, Any]] = {
    # The paper's (B.2). ImageNet-100 and DomainNet are large. All other images count as small.
    "small images": EVERY | dict(arch="preact18", batch_size=512, epochs=200),
    "large images": EVERY | dict(arch="resnet50", batch_size=1536, epochs=200, image_size=64),
    # Not in the paper: our demo, and a table of numbers.
    "demo": EVERY | dict(arch="small", batch_size=256, epochs=10),
    "table": EVERY
    | dict(
        optimizer="muon",
        arch="mlp",
        width=512,
        depth=3,
        views="binary",
        rho=0.3,
        batch_size=256,
        epochs=10,
    ),
    # Not in the paper: what --recipe fast changes for images (docs/performance.md).
    "fast": dict(
        optimizer="muon",
        arch="pooled",
        image_size=20,
        view_scale=0.8,
        blur=False,
        batch_size=256,
        epochs=12,
    ),
    # Not in the paper: what --recipe photos changes. Its views are as small as those of fast, but
    # they are cut from a sharper image.
    "photos": dict(
        optimizer="muon",
        arch="halves",
        image_size=32,
        view_scale=0.5,
        blur=False,
        batch_size=256,
        epochs=12,
    ),
    # Not in the paper: what changes if --init gives another program's weights. They are good
    # already, and a high rate or Muon would spoil them (docs/your-data.md).
    "pretrained": dict(
        optimizer="sgd",
        lr=0.001,
        arch="resnet50",
        image_size=128,  # they were trained on large pictures, and do far worse on small ones
        view_scale=1.0,
        batch_size=64,
        epochs=2,
    ),
}
# Not in the paper: train_uda.py's demo. With the settings of "demo", it is too short to adapt.
RECIPES["demo's domains"] = RECIPES["fast"] | dict(recipe="fast", width=128, epochs=20, tau=0.1)
RECIPE_CHOICES = {  # the values of --recipe, as --help explains them
    "paper": "is B.2, plus a warm-up, gradient clipping and --output-bn.",
    "fast": "is ours, for quick experiments on a laptop.",
    "photos": "is ours too: a little slower, and more accurate on photographs.",
}
IN_HELP = {"the demo": RECIPES["demo"], "CIFAR": RECIPES["small images"]}  # --help shows these


def recipe(*names: str, choice: str | None) -> dict[str, Any]:
    """The defaults for these data sets at this --recipe. The first name chooses among RECIPES.

    A default of None depends on the network or on the samples. your_data.py fills it in.
    """
    choice = choice or "paper"
    if arrays.is_table(names[0]):
        if choice == "photos":
            raise Mistake(f"--recipe photos needs images, and {names[0]} is a table: leave it out")
        return RECIPES["table"].copy()

    kind = "demo" if names[0] in DEMOS else "large images" if names[0] in LARGE else "small images"
    defaults = RECIPES[kind] | ({} if choice == "paper" else RECIPES[choice])
    if any(name not in NAMES for name in names):  # the user's own images
        defaults["flip"] = None
        if len(names) == 1:  # in adaptation, recolouring connects the domains, so it is not tested
            defaults["recolour"] = None
        if choice != "paper":
            defaults["epochs"] = None
    if any(name in DIGITS for name in names):
        defaults["flip"] = False  # the paper mirrors digits too, but that changes their meaning
    return defaults


# ---- Label noise (B.5)


def add_noise(dataset: Dataset, rate: float, kind: str, seed: int) -> tuple[Dataset, float]:
    """The data with noisy training labels, and the share of the labels that changed.

    Each label changes with probability rate. The paper's "symmetric" noise moves it to any other
    class. "pair" noise, which the paper lacks, moves it to the next class. Test labels stay clean.
    """
    if dataset.train.y is None:
        return dataset, 0.0
    labels, r = dataset.train.y, len(dataset.classes)
    generator = torch.Generator().manual_seed(seed)
    moves = torch.rand(len(labels), generator=generator) < rate
    shift = 1 if kind == "pair" else torch.randint(1, r, labels.shape, generator=generator)
    noisy = replace(dataset.train, y=(labels + moves * shift) % r)
    return replace(dataset, train=noisy), moves.double().mean().item()


# ---- The papers' data sets (B.1). torchvision reads CIFAR, SVHN, MNIST, USPS and Fashion-MNIST.

# Groups of domains. train_uda.py adapts between the domains of a group.
DOMAINS = {
    "demo": ["demo-original", "demo-synthetic"],  # not in the paper: see demo()
    "digits": ["svhn", "mnist", "usps", "mnist-m"],
    "domainnet": [f"domainnet-{name}" for name in ("clipart", "painting", "real", "sketch")],
}
DIGITS = ["digits", *DOMAINS["digits"]]
DEMOS = ["demo", *DOMAINS["demo"]]
LARGE = ["imagenet100", "domainnet", *DOMAINS["domainnet"]]
NAMES = [*DEMOS, "cifar10", "cifar100", "fashion-mnist", *DIGITS, *LARGE]


def mnist_m(folder: Path) -> tuple[Listing, Listing, list[str]]:
    """MNIST's digits on patches of photographs: the training files, test files and classes."""
    advice = (
        "MNIST-M has no stable address: find mnist_m.tar.gz of Ganin et al., 2016 (md5"
        f" 859df31c91afe82e80e5012ba928f279), and unpack it in {folder.parent}"
    )
    train = folders.from_list(folder / "mnist_m_train_labels.txt", "mnist_m_train/", 10, advice)
    test = folders.from_list(folder / "mnist_m_test_labels.txt", "mnist_m_test/", 10, advice)
    return train, test, [str(digit) for digit in range(10)]


def imagenet100(folder: Path) -> tuple[Listing, Listing, list[str]]:
    """ImageNet's first 100 classes, as in B.1. Other papers mean other classes by this name."""
    for split in "train", "val":
        if not (folder / split).is_dir() or not folders.subfolders(folder / split):
            raise Mistake(
                f"{folder / split} has no class folders: get ILSVRC2012 from https://image-net.org"
                f" and lay it out as {folder}/{{train,val}}/<wnid>/*.JPEG"
            )
    classes = folders.subfolders(folder / "train")[:100]
    train = folders.by_class(folder, "train", classes)
    test = folders.by_class(folder, "val", classes)
    return number_classes(str(folder), train, test)


def domainnet(folder: Path, domain: str) -> tuple[Listing, Listing, list[str]]:
    """One domain of DomainNet, by its published lists of files.

    The classes are the numbers 0 to 344 of those lists. Counting a domain's own classes would go
    wrong, since the paintings' training list lacks one.
    """
    advice = (
        f"Get the cleaned {domain}.zip, {domain}_train.txt and {domain}_test.txt from"
        f" https://ai.bu.edu/M3SDA/ and unpack them in {folder}"
    )
    train = folders.from_list(folder / f"{domain}_train.txt", "", 345, advice)
    test = folders.from_list(folder / f"{domain}_test.txt", "", 345, advice)
    return train, test, [str(number) for number in range(345)]


# ---- Not in the paper: the demo's data, and loading


def demo(name: str, size: int, limit: int | None) -> Dataset:
    """The demo is 10,000 grey images of Fashion-MNIST.

    demo-original is half of them. demo-synthetic is the other half, recoloured.
    """
    content = arrays.load(Path(__file__).parent / "assets" / "demo.npz")
    if name != "demo":
        first = DOMAINS["demo"].index(name)
        content = {key: array[first::2] for key, array in content.items()}
    if name == "demo-synthetic":  # white on black becomes yellow on blue
        background, ink = [30, 60, 130], [250, 210, 80]
        for key in "x_train", "x_test":
            grey = content[key][..., None] / 255
            content[key] = (grey * ink + (1 - grey) * background).round().astype("uint8")
    return arrays.build(name, content, size, limit)


def locate(name: str) -> str:
    """Check --dataset. One of NAMES stays as it is; a folder or .npz becomes its absolute path."""
    return name if name in NAMES else diagnosis.data_path(name, NAMES)


def load(
    name: str,
    args: Namespace,
    like: Scaling | None = None,
    title: str = "",
    taught: Sequence[str] = (),
) -> Dataset:
    """Read a data set, print what it holds, and warn of anything that looks wrong."""
    dataset = diagnosis.examined(read(name, args, like, taught), name, title)
    return replace(dataset, as_loaded=checksum_with_test_labels(dataset))


def read(
    name: str, args: Namespace, like: Scaling | None = None, taught: Sequence[str] = ()
) -> Dataset:
    """A data set in the CPU's memory. It is scaled as like says, or else as args says.

    In adaptation, taught lists the source's classes. A target's test split may have any of them.
    """
    root, size, limit = Path(os.path.expanduser(args.data_dir)), args.image_size, args.limit
    scaling = like or args._scaling
    if name in DEMOS:
        return demo(name, size, limit)
    if name in DOMAINS:  # a group's domains, as one data set
        return union([read(domain, args) for domain in DOMAINS[name]])
    if name in downloads.SOURCES:  # torchvision's
        return arrays.build(name, downloads.fetch(name, root), size, limit)
    if name not in NAMES and Path(name).is_file():  # the user's .npz
        return arrays.read(Path(name), size, limit, scaling, taught)

    # The other data sets are folders of image files.
    held_out = None
    if name == "mnist-m":
        folder = root / "mnist_m"
        train, test, classes = mnist_m(folder)
    elif name == "imagenet100":
        folder = root / "imagenet"
        train, test, classes = imagenet100(folder)
    elif name in DOMAINS["domainnet"]:
        folder = root / "domainnet"
        train, test, classes = domainnet(folder, name.removeprefix("domainnet-"))
    else:  # the user's folder
        folder = Path(name)
        folders.keep_out(folder, {"--data-dir": str(root), "--out": args.out})
        look = partial(images.look_at, folder, size=size, limit=limit, data_dir=root)
        train, test, classes, held_out = folders.layout(folder, look, taught)
    dataset = images.read(
        name,
        folder,
        train,
        test,
        classes,
        size=size,
        limit=limit,
        data_dir=root,
        white=scaling.white,
    )
    return replace(dataset, held_out=held_out)


def all_samples(dataset: Dataset) -> Split:
    """The training samples for a loss that needs no labels: those with a label, then the rest."""
    samples = join([dataset.train, dataset.unlabelled]) if dataset.unlabelled else dataset.train
    return replace(samples, y=None)


def labelled_samples(dataset: Dataset) -> Split:
    """The training samples for a loss that needs labels."""
    if dataset.train.y is None:
        raise Mistake("--dataset has no labels: give it class folders, or y_train in an .npz")
    if dataset.unlabelled:
        say(f"leaving out {len(dataset.unlabelled):,} unlabelled samples: this run needs labels")
    return dataset.train


def locate_domains(names: list[str], source: str | None) -> tuple[list[str], str | None]:
    """Check --domains and --source. A group's name, such as "digits", becomes its domains."""
    domains.check_folders([name for name in names if name not in NAMES], len(names))
    paths = [locate(name) for name in names]
    if len(paths) == 1:
        paths = DOMAINS.get(paths[0], paths)
    return paths, domains.source_name(paths, source)


def load_domains(args: Namespace) -> dict[str, Dataset]:
    """The data sets of --domains by their short names, scaled alike and with the same classes."""
    paths = dict(zip(domains.domain_names(args.domains), args.domains, strict=True))
    loaded, like = {}, None
    taught: list[str] = []
    # Load the source first. If the domains are tables, its ranges then scale them all.
    for name in sorted(paths, key=lambda name: name != args.source):
        loaded[name] = load(paths[name], args, like, title=f"{name}: ", taught=taught)
        if name == args.source:
            taught = loaded[name].classes
        if loaded[name].ranges is not None:
            like = Scaling(loaded[name].ranges, white=0)
    # Images of over 8 bits must share one value for white, so load any darker domain again.
    white = max(domain.white for domain in loaded.values())
    for name in paths:
        if 0 < loaded[name].white < white:
            like = Scaling(None, white)
            loaded[name] = load(paths[name], args, like, title=f"{name}, again: ", taught=taught)
    of_all = sum(domain.as_loaded for domain in loaded.values())
    in_order = {name: replace(loaded[name], as_loaded=of_all) for name in paths}
    return domains.match_classes(in_order, args.source)
