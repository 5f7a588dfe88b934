"""Use a trained network: evaluate its features, export them, or label new samples with them.

    python probe.py --checkpoint runs/ssl-demo
    python probe.py --checkpoint runs/ssl-demo --dataset photos/ --export photos.npz
    python probe.py --checkpoint runs/ssl-demo --predict new/ --out labels.csv

The classifiers themselves are in classifiers.py.
"""

import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import data
from classifiers import ETA as ETA  # under its released name
from classifiers import accuracy, class_means, knn, linear, neighbours, ridge, scheduled
from model import ARCHS, Encoder
from plumbing import checkpoints, devices, export, flags, look
from plumbing.dataset import Dataset, Split, checksum, floats, union
from plumbing.errors import Mistake, is_main, launch, one_line, say, warn
from plumbing.pictures import draw_rows
from plumbing.progress import live, summary

BASELINES = ("ce", "focal", "gce")  # with these losses, the model's head is the classifier
KNN_QUERIES = 60_000  # at most, since kNN's time grows as train x test


@torch.no_grad()
def embed(model: Encoder, split: Split) -> Tensor:
    """The backbone's features, in eval mode and float32."""
    device, training = next(model.parameters()).device, model.training
    model.eval()
    size = min(math.ceil(2**18 / math.prod(split.x.shape[1:])), 1024)  # large images go one by one
    features = torch.empty(0)
    for start in range(0, max(len(split), 1), size):
        live(f"computing features: {start:,} of {len(split):,}")
        f = model.backbone(floats(split.x[start : start + size].to(device)))
        if start == 0:
            features = f.new_empty(len(split), f.shape[1])
        features[start : start + size] = f
    live("")
    model.train(training)
    if not features.sum(dim=1).isfinite().all():
        raise Mistake("some features are not finite: is --dataset on the scale of the training?")
    return features


@torch.no_grad()
def project(model: Encoder, features: Tensor) -> Tensor:
    """The head's output, in eval mode."""
    training = model.training
    z = torch.cat([model.eval().head(f) for f in features.split(4096)])
    model.train(training)
    return z


def evaluate(model: Encoder, dataset: Dataset, own_head: bool = False) -> dict[str, Any]:
    """Test accuracies in percent. With own_head, `linear` is that of the model's classifier."""
    if not dataset.testable:
        return {}
    return score(model, dataset, embed(model, dataset.train), embed(model, dataset.test), own_head)


def score(
    model: Encoder, dataset: Dataset, f: Tensor, f_test: Tensor, own_head: bool = False
) -> dict[str, Any]:
    """The same, from the backbone's features of both splits."""
    y, y_test, r = dataset.train.labels.to(f.device), dataset.test.labels, len(dataset.classes)
    z_test = project(model, f_test)
    logits = z_test if own_head else linear(f, y, f_test, r, live)
    asked = torch.randperm(len(f_test), generator=torch.Generator().manual_seed(0))[:KNN_QUERIES]
    votes = knn(f, y, f_test[asked.to(f.device)], r, live)
    live("")
    means = class_means(project(model, f), y, r)
    closeness = (z_test @ means.T).masked_fill(y.bincount(minlength=r) == 0, -torch.inf)

    scores: dict[str, Any] = {
        "linear": accuracy(logits, y_test),
        "knn": accuracy(votes, y_test[asked]),
        "class_mean": accuracy(closeness, y_test),  # Table 12
        **basis(y_test),
    }
    if r >= 100:
        scores["linear_top5"] = accuracy(logits, y_test, top=5)
    if r <= 100:  # to set beside Theorem 3.3
        cosines = F.normalize(means, dim=1) @ F.normalize(means, dim=1).T
        scores["class_cosines"] = cosines.cpu().double().round(decimals=3).tolist()
    return scores


def basis(y_test: Tensor) -> dict[str, Any]:
    """The number of test samples, and the accuracy of always guessing their largest class."""
    largest = 100 * y_test.bincount().max().item() / len(y_test)
    return {"test_size": len(y_test), "largest_class": round(largest, 2)}


def draw_neighbours(model: Encoder, train: Split, path: Path) -> None:
    """Twelve training samples, each followed by its nearest among 10,000 of them."""
    rows = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))[:10_000]
    x = train.x[rows.to(train.x.device)]
    f = embed(model, Split(x, None, rows.numpy()))
    _, nearest = neighbours(f, f[:12], 6)  # the nearest of all is the sample itself
    draw_rows(path, [x[:12], *x[nearest.T[1:]]])


