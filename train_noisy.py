"""Learning from noisy labels with L_ssl + 0.5 L_sup (Appendix B.5; Tables 3, 11).

    python train_noisy.py --noise 0.6                                   # the demo
    python train_noisy.py --noise 0.6 --loss ce                         # a baseline
    python train_noisy.py --dataset mine/ --recipe fast                 # your own noisy labels
    torchrun train_noisy.py --dataset cifar10 --noise 0.8 --tau 0.1     # for a GPU

--noise makes some training labels wrong. The network and the classifiers see only those labels.

The paper's settings (B.2) are the defaults on CIFAR and the digits: PreAct-ResNet-18, batches of
512, and 200 epochs of SGD at a learning rate of 0.1, with cosine decay and a weight decay of 5e-4.
We add a warm-up, gradient clipping and a BatchNorm at the head's end, and do not mirror digits.
The demo takes a small network for 10 epochs. RECIPES in data.py holds all of these numbers.

The same command continues an interrupted run. After editing the code, add --overwrite to restart.
"""

import math
import statistics
from argparse import Namespace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Optimizer

import augment
import data
import evaluate
import your_data
from model import ARCHS, Muon, build, cosine
from plumbing import devices, diagnosis, flags
from plumbing.dataset import batches
from plumbing.devices import gather
from plumbing.errors import Mistake, is_main, launch
from plumbing.flags import FRACTION, NOT_NEGATIVE, POSITIVE
from plumbing.run import Run
from specl import diagnostics, focal_loss, gce_loss, infonce_loss, spectral_loss


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = flags.training(__doc__, ARCHS, augment.VIEWS, data.RECIPE_CHOICES, data.IN_HELP)
    add = parser.add
    add("--tau", 0.5, "the paper's regulariser, there 0.1 to 1; 0 turns it off", type=NOT_NEGATIVE)
    add("--mu", 10.0, "the weight of the push, which spreads all pairs apart (B.2)", type=POSITIVE)
    add(
        "--noise",
        None,
        "the share of training labels that we make wrong (default: 0.4, but 0 on your own data)",
        type=FRACTION,
    )
    add(
        "--noise-type",
        "symmetric",
        "a wrong label is any other class (symmetric, as in the paper) or the next class (pair)",
        choices=["symmetric", "pair"],
    )
    add(
        "--loss",
        "spectral",
        "the spectral loss (Table 7), InfoNCE (Eq. A.1), or a baseline of Table 3: cross-entropy,"
        " the focal loss or generalised cross-entropy",
        choices=["spectral", "infonce", "ce", "focal", "gce"],
    )
    add("--temperature", 0.5, "InfoNCE divides cosines by this; our choice", type=POSITIVE)
    add("--ssl-weight", 1.0, "the weight of L_ssl, the loss without labels", type=NOT_NEGATIVE)
    add("--sup-weight", 0.5, "the weight of L_sup, the loss with labels", type=NOT_NEGATIVE)
    flags.add_eval_every(parser)
    args = parser.parse_args(argv)

    if args.ssl_weight == args.sup_weight == 0:
        raise Mistake("--ssl-weight and --sup-weight are both 0, which leaves nothing to learn")
    args.dataset = data.locate(args.dataset)
    recipe = data.recipe(args.dataset, choice=args.recipe)
    recipe["noise"] = 0.4 if args.dataset in data.NAMES else 0.0
    return your_data.settings("train_noisy", parser, args, recipe)


def criterion(z1: Tensor, z2: Tensor, labels: Tensor, args: Namespace) -> Tensor:
    """The loss of one batch. To try your own, add a branch here and a choice to --loss above.

    z1 and z2 are the embeddings of the two views. They are N x d, and not yet normalised.
    Under mixed precision they are in bf16 or fp16.
    If your loss takes class scores, as the baselines do, also add its name to model.BASELINES.
    """
    if args.loss in ("spectral", "infonce"):
        if args.loss == "spectral":
            contrast = partial(spectral_loss, tau=args.tau, mu=args.mu)
        else:
            contrast = partial(infonce_loss, tau=args.tau, temperature=args.temperature)
        l_ssl = contrast(z1, z2)  # only two views of one sample are a positive pair
        l_sup = contrast(z1, z2, labels)  # so are any two samples with the same noisy label
        return args.ssl_weight * l_ssl + args.sup_weight * l_sup  # B.5

    # Table 3's baselines. Their head is a classifier, so z1 and z2 are class scores.
    logits, targets = torch.cat([z1, z2]), labels.repeat(2)
    if args.loss == "ce":
        return F.cross_entropy(logits.float(), targets)
    if args.loss == "focal":
        return focal_loss(logits, targets)
    if args.loss == "gce":
        return gce_loss(logits, targets)
    raise NotImplementedError(f"criterion has no branch for --loss {args.loss}")


