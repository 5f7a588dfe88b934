"""Not in the paper: a run's final settings, from --init and from your own samples.

settings combines the recipe, what the run inherits, and the flags that were given. fit_settings
then chooses the defaults that depend on the samples, and tests the views.
"""

import inspect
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
from model import BASELINES, pooled
from plumbing import (
    arrays,
    checkpoints,
    copies,
    devices,
    diagnosis,
    edits,
    flags,
    resuming,
    weights,
)
from plumbing.dataset import Scaling, Split, fit_batch_size, floats
from plumbing.devices import gather
from plumbing.errors import Mistake

# ---- The recipe, what a run takes from an earlier one, and the flags

# The flags that --init hands on. A switch from SGD to Muon would rescale the weights.
INHERITED = ["recipe", "optimizer", "arch", "width", "depth", "output_bn"]
INHERITED += ["image_size", "view_scale"]
CHANGES = ["recolour", "flip"]  # the parts of a view that can erase a label


def settings(
    script: str, parser: flags.Parser, given: Namespace, recipe: flags.Recipe
) -> Namespace:
    """A run's flags. A given flag wins over an inherited value, which wins over the recipe's.

    script names the task, such as "train_ssl". The file that calls us may be a student's copy.
    """
    file = Path(inspect.stack(context=0)[1].filename)
    args = flags.resolve(script, file, parser, given, recipe)
    args._sources = edits.sources(file)  # now, since a file may be edited while the data loads
    args._inherited, args._scaling = inheritance(args, given)
    for name, value in args._inherited.items():
        is_left_to_the_test = name in CHANGES and getattr(args, name) is None
        if getattr(given, name) is None and not is_left_to_the_test:
            setattr(args, name, value)
    if args.output_bn is None:  # neither given nor inherited, so the network decides
        is_new_projection = not args.init and args.loss not in BASELINES
        args.output_bn = is_new_projection and args.arch in data.WITH_OUTPUT_BN
    flags.check(args, is_table=arrays.is_table(args.dataset))
    return args


def inheritance(args: Namespace, given: Namespace) -> tuple[dict[str, Any], Scaling]:
    """The defaults and the data's scaling, from the checkpoint in --out or else from --init.

    The weights are loaded later, by Run: the backbone's, and the head's if they fit.
    """
    is_published = all(name in data.NAMES for name in flags.data_names(args))
    if flags.begun(args) and (args.init or not is_published):  # it is being continued
        saved = checkpoints.read(Path(args.out))
        return saved["inherited"], Scaling(saved["ranges"], saved["white"])
    if args.init:
        saved = weights.read(Path(args.init).expanduser())
        white = saved["white"] if saved["chose_white"] else 0
        scaling = Scaling(saved["ranges"], white, may_add_ranges=True)
        return defaults_from(saved, args, given), scaling
    return {}, Scaling()


def defaults_from(saved: dict[str, Any], args: Namespace, given: Namespace) -> dict[str, Any]:
    """The defaults that the weights of --init bring: those of INHERITED, and a recipe."""
    network = {}
    if earlier := saved.get("args"):
        network = {name: earlier[name] for name in INHERITED}
        network |= {name: False for name in CHANGES if not earlier[name]}  # what was off stays off
    if saved["pretrained"]:  # from another program, so fine-tune gently, whatever the recipe
        if arrays.is_table(args.dataset):
            raise Mistake("the weights of --init are for images, and this is a table: leave it out")
        return data.RECIPES["pretrained"] | network
    if given.recipe:  # that recipe's defaults are in args already
        return network
    # Take the earlier run's recipe, as it applies to this run's data.
    recipe = data.recipe(*flags.data_names(args), choice=network["recipe"])
    return {name: recipe[name] for name in data.RECIPES.get(network["recipe"], {})} | network


def device_name(args: Namespace) -> str:
    """--device. The paper's recipe takes days on a CPU, so it insists on a machine's GPU."""
    is_demo = all(name in data.DEMOS for name in flags.data_names(args))
    is_fine_tuning = "lr" in args._inherited  # only published weights bring a learning rate
    is_for_a_laptop = is_demo or is_fine_tuning or arrays.is_table(args.dataset)
    needs_gpu = args.recipe == "paper" and not is_for_a_laptop
    return "cuda" if args.device == "auto" and needs_gpu and devices.has_gpu() else args.device


# ---- The defaults that depend on the samples

FEWEST_STEPS = 300  # our recipes need about this many, however few the images are


def fit_settings(args: Namespace, train: Split, *sources: Split) -> None:
    """Choose the defaults that depend on the samples: the batch size, the epochs and the views.

    The run trains on train. sources are the labelled splits. If there is one, its labels test the
    views. If there are several, there is no test, since each of them is also a target.
    """
    begun = checkpoints.read(Path(args.out))["args"] if flags.begun(args) else None
    if begun:
        resuming.check_processes(args.out, begun["batch_size"])
    args.batch_size = fit_batch_size(train, args)  # a default one shrinks if the data is smaller
    if args.epochs is None:
        enough = math.ceil(FEWEST_STEPS / (len(train) // args.batch_size))
        args.epochs = max(data.RECIPES[args.recipe]["epochs"], enough)

    changes = [name for name in CHANGES if getattr(args, name) is None]
    has_image_views = "flip" not in flags.idle(args)
    if begun:
        is_on = begun
    elif len(sources) > 1:
        is_on = {"recolour": True, "flip": False}  # a mirror may erase the label
    elif changes and sources[0].y is not None and has_image_views:
        is_on = keeps_labels(sources[0], changes, train.x.device)
    else:  # there is nothing to test
        is_on = {}
    for name in changes:  # where nothing has decided, a change is on, unless --init had it off
        setattr(args, name, is_on.get(name, args._inherited.get(name, True)))


def keeps_labels(labelled: Split, changes: list[str], device: torch.device) -> dict[str, bool]:
    """The test of the views: for each change, whether the classes can still be told apart.

    A view that erases the label, such as a mirrored arrow, makes wrong connections in the graph.
    If the test cannot tell, the result is empty.
    """
    labelled, fixed_folds = copies.folds_without_leaks(labelled)
    if len(labelled) < 2:  # all images are equal
        return {}
    with torch.random.fork_rng(devices=[]):  # the run's random numbers stay as they are
        torch.default_generator.manual_seed(0)
        draws = []
        for _ in range(3):  # one draw is noisy, so we average three
            rows = balanced_rows(labelled.labels)
            folds = torch.from_numpy(fixed_folds)[rows]
            folds = torch.where(folds >= 0, folds, torch.arange(len(rows)) % 5)
            draws.append(errors_after(changes, labelled, rows, folds))
    # All processes take rank 0's result, so they agree.
    of_each_process = gather(torch.stack(draws).mean(dim=0)[None].to(device)).cpu()
    plain, *changed = of_each_process[0].tolist()

    # A change fails if it raises the errors by half, by five points, and by five images.
    limit = plain + max(plain / 2, 5, 100 * 5 / len(rows))
    errors = dict(zip(changes, changed, strict=True))
    keeps = {name: errors[name] < limit for name in changes}
    by_guessing = 100 * (1 - 1 / len(labelled.labels[rows].unique()))
    if all(keeps.values()) and limit > by_guessing:  # even an erased label would pass
        keeps = {}
    diagnosis.report_views(plain, errors, keeps)
    return keeps


@torch.no_grad()
def errors_after(changes: list[str], labelled: Split, rows: Tensor, folds: Tensor) -> Tensor:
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
            held = folds == fold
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