def transfer_pairs(domains: dict[str, Dataset], source: str | None) -> dict[str, list[str]]:
    """The targets on which each source is tested: the other domains that have test labels."""
    scored = [name for name, d in domains.items() if d.test.y is not None and len(d.test) > 0]
    pairs = {
        name: [other for other in scored if other != name]
        for name in domains
        if domains[name].train.y is not None and source in (None, name)
    }
    if not pairs:
        raise Mistake("--domains needs a source with training labels")
    return {name: targets for name, targets in pairs.items() if targets}


def adapt(model: Encoder, source: Dataset, f_test: Tensor, args: Namespace) -> Tensor:
    """Class scores from the head that --head names, fitted on the source domain alone."""
    if args.loss in BASELINES:
        return project(model, f_test)
    f, r = embed(model, source.train), len(source.classes)
    y = source.train.labels.to(f.device)
    if args.head == "ridge":
        return ridge(f, y, f_test, r)
    return scheduled(f, y, f_test, r, large=args.domains[0] in data.LARGE)


def transfer(model: Encoder, domains: dict[str, Dataset], args: Namespace) -> dict[str, Any]:
    """B.4: fit a head on each source alone, and test it on each other domain."""
    plan, pairs = transfer_pairs(domains, args.source), {}
    if not plan:
        return {"domains": list(domains), "pairs": {}}
    scored = [name for name in domains if any(name in targets for targets in plan.values())]
    tests = {name: embed(model, domains[name].test) for name in scored}
    for source, targets in plan.items():
        scores = adapt(model, domains[source], torch.cat([tests[name] for name in targets]), args)
        sizes = [len(tests[target]) for target in targets]
        for target, part in zip(targets, scores.split(sizes), strict=True):
            pairs[f"{source}->{target}"] = accuracy(part, domains[target].test.labels)
    average = round(sum(pairs.values()) / len(pairs), 2)
    bases = {name: basis(domains[name].test.labels) for name in scored}
    return {"domains": list(domains), "pairs": pairs, "average": average, "tests": bases}