def main(argv: list[str] | None = None) -> dict[str, Any]:
    args = parse_args(argv)

    # ---- Processes. `torchrun --nproc-per-node 2` starts this script twice, once for each GPU.
    device = devices.choose(your_data.device_name(args))
    if devices.processes() > 1 and not dist.is_initialized():
        backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        dist.init_process_group(backend, timeout=devices.PATIENCE, device_id=gpu)

    # ---- Data, label noise and views (B.1, B.5, B.2)
    dataset = data.load(args.dataset, args)
    dataset, noise_rate = data.add_noise(dataset, args.noise, args.noise_type, args.seed)
    diagnosis.report_noise(dataset, args)
    train = data.labelled_samples(dataset).to(device)
    your_data.fit_settings(args, train, dataset.train)  # on your data, labels test the views
    (view,) = augment.choose(args)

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

    # ---- THE METHOD (B.5)
    def embed(view: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            z = network(view)
        return gather(z)  # the loss compares all pairs, so collect every process's rows

    def loss_of(x: Tensor, y: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        view1, view2 = view(x), view(x)  # a positive pair
        z1, z2 = embed(view1), embed(view2)
        terms = {} if model.classifies else diagnostics(z1, z2)
        return criterion(z1, z2, gather(y), args), terms

    if args.compile:  # "reduce-overhead" adds CUDA graphs, which suit one process on one GPU
        alone_on_gpu = device.type == "cuda" and not dist.is_initialized()
        loss_of = torch.compile(loss_of, mode="reduce-overhead" if alone_on_gpu else None)

    # ---- Training. Run loads the checkpoint in --out, or else the weights of --init.
    # If you add a module, such as a momentum encoder, put it into state, or a continued run resets
    # it. Copy the model's weights into it inside the `with`, and only if run.epoch is 0.
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}
    with Run(__file__, args, dataset, train, [view], state) as run:
        for epoch in range(run.epoch, args.epochs):
            for x, rows in batches(train, args.batch_size, args.seed, epoch):
                optimizer.zero_grad()
                loss, terms = loss_of(x, train.labels[rows])
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                # Not in the paper: without a clip, the first steps can collapse the embeddings.
                norm = nn.utils.clip_grad_norm_(model.parameters(), args.clip or math.inf)
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
                run.record(loss, terms, norm)
            run.remeasure_batchnorm()  # only in a short run

            watched = evaluate.watch(model, dataset, run.seen, epoch, args.eval_every)
            # Table 11 averages the accuracy of the last five epochs. Log four of them here. The
            # fifth is evaluated after the loop.
            if is_main() and args.epochs - 5 <= epoch < args.epochs - 1:
                scores = evaluate.accuracies(model, dataset, run.seen, args)
                if "linear" in scores:
                    watched["linear"] = scores["linear"]
            run.end_epoch(**watched)  # logs and saves

        # ---- Evaluation (B.5): fit classifiers on the noisy labels, and test them on clean ones
        if run.result or not is_main():  # it was finished before, or another process evaluates
            return run.result
        evaluate.draw_neighbours(model, train, run.out / "neighbours.png")  # not in the paper
        scores = evaluate.accuracies(model, dataset, run.seen, args)
        entries = [*run.log[run.same_code_since :], scores]  # never mix two versions of the code
        last5 = [entry["linear"] for entry in entries if "linear" in entry]
        if last5 and len(last5) >= min(args.epochs, 5):
            scores |= {"last5_mean": statistics.mean(last5), "last5_std": statistics.pstdev(last5)}
        return run.finish(scores | {"noise_rate": noise_rate})


if __name__ == "__main__":
    launch(main)
