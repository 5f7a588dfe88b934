"""Use a trained network: evaluate its features, export them, or label new samples with them.

    python probe.py --checkpoint runs/ssl-demo
    python probe.py --checkpoint runs/ssl-demo --dataset photos/ --export photos.npz
    python probe.py --checkpoint runs/ssl-demo --predict new/ --out labels.csv

A probe is a simple classifier that is fitted on the features of a frozen network. The probes are in
classifiers.py. The training scripts call this file's evaluate or transfer when they end.
"""

import math
import statistics
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import classifiers
import data
from classifiers import accuracy, class_means, knn, linear, neighbours, ridge, scheduled
from model import Encoder
from plumbing import checkpoints, devices, display, probe_io, splits
from plumbing.dataset import Dataset, Split, checksum, floats, random_part, union
from plumbing.display import live
from plumbing.domains import sources_and_targets
from plumbing.errors import Mistake, is_main, launch, say, warn
from plumbing.run import Run

BASELINES = ("ce", "focal", "gce")  # with these losses, the model's head is the classifier
KNN_QUERIES = 60_000  # kNN is slow on large data, so it gets at most this many test samples
BothSplits = tuple[Tensor, Tensor]  # the training samples' features, and the test samples'

# ---- Evaluation (B.3, B.6)


@torch.no_grad()
def embed(model: Encoder, split: Split) -> Tensor:
    """The backbone's features of these samples, computed in eval mode and in float32."""
    device = next(model.parameters()).device
    size = min(math.ceil(2**18 / math.prod(split.x.shape[1:])), 1024)  # fewer, if images are large
    features = torch.empty(0)
    with model.evaluating():
        for start in range(0, max(len(split), 1), size):
            live(f"computing features: {start:,} of {len(split):,}")
            f = model.backbone(floats(split.x[start : start + size].to(device)))
            if start == 0:
                features = f.new_empty(len(split), f.shape[1])
            features[start : start + size] = f
    live("")
    if not features.sum(dim=1).isfinite().all():
        raise Mistake("some features are not finite: is the data in the training data's units?")
    return features


@torch.no_grad()
def project(model: Encoder, features: Tensor) -> Tensor:
    """The head's output for these features: embeddings, or a baseline's class scores."""
    with model.evaluating():
        return torch.cat([model.head(f) for f in features.split(4096)])


def evaluate(
    model: Encoder, dataset: Dataset, seen: Tensor | None, own_head: bool = False
) -> dict[str, Any]:
    """Test accuracies in percent. With own_head, the model's head replaces the linear probe.

    seen is the run's record of the samples whose labels the network was trained on. Those test
    samples are left out, and so are copies of the samples that the probes are fitted on.
    """
    if not dataset.testable:
        return {}
    f, f_test = embed(model, dataset.train), embed(model, dataset.test)
    return score(model, dataset, (f, f_test), seen, own_head)


def score(
    model: Encoder, dataset: Dataset, features: BothSplits, seen: Tensor | None, own_head: bool
) -> dict[str, Any]:
    """What evaluate returns, given the features."""
    rows = splits.unseen(dataset.test, dataset.train, seen)
    left_out = len(dataset.test) - len(rows)
    if len(rows) == 0:
        return {"test_size": 0, "left_out": left_out}

    f, f_test = features[0], features[1][torch.from_numpy(rows)]
    y, y_test = dataset.train.labels.to(f.device), dataset.test.labels[rows]
    r = len(dataset.classes)
    z_test = project(model, f_test)
    logits = z_test if own_head else linear(f, y, f_test, r, live)  # B.3

    means = class_means(project(model, f), y, r)  # B.6: the largest inner product with a mean wins
    closeness = (z_test @ means.T).masked_fill(y.bincount(minlength=r) == 0, -torch.inf)

    scores: dict[str, Any] = {
        "linear": accuracy(logits, y_test),
        "knn": knn_accuracy(dataset, f, f_test, y_test),  # not in the paper
        "class_mean": accuracy(closeness, y_test),  # Table 12
        **basis(y_test),
        "left_out": left_out,
    }
    if r >= 100:
        scores["linear_top5"] = accuracy(logits, y_test, top=5)  # Table 8
    if r <= 100:  # the cosines between class means, to compare with Theorem 3.3
        cosines = F.normalize(means, dim=1) @ F.normalize(means, dim=1).T
        scores["class_cosines"] = cosines.cpu().double().round(decimals=3).tolist()
    return scores


