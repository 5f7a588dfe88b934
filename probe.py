"""Use a trained network: evaluate its features, export them, or label new samples with them.

    python probe.py --checkpoint runs/ssl-demo
    python probe.py --checkpoint runs/ssl-demo --dataset photos/ --export photos.npz
    python probe.py --checkpoint runs/ssl-demo --predict new/ --out labels.csv

A probe is a simple classifier that is fitted on the features of a frozen network. This command
opens the run and its data. evaluate.py then gives the accuracies, and predict the labels.
"""

from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import classifiers
import data
from evaluate import choose_classifier, embed, fit_classifier, match_colours, score, transfer
from model import BASELINES, Encoder, build
from plumbing import checkpoints, copies, devices, display, probe_io, scoring, weights
from plumbing.dataset import Dataset, Split, checksum, union
from plumbing.display import live
from plumbing.domains import closest
from plumbing.errors import Mistake, is_main, launch, one_line, say, warn
from plumbing.scoring import Seen

# ---- A run's network and its data


class Reopened(NamedTuple):
    dataset: Dataset  # in adaptation, all domains together
    domains: dict[str, Dataset]  # empty, except in adaptation
    seen: Seen  # the samples whose labels the network was trained on
    is_own: bool  # whether this is the run's own data


def restore(checkpoint: dict[str, Any]) -> Encoder:
    """The trained model of a checkpoint, in eval mode on the CPU."""
    remedy = "use the model.py that the run was trained with"
    try:
        model = build(checkpoint["args"], checkpoint["shape"], len(checkpoint["classes"]))
    except ValueError as error:
        raise Mistake(f"model.py cannot build this run's network: {error}; {remedy}") from error
    weights.restore(model, checkpoint, remedy)
    return model.eval()


def reopen(checkpoint: dict[str, Any], args: Namespace, as_domains: bool) -> Reopened:
    """The data that args name: an adaptation run's domains, or one data set."""
    if as_domains:
        domains, is_own = load_domains(checkpoint, args), True
        dataset = union(list(domains.values()))
        trained_on = domains[args.source] if args.loss in BASELINES else dataset
        probe_io.report_changes(trained_on, checkpoint, args)
    else:
        dataset, is_own = load(checkpoint, args)
        domains, trained_on = {}, dataset
    probe_io.check_white(dataset, args)
    return Reopened(dataset, domains, checkpoints.seen_by(checkpoint, trained_on), is_own)


def load(checkpoint: dict[str, Any], args: Namespace) -> tuple[Dataset, bool]:
    """The data to fit the probes on, and whether it is the run's own, which may have moved."""
    probe_io.check_data(checkpoint, [args.dataset], "--dataset")
    clean = data.load(data.locate(args.dataset), args)
    if args.domains:
        return clean, False
    # Add the run's noise again, so that the probes see no clean label either.
    dataset, rate = clean, 0.0
    if args.noise:
        dataset, rate = data.add_noise(clean, args.noise, args.noise_type, args.seed)
    same_name = args.dataset == checkpoint["args"]["dataset"]
    if not (same_name or checksum(dataset) == checkpoint["checksum"]):
        if args.noise:
            say("this is not the run's data, so its labels get no noise")
        return clean, False
    if args.noise:
        which = "noisy labels" if args.limit == checkpoint["args"]["limit"] else "noise, drawn anew"
        say(f"fitting on this run's {which}: it changed {rate:.1%} of the training labels")
    probe_io.report_changes(dataset, checkpoint, args)
    return dataset, dataset.classes == checkpoint["classes"]


def load_domains(checkpoint: dict[str, Any], args: Namespace) -> dict[str, Dataset]:
    """The domains of an adaptation run."""
    probe_io.check_data(checkpoint, args.domains, "--domains")
    args.domains, args.source = data.locate_domains(args.domains, args.source)
    domains = data.load_domains(args)
    if args.loss in BASELINES:
        probe_io.check_source(checkpoint, domains, args.source)
    return domains


# ---- Labels for new samples

SAMPLES_PER_FEATURE = 5  # with fewer, the linear probe can memorise its training labels


def probabilities(scores: Tensor, kind: str) -> Tensor:
    if kind == "ridge":  # Eq. 3.4's scores estimate the probability minus 1 / r
        return scores + 1 / scores.shape[1]  # an estimate, which can exceed 1
    return scores.softmax(dim=1)


def training_rows(train: Split, new: Split) -> Tensor:
    """For each sample to label: its row in train, or -1 if it is a new sample.

    We recognise an image by its content. But two customers can have equal rows. So we recognise
    a table's rows only if the table has every training row, each at its old row number.
    """
    rows = torch.full((len(new),), -1)
    if train.x.ndim > 2:
        row_of = {key: row for row, key in enumerate(copies.keys_of(train))}
        rows = torch.tensor([row_of.get(key, -1) for key in copies.keys_of(new)])
    elif train.ids.max() < len(new) and torch.equal(new.x[train.ids], train.x):
        rows[train.ids] = torch.arange(len(train))
    return rows


