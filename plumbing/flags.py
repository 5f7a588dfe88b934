"""The flags that all scripts share, and the default name of a run."""

import hashlib
import math
import os
import re
from argparse import (
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    Namespace,
    RawDescriptionHelpFormatter,
)
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from plumbing.errors import Mistake, warn

# These may change while a run is under way. All other flags are its settings.
FREE = ("data_dir", "device", "compile", "out", "batch_size_given")


class Parser(ArgumentParser):
    """Makes a wrong flag one line, without the usage text, and shows defaults in --help."""

    def __init__(self, doc: str | None) -> None:
        super().__init__(
            description=doc, formatter_class=RawDescriptionHelpFormatter, allow_abbrev=False
        )

    def add(self, flag: str, default: Any, help: str, **options: Any) -> None:
        """Without a default, the help says where the value comes from."""
        if default is not None:
            help += " (default: %(default)s)"
        self.add_argument(flag, default=default, help=help, **options)

    def error(self, message: str) -> NoReturn:
        raise Mistake(f"{message} (see --help)")


def between(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type: a finite number from low to high."""

    def convert(text: str) -> Any:
        if not low <= (value := kind(text)) <= min(high, 1e38):  # about float32's largest
            span = f"finite and at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ArgumentTypeError(f"must be {span}, not {text}")
        return value

    convert.__name__ = kind.__name__  # argparse names the type when the text is no number
    return convert


POSITIVE, NOT_NEGATIVE, FRACTION = between(float, 1e-9), between(float, 0), between(float, 0, 1)
DEVICES = ["auto", "cuda", "mps", "cpu"]
LIMIT = between(int, 2)


def shared(doc: str | None) -> Parser:
    parser = Parser(doc)
    add = parser.add
    recipe = " (default: from RECIPES in data.py; {} for the demo)".format
    add(
        "--dataset",
        "demo",
        "demo, cifar10, cifar100, svhn, mnist, usps, mnist-m, fashion-mnist, digits, imagenet100,"
        " domainnet, domainnet-<domain>, a folder of images, or an .npz of images or a table",
    )
    add("--data-dir", "datasets", "where data sets are downloaded and cached")
    add("--limit", None, "keep a sample of this many training images (default: all)", type=LIMIT)
    add(
        "--image-size",
        None,
        "the side to which images are resized" + recipe(32),
        type=between(int, 8, 4096),
    )
    add(
        "--arch",
        None,
        "the backbone, with its head" + recipe("small"),
        choices=["small", "preact18", "resnet50", "mlp"],
    )
    add("--width", 256, "units in a layer of --arch mlp", type=between(int, 1))
    add("--depth", 12, "layers of --arch mlp", type=between(int, 1))
    add("--output-bn", False, "end the head with a BatchNorm", action="store_true")
    add(
        "--epochs",
        None,
        "0 evaluates the untrained network" + recipe(10),
        type=between(int, 0),
    )
    add(
        "--batch-size",
        None,
        "samples a step, over all processes" + recipe(256),
        type=between(int, 2),
    )
    add("--lr", 0.1, "SGD's learning rate, before cosine decay", type=POSITIVE)
    add("--weight-decay", 5e-4, "SGD's weight decay", type=NOT_NEGATIVE)
    add("--warmup", 0.1, "fraction of the run spent raising --lr; the paper has 0", type=FRACTION)
    add("--clip", 1.0, "largest gradient norm; 0, as in the paper, is no limit", type=NOT_NEGATIVE)
    add(
        "--flip",
        None,
        "mirror half of the views, as the paper always does (default: on, but off for digits)",
        action=BooleanOptionalAction,
    )
    add("--seed", 0, "seeds the weights, batches, views and noise", type=between(int, 0, 2**32 - 1))
    add("--out", None, "the run's folder (default: under runs/, named after its settings)")
    add("--device", "auto", "auto takes the first that is present", choices=DEVICES)
    add(
        "--precision",
        "auto",
        "auto is bf16 where the hardware has it, fp16 on older GPUs, and fp32 elsewhere",
        choices=["auto", "fp32", "bf16", "fp16"],
    )
    add("--compile", False, "torch.compile: a slow start; no gain on our CPU", action="store_true")
    return parser


def settle(script: str, parser: Parser, args: Namespace, recipe: dict[str, Any]) -> Namespace:
    """Fill what the user left open from the recipe, and name the run's folder."""
    if args.loss == "infonce" and args.tau >= 1:
        raise Mistake("--tau must be below 1 with --loss infonce, whose margin is log 1/(1 - tau)")
    args.script, args.batch_size_given = script, args.batch_size is not None
    parser.set_defaults(**recipe)
    for key, value in recipe.items():
        if getattr(args, key, None) is None:
            setattr(args, key, value)
    for key, cause in idle(args).items():
        if getattr(args, key, None) != parser.get_default(key):
            warn(f"--{key.replace('_', '-')} has no effect with --{cause} {getattr(args, cause)}")

    names = getattr(args, "domains", None) or [args.dataset]
    parts = [script.removeprefix("train_"), "+".join(map(label, names))]
    for key, value in sorted(settings(args).items()):
        if key not in ("script", "dataset", "domains") and value != parser.get_default(key):
            parts.append(f"{key}={label(value) if isinstance(value, str) else value}")
    if len(name := "-".join(parts)) > 200:  # file systems stop at 255
        name = f"{name[:190]}-{digest(name)}"
    args.out = os.path.expanduser(args.out or f"runs/{name}")
    if os.path.isfile(args.out):
        raise Mistake(f"--out {args.out} is a file; name a folder")
    return args


def idle(args: Namespace) -> dict[str, str]:
    """The flags that this run does not read, each with the flag that is the cause."""
    contrastive = ["spectral", "infonce"]
    needs = {
        "mu": ("loss", ["spectral"]),
        "temperature": ("loss", ["infonce"]),
        **dict.fromkeys(["tau", "output_bn", "sup_weight", "head"], ("loss", contrastive)),
        **dict.fromkeys(["width", "depth"], ("arch", ["mlp"])),
        "flip": ("views", ["simsiam", "simsiam+dacl"]),
        "alpha": ("views", ["dacl", "dacl+", "simsiam+dacl"]),
        "rho": ("views", ["dacl+"]),
        "sigma": ("views", ["gaussian"]),
    }
    return {key: flag for key, (flag, uses) in needs.items() if getattr(args, flag) not in uses}


def settings(args: Namespace) -> dict[str, Any]:
    return {key: value for key, value in vars(args).items() if key not in FREE}


def label(name: str) -> str:
    """A name as it is. A path as its stem, with a digest that tells it from its namesakes."""
    if re.fullmatch(r"[a-z0-9+-]+", name):
        return name
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', Path(name).stem)[:40]}.{digest(name)}"


def digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:8]
