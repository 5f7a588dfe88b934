"""A run under way, and what of it is kept on disk."""

import json
import math
from argparse import Namespace
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from plumbing import checkpoints
from plumbing.dataset import Dataset, Split
from plumbing.errors import is_main
from plumbing.files import atomic
from plumbing.flags import ours, stored


@dataclass
class Run(AbstractContextManager):
    args: Namespace
    dataset: Dataset
    checksum: int
    device: torch.device
    parts: dict[str, Any]  # model, optimizer, schedule and scaler: all that has a state_dict
    views_per_step: int
    lock: FileLock
    log: list[dict[str, float]] = field(default_factory=list)  # an entry per finished epoch
    sums: dict[str, Tensor] = field(default_factory=dict)  # over this epoch's steps
    step: int = 0  # of this epoch
    began: float = 0.0  # when this epoch began
    stepped: float = 0.0  # when its latest step ended
    looked: float = 0.0  # when we last waited for the device, to read the loss
    saved: float = -math.inf  # when the checkpoint was last written
    warned: set[str] = field(default_factory=set)
    code: dict[str, str] = field(default_factory=dict)  # the code that began it; see resuming.code
    result: dict[str, Any] = field(default_factory=dict)  # once it is finished
    unlabelled: int = 0  # how many of dataset.unlabelled it trains on
    train: Split | None = None  # the samples that it trains on
    edited: str = ""  # the files that the user has edited since it began

    @property
    def epoch(self) -> int:
        return len(self.log)

    @property
    def out(self) -> Path:
        return Path(self.args.out)

    @property
    def steps(self) -> int:
        return (len(self.dataset.train) + self.unlabelled) // self.args.batch_size

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.lock.release()  # in a notebook, the process outlives the run
        if isinstance(error, KeyboardInterrupt) and (self.out / "checkpoint.pt").exists():
            less = " without --overwrite" if ours(self.args, "overwrite") else ""
            error.add_note(f"the same command{less} continues the run")


def save(run: Run) -> None:
    if is_main():
        content = {name: part.state_dict() for name, part in run.parts.items()}
        content |= {key: getattr(run, key) for key in ("log", "checksum", "code")}
        content |= {key: getattr(run.dataset, key) for key in ("shape", "classes", "ranges")}
        checkpoints.write(run.out / "checkpoint.pt", content | {"args": stored(run.args)})
    run.saved = perf_counter()


def write_log(run: Run) -> None:
    """Rewrite log.jsonl from the checkpoint. That drops epochs that ran after the last save."""
    with atomic(run.out / "log.jsonl") as file:
        file.writelines(json.dumps(entry).encode() + b"\n" for entry in run.log)