def predict(model: Encoder, run: Reopened, kind: str, args: Namespace) -> dict[str, list]:
    """Fit this kind of classifier on the run's data, and write --predict's labels into --out."""
    dataset, domains, seen, _ = run
    if domains:
        dataset = probe_io.source_of(domains, args.source)
    if dataset.train.y is None:
        raise Mistake("--predict needs labels to learn from: give a --dataset that has some")
    if problem := scoring.too_many_classes(dataset):
        raise Mistake(problem)
    new, given = probe_io.read_new(Path(args.predict).expanduser(), args, dataset)
    f = embed(model, dataset.train)
    classify = fit_classifier(kind, model, dataset, f)
    live("")

    # In adaptation, new images take the colour map of their domain. They cannot give a map of
    # their own, since they may be one picture, or all of one class.
    match = None
    if domains and len(dataset.shape) > 1:
        name = closest(new, domains)
        if domains[name] is dataset:
            action = "which is the source"
        elif match := match_colours(model, classify, dataset, domains[name]):
            action = "so we match their colours to the source's"
        else:
            action = "which matching does not seem to help, so they keep their colours"
        say(f"these images are closest in colour to the domain {one_line(name)}, {action}")
    confidence, labels = probe_io.in_blocks(
        new, lambda block: probabilities(classify(embed(model, block, match)), kind)
    )

    # A classifier can memorise the labels that it was fitted on, also the wrong ones. The linear
    # probe does so only if it has few samples for each feature.
    rows = training_rows(dataset.train, new)
    groups = torch.from_numpy(np.unique(copies.keys_of(dataset.train), return_inverse=True)[1])
    is_old = rows >= 0
    count, distinct = int(is_old.sum()), int(groups.max()) + 1
    if count and (kind != "linear probe" or distinct < classifiers.FOLDS):
        warn(f"the classifier was fitted on {count:,} of these samples, and may repeat errors")
    elif count and distinct < SAMPLES_PER_FEATURE * f.shape[1]:
        y, r = dataset.train.y.to(f.device), len(dataset.classes)
        scores = classifiers.cross_validated(f, y, r, groups, live).cpu()
        confidence[is_old], labels[is_old] = scores[rows[is_old]].softmax(dim=1).max(dim=1)
        live("")
        if seen.hashes is None:
            say(f"{count:,} are training samples: each is labelled by a probe fitted without it")
    if count and seen.hashes is not None:
        say(
            f"{count:,} are training samples, and this network was trained on labels, so it may"
            " repeat their errors. To find wrong labels, use a run of train_ssl.py"
        )

    names = [dataset.classes[label] for label in labels.tolist()]
    columns = probe_io.write_predictions(args.out, new, names, confidence.clamp(0, 1), given)
    if any(given) and not dataset.leak:
        is_own_data = 2 * len(groups[rows[is_old]].unique()) > distinct  # most training samples
        probe_io.report_agreement(new, names, given, dataset, seen, is_own_data=is_own_data)
    return columns


# ---- The command


def main(argv: list[str] | None = None) -> dict[str, Any]:
    given = probe_io.parse_args(__doc__, argv, locate=data.locate)
    device = devices.choose(given.device)
    if not is_main():  # under torchrun, one process is enough
        return {}

    # ---- The run and its data. args are its flags, with those of this command in their place.
    checkpoint = checkpoints.read(Path(given.checkpoint).expanduser())
    model = restore(checkpoint)
    args = probe_io.combine(checkpoint, given)
    model.to(device, memory_format=devices.layout(device))  # type: ignore[call-overload]
    as_domains = bool(args.domains) and not given.dataset
    run = reopen(checkpoint, args, as_domains)
    dataset, domains, seen, is_own = run
    kind = choose_classifier(model, args, is_own)

    # ---- Predict or evaluate, and export
    result: dict[str, Any] = {}
    features = None
    if given.predict:
        args.out = Path(given.out).expanduser()
        result = predict(model, run, kind, args)
    elif domains:
        result = transfer(model, domains, seen, args)
    elif dataset.testable:
        if kind != "linear probe":
            say(f"the accuracy called linear is that of this classifier: {kind}")
        features = embed(model, dataset.train), embed(model, dataset.test)
        result = score(model, dataset, features, seen, kind)
    if not given.predict and (result or not given.export):
        display.report(result, checkpoint["pretrained"])

    if given.export:
        f, f_test = features or (embed(model, dataset.train), embed(model, dataset.test))
        if dataset.unlabelled:
            f = torch.cat([f, embed(model, dataset.unlabelled)])
        probe_io.export(Path(given.export).expanduser(), domains or {"": dataset}, f, f_test)
    return result


if __name__ == "__main__":
    launch(main)
