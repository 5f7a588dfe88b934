"""A run's folder: starting or resuming it, recording its epochs, and writing its result."""

import json
import math
import platform
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from plumbing import checkpoints, devices
from plumbing.dataset import Dataset, checksum, floats
from plumbing.errors import Finished, Mistake, is_main, one_line, say, warn
from plumbing.files import atomic
from plumbing.flags import settings
from plumbing.pictures import draw_views
from plumbing.progress import duration, epoch_line, live, summary

SAVE_EVERY = 60  # seconds
LONG_RUN = 86400.0  # seconds
GENTLER = "start a new run with a lower --lr, or with --warmup and --clip if they were off"


@dataclass
class Run:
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

    @property
    def epoch(self) -> int:
        return len(self.log)

    @property
    def out(self) -> Path:
        return Path(self.args.out)

    @property
    def steps(self) -> int:
        return len(self.dataset.train) // self.args.batch_size


def start(
    args: Namespace,
    dataset: Dataset,
    views: Sequence[Callable[[Tensor], Tensor]],
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    schedule: LRScheduler,
    scaler: torch.amp.GradScaler,
) -> Run:
    """Begin a run, or load the one in --out. If that is finished, print its result and exit."""
    device = next(model.parameters()).device
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}
    lock = FileLock(Path(args.out, ".lock"), timeout=0)  # it goes when the process does
    views_per_step = 2 * len(views) * args.batch_size
    run = Run(args, dataset, checksum(dataset), device, parts, views_per_step, lock)
    if (run.out / "checkpoint.pt").exists():
        resume(run)
    elif (run.out / "result.json").exists():
        raise Mistake(f"{run.out} has a result.json but no checkpoint; use another --out")
    if is_main():
        run.out.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise Mistake(
                f"another run is alive in {run.out}; wait, or use another --out"
            ) from None
        write_log(run)
        draw_views(run.out / "views.png", dataset.train.x, views)

    say(headline(run))
    if run.epoch:
        say(f"continuing {run.out} after epoch {run.epoch}")
    if args.epochs == 0:  # untrained, but with the data's BatchNorm statistics: the honest floor
        x = dataset.train.x
        rows = torch.randperm(len(x))[: run.steps * args.batch_size].view(run.steps, -1)
        torch.optim.swa_utils.update_bn((floats(x[i].to(device)) for i in rows), model)
        save(run)
    run.began = run.looked = time.perf_counter()
    return run


def resume(run: Run) -> None:
    saved = checkpoints.read(run.out)
    if saved["args"]["script"] != run.args.script:
        raise Mistake(f"{run.out} is a run of {saved['args']['script']}.py; use another --out")
    if saved["args"].keys() - vars(run.args).keys():
        raise Mistake(f"{run.out} was begun by a newer specl; upgrade, or use another --out")
    changes = [
        f"--{key.replace('_', '-')} {saved['args'].get(key)} (now {value})"
        for key, value in settings(run.args).items()
        if placeless(saved["args"].get(key)) != placeless(value)
    ]
    if changes:
        raise Mistake(f"{run.out} was begun with {', '.join(changes)}; use those or another --out")
    if saved["checksum"] != run.checksum:
        raise Mistake(f"the data has changed since {run.out} was begun; use another --out")
    run.log = saved["log"]
    if run.epoch == run.args.epochs and (run.out / "result.json").exists():
        try:
            say(summary(json.loads((run.out / "result.json").read_bytes())))
        except ValueError as error:
            raise Mistake(f"{run.out}/result.json is damaged; delete it and run again") from error
        say(f"this run was already finished; its files are in {run.out}")
        raise Finished
    for name, part in run.parts.items():
        if saved[name]:  # a scaler that was off has no state
            part.load_state_dict(saved[name])


def placeless(setting: Any) -> Any:
    """A path as its last part. Data may move, since its checksum tells that it is the same."""
    if isinstance(setting, list):
        return [placeless(part) for part in setting]
    return Path(setting).name if isinstance(setting, str) else setting


def headline(run: Run) -> str:
    args, dataset = run.args, run.dataset
    names = getattr(args, "domains", None) or [args.dataset]
    name = one_line(" + ".join(Path(name).name for name in names))
    kind = f"{dataset.shape[-1]} px" if len(dataset.shape) > 1 else f"{dataset.shape[0]} columns"
    weights = sum(parameter.numel() for parameter in run.parts["model"].parameters())
    where = run.device.type + (f" x {n}" if (n := devices.processes()) > 1 else "")
    return (
        f"{name}: {len(dataset.train):,} train, {len(dataset.test):,} test, {kind}"
        f" | {args.arch}, {weights / 1e6:.1f}M parameters"
        f" | {where}, {devices.precision(args.precision, run.device)}"
    )


