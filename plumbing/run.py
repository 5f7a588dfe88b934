"""A run under way: its folder, its log, its checkpoint and its result."""

import copy
import json
import math
import platform
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torchvision
from filelock import FileLock, Timeout
from torch import Tensor, nn

from plumbing import (
    VERSION,
    batchnorm,
    checkpoints,
    devices,
    diagnosis,
    display,
    edits,
    flags,
    resuming,
    scoring,
    weights,
)
from plumbing.dataset import Dataset, Split, checksum, random_part
from plumbing.display import duration, live
from plumbing.errors import Mistake, is_main, one_line, say, warn
from plumbing.files import atomic
from plumbing.scoring import Seen

SAVE_EVERY = 60  # seconds between two checkpoints, at least
LONG_RUN = 3600.0  # seconds; a run that will take longer says so
SHORT_RUN = 100  # steps; a run with fewer gets its BatchNorm statistics measured anew


class Run:
    """`with Run(...) as run` begins a run, or loads the one in --out, and locks that folder.

    script is the script's file. train holds the samples that it trains on. state holds the model,
    optimizer, schedule and scaler. If the run was finished before, run.result has its result.
    """

    def __init__(
        self,
        script: str,
        args: Namespace,
        dataset: Dataset,
        train: Split,
        views: Sequence[Callable[[Tensor], Tensor]],
        state: dict[str, Any],
    ) -> None:
        self.args = copy.copy(args)  # the loop may change its own, as in a schedule for tau
        self.flags = flags.stored(args)
        self.dataset, self.train, self.views = dataset, train, views
        self.state, self.model, self.out = state, state["model"], Path(args.out)
        self.device = train.x.device
        self.precision = devices.precision_for(self.model, args)
        self.checksum = checksum(dataset)
        self.code = edits.record(Path(script), known=args._sources)
        self.lock = FileLock(self.out / ".lock", timeout=0)  # freed when the process ends
        self.log: list[dict[str, float]] = []  # an entry for each finished epoch
        self.same_code_since = 0  # the first entry of the log that today's code has evaluated
        self.result: dict[str, Any] = {}
        self.earlier: dict[str, Any] = {}  # another release's result, if we evaluate again
        self.seen = Seen()  # the samples whose labels the network was trained on
        self.unrecorded: int | None = None  # see checkpoints.seen_by
        self.old_split: int | None = None  # likewise
        self.pretrained = False  # whether the backbone is from another program
        self.init_digest: str | None = None  # of the weights of --init

        self.steps = len(train) // args.batch_size  # in an epoch
        self.step = 0  # of this epoch
        self.sums: dict[str, Tensor] = {}  # over this epoch's steps
        self.norms = torch.zeros((), device=self.device)  # the sum of all gradients' norms
        self.saved = -math.inf  # when the checkpoint was last written
        self.saved_epoch: int | None = None  # the number of epochs in that checkpoint
        self.warned: set[str] = set()

        self.convolves = any(isinstance(layer, nn.Conv2d) for layer in self.model.modules())
        if self.convolves and len(dataset.shape) == 1:
            raise Mistake(f"--arch {args.arch} needs images, and this is a table: use --arch mlp")
        resuming.check_all_is_saved(state)
        if flags.begun(args):
            self.resume(Path(script))
        elif args.init:
            saved = weights.initialise(self.model, args.init, args.arch, dataset.classes)
            self.take_over(saved)
            self.init_digest = weights.digest(saved["model"])
        if train.y is not None and args.epochs > 0:
            self.seen = self.seen._replace(hashes=scoring.record(dataset.train, self.seen.hashes))

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return len(self.log)

    def __enter__(self) -> Self:
        try:
            if not self.result:
                self.begin()
        except BaseException:
            self.lock.release()
            raise
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.lock.release()  # in a notebook, the process outlives the run
        if isinstance(error, KeyboardInterrupt) and self.saved_epoch is not None:
            less = " without --overwrite" if self.args.overwrite else ""
            error.add_note(
                f"the same command{less} continues the run after epoch {self.saved_epoch}"
            )

    # ---- Before the first step

    def take_over(self, saved: dict[str, Any]) -> None:
        """Keep what a checkpoint knows about the past of its weights."""
        self.seen = checkpoints.seen_by(saved, self.dataset)
        self.unrecorded, self.old_split = saved["unrecorded"], saved["old_split"]
        self.pretrained = saved["pretrained"]
        if self.pretrained:  # its statistics are from far more data, and its weights rely on them
            batchnorm.freeze(self.model.backbone)

    def resume(self, script: Path) -> None:
        saved = checkpoints.read(self.out)
        resuming.check_same_run(script, self.args, self.checksum, saved)
        resuming.check_same_code(script, self.args, saved)
        is_same_release = saved["code"]["specl"] == VERSION
        is_same_code = is_same_release and not edits.edited(saved["code"], self.code)
        if not is_same_release:
            warn(f"{self.out} was begun with another version of specl; --overwrite trains again")
        self.log, self.init_digest = saved["log"], saved["init_digest"]
        self.saved_epoch = self.epoch
        self.same_code_since = saved["same_code_since"] if is_same_code else self.epoch
        self.take_over(saved)

        if self.epoch == self.args.epochs and (self.out / "result.json").exists():
            result = resuming.read_result(self.out)
            is_old = result["code"]["specl"] != VERSION
            if is_old and "pairs" in result:  # --predict must give an adaptation run's figures
                self.earlier = {"earlier": result}
            elif is_old:
                resuming.check_old_result(self.out, result, self.dataset, self.seen)
            # A source-only run does not train on its targets, so those may have changed.
            is_same_data = result["data_checksum"] in (None, self.dataset.as_loaded)
            if not is_same_data and result["args"].get("domains") != self.flags.get("domains"):
                remedy = "give them to probe.py as --domains, or use another --out"
                raise Mistake(f"{self.out} has a result for other domains than these; {remedy}")
            is_outdated = self.earlier or edits.edited(result["code"], self.code)
            if is_same_data and not is_outdated:  # or else evaluate again
                self.result = result
                display.report(result, self.pretrained)
                say(f"this run was already finished; its files are in {self.out}")
                return
        resuming.load(self.state, saved)

    def begin(self) -> None:
        args, x = self.args, self.train.x
        if is_main():
            self.take_folder()
            with atomic(self.out / "log.jsonl") as file:  # drops the epochs after the last save
                file.writelines(json.dumps(entry).encode() + b"\n" for entry in self.log)
            display.draw_views(self.out / "views.png", x, self.views)
        say(self.headline())
        if self.epoch:
            say(f"continuing {self.out} after epoch {self.epoch}")
        if is_main() and self.epoch < args.epochs:
            self.warn_if_no_accuracy()

        if args.epochs == 0:
            # Give BatchNorm the data's statistics, so that the untrained network gets a fair test.
            rows = torch.randperm(len(x))[: self.steps * args.batch_size].view(self.steps, -1)
            batchnorm.measure_if_new(self.model, (x[batch.to(self.device)] for batch in rows))
            self.save()

        if self.device.type == "cpu":
            devices.keep_freed_memory()
        if self.precision == "fp16":  # the scaler skips the first steps, which sets off a warning
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        self.began = self.looked = time.perf_counter()  # this epoch's start; our last look at it
        self.step_looked = 0

    def warn_if_no_accuracy(self) -> None:
        """Say so before the training's time is spent. Adaptation scores each pair later."""
        is_adaptation = len(flags.data_names(self.args)) > 1
        if is_adaptation or not self.dataset.testable:
            return
        if problem := scoring.scored(self.dataset.test, self.dataset, self.seen).problem:
            warn(f"there will be no accuracy: {problem}")

    def take_folder(self) -> None:
        resuming.check_unused(self.out, self.args.overwrite)
        self.out.mkdir(parents=True, exist_ok=True)
        try:
            self.lock.acquire()
        except Timeout:
            raise Mistake(  # on a disk without flock, a killed job leaves its lock behind
                f"another run is alive in {self.out}; wait, or change --out."
                f" If that run was killed, delete {self.lock.lock_file}"
            ) from None
        except (OSError, NotImplementedError) as error:
            raise Mistake(f"cannot lock {self.out} ({error}); set --out elsewhere") from error
        if self.args.overwrite:
            resuming.clear(self.out)

    def headline(self) -> str:
        args, shape, processes = self.args, self.dataset.shape, devices.processes()
        names = [Path(name).name for name in flags.data_names(args)]
        if len(names) > 1 and self.model.classifies:  # this baseline trains on one domain
            names = [f"{args.source} alone"]
        kind = f"{shape[-1]} px" if len(shape) > 1 else f"{shape[0]} columns"
        size = sum(parameter.numel() for parameter in self.model.parameters())
        where = self.device.type + (f" x {processes}" if processes > 1 else "")
        return one_line(
            f"{' + '.join(dict.fromkeys(names))}: {len(self.train):,} train,"
            f" {len(self.dataset.test):,} test, {kind}"
            f" | {args.arch}, {size / 1e6:.1f}M parameters | {where}, {self.precision}"
        )

    # ---- After each step and each epoch

    def record(self, loss: Tensor, terms: dict[str, Tensor], gradient_norm: Tensor) -> None:
        """Add a step to the epoch's sums. Reading them stalls a GPU, so we do it once a second."""
        for key, value in {"loss": loss.detach(), **terms}.items():
            self.sums[key] = self.sums.get(key, 0) + value  # a copy, as CUDA graphs reuse outputs
        if self.precision != "fp16":  # there the scaler expects overflows, and skips those steps
            self.norms += gradient_norm
        self.step += 1
        if self.step == self.steps or time.perf_counter() > self.looked + 1:
            self.show_progress()

    def show_progress(self) -> None:
        mean = self.sums["loss"].item() / self.step
        self.check_finite(math.isfinite(mean + self.norms.item()))
        now, args = time.perf_counter(), self.args
        pace = (now - self.looked) / (self.step - self.step_looked)  # seconds a step
        left = pace * ((args.epochs - self.epoch) * self.steps - self.step)
        has_warmed_up = self.step_looked >= 2 or self.saved > 0  # the first steps may compile
        if left > LONG_RUN and has_warmed_up:
            has_quicker = args.recipe == "paper" and self.convolves and not args.init
            advice = "--recipe photos or --recipe fast" if has_quicker else "--limit"
            advice = "" if self.device.type == "cuda" else f"; on a laptop, try {advice}"
            self.warn_once("slow", f"this will take {duration(left)}{advice}")
        place = f"epoch {self.epoch + 1}/{args.epochs}  step {self.step}/{self.steps}"
        live(f"{place}  loss {mean:.3f}  {duration(left)} left")
        self.looked, self.step_looked = now, self.step

    def remeasure_batchnorm(self) -> None:
        """After an epoch, measure BatchNorm's statistics on the data, if they lag."""
        if self.statistics_lag():
            x = random_part(self.train, 8 * self.args.batch_size).x
            batchnorm.measure(self.model, x.tensor_split(len(x) // self.args.batch_size))

    def statistics_lag(self) -> bool:
        """Whether BatchNorm's running statistics must be measured anew after each epoch.

        They are moving averages, which in a short run lag far behind the weights. Training does
        not read them, so this changes only the evaluation. On small tables, measured statistics
        make a deep mlp's features worse. So an mlp gets them only if it ends in a classifier,
        which cannot adapt to wrong statistics as the probes do.
        """
        is_short = self.args.epochs * self.steps < SHORT_RUN
        return is_short and (self.convolves or self.model.classifies)

    def end_epoch(self, **accuracies: float) -> None:
        """Log the epoch, and write the checkpoint if one is due."""
        finite = [weight.isfinite().all() for weight in self.model.state_dict().values()]
        self.check_finite(bool(torch.stack(finite).all()))
        epochs, views = self.args.epochs, 2 * len(self.views) * self.args.batch_size * self.step
        entry = {
            "epoch": self.epoch + 1,
            **{key: total.item() / self.step for key, total in self.sums.items()},
            "lr": self.state["schedule"].get_last_lr()[0],
            "seconds": time.perf_counter() - self.began,
            "views_per_s": views / (self.looked - self.began),
            **accuracies,
        }
        self.log.append(entry)
        if self.epoch == epochs or time.perf_counter() > self.saved + SAVE_EVERY:
            self.save()
        if is_main():
            with open(self.out / "log.jsonl", "a") as file:
                print(json.dumps(entry), file=file)

        live("")
        say(display.epoch_line(entry, epochs, entry["seconds"] * (epochs - self.epoch)))
        if "rank" in entry and "collapse" not in self.warned:
            self.warn_once("collapse", diagnosis.collapse(entry, self.args, self.dataset))
        self.sums, self.step, self.step_looked = {}, 0, 0
        self.began = self.looked = time.perf_counter()

    def check_finite(self, finite: bool) -> None:
        if not finite:
            live("")
            problem = f"the loss, a gradient or a weight is not finite in epoch {self.epoch + 1}"
            kept = "; the last good checkpoint is kept" if self.log else ""
            cure = diagnosis.cure_for_nan(self.dataset, self.precision)
            raise Mistake(f"{problem}{kept}; {cure}")

    def warn_once(self, topic: str, text: str) -> None:
        if text and topic not in self.warned:
            self.warned.add(topic)
            live("")
            warn(text)

    # ---- The checkpoint and the result

    def save(self) -> None:
        if is_main():
            content = {name: part.state_dict() for name, part in self.state.items()}
            for key in "shape", "classes", "ranges", "white":
                content[key] = getattr(self.dataset, key)
            for key in "log", "checksum", "code", "same_code_since", "pretrained":
                content[key] = getattr(self, key)
            content["unrecorded"], content["old_split"] = self.unrecorded, self.old_split
            content["seen"], content["inherited"] = self.seen.hashes, self.args._inherited
            content["fingerprint"] = self.model.fingerprint(self.dataset.shape)
            content["args"], content["init_digest"] = self.flags, self.init_digest
            checkpoints.write(self.out / "checkpoint.pt", content)
        self.saved, self.saved_epoch = time.perf_counter(), self.epoch

    def finish(self, scores: dict[str, Any]) -> dict[str, Any]:
        """Write result.json, print it and return it."""
        last = self.log[-1] if self.log else {}
        evaluating = time.perf_counter() - self.began
        self.result = {
            "format": checkpoints.FORMAT,
            "args": self.flags,
            "chosen": self.args._chosen,
            "code": self.code,
            "data_checksum": self.dataset.as_loaded,
            "init_digest": self.init_digest,
            "versions": {
                "specl": VERSION,
                "python": platform.python_version(),
                **{module.__name__: str(module.__version__) for module in (torch, torchvision, np)},
            },
            "hardware": {
                "device": devices.hardware(self.device),
                "processes": devices.processes(),
                "precision": self.precision,
            },
            "train_size": len(self.train),
            "test_size": len(self.dataset.test),
            "classes": self.dataset.classes,
            "skipped": self.dataset.skipped,
            "seconds": sum(entry["seconds"] for entry in self.log) + evaluating,
            **{key: last[key] for key in ("r2", "rank") if key in last},
            **scores,
            **self.earlier,
        }
        with atomic(self.out / "result.json") as file:
            file.write(json.dumps(self.result, indent=1).encode() + b"\n")
        display.report(self.result, self.pretrained)
        say(f"checkpoint.pt, log.jsonl, result.json and the pictures are in {self.out}")
        return self.result
