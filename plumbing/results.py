"""What a run says of itself: its first line, and result.json at its end."""

import json
import platform
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision

from plumbing import VERSION, checkpoints, devices
from plumbing.errors import one_line, say
from plumbing.files import atomic
from plumbing.flags import stored
from plumbing.progress import summary
from plumbing.state import Run


def headline(run: Run) -> str:
    args, dataset = run.args, run.dataset
    names = getattr(args, "domains", None) or [args.dataset]
    name = one_line(" + ".join(dict.fromkeys(Path(name).name for name in names)))
    kind = f"{dataset.shape[-1]} px" if len(dataset.shape) > 1 else f"{dataset.shape[0]} columns"
    weights = sum(parameter.numel() for parameter in run.parts["model"].parameters())
    where = run.device.type + (f" x {n}" if (n := devices.processes()) > 1 else "")
    return (
        f"{name}: {len(dataset.train) + run.unlabelled:,} train, {len(dataset.test):,} test,"
        f" {kind} | {args.arch}, {weights / 1e6:.1f}M parameters"
        f" | {where}, {devices.precision(args.precision, run.device)}"
    )


def finish(run: Run, scores: dict[str, Any]) -> dict[str, Any]:
    """Write result.json, print it and return it."""
    last = run.log[-1] if run.log else {}
    result: dict[str, Any] = {
        "format": checkpoints.FORMAT,
        "args": stored(run.args),
        "code": run.code,
        "versions": {
            "specl": VERSION,
            "python": platform.python_version(),
            **{module.__name__: str(module.__version__) for module in (torch, torchvision, np)},
        },
        "hardware": {
            "device": devices.hardware(run.device),
            "processes": devices.processes(),
            "precision": devices.precision(run.args.precision, run.device),
        },
        "train_size": len(run.dataset.train) + run.unlabelled,
        "test_size": len(run.dataset.test),
        "classes": run.dataset.classes,
        "skipped": run.dataset.skipped,
        "seconds": sum(entry["seconds"] for entry in run.log) + time.perf_counter() - run.began,
        **{key: last[key] for key in ("r2", "rank") if key in last},
        **scores,
    }
    with atomic(run.out / "result.json") as file:
        file.write(json.dumps(result, indent=1).encode() + b"\n")
    run.lock.release()
    say(summary(result))
    say(f"checkpoint.pt, log.jsonl, result.json and the pictures are in {run.out}")
    return result
