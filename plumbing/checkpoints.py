"""checkpoint.pt: written atomically, and read as tensors and plain values only."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from plumbing.errors import Mistake
from plumbing.files import atomic

FORMAT = 1
KEYS = {"args", "model", "shape", "classes", "ranges", "checksum", "log"}
KEYS |= {"optimizer", "schedule", "scaler"}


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
    """The checkpoint in a file or a run's folder, on the CPU. If foreign, any dict of tensors."""
    path = path / "checkpoint.pt" if path.is_dir() else path
    if not path.is_file():
        raise Mistake(f"there is no checkpoint at {path}; give a run's folder or its checkpoint.pt")
    remedy = "use another file or --out, or move it away"
    with open(path, "rb") as file:
        try:
            # torch.load does not look at the checksums. Older weights are no archive.
            if (not foreign or zipfile.is_zipfile(file)) and zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise Mistake(f"{path} holds pickled objects, which we never load; {remedy}") from error
        except Exception as error:  # a damaged archive raises many kinds
            raise Mistake(f"{path} is truncated, damaged or no checkpoint; {remedy}") from error
    if foreign and isinstance(content, dict) and all(map(torch.is_tensor, content.values())):
        return content
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise Mistake(f"{path} has format {version}, newer than this specl's {FORMAT}; upgrade")
    ours = isinstance(version, int) and version == FORMAT and content.keys() >= KEYS
    if not (ours and isinstance(content["args"], dict) and "script" in content["args"]):
        raise Mistake(f"{path} is not a checkpoint of specl; {remedy}")
    return content
