"""Time whole training steps, ours beside the usual ways, on whatever device is here.

    pip install "lightly>=1.6.0" kornia     # optional: each adds its rows
    python experiments/benchmark.py

Each row has a process of its own. After a warm-up the rows take turns, an epoch of random images
at a time, so that a machine whose speed drifts treats them alike.
"""

import contextlib
import importlib.util
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torch.utils.flop_counter import FlopCounterMode
from torchvision import transforms

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import augment  # noqa: E402
import data  # noqa: E402
import train_ssl  # noqa: E402
from model import Encoder, build  # noqa: E402
from plumbing import devices, flags, run  # noqa: E402
from plumbing.dataset import batches  # noqa: E402
from plumbing.errors import Mistake, launch  # noqa: E402
from specl import spectral_loss  # noqa: E402

# (batch size, steps in a turn). A GPU takes the paper's batch, and an epoch of CIFAR-10.
ON_CPU = {"preact18": (32, 1), "small": (256, 2), "fast": (256, 4), "views": (256, 8)}
ON_GPU = {"preact18": (512, 97), "small": (256, 195), "fast": (256, 195), "views": (512, 97)}
ROWS = {
    "preact18": ["ours", "ours --compile", "plain", "lightly", "limit"],
    "small": ["ours", "ours --compile", "plain", "lightly", "limit"],
    "fast": ["ours", "ours --compile", "limit"],  # --recipe fast: pooled, on its small views
    "views": ["ours", "torchvision", "kornia"],
}


def clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


@contextlib.contextmanager
def turn(job: Namespace, views: float) -> Iterator[None]:
    """Wait until called, and then report the block's views a second and the peak memory."""
    job.pipe.send("ready")
    job.pipe.recv()
    start = clock(job.device)
    yield
    rate = views / (clock(job.device) - start)
    if job.device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    else:
        import resource  # which Windows lacks

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
    job.pipe.send((rate, peak / 2**30))


def ours(job: Namespace) -> None:
    """train_ssl.py itself, held at the start of each epoch."""

    def in_turns(*args: Any) -> Iterator[tuple[Tensor, Tensor]]:
        with turn(job, 2 * len(job.images)):
            yield from batches(*args)

    np.savez(job.folder / "images.npz", x_train=job.images)
    sys.argv = ["train_ssl.py", "--dataset", str(job.folder / "images.npz")]
    sys.argv += ["--recipe" if job.task == "fast" else "--arch", job.task]
    sys.argv += ["--batch-size", str(job.batch), "--epochs", "1000", "--device", job.device.type]
    sys.argv += ["--out", str(job.folder / "run"), *job.row.split()[1:]]
    run.LONG_RUN = math.inf  # waiting for its turn would pass for a slow step
    train_ssl.batches = in_turns  # type: ignore[assignment]
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        train_ssl.main()


class TwoViews(Dataset):
    def __init__(self, images: np.ndarray, row: str) -> None:
        self.images, self.row = images, row
        if row == "lightly":
            from lightly.transforms import SimSiamTransform

            self.transform = SimSiamTransform(input_size=32)  # it returns both views
        else:
            self.transform = transforms.Compose(
                [
                    transforms.RandomResizedCrop(32, scale=(0.2, 1)),
                    transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
                    transforms.RandomGrayscale(0.2),
                    transforms.RandomHorizontalFlip(),
                    transforms.ToTensor(),
                    transforms.RandomApply([transforms.GaussianBlur(3, (0.1, 2))], p=0.5),
                    transforms.Normalize(0.5, 0.25),
                ]
            )

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        image = Image.fromarray(self.images[index])
        if self.row == "lightly":
            return self.transform(image)
        return self.transform(image), self.transform(image)


def usual_step(job: Namespace) -> Callable[[Tensor, Tensor], None]:
    """The same network, eager, in float32 and the default memory format."""
    model = Encoder(job.task, output_bn=job.task in data.WITH_OUTPUT_BN).to(job.device)
    model.backbone[0] = torch.nn.Identity()  # the transforms normalise
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
    criterion: Callable[[Tensor, Tensor], Tensor] = spectral_loss
    if job.row == "lightly":
        from lightly.loss import NTXentLoss

        criterion = NTXentLoss()

    def step(view1: Tensor, view2: Tensor) -> None:
        optimizer.zero_grad()
        criterion(model(view1), model(view2)).backward()
        optimizer.step()

    return step


def usual(job: Namespace) -> None:
    """Per-image transforms in a DataLoader, with whichever number of workers is fastest."""
    step = (lambda *views: None) if job.task == "views" else usual_step(job)

    def epoch(loader: Iterable[list[Tensor]]) -> float:
        start = clock(job.device)
        for views in loader:
            step(*(view.to(job.device, non_blocking=True) for view in views))
        return clock(job.device) - start

    def loader(workers: int) -> DataLoader:
        return DataLoader(
            TwoViews(job.images, job.row),
            job.batch,
            shuffle=True,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=job.device.type == "cuda",
        )

    def trial(workers: int) -> float:
        candidate = loader(workers)
        next(iter(candidate))  # starting the workers is not part of it
        return epoch(candidate)

    cores = devices.cores()
    choices = {cores // 2, cores} | ({0} if job.device.type == "cpu" else set())
    epoch([next(iter(loader(0)))])  # nor is the first step
    best = loader(min(choices, key=trial))
    while True:
        with turn(job, 2 * len(job.images)):
            epoch(best)


def batched_views(job: Namespace) -> None:
    """Augmentation alone, on the device: ours or kornia's."""
    view: Callable[[Tensor], Tensor] = augment.simsiam
    if job.row == "kornia":
        import kornia.augmentation as K

        view = torch.nn.Sequential(
            K.RandomResizedCrop((32, 32), scale=(0.2, 1), cropping_mode="resample"),
            K.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8),
            K.RandomGrayscale(p=0.2),
            K.RandomGaussianBlur((3, 3), (0.1, 2), p=0.5),
            K.RandomHorizontalFlip(),
        )
    devices.keep_freed_memory()
    images = torch.from_numpy(job.images).permute(0, 3, 1, 2).contiguous().to(job.device)
    while True:
        with turn(job, 2 * len(images)):
            for x in images.split(job.batch):
                x = x / 255
                view(x), view(x)


