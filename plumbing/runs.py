"""Starting a run. Scripts also call record, end_epoch and finish through this module."""

import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from plumbing import devices, flags
from plumbing.dataset import Dataset, Split, checksum, floats
from plumbing.epochs import end_epoch, record  # noqa: F401
from plumbing.errors import Finished, Mistake, is_main, say
from plumbing.pictures import draw_views
from plumbing.results import finish, headline  # noqa: F401
from plumbing.resuming import AFRESH, check_unused, clear, code, resume
from plumbing.state import Run, save, write_log


def start(
    args: Namespace,
    dataset: Dataset,
    views: Sequence[Callable[[Tensor], Tensor]],
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    schedule: LRScheduler,
    scaler: torch.amp.GradScaler,
    leave: bool = True,
    train: Split | None = None,  # what the script trains on, if that is more than dataset.train
) -> Run:
    """Begin a run, or load the one in --out. `with` on the run frees the folder however it ends.

    If that run is finished, its result is printed. With leave, the script then ends. Without
    leave, the result is in run.result.
    """
    device = next(model.parameters()).device
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}
    lock = FileLock(Path(args.out, ".lock"), timeout=0)  # freed when the process ends
    views_per_step = 2 * len(views) * args.batch_size
    run = Run(args, dataset, checksum(dataset), device, parts, views_per_step, lock, code=code())
    run.train = train = train or dataset.train
    run.unlabelled = len(train) - len(dataset.train)
    overwrite = flags.ours(args, "overwrite")
    if flags.begun(args):
        try:
            resume(run)
        except Finished:
            if leave:
                raise
            return run
    elif (run.out / "result.json").exists() and not overwrite:
        raise Mistake(f"{run.out} has a result.json but no checkpoint; {AFRESH}")
    elif is_main():
        check_unused(run.out)

    with ExitStack() as unless_it_starts:
        unless_it_starts.enter_context(run)
        if is_main():
            run.out.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise Mistake(  # on a disk without flock, a killed job leaves its lock behind
                    f"another run is alive in {run.out}; wait, or change --out."
                    f" If that run was killed, delete {lock.lock_file}"
                ) from None
            except (OSError, NotImplementedError) as error:
                raise Mistake(f"cannot lock {run.out} ({error}); set --out elsewhere") from error
            if overwrite:
                clear(run.out)
            write_log(run)
            draw_views(run.out / "views.png", train.x.cpu(), views)
        say(headline(run))
        if run.epoch:
            say(f"continuing {run.out} after epoch {run.epoch}")
        if args.epochs == 0 and not flags.ours(args, "init"):
            # Give BatchNorm the data's statistics, so that the untrained network gets a fair test.
            rows = torch.randperm(len(train))[: run.steps * args.batch_size].view(run.steps, -1)
            torch.optim.swa_utils.update_bn((floats(train.x[i].to(device)) for i in rows), model)
        if args.epochs == 0:
            save(run)
        unless_it_starts.pop_all()

    if device.type == "cpu":
        devices.keep_freed_memory()
    if scaler.is_enabled():  # it skips the first steps, which sets off a false warning
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
    run.began = run.looked = time.perf_counter()
    return run


# Earlier releases had these names here. Programs may still import them from this file.
from plumbing.epochs import GENTLER, LONG_RUN, SAVE_EVERY  # noqa: E402, F401, I001
from plumbing.epochs import check_finite, collapsed, warn_once  # noqa: E402, F401
from plumbing.resuming import placeless  # noqa: E402, F401
