"""Not in the paper: what a run does for data of your own.

inherit says what a run takes from an earlier one. fit_settings chooses the defaults that depend on
the samples, and tests the views. predict labels new samples.
"""

import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import augment
import classifiers
import data
from evaluate import embed, fit_classifier
from model import Encoder, pooled
from plumbing import checkpoints, diagnosis, flags, probe_io, weights
from plumbing.dataset import Dataset, Scaling, Split, fit_batch_size, floats
from plumbing.devices import gather
from plumbing.display import live
from plumbing.errors import Mistake, say, warn
from plumbing.splits import Seen

# ---- What a run takes from an earlier one

# The flags that --init hands on. A switch from SGD to Muon would rescale the weights.
INHERITED = ["recipe", "optimizer", "arch", "width", "depth", "output_bn"]
INHERITED += ["image_size", "view_scale"]


def inherit(args: Namespace) -> None:
    """Put into args what the run takes from its own checkpoint in --out, or else from --init.

    That is the defaults of some flags, and the scaling of the data. A flag that is given wins.
    The weights are loaded later, by Run: the backbone's, and the head's if they fit.
    """
    is_published = all(name in data.NAMES for name in flags.data_names(args))
    if flags.begun(args) and (args.init or not is_published):  # it is being continued
        saved = checkpoints.read(Path(args.out))
        args._scaling = Scaling(saved["ranges"], saved["white"])
        args._inherited = saved["inherited"]
        for name in "recolour", "flip":
            if getattr(args, name) is None:
                setattr(args, name, saved["args"][name])
    elif args.init:
        saved = weights.read(Path(args.init).expanduser())
        args._scaling = Scaling(saved["ranges"], saved["white"] if saved["chose_white"] else 0)
        args._inherited = defaults_from(saved, args)

    for name, value in args._inherited.items():
        if name not in args._given:
            setattr(args, name, value)


def defaults_from(saved: dict[str, Any], args: Namespace) -> dict[str, Any]:
    """The defaults that the weights of --init bring: those of INHERITED, and a recipe."""
    network = {name: saved["args"][name] for name in INHERITED} if "args" in saved else {}
    if saved["pretrained"]:  # from another program, so fine-tune gently, whatever the recipe
        return data.RECIPES["pretrained"] | network
    if "recipe" in args._given:  # that recipe's defaults are in args already
        return network
    # Take the earlier run's recipe, as it applies to this run's data.
    recipe = data.recipe(*flags.data_names(args), choice=network["recipe"])
    return {name: recipe[name] for name in data.RECIPES.get(network["recipe"], {})} | network


# ---- The defaults that depend on the samples

FEWEST_STEPS = 300  # our recipes need about this many, however few the images are