def knn_accuracy(dataset: Dataset, f: Tensor, f_test: Tensor, y_test: Tensor) -> float:
    asked = torch.randperm(len(f_test), generator=torch.Generator().manual_seed(0))[:KNN_QUERIES]
    y, r = dataset.train.labels.to(f.device), len(dataset.classes)
    votes = knn(f, y, f_test[asked.to(f.device)], r, live)
    live("")
    return accuracy(votes, y_test[asked])


def watch(model: Encoder, dataset: Dataset, run: Run) -> dict[str, float]:
    """--eval-every: the kNN test accuracy, if it is due after the epoch that is ending."""
    every = run.args.eval_every
    if not (every and (run.epoch + 1) % every == 0 and is_main() and dataset.testable):
        return {}
    test = dataset.test[splits.unseen(dataset.test, dataset.train, run.seen)]
    if len(test) == 0:
        return {}
    f, f_test = embed(model, dataset.train), embed(model, test)
    return {"knn": knn_accuracy(dataset, f, f_test, test.labels)}


def basis(y_test: Tensor) -> dict[str, Any]:
    """What an accuracy is based on: the number of test samples, and the largest class's share."""
    largest = 100 * y_test.bincount().max().item() / len(y_test)
    return {"test_size": len(y_test), "largest_class": round(largest, 2)}


# ---- Evaluation of adaptation (B.4)


def adapt(model: Encoder, source: Dataset, f_test: Tensor, args: Namespace) -> Tensor:
    """Class scores for f_test, from the classifier that --head names, fitted on the source."""
    if model.classifies:
        return project(model, f_test)
    f, r = embed(model, source.train), len(source.classes)
    y = source.train.labels.to(f.device)
    if args.head == "ridge":
        return ridge(f, y, f_test, r)
    return scheduled(f, y, f_test, r, large=args.domains[0] in data.LARGE)


def transfer(
    model: Encoder, domains: dict[str, Dataset], seen: Tensor | None, args: Namespace
) -> dict[str, Any]:
    """Fit a classifier on each source, and test it on every domain that has test labels."""
    plan = sources_and_targets(domains, args.source)
    f_test = {name: embed(model, d.test) for name, d in domains.items() if d.has_test_labels}
    # The mismatch needs no labels, so it is measured on each target's training samples.
    f_target = {
        name: embed(model, random_part(data.all_samples(domains[name]), 10_000))
        for name in set().union(*plan.values())
    }

    found: dict[str, dict] = {"pairs": {}, "sources": {}, "mismatch": {}, "left_out": {}}
    tests = {}
    for source, targets in plan.items():
        parts = [*f_test.values(), *(f_target[name] for name in targets)]
        scores = adapt(model, domains[source], torch.cat(parts), args).split(list(map(len, parts)))
        for name, part in zip(f_test, scores[: len(f_test)], strict=True):
            pair, test = f"{source}->{name}", domains[name].test
            rows = splits.unseen(test, domains[source].train, seen)
            if len(rows) < len(test):
                found["left_out"][pair] = len(test) - len(rows)
            if len(rows) > 0 and name == source:
                found["sources"][source] = accuracy(part.cpu()[rows], test.labels[rows])
            elif len(rows) > 0:
                found["pairs"][pair] = accuracy(part.cpu()[rows], test.labels[rows])
                tests[name] = basis(test.labels[rows])
        for name, part in zip(targets, scores[len(f_test) :], strict=True):
            found["mismatch"][f"{source}->{name}"] = mismatch(part, domains[source].train.labels)

    result = {"domains": list(domains), **found}
    if not tests:
        return result
    return result | {"average": round(statistics.mean(found["pairs"].values()), 2), "tests": tests}


def mismatch(scores: Tensor, y_source: Tensor) -> float:
    """How differently the classes are spread in a target's predictions and the source's labels.

    This is not in the paper. It runs from 0 to 1. If each class is as common in the target as in
    the source, at least this share of the predictions is wrong.
    """
    r = scores.shape[1]
    predicted = scores.argmax(dim=1).cpu().bincount(minlength=r) / len(scores)
    expected = y_source.bincount(minlength=r) / len(y_source)
    return round((predicted - expected).abs().sum().item() / 2, 3)


