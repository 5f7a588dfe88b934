"""checkpoint.pt: written atomically, and read as tensors and plain values only."""

import io
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from plumbing import VERSION
from plumbing.errors import Mistake
from plumbing.files import atomic

FORMAT = 1
KEYS = {"args", "model", "shape", "classes", "ranges", "checksum", "log"}
KEYS |= {"optimizer", "schedule", "scaler"}
ZIP, OLD_TORCH = b"PK", b"\x80\x02\x8a"  # the first bytes of torch.save's two formats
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
    content = unpack(path, foreign, remedy)
    version = content.get("format") if isinstance(content, dict) else None
    if foreign and version is None and (weights := plain_weights(content)):
        return weights
    if isinstance(version, int) and version > FORMAT:
        raise Mistake(f"{path} has format {version}, newer than this specl's {FORMAT}; upgrade")
    ours = isinstance(version, int) and version == FORMAT and content.keys() >= KEYS
    if not (ours and isinstance(content["args"], dict) and "script" in content["args"]):
        raise Mistake(f"{path} is not a checkpoint of specl; {remedy}")
    return content


def unpack(path: Path, foreign: bool, remedy: str) -> Any:
    with open(path, "rb") as file:
        start = file.read(3)
        if start and not start.startswith((ZIP, OLD_TORCH)):
            raise Mistake(
                f"{path} was not written by torch.save. It may be in another format, such as"
                f" safetensors, or be a Git LFS pointer to the real file; {remedy}"
            )
        try:
            # torch.load ignores the archive's checksums, so test them here.
            if (not foreign or start.startswith(ZIP)) and zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise Mistake(f"{path} holds pickled objects, which we never load; {remedy}") from error
        except Exception as error:  # a damaged archive raises many kinds
            raise Mistake(f"{path} is truncated, damaged or no checkpoint; {remedy}") from error


def plain_weights(content: Any) -> dict[str, Any]:
    """A dict of tensors, freed from what training programs commonly wrap around it; or else {}."""
    if not isinstance(content, dict):
        return {}
    for found in content, *(content.get(key) for key in WRAPPERS):
        if isinstance(found, dict) and all(map(torch.is_tensor, found.values())):
            # DistributedDataParallel and torch.compile put these words before each name.
            return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(key)): found[key] for key in found}
    return {}


def or_misread(checkpoint: dict[str, Any]) -> str:
    """A second cause to name when the data differs from an older release's run."""
    version = checkpoint.get("code", {}).get("specl", "0.1.0")
    return "" if version == VERSION else f", or specl {version} misread it"
