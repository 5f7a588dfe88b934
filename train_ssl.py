"""Self-supervised training with the zero-mean spectral loss (Tables 1, 4, 5, 8, 9, 12).

    python train_ssl.py                                     # the demo: minutes on a laptop
    torchrun train_ssl.py --dataset cifar10 --tau 0.5       # the paper's scale, for a GPU
    python train_ssl.py --dataset mine/ --recipe photos     # your photographs, on a laptop
    python train_ssl.py --dataset table.npz                 # a table; not in the paper

The network learns to give two random views of one sample the same embedding. It sees no label.

The paper's settings (B.2) are the defaults on CIFAR and the digits: PreAct-ResNet-18, batches of
512, and 200 epochs of SGD at a learning rate of 0.1, with cosine decay and a weight decay of 5e-4.
We add a warm-up, gradient clipping and a BatchNorm at the head's end, and do not mirror digits.
The demo takes a small network for 10 epochs. RECIPES in data.py holds all of these numbers.

The same command continues an interrupted run. After editing the code, add --overwrite to restart.
"""

import math
from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Optimizer

import augment
import data
import evaluate
import your_data
from model import ARCHS, Muon, build, cosine
from plumbing import devices, flags
from plumbing.dataset import batches
from plumbing.devices import gather
from plumbing.errors import is_main, launch
from plumbing.flags import NOT_NEGATIVE, POSITIVE
from plumbing.run import Run
from specl import diagnostics, infonce_loss, spectral_loss


def parse_args(argv: list[str] | None = None) -> Namespace:
    views = [*augment.VIEWS, "simsiam+dacl"]
    parser = flags.training(__doc__, ARCHS, views, data.RECIPE_CHOICES, data.IN_HELP)
    add = parser.add
    add("--tau", 0.5, "the paper's regulariser, there 0.1 to 1; 0 turns it off", type=NOT_NEGATIVE)
    add("--mu", 10.0, "the weight of the push, which spreads all pairs apart (B.2)", type=POSITIVE)
    add("--loss", "spectral", "the loss; InfoNCE uses --tau too", choices=["spectral", "infonce"])
    add("--temperature", 0.5, "InfoNCE divides cosines by this; our choice", type=POSITIVE)
    flags.add_eval_every(parser)
    args = parser.parse_args(argv)

    args.dataset = data.locate(args.dataset)
    recipe = data.recipe(args.dataset, choice=args.recipe)
    if args.views == "simsiam+dacl":
        recipe["alpha"] = 0.7  # not in the paper: DACL's best value (Verma et al., 2021)
    return your_data.settings("train_ssl", parser, args, recipe)


def criterion(z1: Tensor, z2: Tensor, args: Namespace) -> Tensor:
    """The loss of one batch. To try your own, add a branch here and a choice to --loss above.

    z1 and z2 are the embeddings of the two views. They are N x d, and not yet normalised.
    Under mixed precision they are in bf16 or fp16.
    """
    if args.loss == "spectral":
        return spectral_loss(z1, z2, tau=args.tau, mu=args.mu)  # Table 7
    if args.loss == "infonce":
        return infonce_loss(z1, z2, tau=args.tau, temperature=args.temperature)  # Eq. A.1
    raise NotImplementedError(f"criterion has no branch for --loss {args.loss}")


def main(argv: list[str] | None = None) -> dict[str, Any]:
    args = parse_args(argv)

    # ---- Processes. `torchrun --nproc-per-node 2` starts this script twice, once for each GPU.
    device = devices.choose(your_data.device_name(args))
    if devices.processes() > 1 and not dist.is_initialized():
        backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        dist.init_process_group(backend, timeout=devices.PATIENCE, device_id=gpu)

    # ---- Data and views (B.1, B.2)
    dataset = data.load(args.dataset, args)
    train = data.all_samples(dataset).to(device)  # without labels: the loss never sees one
    your_data.fit_settings(args, train, dataset.train)  # on your data, labels test the views
    views = augment.choose(args)  # one kind of view, or two with --views simsiam+dacl

    # ---- Network (B.2)
    torch.manual_seed(args.seed)
    model = build(vars(args), dataset.shape, len(dataset.classes))

    # ---- Speed and several GPUs; not in the paper
    model.to(device, memory_format=devices.layout(device))  # type: ignore[call-overload]
    network: Any = model  # the same model, wrapped if there are several processes
    if dist.is_initialized():
        if device.type == "cuda":  # let BatchNorm see the samples of all GPUs
            network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
        network = DistributedDataParallel(network)  # averages the processes' gradients
        # By default, the second view's pass overwrites BatchNorm's buffers, which breaks the first
        # view's gradient. PyTorch has renamed this option, so set both names.
        network.broadcast_buffers = network.forward_sync_buffers = False
    dtype = devices.DTYPES[devices.precision_for(model, args)]
    # In fp16, the scaler multiplies the loss so that small gradients do not round to 0.
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    # ---- Optimiser (B.2)
    optimizer: Optimizer
    if args.optimizer == "sgd":
        optimizer = SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=args.weight_decay)
    else:  # not in the paper: the optimiser of --recipe fast and --recipe photos
        optimizer = Muon(model.parameters(), args.lr, dtype)
    steps = args.epochs * (len(train) // args.batch_size)
    schedule = cosine(optimizer, steps, args.warmup)  # the warm-up is not in the paper

    # ---- THE METHOD (Eq. B.1 and Table 7)
    def embed(view: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            z = network(view)
        return gather(z)  # the loss compares all pairs, so collect every process's rows

    def loss_of(x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        loss = x.new_zeros(())
        for view in views:
            view1, view2 = view(x), view(x)  # a positive pair
            z1, z2 = embed(view1), embed(view2)
            loss = loss + criterion(z1, z2, args)
        return loss, diagnostics(z1, z2)  # r0, r2 and rank of the last pair, for the log

    if args.compile:  # "reduce-overhead" adds CUDA graphs, which suit one process on one GPU
        alone_on_gpu = device.type == "cuda" and not dist.is_initialized()
        loss_of = torch.compile(loss_of, mode="reduce-overhead" if alone_on_gpu else None)

    # ---- Training. Run loads the checkpoint in --out, or else the weights of --init.
    # If you add a module, such as a momentum encoder, put it into state, or a continued run resets
    # it. Copy the model's weights into it inside the `with`, and only if run.epoch is 0.
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}
    with Run(__file__, args, dataset, train, views, state) as run:
        for epoch in range(run.epoch, args.epochs):
            for x, _ in batches(train, args.batch_size, args.seed, epoch):
                optimizer.zero_grad()
                loss, terms = loss_of(x)
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                # Not in the paper: without a clip, the first steps can collapse the embeddings.
                norm = nn.utils.clip_grad_norm_(model.parameters(), args.clip or math.inf)
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
                run.record(loss, terms, norm)
            run.remeasure_batchnorm()  # only in a short run
            run.end_epoch(**evaluate.watch(model, dataset, run.seen, epoch, args.eval_every))

        # ---- Evaluation (B.3, B.6): fit classifiers on the frozen network, and test them
        if run.result or not is_main():  # it was finished before, or another process evaluates
            return run.result
        evaluate.draw_neighbours(model, train, run.out / "neighbours.png")  # not in the paper
        return run.finish(evaluate.accuracies(model, dataset, run.seen, args))


if __name__ == "__main__":
    launch(main)