def fit_settings(args: Namespace, train: Split, *sources: Split) -> None:
    """Choose the defaults that depend on the samples: the batch size, the epochs and the views.

    The run trains on train. sources are the labelled splits. If there is one, its labels test the
    views. If there are several, there is no test, since each of them is also a target.
    """
    args.batch_size = fit_batch_size(train, args)  # a default one shrinks if the data is smaller
    if args.epochs is None:
        enough = math.ceil(FEWEST_STEPS / (len(train) // args.batch_size))
        args.epochs = max(data.RECIPES[args.recipe]["epochs"], enough)

    changes = [name for name in ("recolour", "flip") if getattr(args, name) is None]
    has_image_views = "flip" not in flags.idle(args)
    if len(sources) > 1:
        is_on = {"recolour": True, "flip": False}  # a mirror may erase the label
    elif changes and sources[0].y is not None and has_image_views:
        is_on = keeps_labels(sources[0], changes, train.x.device)
    else:  # there is nothing to test
        is_on = {"recolour": True, "flip": True}
    for name in changes:
        setattr(args, name, is_on[name])


def keeps_labels(labelled: Split, changes: list[str], device: torch.device) -> dict[str, bool]:
    """The test of the views: for each change, whether the classes can still be told apart.

    A view that erases the label, such as a mirrored arrow, makes wrong connections in the graph.
    """
    with torch.random.fork_rng(devices=[]):  # the run's random numbers stay as they are
        torch.default_generator.manual_seed(0)
        draws = []
        for _ in range(3):  # one draw is noisy, so we average three
            rows = balanced_rows(labelled.labels)
            draws.append(errors_after(changes, labelled, rows))
    # All processes take rank 0's result, so they agree.
    of_each_process = gather(torch.stack(draws).mean(dim=0)[None].to(device)).cpu()
    plain, *changed = of_each_process[0].tolist()

    # A change fails if it raises the errors by half, by five points, and by five images.
    limit = plain + max(plain / 2, 5, 100 * 5 / len(rows))
    errors = dict(zip(changes, changed, strict=True))
    keeps = {name: errors[name] < limit for name in changes}
    diagnosis.report_views(plain, errors, keeps)
    return keeps


@torch.no_grad()
def errors_after(changes: list[str], labelled: Split, rows: Tensor) -> Tensor:
    """A quick classifier's errors in percent: on the images as they are, then after each change."""
    y = labelled.labels[rows]
    small = [F.interpolate(floats(labelled.x[part]), 20, mode="area") for part in rows.split(50)]
    x = torch.cat(small)
    versions = {
        "recolour": augment.recoloured(x, augment.chance(x, augment.JITTER)),
        "flip": torch.where(augment.chance(x, 0.5), x.flip(3), x),
    }
    network = pooled(width=64)  # untrained: random features are enough to show what is lost
    errors = []
    for version in x, *(versions[name] for name in changes):
        f = network(version)
        f = (f - f.mean(dim=0)) / (f.std(dim=0) + 1e-6)
        wrong = 0
        for fold in range(5):  # each fifth is classified by a fit on the other four
            held = torch.arange(len(y)) % 5 == fold
            classify = classifiers.fit_ridge(f[~held], y[~held], r=int(y.max()) + 1, eta=0.1)
            wrong += int((classify(f[held]).argmax(dim=1) != y[held]).sum())
        errors.append(100 * wrong / len(y))
    return torch.tensor(errors)


def balanced_rows(y: Tensor) -> Tensor:
    """Up to 2,000 random rows, with equally many of each class, so that a rare class counts too.

    If the rarest class has under 50 rows, the others still give 50. Fewer are too few to judge by.
    """
    order = torch.randperm(len(y))
    sizes = y.unique(return_counts=True)[1]
    each = min(max(int(sizes.min()), 50), math.ceil(2000 / len(sizes)))
    by_class = y[order].argsort(stable=True).split(sizes.tolist())
    places = torch.cat([members[:each] for members in by_class])
    return order[places.sort().values][:2000]


# ---- Labels for new samples

SAMPLES_PER_FEATURE = 5  # with fewer, the linear probe can memorise its training labels


def probabilities(scores: Tensor, kind: str) -> Tensor:
    if kind == "ridge":  # Eq. 3.4's scores estimate the probability minus 1 / r
        return scores + 1 / scores.shape[1]  # an estimate, which can exceed 1
    return scores.softmax(dim=1)


def predict(
    model: Encoder, dataset: Dataset, seen: Seen, kind: str, args: Namespace
) -> dict[str, list]:
    """Fit this kind of classifier on the data set, and write --predict's labels into --out."""
    if dataset.train.y is None:
        raise Mistake("--predict needs labels to learn from: give a --dataset that has some")
    new, given = probe_io.read_new(Path(args.predict).expanduser(), args, dataset)
    f = embed(model, dataset.train)
    classify = fit_classifier(kind, model, dataset, f)
    live("")
    confidence, labels = probe_io.in_blocks(
        new, lambda block: probabilities(classify(embed(model, block)), kind)
    )

    # A classifier can memorise the labels that it was fitted on, also the wrong ones. The linear
    # probe does so only if it has few samples for each feature.
    distinct, rows = probe_io.distinct(dataset.train, new)
    is_copy = rows >= 0  # of a training sample
    copies = 0 if dataset.twins else int(is_copy.sum())  # rows that recur by chance are no copies
    if copies and (kind != "linear probe" or len(distinct) < classifiers.FOLDS):
        warn(f"the classifier was fitted on {copies:,} of these samples, and may repeat errors")
    elif copies and len(distinct) < SAMPLES_PER_FEATURE * f.shape[1]:
        y, r = dataset.train.y[distinct].to(f.device), len(dataset.classes)
        scores = classifiers.cross_validated(f[distinct], y, r, live).cpu()
        confidence[is_copy], labels[is_copy] = scores[rows[is_copy]].softmax(dim=1).max(dim=1)
        live("")
        if seen.hashes is None:
            say(f"{copies:,} are training samples: each is labelled by a probe fitted without it")
    if copies and seen.hashes is not None:
        say(
            f"{copies:,} are training samples, and this network was trained on labels, so it may"
            " repeat their errors. To find wrong labels, use a run of train_ssl.py"
        )

    names = [dataset.classes[label] for label in labels.tolist()]
    columns = probe_io.write_predictions(args.out, new, names, confidence.clamp(0, 1), given)
    if any(given) and not dataset.leak:
        probe_io.report_agreement(new, names, given, dataset, seen)
    return columns
