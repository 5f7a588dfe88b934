"""Watching the steps: the log, the time left, and signs that training has gone wrong."""

import json
import math
import time

import torch
from torch import Tensor

from plumbing import devices
from plumbing.errors import Mistake, is_main, say, warn
from plumbing.progress import duration, epoch_line, live
from plumbing.state import Run, save

SAVE_EVERY = 60  # seconds
LONG_RUN = 86400.0  # seconds
GENTLER = "start a new run with a lower --lr, or with --warmup and --clip if they were off"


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
            advice = "--limit" if getattr(run.args, "recipe", "") == "fast" else "--recipe fast"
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
        # The constant direction's share at the loss's minimum is up to 1 / mu - tau.
        weak = run.args.loss == "spectral" and 1 / run.args.mu - run.args.tau > 0.5
        cure = "with so weak a push, the loss itself can be least there: raise --tau or --mu"
        warn_once(run, "collapse", f"{text}; {cure if weak else GENTLER}")
    run.sums, run.step, run.began = {}, 0, time.perf_counter()


def collapsed(run: Run, entry: dict[str, float]) -> bool:
    # A weak negative term, a tiny batch or two classes may rightly leave very few directions.
    spreads = run.args.loss == "spectral" and run.args.mu >= 5 and run.args.batch_size >= 32
    fewest = 3 if spreads else 1 if len(run.dataset.classes) == 2 else 1.5
    return entry["r2"] > 0.8 or entry["rank"] < fewest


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