# ---- Not in the paper: neighbours, and labels for new samples


def draw_neighbours(model: Encoder, train: Split, path: Path) -> None:
    """Draw twelve training samples, each followed by the five with the most similar features."""
    part = random_part(train, 10_000)
    f = embed(model, part)
    _, nearest = neighbours(f, f[:12], 6, report=str)  # the nearest of all is the sample itself
    display.draw_rows(path, [part.x[:12], *part.x[nearest.T[1:]]])


def count_features(model: Encoder, split: Split) -> int:
    return embed(model, random_part(split, 1)).shape[1]


def predictor(
    model: Encoder, dataset: Dataset, own_head: bool, args: Namespace
) -> Callable[[Tensor], Tensor]:
    """Fit the classifier that the run reports, as a function from features to probabilities."""
    r = len(dataset.classes)
    if own_head or (args.domains and model.classifies):
        return lambda f: project(model, f).softmax(dim=1)
    if not args.domains:
        f = embed(model, dataset.train)
        probe = classifiers.fit_linear(f, dataset.train.labels.to(f.device), r, live)
        return lambda f: probe(f).softmax(dim=1)

    # Both of adaptation's classifiers compute f @ w + b. Their scores for f = 0 give b, and their
    # scores for the unit vectors then give w. So they are fitted once, and not once for each block.
    units = torch.eye(count_features(model, dataset.train), device=next(model.parameters()).device)
    zero_and_units = F.pad(units, (0, 0, 1, 0))
    scores = adapt(model, dataset, zero_and_units, args).cpu()
    b, w = scores[0], scores[1:] - scores[0]
    if args.head == "ridge":  # Eq. 3.4's scores estimate the probability minus 1 / r
        return lambda f: f.cpu().double() @ w + 1 / r
    return lambda f: (f.cpu() @ w + b).softmax(dim=1)


def predict(
    model: Encoder, dataset: Dataset, seen: Tensor | None, own_head: bool, args: Namespace
) -> dict[str, list]:
    """Label the samples of --predict, and write a line for each into the CSV file --out."""
    if dataset.train.y is None:
        raise Mistake("--predict needs labels to learn from: give a --dataset that has some")
    place = Path(args.predict).expanduser()
    new, given = probe_io.read_new(place, args, dataset)
    probabilities = predictor(model, dataset, own_head, args)
    confidence, labels = probe_io.in_blocks(new.train, lambda x: probabilities(embed(model, x)))

    # A classifier can memorise the labels that it was fitted on, also the wrong ones. The linear
    # probe does so only if it has few samples for each feature.
    train, rows = probe_io.distinct(dataset.train, new.train)
    fitted = rows >= 0
    count = int(fitted.sum())
    if count and (own_head or args.domains or len(train) < 5):
        warn(f"the classifier was fitted on {count:,} of these samples, and may repeat errors")
    elif count and len(train) < 5 * count_features(model, train):
        say(f"{count:,} are training samples: each is labelled by a probe fitted without it")
        f, r = embed(model, train), len(dataset.classes)
        scores = classifiers.cross_validated(f, train.labels.to(f.device), r, live)
        confidence[fitted], labels[fitted] = scores.softmax(dim=1).cpu()[rows[fitted]].max(dim=1)
    live("")
    names = [dataset.classes[label] for label in labels.tolist()]
    columns = probe_io.write_predictions(args.out, new.train, names, confidence.clamp(0, 1), given)
    if any(given) and not dataset.leak:
        unseen = splits.unseen(new.train, dataset.train, seen)
        probe_io.report_agreement(names, given, unseen)
    return columns


# ---- Not in the paper: opening a run, and the command line


def restore(checkpoint: dict[str, Any]) -> Encoder:
    """The trained model of a checkpoint, in eval mode on the CPU."""
    args = checkpoint["args"]
    remedy = "use the model.py that the run was trained with"
    try:
        model = Encoder(
            args["arch"],
            checkpoint["shape"],
            width=args["width"],
            depth=args["depth"],
            output_bn=args["output_bn"],
            classes=len(checkpoint["classes"]) if args["loss"] in BASELINES else None,
        )
    except ValueError as error:
        raise Mistake(f"model.py cannot build this run's network: {error}; {remedy}") from error
    checkpoints.load_weights(model, checkpoint, remedy)
    return model.eval()


