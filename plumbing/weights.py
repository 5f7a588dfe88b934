"""Putting stored weights into a network: a run's own weights, or those of --init."""

import inspect
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from plumbing import VERSION, checkpoints
from plumbing.errors import Mistake, one_line, say, warn
from plumbing.files import read_source
from plumbing.flags import digest


def load(model: nn.Module, weights: dict[str, Tensor], remedy: str) -> None:
    """Load a run's own weights. If they do not fit, name the first layer that differs."""
    then, now = shapes(weights), shapes(model.state_dict())
    for name in then | now:
        if then.get(name) != now.get(name):
            raise Mistake(
                f"the network has been edited since this run: {name} was"
                f" {then.get(name, 'absent')}, and is now {now.get(name, 'absent')}; {remedy}"
            )
    model.load_state_dict(weights)


def shapes(weights: dict[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in weights.items()}


def warn_if_edited(model: nn.Module, checkpoint: dict[str, Any]) -> str:
    """Warn if the file that defines the network has changed since the run. Return its name, or "".

    Another version of specl has other files anyway, so its runs get no warning.
    """
    file, code = Path(inspect.getfile(model.forward)), checkpoint.get("code", {})
    if code.get("specl") != VERSION or file.name not in code:
        return ""
    if code[file.name] == digest(read_source(file)):
        return ""
    warn(
        f"{file.name} has been edited since these weights were trained. If the edit changes what"
        " the network computes, its features are wrong: undo the edit, or train again"
    )
    return file.name


def initialise(model: Any, init: str, arch: str, classes: list[str] | None) -> None:
    """Load the backbone from --init, and the head too if it fits.

    Give classes if the head is a classifier. It is then loaded only if its classes are the same.
    """
    path = Path(init).expanduser()
    saved = checkpoints.read(path, foreign=True)
    if "args" in saved:  # a run of ours
        weights, was = saved["model"], {"recipe": "paper"} | saved["args"]
        flags = " ".join(f"--{key} {was[key]}" for key in ("arch", "width", "depth", "recipe"))
        advice = f"that run had {flags}, and samples of shape {saved['shape']}"
        if warn_if_edited(model, saved):
            advice += ", before the edit"
    else:  # torchvision's ResNet-50, which is layer 1 of our backbone
        weights = {f"backbone.1.{key}": saved[key] for key in saved if not key.startswith("fc.")}
        advice = "give a run, or the weights of torchvision's ResNet-50 with --arch resnet50"

    if not load_if_they_fit(model.backbone, weights, "backbone."):
        raise Mistake(f"the weights of --init do not fit --arch {arch}: {advice}")
    same_classes = classes is None or saved.get("classes") == classes
    with_head = same_classes and load_if_they_fit(model.head, weights, "head.")
    say(one_line(f"starting from the {'backbone and head' if with_head else 'backbone'} of {path}"))


def load_if_they_fit(part: nn.Module, weights: dict[str, Tensor], prefix: str) -> bool:
    """Load the weights whose names begin with prefix, if they are exactly what this part needs."""
    state = part.state_dict()
    # Older files lack BatchNorm's counter of batches, which nothing here needs.
    found = {name: state[name] for name in state if name.endswith("num_batches_tracked")}
    for name, tensor in weights.items():
        if name.startswith(prefix):
            found[name.removeprefix(prefix)] = tensor
    fits = shapes(found) == shapes(state)
    if fits:
        part.load_state_dict(found)
    return fits
