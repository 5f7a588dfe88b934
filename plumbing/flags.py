"""The flags that the training scripts share, their final values, and a run's default name."""

import hashlib
import math
import os
import re
from argparse import (
    Action,
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    Namespace,
    RawDescriptionHelpFormatter,
)
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from plumbing.errors import Mistake, warn

# A run may be continued with other values for these flags. All other flags are its settings.
FREE = ("data_dir", "device", "compile", "eval_every", "out", "overwrite", "batch_size_given")

Recipe = dict[str, Any]  # a default for each flag; your_data.py fills in each None


class Parser(ArgumentParser):
    """Reports a wrong flag in one line, and shows each flag's default in --help."""

    def __init__(self, doc: str | None) -> None:
        super().__init__(
            usage="%(prog)s [flags]",
            description=doc,
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.recipes: Mapping[str, Recipe] = {}  # for --help: a data set's name, and its defaults
        self.groups: dict[str, Any] = {}
        self.current: Any = self
        self.without_default: list[Action] = []  # flags whose help text does not state one yet

    def group(self, title: str) -> None:
        """List the flags that are added from now on under this title."""
        if title not in self.groups:
            self.groups[title] = self.add_argument_group(title)
        self.current = self.groups[title]

    def add(self, flag: str, default: Any, help: str, **options: Any) -> None:
        """Add a flag. With a default of None, the data set's recipe gives its value."""
        action = self.current.add_argument(flag, default=default, help=help, **options)
        if "(default" not in help and not action.required:
            self.without_default.append(action)

    def format_help(self) -> str:
        while self.without_default:
            action = self.without_default.pop()
            action.help = f"{action.help} (default: {self.describe_default(action.dest)})"
        return super().format_help()

    def describe_default(self, name: str) -> str:
        """As in "0.1", or "10 for the demo, 200 for CIFAR"."""
        if self.get_default(name) is not None:
            return "%(default)s"
        values = {data: str(recipe.get(name)) for data, recipe in self.recipes.items()}
        if len(set(values.values())) == 1:
            return next(iter(values.values()))
        return ", ".join(f"{value} for {data}" for data, value in values.items()) or "the recipe's"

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


# ---- The shared flags


def training(
    doc: str | None,
    archs: Collection[str],
    views: Collection[str],
    recipes: Mapping[str, str],
    in_help: Mapping[str, Recipe],
) -> Parser:
    """The flags that the four scripts share.

    recipes has a sentence for each value of --recipe. --help shows the defaults of in_help.
    """
    parser = Parser(doc)
    parser.recipes = in_help
    add = parser.add
    parser.group("the method")  # first in --help; the script fills it

    parser.group("data")
    add(
        "--dataset",
        "demo",
        "a folder of images, an .npz file of images or of a table, or one of: demo, cifar10,"
        " cifar100, svhn, mnist, usps, mnist-m, fashion-mnist, digits, imagenet100, domainnet,"
        " domainnet-<domain>",
    )
    add("--data-dir", "datasets", "the folder in which data sets are downloaded and cached")
    add(
        "--limit",
        None,
        "keep at most this many labelled and this many unlabelled training samples of each data"
        " set (default: all)",
        type=LIMIT,
    )
    add("--image-size", None, "resize images to this side, in pixels", type=between(int, 8, 4096))

    parser.group("network")
    add("--arch", None, "the backbone; each brings its own head", choices=archs)
    add("--width", None, "the width of --arch pooled, halves and mlp", type=between(int, 1))
    add("--depth", None, "the number of layers in --arch mlp", type=between(int, 1))
    add(
        "--output-bn",
        None,
        "end the head with a BatchNorm, like HaoChen et al. (default: on if preact18 or resnet50 is"
        " trained from scratch)",
        action=BooleanOptionalAction,
    )
    add(
        "--init",
        None,
        "start from a run, whose recipe and network become the defaults, or fine-tune a ResNet-50"
        " with torchvision's names at 128 pixels (default: random weights)",
        type=os.path.normpath,
    )

    parser.group("training")
    about = " ".join(f"{name} {sentence}" for name, sentence in recipes.items())
    add("--recipe", None, f"chooses the other flags' defaults. {about}", choices=list(recipes))
    add("--optimizer", None, "the paper uses sgd, and our recipes muon", choices=["sgd", "muon"])
    add(
        "--epochs",
        None,
        "passes over the data; 0 only evaluates. Our recipes take more if you have few images",
        type=between(int, 0),
    )
    add("--batch-size", None, "samples in a step, over all processes", type=between(int, 2))
    add("--lr", None, "the learning rate, before its cosine decay", type=POSITIVE)
    add("--weight-decay", None, "SGD's weight decay", type=NOT_NEGATIVE)
    add("--warmup", None, "the share of the run in which --lr rises from 0", type=FRACTION)
    add("--clip", None, "the largest norm of a gradient; 0 is no limit", type=NOT_NEGATIVE)
    add("--seed", 0, "seeds the weights, batches, views and noise", type=between(int, 0, 2**32 - 1))

    parser.group("views")
    add("--views", None, "how a sample becomes a positive pair", choices=views)
    add("--view-scale", None, "a view's side, divided by --image-size", type=between(float, 0.1, 1))
    tested = "on your labelled images, a quick test decides"
    add(
        "--flip",
        None,
        f"mirror half of the views (default: on, but off for digits; {tested})",
        action=BooleanOptionalAction,
    )
    add(
        "--recolour",
        None,
        f"change the views' saturation and hue, and turn some grey (default: on; {tested})",
        action=BooleanOptionalAction,
    )
    add("--blur", None, "blur half of the views of images", action=BooleanOptionalAction)
    add("--alpha", None, "DACL: a mix keeps at least this share of the sample", type=FRACTION)
    add("--rho", None, "DACL: the share of values that the binary mix swaps", type=FRACTION)
    add("--sigma", None, "the standard deviation of --views gaussian", type=NOT_NEGATIVE)

    parser.group("files and hardware")
    add("--out", None, "the run's folder (default: under runs/, named after the settings)")
    add("--overwrite", False, "delete the run in --out, and train again", action="store_true")
    add("--device", "auto", "auto tries cuda, then mps, then cpu", choices=DEVICES)
    add(
        "--precision",
        "auto",
        "auto is bf16 on recent NVIDIA GPUs and x86 CPUs, fp16 on older GPUs, and else fp32",
        choices=["auto", "fp32", "bf16", "fp16"],
    )
    add("--compile", False, "compile the step, which takes a while to start", action="store_true")

    parser.group("the method")
    return parser


def add_eval_every(parser: Parser) -> None:
    parser.group("training")
    parser.add(
        "--eval-every",
        0,
        "log the kNN accuracy every N epochs; 0 is never. This is the test accuracy: watch it, but"
        " do not choose settings or an epoch by it",
        type=between(int, 0),
        metavar="N",
    )


# ---- From the flags that were given to the settings of a run


def resolve(script: str, file: Path, parser: Parser, given: Namespace, recipe: Recipe) -> Namespace:
    """The given flags, with the recipe's values for the rest, and a name for the run's folder."""
    if "script" in given:
        raise Mistake("a run stores its script's name as script; call your flag something else")
    defaults = {key: parser.get_default(key) for key in vars(given)}
    defaults |= {key: value for key, value in recipe.items() if defaults.get(key) is None}
    args = Namespace(**defaults | {k: v for k, v in vars(given).items() if v is not None})
    args.script, args.batch_size_given = script, given.batch_size is not None

    # The flags that differ from their defaults name the run. With --init, even a flag that
    # repeats its recipe's value names the run, since it may replace an inherited value.
    overruling = [key for key, value in vars(given).items() if value != parser.get_default(key)]
    args._chosen = [
        key
        for key in sorted(settings(args))
        if getattr(args, key) != defaults.get(key) or (args.init and key in overruling)
    ]
    args.out = os.path.expanduser(args.out or f"runs/{run_name(file, args)}")
    if os.path.isfile(args.out):
        raise Mistake(f"--out {args.out} is a file; name a folder")
    out = Path(args.out).resolve()
    if args.init and Path(args.init).expanduser().resolve() in (out, out / "checkpoint.pt"):
        raise Mistake("a run in --out would delete the weights of --init; use another --out")
    return args


def data_key(script: str) -> str:
    """The flag that names this script's data. In other scripts, --domains can be a student's."""
    return "domains" if script == "train_uda" else "dataset"


def data_names(args: Namespace) -> list[str]:
    return args.domains if data_key(args.script) == "domains" else [args.dataset]


def check(args: Namespace, is_table: bool) -> None:
    """Refuse flags that do not go together, and warn of those that have no effect."""
    if args.loss == "infonce" and args.tau >= 1:
        raise Mistake("--tau must be below 1 with --loss infonce, whose margin is log 1/(1 - tau)")
    crops = args.views in ("simsiam", "simsiam+dacl")
    if crops and is_table:
        raise Mistake(f"--views {args.views} needs images: use --views dacl, dacl+ or gaussian")
    if crops and args.arch == "mlp" and args.view_scale < 1:
        raise Mistake("--arch mlp takes images of one size only: add --view-scale 1")
    for key, cause in idle(args).items():
        if key in args._chosen:
            warn(f"--{key.replace('_', '-')} has no effect with --{cause} {getattr(args, cause)}")


def idle(args: Namespace) -> dict[str, str]:
    """The flags that have no effect in this run, each with the flag that is the cause.

    With --loss spectral, for example, the result has "temperature": "loss". A loss, view or
    backbone of your own is not listed here, so it counts as using every flag.
    """
    unused = [  # (this flag, at any of these values, leaves these flags unused)
        ("loss", "spectral", "temperature"),
        ("loss", "infonce", "mu"),
        ("loss", "ce focal gce", "mu temperature tau output_bn ssl_weight sup_weight head"),
        ("arch", "small preact18 resnet50", "width depth"),
        ("arch", "pooled halves", "depth"),
        ("optimizer", "muon", "weight_decay"),
        ("views", "gaussian dacl dacl+ binary", "flip recolour blur view_scale"),
        ("views", "simsiam gaussian binary", "alpha"),
        ("views", "simsiam simsiam+dacl gaussian dacl", "rho"),
        ("views", "simsiam simsiam+dacl dacl dacl+ binary", "sigma"),
    ]
    found: dict[str, str] = {}
    for cause, values, names in unused:
        if getattr(args, cause) in values.split():
            found |= dict.fromkeys(names.split(), cause)
    return found


def begun(args: Namespace) -> bool:
    """Whether --out holds a run that is to be continued."""
    return bool(args.out) and Path(args.out, "checkpoint.pt").exists() and not args.overwrite


def stored(args: Namespace) -> dict[str, Any]:
    """The flags as a checkpoint and result.json hold them."""
    return {key: plain(value) for key, value in vars(args).items() if not key.startswith("_")}


def settings(args: Namespace) -> dict[str, Any]:
    """The flags that must stay the same when a run is continued."""
    return {key: value for key, value in stored(args).items() if key not in FREE}


def differing(args: Namespace, earlier: dict[str, Any]) -> dict[str, Any]:
    """The settings in which an earlier run's stored flags differ from args, with its values.

    A flag that was added since then differs only if args chose it. Its value is given as None.
    """
    unused = idle(Namespace(**stored(args) | earlier))
    return {
        key: earlier.get(key)
        for key, value in settings(args).items()
        if earlier.get(key) != value and key not in unused and key in (*earlier, *args._chosen)
    }


def plain(value: Any) -> Any:
    """A value that can be stored without pickling. A Path, for example, becomes text."""
    if type(value) in (list, tuple):
        return type(value)(plain(part) for part in value)
    if type(value) is dict:
        return {plain(key): plain(part) for key, part in value.items()}
    if value is None or type(value) in (bool, int, float, str):
        return value
    return getattr(value, "__qualname__", str(value))  # str of a function differs in each process


# ---- A run's default name


def run_name(file: Path, args: Namespace) -> str:
    """The script, the data, and each setting that differs from its default: ssl-cifar10-tau=0.1."""
    parts = [label(file.stem.removeprefix("train_")), "+".join(map(label, data_names(args)))]
    for key in args._chosen:
        if key not in ("script", "dataset", data_key(args.script)):
            value = plain(getattr(args, key))
            is_text = isinstance(value, str) or value != getattr(args, key)
            parts.append(f"{key}={label(str(value)) if is_text else value}")
    name = "-".join(parts)
    return f"{name[:190]}-{digest(name)}" if len(name) > 200 else name  # file systems stop at 255


def label(name: str) -> str:
    """Text that is safe in a folder's name. A path becomes its stem and a digest of all of it."""
    if re.fullmatch(r"[a-z0-9+-]+", name):
        return name
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', Path(name).stem)[:40]}.{digest(name)}"


def digest(text: str) -> str:
    """Eight characters that change when the text does."""
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:8]
