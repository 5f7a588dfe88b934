"""probe.py's flags, and its checks that a run and the data belong together."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from plumbing import arrays, checkpoints, export, flags
from plumbing.dataset import Dataset, checksum
from plumbing.errors import Mistake, say, warn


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
        export.check(Path(args.export).expanduser())
    if args.out:
        export.check(Path(args.out).expanduser(), "--out", ".csv")
    return args


def flags_of(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A run's stored flags. domains and noise are None if its script lacks those flags of ours."""
    args = Namespace(**checkpoint["args"])
    return checkpoint["args"] | {name: flags.ours(args, name) for name in flags.SCRIPTS_WITHOUT}


def combine(trained: dict[str, Any], given: Namespace, epochs_done: int) -> Namespace:
    """The run's flags, with those that were given to probe.py in their place."""
    if (given.domains or given.source) and not trained["domains"]:
        raise Mistake("--domains and --source are for a run of train_uda.py; use --dataset")
    if given.head and (not trained["domains"] or trained["loss"] == "ce"):
        warn("--head has no effect here: it is for a run of train_uda.py that was pre-trained")
    changes = {key: value for key, value in vars(given).items() if value is not None}
    args = Namespace(**trained | changes | {"out": None, "init": None})
    if epochs_done < args.epochs:
        say(f"this run is unfinished: epoch {epochs_done} of {args.epochs}")
    if args.limit and not given.limit:
        say(f"taking at most {args.limit:,} training samples, as the run did; --limit changes that")
    return args


def check_data(checkpoint: dict[str, Any], names: list[str], flag: str) -> None:
    """Refuse the run's own data if it is gone, and any data of another kind than the run's."""
    own = flags_of(checkpoint)["domains"] or [checkpoint["args"]["dataset"]]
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


def check_source(
    checkpoint: dict[str, Any], domains: dict[str, Dataset], source: str | None
) -> None:
    """A source-only run's classifier has one output for each class that its source had then."""
    if source is None or source != checkpoint["args"]["source"]:
        raise Mistake(f"this run's classifier was trained on {checkpoint['args']['source']} alone")
    if domains[source].classes != checkpoint["classes"]:
        raise Mistake(
            f"the classes of {source} have changed since this run's classifier was trained."
            f" They were: {', '.join(checkpoint['classes'])}. Restore those names, or train again"
        )


def check_unchanged(dataset: Dataset, checkpoint: dict[str, Any], args: Namespace) -> None:
    if args.limit == checkpoint["args"]["limit"] and checksum(dataset) != checkpoint["checksum"]:
        warn(
            f"the data has changed since this run{checkpoints.or_misread(checkpoint)}."
            " The run may have trained on some of today's test samples"
        )
