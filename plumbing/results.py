"""The line that a run prints at its start, and the result.json that it writes at its end."""

import json
import platform
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision

from plumbing import VERSION, checkpoints, devices, flags, progress
from plumbing.errors import one_line, say
from plumbing.files import atomic
from plumbing.state import Run


def headline(run: Run) -> str:
    args, dataset = run.args, run.dataset
    names = flags.ours(args, "domains") or [args.dataset]
    if flags.ours(args, "domains") and args.loss == "ce":  # this baseline trains on one domain
        names = [f"{args.source} alone"]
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
        "args": flags.stored(run.args),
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
    note = f"this run began before you edited {run.edited}; --overwrite trains again"
    progress.report(result, note if run.edited else "")
    say(f"checkpoint.pt, log.jsonl, result.json and the pictures are in {run.out}")
    return result