def limit(job: Namespace) -> None:
    """The views a second if a view's counted operations ran as one large matrix product does."""
    args = train_ssl.parse_args(["--recipe" if job.task == "fast" else "--arch", job.task])
    view = augment.simsiam(
        torch.rand(2, 3, args.image_size, args.image_size), scale=args.view_scale
    )
    with FlopCounterMode(display=False) as counter:
        build(vars(args), view.shape[1:], classes=0)(view).sum().backward()
    side, repeats = (2048, 4) if job.device.type == "cpu" else (8192, 50)
    dtype = devices.DTYPES[devices.precision("auto", job.device)]
    a, b, product = torch.randn(3, side, side, device=job.device).to(dtype)
    while True:
        with turn(job, repeats * 2 * side**3 / (counter.get_total_flops() / 2)):
            for _ in range(repeats):
                torch.mm(a, b, out=product)


def work(job: Namespace) -> None:
    job.pipe.recv()  # the rows import at the same time, but set themselves up one by one
    multiprocessing.set_start_method(job.start_method, force=True)  # for the DataLoader
    job.device = devices.choose(job.device)
    job.images = np.random.default_rng(0).integers(0, 256, (job.size, 32, 32, 3), dtype=np.uint8)
    with contextlib.suppress(EOFError):  # the last turn is over
        if job.row == "limit":
            limit(job)
        elif job.row in ("plain", "lightly", "torchvision"):
            usual(job)
        elif job.task == "views":
            batched_views(job)
        else:
            ours(job)


def take_turn(row: str, pipe: Connection) -> tuple[float, float]:
    pipe.send("go")
    measured = receive(row, pipe)
    receive(row, pipe)  # it is idle again
    return measured


def receive(row: str, pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        raise Mistake(f"the row {row!r} failed, as shown above; try --skip {row!r}") from None


def measure(task: str, rows: list[str], args: Namespace, folder: Path) -> dict[str, list[Any]]:
    batch, steps = (ON_CPU if args.device == "cpu" else ON_GPU)[task]
    batch = args.batch_size or batch
    print(f"\n{task}: batch {batch}, {args.turns} turns of {steps} steps", flush=True)
    pipes, workers = {}, []
    try:
        for i, row in enumerate(rows):
            pipes[row], theirs = multiprocessing.Pipe()
            job = Namespace(task=task, row=row, batch=batch, size=batch * steps, pipe=theirs)
            job.device, job.start_method = args.device, multiprocessing.get_start_method()
            job.folder = folder / f"{task}{i}"
            job.folder.mkdir()
            workers.append(multiprocessing.get_context("spawn").Process(target=work, args=[job]))
            workers[-1].start()
            theirs.close()
        for row, pipe in pipes.items():
            pipe.send("set up")
            receive(row, pipe)
            for _ in range(2 if args.device == "cpu" else 1):  # the warm-up
                take_turn(row, pipe)
        rounds = [[take_turn(row, pipes[row]) for row in rows] for _ in range(args.turns)]
    finally:
        for pipe in pipes.values():
            pipe.close()
        for worker in workers:
            worker.join()
    return {row: [turns[i] for turns in rounds] for i, row in enumerate(rows)}


def report(measured: dict[str, list[tuple[float, float]]]) -> str:
    lines = ["| Row | Views/s: median (least to most) | Ours ÷ row | Peak GiB |", "|---" * 4 + "|"]
    for row, turns in measured.items():
        rates = [rate for rate, _ in turns]
        median, peak = statistics.median(rates), "" if row == "limit" else f"{turns[-1][1]:.2f}"
        ratios = [ours / rate for (ours, _), rate in zip(measured["ours"], rates, strict=True)]
        spread = f"{median:,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
        lines.append(f"| {row} | {spread} | {statistics.median(ratios):.2f} | {peak} |")
    return "\n".join(lines)


def main() -> None:
    parser = flags.Parser(__doc__)
    add, peers = parser.add, {row for rows in ROWS.values() for row in rows} - {"ours"}
    add("--tasks", list(ROWS), "networks, or views alone", nargs="+", choices=list(ROWS))
    add("--skip", [], "rows to leave out", nargs="+", choices=sorted(peers))
    add("--turns", 5, "timed turns for each row", type=flags.between(int, 1))
    add("--batch-size", None, "samples a step (default: by task)", type=flags.between(int, 2))
    add("--device", "auto", "auto takes the first that is present", choices=flags.DEVICES)
    args = parser.parse_args()
    device = devices.choose(args.device)
    args.device = device.type
    print(f"{devices.hardware(device)}, {devices.precision('auto', device)}", end=", ")
    print(f"torch {torch.__version__}")
    for peer in "lightly", "kornia":
        if importlib.util.find_spec(peer) is None:
            print(f"{peer} is left out; `pip install {peer}` adds it")
            args.skip.append(peer)
    with tempfile.TemporaryDirectory() as folder:
        for task in dict.fromkeys(args.tasks):
            rows = [row for row in ROWS[task] if row not in args.skip]
            print(report(measure(task, rows, args, Path(folder))), flush=True)


if __name__ == "__main__":
    launch(main)