def settings(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A run's flags. One that is newer than the run has its default, which is what the run did."""
    defaults = vars(data.training_flags(None, ARCHS, []).parse_args([])) | data.EVERY
    return defaults | {"domains": None, "noise": None} | checkpoint["args"]


def restore(checkpoint: dict[str, Any]) -> Encoder:
    """The trained model of a checkpoint, in eval mode on the CPU."""
    args = settings(checkpoint)
    model = Encoder(
        args["arch"],
        checkpoint["shape"],
        width=args["width"],
        depth=args["depth"],
        output_bn=args["output_bn"],
        classes=len(checkpoint["classes"]) if args["loss"] in BASELINES else None,
    )
    model.load_state_dict(checkpoint["model"])
    return model.eval()


def initialise(model: Encoder, args: Namespace, classes: list[str]) -> None:
    """--init: the backbone of a run or of torchvision's ResNet-50, and a run's head if it fits."""
    path = Path(args.init).expanduser()
    if Path(args.out).resolve() in (path.resolve(), path.resolve().parent) and args.overwrite:
        raise Mistake("--overwrite would delete the weights of --init; use another --out")
    saved = checkpoints.read(path, foreign=True)
    if "args" in saved:
        weights, was = saved["model"], settings(saved)
        keys = "arch", "width", "depth", "recipe"
        advice = " ".join(f"--{key} {was[key]}" for key in keys)
        advice = f"its run had {advice}, and samples of shape {saved['shape']}"
    else:
        weights = {f"backbone.1.{key}": saved[key] for key in saved if not key.startswith("fc.")}
        advice = "we take a run's, or those of torchvision's ResNet-50 with --arch resnet50"

    def take(part: str) -> bool:
        state = getattr(model, part).state_dict()
        found = {
            key: state[key] for key in state if key.endswith("num_batches_tracked")
        }  # optional
        found |= {k.partition(".")[2]: weights[k] for k in weights if k.startswith(f"{part}.")}
        fits = {k: v.shape for k, v in found.items()} == {k: v.shape for k, v in state.items()}
        if fits:
            getattr(model, part).load_state_dict(found)
        return fits

    if not take("backbone"):
        raise Mistake(f"the weights of --init do not fit --arch {args.arch}: {advice}")
    other_classes = args.loss in BASELINES and saved.get("classes") != classes
    taken = "backbone" if other_classes or not take("head") else "backbone and head"
    say(one_line(f"starting from the {taken} of {path}"))


def is_own(dataset: Dataset, checkpoint: dict[str, Any], args: Namespace) -> bool:
    """Whether this is the run's data, under its old name or moved."""
    if getattr(args, "noise", None) and dataset.train.y is not None:
        dataset, _ = data.add_noise(dataset, args.noise, args.noise_type, args.seed)
    same_name = args.dataset == checkpoint["args"]["dataset"]
    return same_name or checksum(dataset) == checkpoint["checksum"]


def check_unchanged(dataset: Dataset, checkpoint: dict[str, Any], args: Namespace) -> None:
    if args.limit == checkpoint["args"]["limit"] and checksum(dataset) != checkpoint["checksum"]:
        cause = "" if "code" in checkpoint else " (or specl 0.1.0 misread it)"
        risk = "which may have trained on today's test samples"
        warn(f"the data has changed since this run{cause}, {risk}")


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = flags.Parser(__doc__)
    add, own = parser.add, " (default: the checkpoint's)"
    add("--checkpoint", None, "a run's folder, or its checkpoint.pt", required=True)
    add("--dataset", None, "a name, a folder or an .npz, as in training" + own, type=data.locate)
    add("--data-dir", None, "where data sets are downloaded and cached" + own)
    add("--limit", None, "fit on a sample of this many training images" + own, type=flags.LIMIT)
    add("--head", None, "an adaptation run's head" + own, choices=["ridge", "linear"])
    add("--device", "auto", "auto takes the first that is present", choices=flags.DEVICES)
    add("--export", None, "also write the backbone's features to this .npz (default: no file)")
    add("--predict", None, "label a folder, an image or an .npz's rows (default: nothing)")
    add("--out", None, "the .csv that --predict writes (default: none)")
    add("--domains", None, "an adaptation run's data, if it has moved" + own, nargs="+")
    add("--source", None, "the domain on which its head is fitted" + own)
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


def load(checkpoint: dict[str, Any], args: Namespace) -> tuple[Dataset, bool]:
    """The data to fit on, and whether the model's own head classifies it.

    The run's own data gets the noise that the run added, so that no clean label leaks in.
    """
    dataset = data.load(data.locate(args.dataset), args, checkpoint["ranges"])
    if dataset.shape != checkpoint["shape"]:
        kind = "images" if checkpoint["ranges"] is None else "a table"
        raise Mistake(f"this checkpoint was trained on {kind}, so --dataset must be that too")
    if args.domains or not is_own(dataset, checkpoint, args):
        if args.noise:
            say("this is not the run's data, so its labels get no noise")
        return dataset, False
    if args.noise:
        dataset, rate = data.add_noise(dataset, args.noise, args.noise_type, args.seed)
        which = "noisy labels" if args.limit == checkpoint["args"]["limit"] else "noise, drawn anew"
        say(f"fitting on this run's {which}: it changed {rate:.1%} of the training labels")
    check_unchanged(dataset, checkpoint, args)
    own_head = args.loss in BASELINES and dataset.classes == checkpoint["classes"]
    if own_head:
        say("linear is the run's own classifier")
    return dataset, own_head


def load_domains(checkpoint: dict[str, Any], args: Namespace) -> dict[str, Dataset]:
    domains = data.load_domains(args, checkpoint["ranges"])
    if any(dataset.shape != checkpoint["shape"] for dataset in domains.values()):
        raise Mistake("--domains must be of the kind on which this run was trained")
    if args.loss in BASELINES and args.source != checkpoint["args"]["source"]:
        raise Mistake(f"this run's classifier was trained on {checkpoint['args']['source']} alone")
    seen = domains[args.source] if args.loss in BASELINES else union(list(domains.values()))
    check_unchanged(seen, checkpoint, args)
    return domains


def predict(
    model: Encoder, f_new: Tensor, dataset: Dataset, own_head: bool, args: Namespace
) -> tuple[Tensor, Tensor]:
    """Each new sample's confidence and class number, by the classifier behind the run's figure."""
    r = len(dataset.classes)
    if args.domains:
        scores = adapt(model, dataset, f_new, args)
    elif own_head:
        scores = project(model, f_new)
    else:
        scores = linear(
            embed(model, dataset.train), dataset.train.labels.to(f_new.device), f_new, r, live
        )
        live("")
    if args.domains and args.head == "ridge" and args.loss not in BASELINES:
        top, labels = scores.max(dim=1)
        return (top + 1 / r).clamp(0, 1), labels  # Eq. 3.4 estimates a probability less 1 / r
    top, labels = scores.softmax(dim=1).max(dim=1)
    return top, labels


def write_predictions(
    path: Path, model: Encoder, dataset: Dataset, own_head: bool, args: Namespace
) -> dict[str, list]:
    """--predict: a line for each sample, with the label that it came with if there is one."""
    if dataset.train.y is None:
        raise Mistake("--predict needs labels to learn from: give a --dataset that has some")
    new, given = data.read_new(
        Path(args.predict).expanduser(), args, dataset.classes, dataset.ranges
    )
    for doubt in look.at_samples(new):
        warn(f"{args.predict}: {doubt}")
    confidence, labels = predict(model, embed(model, new.train), dataset, own_head, args)
    columns = {
        "file" if new.train.ids.dtype.kind == "U" else "row": new.train.ids.tolist(),
        "label": [dataset.classes[label] for label in labels.cpu().tolist()],
        "confidence": [round(value, 4) for value in confidence.cpu().tolist()],
    } | ({"given": given} if any(given) else {})
    export.write_csv(path, columns)
    differ = sum(old not in ("", label) for old, label in zip(given, columns["label"], strict=True))
    rest = f"; {differ:,} differ from the given label" if any(given) else ""
    say(one_line(f"{len(given):,} predictions are in {path}{rest}"))
    return columns


def source_of(domains: dict[str, Dataset], source: str | None) -> Dataset:
    names = [source] if source else [name for name, d in domains.items() if d.train.y is not None]
    if len(names) != 1:
        raise Mistake(f"--predict needs one --source with labels, among {', '.join(domains)}")
    return domains[names[0]]


def main(argv: list[str] | None = None) -> dict[str, Any]:
    given = parse_args(argv)
    device = devices.choose(given.device)
    if not is_main():  # under torchrun, one process is enough
        return {}
    checkpoint = checkpoints.read(Path(given.checkpoint).expanduser())
    trained = settings(checkpoint)
    if (given.domains or given.source) and not trained["domains"]:
        raise Mistake("--domains and --source are for a run of train_uda.py; use --dataset")
    changes = {key: value for key, value in vars(given).items() if value is not None}
    args = Namespace(**trained | changes | {"out": None, "init": None})
    model = restore(checkpoint)
    model.to(device, memory_format=devices.layout(device))  # type: ignore[call-overload]
    if len(checkpoint["log"]) < args.epochs:
        say(f"this run is unfinished: epoch {len(checkpoint['log'])} of {args.epochs}")
    if args.limit and not given.limit:
        say(f"taking at most {args.limit:,} training samples, as the run did; --limit changes that")

    domains, own_head = {}, False
    if args.domains and not given.dataset:
        args.domains, args.source = data.locate_domains(args.domains, args.source)
        domains = load_domains(checkpoint, args)
        dataset = union(list(domains.values()))
    else:
        dataset, own_head = load(checkpoint, args)
        if args.loss in BASELINES:  # a source's own classifier does not suit other data
            args.domains = None

    result: dict[str, Any] = {}
    features: list[Tensor] = []
    if given.predict:
        labelled = source_of(domains, args.source) if domains else dataset
        result = write_predictions(Path(given.out).expanduser(), model, labelled, own_head, args)
    else:
        if domains:
            result = transfer(model, domains, args)
        elif dataset.testable:
            features = f, f_test = [embed(model, dataset.train), embed(model, dataset.test)]
            result = score(model, dataset, f, f_test, own_head)
        if result or not given.export:
            say(summary(result))
    if given.export:
        features = features or [embed(model, dataset.train), embed(model, dataset.test)]
        if dataset.unlabelled:
            features[0] = torch.cat([features[0], embed(model, dataset.unlabelled)])
        export.write(Path(given.export).expanduser(), dataset, *features)
    return result


if __name__ == "__main__":
    launch(main)
