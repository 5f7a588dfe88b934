"""checkpoint.pt: writing it, reading it without unpickling, and putting weights into a network."""

import io
import os
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from plumbing import VERSION
from plumbing.dataset import Dataset, checksum
from plumbing.errors import Mistake, one_line, say, warn
from plumbing.files import atomic
from plumbing.splits import Seen

FORMAT = 1
KEYS = {"args", "model", "shape", "classes", "ranges", "checksum", "log"}
KEYS |= {"optimizer", "schedule", "scaler"}
# The flags that a run of an earlier release can lack, with the values that it trained with.
LATER_FLAGS: dict[str, Any] = dict(recipe="paper", optimizer="sgd", init=None, overwrite=False)
LATER_FLAGS |= dict(view_scale=1.0, blur=True, recolour=True, alpha=0.9, rho=0.1, sigma=0.1)
WRAPPERS = ("state_dict", "model_state_dict", "model")
SAVE_WEIGHTS = "load the weights into their model, and call torch.save(model.state_dict(), 'w.pth')"


def write(path: Path, content: dict[str, Any]) -> None:
    """The tensors are stored on the CPU, so that a plain torch.load opens them anywhere."""
    first = pack({"format": FORMAT, **content})
    on_cpu = torch.load(first, map_location="cpu", weights_only=True)
    with atomic(path) as file:
        file.write(pack(on_cpu).getbuffer())


def pack(content: dict[str, Any]) -> io.BytesIO:
    buffer = io.BytesIO()  # given a file, torch.save would hide a full disk in a RuntimeError
    torch.save(content, buffer)
    buffer.seek(0)
    return buffer


def read(path: Path, foreign: bool = False) -> dict[str, Any]:
    """The checkpoint in a file or in a run's folder, on the CPU.

    With foreign, the file may also hold another program's weights, which come back as a plain dict.
    """
    path = path / "checkpoint.pt" if path.is_dir() else path
    if not path.is_file():
        raise Mistake(f"there is no checkpoint at {path}; give a run's folder or its checkpoint.pt")
    remedy = SAVE_WEIGHTS if foreign else "use another file or --out, or move it away"
    content = unpack(path, remedy)
    version = content.get("format") if isinstance(content, dict) else None
    if foreign and version is None and (weights := plain_weights(content)):
        return weights
    if isinstance(version, int) and version > FORMAT:
        raise Mistake(f"{path} has format {version}, newer than this specl's {FORMAT}; upgrade")
    ours = isinstance(version, int) and version == FORMAT and content.keys() >= KEYS
    if not (ours and isinstance(content["args"], dict) and "script" in content["args"]):
        raise Mistake(f"{path} is not a checkpoint of specl; {remedy}")
    return upgraded(content)


def upgraded(run: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint or a result.json of any release, with the keys that later releases added."""
    args = LATER_FLAGS | run["args"]
    later: dict[str, Any] = {"code": {"specl": "0.1.0"}, "unrecorded": None, "same_code_since": 0}
    if "log" in run and "seen" not in run:  # a checkpoint from before 0.4.0
        later |= {"white": 65535, "seen": None}
        if run["log"] and (args["script"] in ("train_sup", "train_noisy") or args["loss"] == "ce"):
            later["unrecorded"] = run["checksum"]  # of the data whose labels it was trained on
            later["seen"] = torch.empty(0, dtype=torch.long)
    return later | run | {"args": args}


def unpack(path: Path, remedy: str) -> Any:
    with open(path, "rb") as file:
        try:
            # torch.load ignores the archive's checksums, so test them here.
            if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged archive raises many kinds
            raise Mistake(
                f"{path} is truncated or damaged, was not written by torch.save, or holds pickled"
                f" objects, which we never load; {remedy}"
            ) from error


def plain_weights(content: Any) -> dict[str, Any]:
    """A dict of tensors, freed from what training programs commonly wrap around it; or else {}."""
    if not isinstance(content, dict):
        return {}
    for found in content, *(content.get(key) for key in WRAPPERS):
        if isinstance(found, dict) and all(map(torch.is_tensor, found.values())):
            # Wrappers such as DistributedDataParallel put a prefix before each name: "module."
            prefix = os.path.commonprefix([str(key).split(".")[:-1] for key in found])
            return {str(key).split(".", len(prefix))[-1]: found[key] for key in found}
    return {}


def seen_by(checkpoint: dict[str, Any], dataset: Dataset) -> Seen:
    """The samples whose labels these weights were trained on.

    Releases before 0.4.0 kept no record of them. Only on the very data that such a release trained
    on can we show that it did not train on a test label.
    """
    unrecorded = checkpoint["unrecorded"]
    is_complete = unrecorded is None or unrecorded == checksum(dataset)
    if not is_complete:
        warn(
            "there is no accuracy: a specl before 0.4.0 trained this network on labels, without a"
            " record of the samples, and its data, split or --limit was not today's. Train it again"
        )
    return Seen(checkpoint["seen"], is_complete)


def why_data_differs(checkpoint: dict[str, Any]) -> str:
    version = checkpoint["code"]["specl"]
    other = "" if version == VERSION else f", or specl {version} read or split it in another way"
    return f"the data has changed since this run was begun{other}"


# ---- Putting stored weights into a network


def load_weights(model: Any, saved: dict[str, Any], remedy: str) -> None:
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


def initialise(model: Any, init: str, arch: str, dataset: Dataset) -> dict[str, Any]:
    """Load the backbone from --init, and the head too if it fits. Returns what that file holds."""
    path = Path(init).expanduser()
    saved = read(path, foreign=True)
    if "args" in saved:  # a run of ours
        weights, was = saved["model"], saved["args"]
        flags = " ".join(f"--{key} {was[key]}" for key in ("arch", "width", "depth", "recipe"))
        advice = f"that run had {flags}, and samples of shape {saved['shape']}"
    else:  # torchvision's ResNet-50, which is layer 1 of our backbone
        weights = {f"backbone.1.{key}": saved[key] for key in saved if not key.startswith("fc.")}
        advice = "give a run, or the weights of torchvision's ResNet-50 with --arch resnet50"

    if not load_if_they_fit(model.backbone, weights, "backbone."):
        raise Mistake(f"the weights of --init do not fit --arch {arch}: {advice}")
    if "backbone" in model.edited_parts(saved):
        remedy = "use the model.py that it was trained with"
        raise Mistake(f"an edit has changed what the backbone of --init {path} computes; {remedy}")

    same_classes = not model.classifies or saved.get("classes") == dataset.classes
    with_head = same_classes and load_if_they_fit(model.head, weights, "head.")
    say(one_line(f"starting from the {'backbone and head' if with_head else 'backbone'} of {path}"))
    return {"seen": None, "unrecorded": None} | saved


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
