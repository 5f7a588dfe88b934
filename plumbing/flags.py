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
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NoReturn

from plumbing.errors import Mistake, warn

# These may change while a run is under way. All other flags are its settings.
FREE = ("data_dir", "device", "compile", "out", "overwrite", "batch_size_given", "defaults")


class Parser(ArgumentParser):
    """Makes a wrong flag one line, without the usage text, and shows defaults in --help."""

    def __init__(self, doc: str | None) -> None:
        super().__init__(
            description=doc, formatter_class=RawDescriptionHelpFormatter, allow_abbrev=False
        )

    def add(self, flag: str, default: Any, help: str, **options: Any) -> None:
        """A flag without a default takes the recipe's value, unless its help says otherwise."""
        if "(default" not in help and not options.get("required"):
            help += f" (default: {'from RECIPES in data.py' if default is None else '%(default)s'})"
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


def shared(doc: str | None, archs: Collection[str] | None = None) -> Parser:
    """The flags of 0.1.0. Copies of its scripts call this alone, and get that release's values."""
    parser = Parser(doc)
    add, whole = parser.add, between(int, 1)
    names = "demo, cifar10, cifar100, svhn, mnist, usps, mnist-m, fashion-mnist, digits"
    own = "a folder of images, or an .npz of images or a table"
    add("--dataset", "demo", f"{names}, imagenet100, domainnet, domainnet-<domain>, {own}")
    add("--data-dir", "datasets", "where data sets are downloaded and cached")
    add("--limit", None, "keep a sample of this many training images (default: all)", type=LIMIT)
    add("--image-size", None, "the side to which images are resized", type=between(int, 8, 4096))
    add("--arch", None, "the backbone, with its head", choices=archs)
    add("--width", None, "units in a layer of --arch mlp; also widens pooled", type=whole)
    add("--depth", None, "layers of --arch mlp", type=whole)
    add("--output-bn", False, "end the head with a BatchNorm", action="store_true")
    add("--epochs", None, "0 evaluates the network without training", type=between(int, 0))
    add("--batch-size", None, "samples a step, over all processes", type=between(int, 2))
    add("--lr", None, "the learning rate, before cosine decay", type=POSITIVE)
    add("--weight-decay", None, "SGD's weight decay", type=NOT_NEGATIVE)
    add("--warmup", None, "fraction of the run spent raising --lr; the paper has 0", type=FRACTION)
    add("--clip", None, "largest gradient norm; 0, as in the paper, is no limit", type=NOT_NEGATIVE)
    add("--flip", None, "mirror half of the views; off for digits", action=BooleanOptionalAction)
    add("--seed", 0, "seeds the weights, batches, views and noise", type=between(int, 0, 2**32 - 1))
    add("--out", None, "the run's folder (default: under runs/, named after its settings)")
    add("--device", "auto", "auto takes the first that is present", choices=DEVICES)
    automatic = "auto is bf16 where the hardware has it, fp16 on older GPUs, and fp32 elsewhere"
    add("--precision", "auto", automatic, choices=["auto", "fp32", "bf16", "fp16"])
    add("--compile", False, "torch.compile, which takes a while to start", action="store_true")
    if archs is None:
        parser.set_defaults(width=256, depth=12, lr=0.1, weight_decay=5e-4, warmup=0.1, clip=1.0)
    return parser


def resolve(script: str, parser: Parser, given: Namespace, recipe: dict[str, Any]) -> Namespace:
    """The given flags, with the recipe's values for the rest, and a name for the run's folder."""
    flags = {key: value for key, value in vars(given).items() if value is not None}
    defaults = {key: parser.get_default(key) for key in vars(given)}
    defaults |= {key: value for key, value in recipe.items() if defaults.get(key) is None}
    args = Namespace(**defaults | flags | {"defaults": defaults})
    args.script, args.batch_size_given = script, given.batch_size is not None
    if args.loss == "infonce" and args.tau >= 1:
        raise Mistake("--tau must be below 1 with --loss infonce, whose margin is log 1/(1 - tau)")
    crops = getattr(args, "views", "").startswith("simsiam")
    if crops and recipe.get("arch") == "mlp":
        raise Mistake(f"--views {args.views} needs images: use --views dacl, dacl+ or gaussian")
    if crops and args.arch == "mlp" and getattr(args, "view_scale", 1) < 1:
        raise Mistake("--arch mlp takes images of one size only: add --view-scale 1")
    changed = [key for key, value in sorted(settings(args).items()) if value != defaults.get(key)]
    for key, cause in idle(args).items():
        if key in changed:
            warn(f"--{key.replace('_', '-')} has no effect with --{cause} {getattr(args, cause)}")

    names = getattr(args, "domains", None) or [args.dataset]
    parts = [script.removeprefix("train_"), "+".join(map(label, names))]
    for key in [key for key in changed if key not in ("script", "dataset", "domains")]:
        value = getattr(args, key)
        parts.append(f"{key}={label(value) if isinstance(value, str) else value}")
    if len(name := "-".join(parts)) > 200:  # file systems stop at 255
        name = f"{name[:190]}-{digest(name)}"
    args.out = os.path.expanduser(args.out or f"runs/{name}")
    if os.path.isfile(args.out):
        raise Mistake(f"--out {args.out} is a file; name a folder")
    return args


def settle(script: str, parser: Parser, args: Namespace, recipe: dict[str, Any]) -> Namespace:
    """resolve, in place. Kept for copies of 0.1.0's scripts."""
    vars(args).update(vars(resolve(script, parser, args, recipe)))
    return args


def idle(args: Namespace) -> dict[str, str]:
    """The flags that this run does not read, each with the flag that is the cause.

    A loss, view or backbone of your own is not listed here, so it counts as reading them all.
    """
    unread = {
        ("loss", "spectral"): "temperature",
        ("loss", "infonce"): "mu",
        ("loss", "ce focal gce"): "mu temperature tau output_bn ssl_weight sup_weight head",
        ("arch", "small preact18 resnet50"): "width depth",
        ("arch", "pooled"): "depth",
        ("optimizer", "muon"): "weight_decay",
        ("views", "gaussian dacl dacl+ binary"): "flip blur view_scale",
        ("views", "simsiam gaussian binary"): "alpha",
        ("views", "simsiam simsiam+dacl gaussian dacl"): "rho",
        ("views", "simsiam simsiam+dacl dacl dacl+ binary"): "sigma",
    }
    causes = [(flag, names) for flag, names in unread if getattr(args, flag, "") in names.split()]
    return {key: cause[0] for cause in causes for key in unread[cause].split()}


def begun(args: Namespace) -> bool:
    """Whether --out holds a run that is to be continued."""
    out = getattr(args, "out", None)
    return bool(out and Path(out, "checkpoint.pt").exists() and not getattr(args, "overwrite", 0))


def stored(args: Namespace) -> dict[str, Any]:
    return {key: value for key, value in vars(args).items() if key != "defaults"}


def settings(args: Namespace) -> dict[str, Any]:
    return {key: value for key, value in vars(args).items() if key not in FREE}


def label(name: str) -> str:
    """A name as it is. A path as its stem, with a digest that tells it from its namesakes."""
    if re.fullmatch(r"[a-z0-9+-]+", name):
        return name
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', Path(name).stem)[:40]}.{digest(name)}"


def digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:8]
