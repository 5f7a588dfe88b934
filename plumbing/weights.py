"""Putting stored weights into a network: a run's own, or those of --init."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from plumbing import checkpoints
from plumbing.errors import Mistake, one_line, say, some

SAVE = "where it was made, save the weights alone: torch.save(model.state_dict(), 'w.pth')"
COUNTER = "num_batches_tracked"  # older files lack this counter of BatchNorm's, which we never read


def restore(model: Any, saved: dict[str, Any], remedy: str) -> None:
    """Load a run's own weights. Refuse a network that has been edited since."""
    weights = saved["model"]
    then, now = shapes(weights), shapes(model.state_dict())
    for name in then | now:
        if then.get(name) != now.get(name):
            raise Mistake(
                f"the network has been edited since this run: {name} was"
                f" {then.get(name, 'absent')}, and is now {now.get(name, 'absent')}; {remedy}"
            )
    model.load_state_dict(weights)
    if parts := model.edited_parts(saved):
        raise Mistake(f"an edit has changed what this run's {parts[0]} computes; {remedy}")


def shapes(weights: dict[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in weights.items()}


# ---- --init


def read(path: Path) -> dict[str, Any]:
    """A run's checkpoint. Or another program's file, as a checkpoint that has no args."""
    file = checkpoints.file_at(path)
    content = (
        read_safetensors(file) if file.suffix == ".safetensors" else checkpoints.unpack(file, SAVE)
    )
    if isinstance(content, dict) and "format" not in content and (found := dict(tensors(content))):
        keys = {".".join(map(str, place)): place for place in found}  # where each tensor lies
        model = {name: found[place] for name, place in keys.items()}
        ours = dict(model=model, keys=keys, pretrained=True, ranges=None, white=0)
        return checkpoints.LATER_KEYS | ours
    return checkpoints.checked(content, file, SAVE)


def read_safetensors(file: Path) -> dict[str, Tensor]:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError:
        raise Mistake(f"reading {file} needs a package: pip install safetensors") from None
    try:
        return load_file(file)
    except SafetensorError as error:
        raise Mistake(f"{file} is truncated or damaged ({error}); download it again") from error


def tensors(content: dict[Any, Any]) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    """The tensors in nested dicts, under keys such as ("state_dict", "module.conv1.weight")."""
    for key, value in content.items():
        if isinstance(value, dict):
            yield from (((key, *place), tensor) for place, tensor in tensors(value))
        elif torch.is_tensor(value):
            yield (key,), value


def digest(weights: dict[str, Tensor]) -> str:
    """Text that changes when any of these weights does."""
    state = hashlib.sha256()
    for tensor in weights.values():
        state.update(tensor.detach().flatten().contiguous().view(torch.uint8).numpy().data)
    return state.hexdigest()[:16]


def have_changed(init: str | None, then: str | None) -> bool:
    """Whether --init now holds weights with another digest. Weights that are gone do not count."""
    if not (init and then):
        return False
    path = Path(init).expanduser()
    is_there = path.is_file() or (path / "checkpoint.pt").is_file()
    return is_there and digest(read(path)["model"]) != then


def initialise(model: Any, init: str, arch: str, classes: list[str]) -> dict[str, Any]:
    """Load the backbone from --init, and a run's head too if it fits. Returns what read gives."""
    path = Path(init).expanduser()
    saved = read(path)
    if "args" not in saved:
        (prefix, *others), left_out = load_pretrained(model.backbone, saved["model"], arch)
        where = f"{path} (under {prefix})" if prefix else path
        line = f"fine-tuning the backbone in {where}; left out {left_out:,} other tensors"
        if others:
            names = some([repr(other) for other in others])
            line += f". Another fits too, under {names}. To use it, give --init other.pth after"
            line += f" this line of Python: {saving_alone(path, saved['keys'], others[0])}"
        say(one_line(line))
        return saved

    was, weights = saved["args"], saved["model"]
    if was["arch"] != arch or not load_if_they_fit(model.backbone, under("backbone.", weights)):
        flags = " ".join(f"--{key} {was[key]}" for key in ("arch", "width", "depth"))
        raise Mistake(
            f"the weights of --init do not fit this network: that run had {flags}, and samples of"
            f" shape {saved['shape']}"
        )
    if "backbone" in model.edited_parts(saved):
        remedy = "use the model.py that it was trained with"
        raise Mistake(f"an edit has changed what the backbone of --init {path} computes; {remedy}")
    same_classes = not model.classifies or saved["classes"] == classes
    with_head = same_classes and load_if_they_fit(model.head, under("head.", weights))
    line = f"starting from the {'backbone and head' if with_head else 'backbone'} of {path}"
    if (done := len(saved["log"])) < was["epochs"]:
        line += f", which is unfinished: epoch {done} of {was['epochs']}"
    say(one_line(line))
    return saved


def saving_alone(path: Path, keys: dict[str, tuple[Any, ...]], prefix: str) -> str:
    """A line of Python that saves the weights under this prefix as other.pth."""
    name = next(name for name in keys if name.startswith(prefix))
    *outer, last = keys[name]
    start = last.removesuffix(name.removeprefix(prefix))  # the part of prefix in the last key
    if path.suffix == ".safetensors":
        load = f"import torch, safetensors.torch; w = safetensors.torch.load_file({str(path)!r})"
    else:
        load = "import argparse, torch; torch.serialization.add_safe_globals([argparse.Namespace]);"
        load += f" w = torch.load({str(path)!r}, 'cpu', weights_only=True)"
    inside = "".join(f"[{key!r}]" for key in outer)
    chosen = f"{{k: w[k] for k in w if k.startswith({start!r})}}" if start else "w"
    return f"{load}{inside}; torch.save({chosen}, open('other.pth', 'xb'))"


def load_if_they_fit(part: nn.Module, found: dict[str, Tensor]) -> bool:
    """Load these weights, if they are exactly what this part needs."""
    fits = shapes(found) == shapes(part.state_dict())
    if fits:
        part.load_state_dict(found)
    return fits


def load_pretrained(
    backbone: nn.Module, weights: dict[str, Tensor], arch: str
) -> tuple[list[str], int]:
    """Load this backbone from weights, in which its names may have any prefix.

    Returns the prefixes under which it fits, of which we took the first, and the number of tensors
    that we left out.
    """
    names = [name.split(".")[:-1] for name in backbone.state_dict()]
    network = backbone.get_submodule(".".join(os.path.commonprefix(names)))  # without our wrapper
    state = {name: value for name, value in network.state_dict().items() if COUNTER not in name}
    weights = {name: value for name, value in weights.items() if COUNTER not in name}
    first, layers = next(iter(state)), {name.split(".")[0] for name in state}

    candidates = {}  # a prefix, and the weights under it
    for prefix in [name.removesuffix(first) for name in weights if name.endswith(first)]:
        inside = under(prefix, weights)
        # Take whole layers. Otherwise a ResNet-101, which has every key of a ResNet-50, would fit.
        candidates[prefix] = {name: inside[name] for name in inside if name.split(".")[0] in layers}
    fitting = [prefix for prefix in candidates if shapes(candidates[prefix]) == shapes(state)]
    if not fitting:
        closest = max(candidates.values(), key=len, default=weights)
        remedy = "" if arch == "resnet50" else ", and leave out --arch or give --arch resnet50"
        raise Mistake(
            f"the weights of --init do not fit --arch {arch}: it needs"
            f" {first_extra(state, closest)}, and the file has {first_extra(closest, state)}."
            f" Give a ResNet-50 that has torchvision's names{remedy}"
        )
    network.load_state_dict(candidates[fitting[0]], strict=False)
    return fitting, len(weights) - len(state)


def under(prefix: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}


def first_extra(weights: dict[str, Tensor], others: dict[str, Tensor]) -> str:
    """The first name and shape that weights has, and others lacks."""
    known = shapes(others)
    extra = (
        f"{name} {shape}" for name, shape in shapes(weights).items() if known.get(name) != shape
    )
    return next(extra, "no other key")