def is_own(dataset: Dataset, checkpoint: dict[str, Any], args: Namespace) -> bool:
    """Whether this is the data that the run was trained on. It may have moved since."""
    if args.noise:
        dataset, _ = data.add_noise(dataset, args.noise, args.noise_type, args.seed)
    same_name = args.dataset == checkpoint["args"]["dataset"]
    return same_name or checksum(dataset) == checkpoint["checksum"]


def load(checkpoint: dict[str, Any], args: Namespace) -> tuple[Dataset, bool]:
    """The data to fit the probes on, and whether the model's own head can classify it."""
    probe_io.check_data(checkpoint, [args.dataset], "--dataset")
    dataset = data.load(data.locate(args.dataset), args, checkpoints.scaling(checkpoint))
    if args.domains or not is_own(dataset, checkpoint, args):
        if args.noise:
            say("this is not the run's data, so its labels get no noise")
        checkpoints.warn_if_no_record(checkpoint)
        return dataset, False
    if args.noise:  # add the run's noise again, so that the probes see no clean label either
        dataset, rate = data.add_noise(dataset, args.noise, args.noise_type, args.seed)
        which = "noisy labels" if args.limit == checkpoint["args"]["limit"] else "noise, drawn anew"
        say(f"fitting on this run's {which}: it changed {rate:.1%} of the training labels")
    dataset = replace(dataset, leak=probe_io.leak_in(dataset, checkpoint, args))
    own_head = args.loss in BASELINES and dataset.classes == checkpoint["classes"]
    if own_head:
        say("the accuracy called linear is that of the run's own classifier")
    return dataset, own_head


def load_domains(checkpoint: dict[str, Any], args: Namespace) -> dict[str, Dataset]:
    """The domains of an adaptation run."""
    domains = data.load_domains(args, checkpoints.scaling(checkpoint))
    if args.loss in BASELINES:
        probe_io.check_source(checkpoint, domains, args.source)
    trained = domains[args.source] if args.loss in BASELINES else union(list(domains.values()))
    leak = "" if trained.leak else probe_io.leak_in(trained, checkpoint, args)
    return {name: replace(domain, leak=domain.leak or leak) for name, domain in domains.items()}


def main(argv: list[str] | None = None) -> dict[str, Any]:
    given = probe_io.parse_args(__doc__, argv, locate=data.locate)
    device = devices.choose(given.device)
    if not is_main():  # under torchrun, one process is enough
        return {}

    # ---- The run. args are its flags, with those of this command in their place.
    checkpoint = checkpoints.read(Path(given.checkpoint).expanduser())
    model = restore(checkpoint)
    args = probe_io.combine(checkpoint, given)
    seen = checkpoint.get("seen")
    model.to(device, memory_format=devices.layout(device))  # type: ignore[call-overload]

    # ---- The data: an adaptation run's domains, or one data set
    domains, own_head = {}, False
    if args.domains and not given.dataset:
        probe_io.check_data(checkpoint, args.domains, "--domains")
        args.domains, args.source = data.locate_domains(args.domains, args.source)
        domains = load_domains(checkpoint, args)
        dataset = union(list(domains.values()))
    else:
        dataset, own_head = load(checkpoint, args)
        if args.loss in BASELINES:  # a source-only classifier does not suit other data: fit a probe
            args.domains = None

    # ---- Predict or evaluate, and export
    result: dict[str, Any] = {}
    features = None
    if given.predict:
        labelled = probe_io.source_of(domains, args.source) if domains else dataset
        args.out = Path(given.out).expanduser()
        result = predict(model, labelled, seen, own_head, args)
    elif domains:
        result = transfer(model, domains, seen, args)
    elif dataset.testable:
        features = embed(model, dataset.train), embed(model, dataset.test)
        result = score(model, dataset, features, seen, own_head)
    if not given.predict and (result or not given.export):
        display.report(result)

    if given.export:
        f, f_test = features or (embed(model, dataset.train), embed(model, dataset.test))
        if dataset.unlabelled:
            f = torch.cat([f, embed(model, dataset.unlabelled)])
        probe_io.export(Path(given.export).expanduser(), dataset, f, f_test)
    return result


if __name__ == "__main__":
    launch(main)
