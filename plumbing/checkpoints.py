"""checkpoint.pt: writing it, and reading that of any release without running code from it."""

import io
import re
import zipfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from plumbing import VERSION
from plumbing.dataset import Dataset, checksum
from plumbing.errors import Mistake
from plumbing.files import atomic
from plumbing.scoring import Seen, among, record

FORMAT = 1
KEYS = {"args", "model", "shape", "classes", "ranges", "checksum", "log"}
KEYS |= {"optimizer", "schedule", "scaler"}
# The flags that a run of an earlier release can lack, with the values that it trained with.
LATER_FLAGS: dict[str, Any] = dict(recipe="paper", optimizer="sgd", init=None, overwrite=False)
LATER_FLAGS |= dict(view_scale=1.0, blur=True, recolour=True, alpha=0.9, rho=0.1, sigma=0.1)
# The keys that it can lack. Run explains most. inherited holds the defaults that --init brought.
# chose_white is False for a release before 0.4.0, whose white was 65535 for all data.
LATER_KEYS: dict[str, Any] = dict(seen=None, unrecorded=None, same_code_since=0, chose_white=True)
LATER_KEYS |= dict(inherited={}, pretrained=False, init_digest=None, old_split=None)
LATER_IN_RESULT: dict[str, Any] = dict(data_checksum=None, init_digest=None)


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


def read(path: Path) -> dict[str, Any]:
    """The checkpoint in a file or in a run's folder, on the CPU."""
    remedy = "use another file or --out, or move it away"
    file = file_at(path)
    return checked(unpack(file, remedy), file, remedy)


def file_at(path: Path) -> Path:
    path = path / "checkpoint.pt" if path.is_dir() else path
    if not path.is_file():
        raise Mistake(f"there is no checkpoint at {path}; give a run's folder, or the file itself")
    return path


def checked(content: Any, path: Path, remedy: str) -> dict[str, Any]:
    """This file's content as a checkpoint of today's release."""
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise Mistake(f"{path} has format {version}, newer than this specl's {FORMAT}; upgrade")
    ours = isinstance(version, int) and version == FORMAT and content.keys() >= KEYS
    if not (ours and isinstance(content["args"], dict) and "script" in content["args"]):
        raise Mistake(f"{path} is not a checkpoint of specl; {remedy}")
    return upgraded(content)


def upgraded(run: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint or a result.json of any release, with the keys that later releases added."""
    args = LATER_FLAGS | run["args"]
    if args["script"] == "train_noisy":
        args.setdefault("ssl_weight", 1.0)
    is_checkpoint = "log" in run
    later = {"code": {"specl": "0.1.0"}} | (LATER_KEYS if is_checkpoint else LATER_IN_RESULT)
    if is_checkpoint and "seen" not in run:  # from before 0.4.0
        later |= {"white": 65535, "chose_white": False}
        if run["log"] and (args["script"] in ("train_sup", "train_noisy") or args["loss"] == "ce"):
            later["unrecorded"] = run["checksum"]  # of the data whose labels it was trained on
            later["seen"] = torch.empty(0, dtype=torch.long)
    run = later | run | {"args": args}
    if is_checkpoint and run["code"]["specl"] != VERSION and run["seen"] is not None:
        run["old_split"] = run["old_split"] or run["checksum"]  # seen_by explains this
    return run


def unpack(path: Path, remedy: str) -> Any:
    with open(path, "rb") as file:
        try:
            # torch.load ignores the archive's checksums, so test them here.
            if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile
            file.seek(0)
            # Many programs save their flags beside the weights. A Namespace holds only values.
            # On exit, safe_globals forbids what it was given, even if the user had allowed it.
            is_allowed = Namespace in torch.serialization.get_safe_globals()
            with torch.serialization.safe_globals([] if is_allowed else [Namespace]):
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged archive raises many kinds
            problem = "is truncated or damaged, or was not written by torch.save"
            if refused := re.search(r"GLOBAL (\S+)", str(error)):
                problem = f"holds a pickled {refused[1]}, which we never load, as it could run code"
            raise Mistake(f"{path} {problem}; {remedy}") from error


def seen_by(checkpoint: dict[str, Any], dataset: Dataset) -> Seen:
    """The samples whose labels these weights were trained on.

    An earlier release may have made another split, with edited copies on both sides. So a run
    that it trained on labels has old_split, the checksum of that run's data. A run before 0.4.0
    kept no list of its samples, and has that checksum as unrecorded.
    """
    seen, same_data = Seen(checkpoint["seen"]), (None, checksum(dataset))
    may_leak = checkpoint["unrecorded"] not in same_data
    if checkpoint["old_split"] not in same_data and dataset.held_out:
        # One test sample that was trained on shows that the split has changed.
        only_in_test = dataset.test[~among(dataset.test, record(dataset.train))]
        may_leak |= bool(among(only_in_test, checkpoint["seen"]).any())
    doubt = "an earlier specl may have trained this network on today's test labels. Train it again"
    return seen._replace(doubt=doubt) if may_leak else seen


def why_data_differs(checkpoint: dict[str, Any]) -> str:
    version = checkpoint["code"]["specl"]
    other = "" if version == VERSION else f", or specl {version} read or split it in another way"
    return f"the data has changed since this run was begun{other}"
