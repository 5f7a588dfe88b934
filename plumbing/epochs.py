"""Watching the steps: the log, the time left, and signs that training has gone wrong."""

import json
import math
import time

import torch
from torch import Tensor

from plumbing import devices, flags, look
from plumbing.dataset import floats, random_part
from plumbing.errors import Mistake, is_main, say, warn
from plumbing.progress import duration, epoch_line, live
from plumbing.state import Run, save

SAVE_EVERY = 60  # seconds between two checkpoints, at least
LONG_RUN = 86400.0  # seconds; a run that will take longer gets a warning
SHORT_RUN = 100  # steps; a run with fewer gets its BatchNorm statistics measured anew
GENTLER = "start a new run with a lower --lr, or with --warmup and --clip if they were off"
BLANK = "the likely cause is the blank images, which an earlier warning counted"


def record(run: Run, loss: Tensor, **terms: Tensor) -> None:
    """Add a step to the epoch's sums. Reading them stalls a GPU, so we do that once a second."""
    for key, value in {"loss": loss.detach(), **terms}.items():
        run.sums[key] = run.sums.get(key, 0) + value  # a copy: a CUDA graph reuses its outputs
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
            is_quick = flags.ours(run.args, "recipe") in ("fast", "photos")
            advice = "--limit" if is_quick else "--recipe fast"
            warn_once(run, "slow", f"this will take {duration(guess)}; on a laptop, try {advice}")
        place = f"epoch {run.epoch + 1}/{run.args.epochs}  step {run.step}/{run.steps}"
        live(f"{place}  loss {mean:.3f}  {duration(left)} left")
    run.stepped = time.perf_counter()
    if run.step == run.steps and statistics_lag(run):
        measure_batchnorm(run)


def statistics_lag(run: Run) -> bool:
    """Whether the run is too short for BatchNorm's running statistics to be used as they are."""
    # On small tables, new statistics made a deep mlp's features worse. So an mlp gets them only
    # if it ends in a classifier, which cannot adapt to wrong statistics as the probes do.
    needs_them = run.args.arch != "mlp" or run.args.loss in ("ce", "focal", "gce")
    return needs_them and run.args.epochs * run.steps < SHORT_RUN


def measure_batchnorm(run: Run) -> None:
    """Replace BatchNorm's running statistics by those of the data under the present weights.

    They are moving averages, which after a few steps still lag far behind the weights. Training
    does not read them, so this changes only the evaluation.
    """
    x = random_part(run.train or run.dataset.train, 8 * run.args.batch_size).x
    batches = x.tensor_split(len(x) // run.args.batch_size)
    model = run.parts["model"]
    torch.optim.swa_utils.update_bn((floats(batch.to(run.device)) for batch in batches), model)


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
        text = f"the embeddings have collapsed onto {entry['rank']:.1f} directions"
        if "collapse" not in run.warned:
            warn_once(run, "collapse", f"{text}; {cure_for_collapse(run)}")
    run.sums, run.step, run.began = {}, 0, time.perf_counter()


def collapsed(run: Run, entry: dict[str, float]) -> bool:
    """Whether the mean takes over 80% of the embeddings, or they use too few directions."""
    # With a weak push, a tiny batch or two classes, very few directions can be the right answer.
    spreads = run.args.loss == "spectral" and run.args.mu >= 5 and run.args.batch_size >= 32
    fewest = 3 if spreads else 1 if len(run.dataset.classes) == 2 else 1.5
    return entry["r2"] > 0.8 or entry["rank"] < fewest


def cure_for_collapse(run: Run) -> str:
    if look.blank_images(run.dataset):
        return BLANK
    # At the loss's minimum, the mean's share of the embeddings can be as large as 1 / mu - tau.
    if run.args.loss == "spectral" and 1 / run.args.mu - run.args.tau > 0.5:
        return "with so weak a push, that can be the loss's minimum: raise --tau or --mu"
    return GENTLER


def check_finite(run: Run, finite: bool) -> None:
    if finite:
        return
    live("")
    kept = "; the last good checkpoint is kept" if run.log else ""
    precision = devices.precision(run.args.precision, run.device)
    if look.blank_images(run.dataset):
        advice = BLANK
    elif precision != "fp32":
        advice = f"{precision} may be the cause, so try --precision fp32. If that fails, {GENTLER}"
    else:
        advice = GENTLER
    raise Mistake(f"the loss or a weight is not finite in epoch {run.epoch + 1}{kept}; {advice}")


def warn_once(run: Run, topic: str, text: str) -> None:
    if topic not in run.warned:
        run.warned.add(topic)
        live("")
        warn(text)