def record(run: Run, loss: Tensor, **terms: Tensor) -> None:
    """Count a step. The sums stay on the device, which we wait for about once a second."""
    for key, value in {"loss": loss.detach(), **terms}.items():
        run.sums[key] = run.sums.get(key, 0) + value
    run.step += 1
    if run.step == run.steps or time.perf_counter() > run.looked + 1:
        mean = run.sums["loss"].item() / run.step
        check_finite(run, math.isfinite(mean))
        run.looked = time.perf_counter()
        steps_left = (run.args.epochs - run.epoch) * run.steps - run.step
        left = steps_left * (run.looked - run.began) / run.step
        # The latest step alone is a fairer guess early on, as the first may have been compiling.
        guess = steps_left * (run.looked - run.stepped)
        if run.stepped and min(left, guess) > LONG_RUN:
            advice = "--arch small --batch-size 256 --epochs 10"
            warn_once(run, "slow", f"this will take {duration(guess)}; on a laptop, try {advice}")
        place = f"epoch {run.epoch + 1}/{run.args.epochs}  step {run.step}/{run.steps}"
        live(f"{place}  loss {mean:.3f}  {duration(left)} left")
    run.stepped = time.perf_counter()


def end_epoch(run: Run, **extra: float) -> None:
    """Log the epoch, and write the checkpoint if one is due."""
    weights = run.parts["model"].state_dict().values()
    check_finite(run, bool(torch.stack([weight.isfinite().all() for weight in weights]).all()))
    entry = {
        "epoch": run.epoch + 1,
        **{key: total.item() / run.step for key, total in run.sums.items()},
        "lr": run.parts["schedule"].get_last_lr()[0],
        "seconds": time.perf_counter() - run.began,
        "views_per_s": run.views_per_step * run.step / (run.stepped - run.began),
        **extra,
    }
    run.log.append(entry)
    if run.epoch == run.args.epochs or time.perf_counter() > run.saved + SAVE_EVERY:
        save(run)
    if is_main():
        with open(run.out / "log.jsonl", "a") as file:
            print(json.dumps(entry), file=file)
    live("")
    say(epoch_line(entry, run.args.epochs, entry["seconds"] * (run.args.epochs - run.epoch)))

    if "rank" in entry and collapsed(run, entry):
        text = f"the features have collapsed onto {entry['rank']:.1f} directions"
        warn_once(run, "collapse", f"{text}; {GENTLER}")
    run.sums, run.step, run.began = {}, 0, time.perf_counter()


def collapsed(run: Run, entry: dict[str, float]) -> bool:
    # A weak negative term, a tiny batch or two classes may rightly leave very few directions.
    spreads = run.args.loss == "spectral" and run.args.mu >= 5 and run.args.batch_size >= 32
    fewest = 3 if spreads else 1 if len(run.dataset.classes) == 2 else 1.5
    return entry["r2"] > 0.8 or entry["rank"] < fewest


def finish(run: Run, scores: dict[str, Any]) -> None:
    """Write result.json and print it."""
    result = {
        "format": checkpoints.FORMAT,
        "args": vars(run.args),
        "versions": {
            "python": platform.python_version(),
            **{module.__name__: str(module.__version__) for module in (torch, torchvision, np)},
        },
        "hardware": {
            "device": devices.hardware(run.device),
            "processes": devices.processes(),
            "precision": devices.precision(run.args.precision, run.device),
        },
        "train_size": len(run.dataset.train),
        "test_size": len(run.dataset.test),
        "classes": run.dataset.classes,
        "skipped": run.dataset.skipped,
        "seconds": sum(entry["seconds"] for entry in run.log) + time.perf_counter() - run.began,
        **scores,
    }
    with atomic(run.out / "result.json") as file:
        file.write(json.dumps(result, indent=1).encode() + b"\n")
    run.lock.release()
    say(summary(result))
    say(f"checkpoint.pt, log.jsonl, result.json and views.png are in {run.out}")


def save(run: Run) -> None:
    if is_main():
        content = {name: part.state_dict() for name, part in run.parts.items()}
        content |= {"args": vars(run.args), "log": run.log, "checksum": run.checksum}
        content |= {key: getattr(run.dataset, key) for key in ("shape", "classes", "ranges")}
        checkpoints.write(run.out / "checkpoint.pt", content)
    run.saved = time.perf_counter()


def write_log(run: Run) -> None:
    """log.jsonl as the checkpoint has it, without epochs that were lost after it."""
    with atomic(run.out / "log.jsonl") as file:
        file.writelines(json.dumps(entry).encode() + b"\n" for entry in run.log)


def check_finite(run: Run, finite: bool) -> None:
    if not finite:
        live("")
        kept = "; the last good checkpoint is kept" if run.log else ""
        advice = GENTLER
        if devices.precision(run.args.precision, run.device) == "fp16":
            advice += ", or with --precision fp32"
        raise Mistake(
            f"the loss or a weight is not finite in epoch {run.epoch + 1}{kept}; {advice}"
        )


def warn_once(run: Run, topic: str, text: str) -> None:
    if topic not in run.warned:
        run.warned.add(topic)
        live("")
        warn(text)
