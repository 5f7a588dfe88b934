"""Evaluate frozen features: a linear probe, kNN, class means, and transfer between domains.

    python probe.py --checkpoint runs/ssl-demo
    python probe.py --checkpoint runs/ssl-demo --dataset photos/ --export photos.npz

Test labels choose nothing: no classifier here is given them.
"""

import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
from model import Encoder, sgd
from plumbing import checkpoints, devices, export, flags
from plumbing.dataset import Dataset, Split, checksum, floats, union
from plumbing.errors import Mistake, is_main, launch, say, warn
from plumbing.progress import summary

BASELINES = ("ce", "focal", "gce")  # with these losses, the model's head is the classifier
ETA = 0.01  # the eta of Eq. 3.4


@torch.no_grad()
def embed(model: Encoder, split: Split) -> Tensor:
    """The backbone's features, in eval mode and float32."""
    device, training = next(model.parameters()).device, model.training
    model.eval()
    features = torch.cat([model.backbone(floats(x.to(device))) for x in split.x.split(256)])
    model.train(training)
    if not features.isfinite().all():
        raise Mistake("some features are not finite: is --dataset on the scale of the training?")
    return features


@torch.no_grad()
def project(model: Encoder, features: Tensor) -> Tensor:
    """The head's output, in eval mode."""
    training = model.training
    z = torch.cat([model.eval().head(f) for f in features.split(4096)])
    model.train(training)
    return z


def accuracy(scores: Tensor, labels: Tensor, top: int = 1) -> float:
    """The percentage of rows in which the label has one of the top scores."""
    hits = (scores.topk(top).indices.cpu() == labels[:, None]).sum().item()
    return round(100 * hits / len(labels), 2)


# Each classifier is fitted to (f, y), with r classes, and returns class scores for f_test.


def linear(f: Tensor, y: Tensor, f_test: Tensor, r: int) -> Tensor:
    """Softmax regression on standardised features, with no learning rate to tune.

    The L2 weight is the one that best predicts a held-out fifth of the training labels.
    """
    mean, std = f.mean(dim=0), f.std(dim=0, correction=0)
    std = torch.where(std > 1e-6 * f.abs().max(), std, torch.inf)  # a constant feature becomes 0
    f, f_test = (F.pad((x - mean) / std, (0, 1), value=1) for x in (f, f_test))  # 1: the bias

    def fit(f: Tensor, y: Tensor, l2: float, start: Tensor) -> Tensor:
        w = start.cpu().clone().requires_grad_()  # L-BFGS's many tiny steps would stall a GPU
        optimizer = torch.optim.LBFGS([w], max_iter=100, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            optimizer.zero_grad()
            loss = F.cross_entropy(f @ w.to(f.device), y).cpu() + l2 * w.square().sum()
            loss.backward()
            return loss

        optimizer.step(objective)
        return w.detach().to(f.device)

    order = torch.randperm(len(f), generator=torch.Generator().manual_seed(0))
    held, kept = order.to(f.device).tensor_split([max(len(f) // 5, 1)])
    w, trials = f.new_zeros(f.shape[1], r), []
    for l2 in 1e-1, 1e-2, 1e-3, 1e-4, 1e-5:  # each fit starts from the one before
        w = fit(f[kept], y[kept], l2, w)
        trials.append((F.cross_entropy(f[held] @ w, y[held]).item(), l2, w))
    _, l2, w = min(trials, key=lambda trial: trial[0])
    return f_test @ fit(f, y, l2, w)


def knn(f: Tensor, y: Tensor, f_test: Tensor, r: int) -> Tensor:
    """The 200 nearest training samples vote, each with weight exp(cosine / 0.1)."""
    f, votes = F.normalize(f, dim=1), []
    for queries in F.normalize(f_test, dim=1).split(256):
        cosine, nearest = (queries @ f.T).topk(min(200, len(f)))
        votes.append(f.new_zeros(len(queries), r).scatter_add(1, y[nearest], (cosine / 0.1).exp()))
    return torch.cat(votes)


def class_means(z: Tensor, y: Tensor, r: int) -> Tensor:
    """The h_c of B.6, r x d: each class's mean unit vector."""
    sums = z.new_zeros(r, z.shape[1]).index_add(0, y, F.normalize(z, dim=1))
    return sums / y.bincount(minlength=r).clamp(min=1)[:, None]


def ridge(f: Tensor, y: Tensor, f_test: Tensor, r: int, eta: float = ETA) -> Tensor:
    """The head of Eq. 3.4, in closed form, on the features as they are."""
    f, f_test = f.cpu().double(), f_test.cpu().double()
    targets = F.one_hot(y.cpu(), r).double() - 1 / r
    penalty = eta * len(f) * torch.eye(f.shape[1], dtype=f.dtype)  # eta stands inside the sum
    return f_test @ torch.linalg.solve(f.T @ f + penalty, f.T @ targets)


def scheduled(f: Tensor, y: Tensor, f_test: Tensor, r: int, large: bool = False) -> Tensor:
    """A softmax head trained by SGD on B.4's schedule: that for DomainNet, or that for digits."""
    epochs, batch_size, lr = (100, 2048, 0.1) if large else (10, 512, 0.005)
    torch.manual_seed(0)
    head = nn.Linear(f.shape[1], r).to(f.device)
    steps = epochs * math.ceil(len(f) / batch_size)
    optimizer, schedule = sgd(head, steps, lr=lr, weight_decay=1e-5)
    for _ in range(epochs):
        for rows in torch.randperm(len(f)).to(f.device).split(batch_size):
            optimizer.zero_grad()
            F.cross_entropy(head(f[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
    return head(f_test).detach()


def evaluate(model: Encoder, dataset: Dataset, own_head: bool = False) -> dict[str, Any]:
    """Test accuracies in percent. With own_head, `linear` is that of the model's classifier."""
    if not dataset.testable:
        return {}
    return score(model, dataset, embed(model, dataset.train), embed(model, dataset.test), own_head)


def score(
    model: Encoder, dataset: Dataset, f: Tensor, f_test: Tensor, own_head: bool = False
) -> dict[str, Any]:
    """The same, from the backbone's features of both splits."""
    y, y_test, r = dataset.train.labels.to(f.device), dataset.test.labels, len(dataset.classes)
    z_test = project(model, f_test)
    logits = z_test if own_head else linear(f, y, f_test, r)
    means = class_means(project(model, f), y, r)
    closeness = (z_test @ means.T).masked_fill(y.bincount(minlength=r) == 0, -torch.inf)

    scores: dict[str, Any] = {
        "linear": accuracy(logits, y_test),
        "knn": accuracy(knn(f, y, f_test, r), y_test),
        "class_mean": accuracy(closeness, y_test),  # Table 12
    }
    if r >= 100:
        scores["linear_top5"] = accuracy(logits, y_test, top=5)
    if r <= 100:  # to set beside Theorem 3.3
        cosines = F.normalize(means, dim=1) @ F.normalize(means, dim=1).T
        scores["class_cosines"] = cosines.cpu().double().round(decimals=3).tolist()
    return scores


def transfer_pairs(domains: dict[str, Dataset], source: str | None) -> dict[str, list[str]]:
    """The targets of each source. A domain without labels joins the pre-training only."""
    pairs = {
        name: [other for other in domains if other != name and domains[other].testable]
        for name in domains
        if domains[name].classes and source in (None, name)
    }
    if not any(pairs.values()):
        raise Mistake(
            "--domains needs a source with training labels, and a target with test labels"
        )
    return {name: targets for name, targets in pairs.items() if targets}


def transfer(model: Encoder, domains: dict[str, Dataset], args: Namespace) -> dict[str, Any]:
    """B.4: fit a head on each source alone, and test it on each other domain."""
    tests = {name: embed(model, d.test) for name, d in domains.items() if d.testable}
    pairs = {}
    for source, targets in transfer_pairs(domains, args.source).items():
        f_test = torch.cat([tests[target] for target in targets])
        if args.loss in BASELINES:
            scores = project(model, f_test)
        else:
            f, r = embed(model, domains[source].train), len(domains[source].classes)
            y = domains[source].train.labels.to(f.device)
            if args.head == "ridge":
                scores = ridge(f, y, f_test, r)
            else:
                scores = scheduled(f, y, f_test, r, large=args.domains[0] in data.LARGE)
        sizes = [len(tests[target]) for target in targets]
        for target, part in zip(targets, scores.split(sizes), strict=True):
            pairs[f"{source}->{target}"] = accuracy(part, domains[target].test.labels)
    average = round(sum(pairs.values()) / len(pairs), 2)
    return {"domains": list(domains), "pairs": pairs, "average": average}


def restore(checkpoint: dict[str, Any]) -> Encoder:
    """The trained model of a checkpoint, in eval mode on the CPU."""
    args = checkpoint["args"]
    model = Encoder(
        args["arch"],
        checkpoint["shape"],
        width=args["width"],
        depth=args["depth"],
        output_bn=args["output_bn"],
        classes=len(checkpoint["classes"]) if args["loss"] in BASELINES else None,
    )
    model.load_state_dict(checkpoint["model"])
    return model.eval()


def is_own(dataset: Dataset, checkpoint: dict[str, Any], args: Namespace) -> bool:
    """Whether this is the run's data, under its old name or moved."""
    if args.script == "train_noisy" and dataset.classes:
        dataset, _ = data.add_noise(dataset, args.noise, args.noise_type, args.seed)
    same_name = args.dataset == checkpoint["args"]["dataset"]
    return same_name or checksum(dataset) == checkpoint["checksum"]


def check_unchanged(dataset: Dataset, checkpoint: dict[str, Any], args: Namespace) -> None:
    if args.limit == checkpoint["args"]["limit"] and checksum(dataset) != checkpoint["checksum"]:
        warn("the data has changed since this run, which may have trained on today's test samples")


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = flags.Parser(__doc__)
    add, own = parser.add, " (default: the checkpoint's)"
    add("--checkpoint", None, "a run's folder, or its checkpoint.pt", required=True)
    add("--dataset", None, "a name, a folder or an .npz, as in training" + own, type=data.locate)
    add("--data-dir", None, "where data sets are downloaded and cached" + own)
    add("--limit", None, "fit on a sample of this many training images" + own, type=flags.LIMIT)
    add("--head", None, "an adaptation run's head" + own, choices=["ridge", "linear"])
    add("--device", "auto", "auto takes the first that is present", choices=flags.DEVICES)
    add("--export", None, "also write the backbone's features to this .npz (default: no file)")
    return parser.parse_args(argv)


def main() -> None:
    given = parse_args()
    if not is_main():  # under torchrun, one process is enough
        return
    if given.export:
        export.check(Path(given.export))
    checkpoint = checkpoints.read(Path(given.checkpoint))
    trained = checkpoint["args"]
    args = Namespace(**trained | {k: v for k, v in vars(given).items() if v is not None})
    args.out = None
    device = devices.choose(args.device)
    model = restore(checkpoint)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if len(checkpoint["log"]) < args.epochs:
        say(f"this run is unfinished: epoch {len(checkpoint['log'])} of {args.epochs}")
    if args.limit and not given.limit:
        say(f"taking at most {args.limit:,} training samples, as the run did; --limit changes that")

    features = []
    if args.script == "train_uda" and given.dataset is None:
        args.domains = [data.locate(name) for name in args.domains]
        domains = data.load_domains(args, checkpoint["ranges"])
        dataset, scores = union(list(domains.values())), transfer(model, domains, args)
        check_unchanged(domains[args.source] if args.loss == "ce" else dataset, checkpoint, args)
    else:
        dataset = data.load(data.locate(args.dataset), args, checkpoint["ranges"])
        if dataset.shape != checkpoint["shape"]:
            kind = "images" if checkpoint["ranges"] is None else "a table"
            raise Mistake(f"this checkpoint was trained on {kind}, so --dataset must be that too")
        own_data = args.script != "train_uda" and is_own(dataset, checkpoint, args)
        if own_data and args.script == "train_noisy":
            dataset, rate = data.add_noise(dataset, args.noise, args.noise_type, args.seed)
            which = "noisy labels" if args.limit == trained["limit"] else "noise, drawn anew"
            say(f"fitting on this run's {which}: {rate:.1%} of the labels are wrong")
        elif args.script == "train_noisy":
            say("this is not the run's data, so its labels get no noise")
        if own_data:
            check_unchanged(dataset, checkpoint, args)
        own_head = own_data and args.loss in BASELINES and dataset.classes == checkpoint["classes"]
        if own_head:
            say("linear is the run's own classifier")
        scores = {}
        if dataset.testable:
            features = f, f_test = [embed(model, dataset.train), embed(model, dataset.test)]
            scores = score(model, dataset, f, f_test, own_head)

    if scores or not given.export:
        say(summary(scores))
    if given.export:
        features = features or [embed(model, dataset.train), embed(model, dataset.test)]
        export.write(Path(given.export), dataset, *features)


if __name__ == "__main__":
    launch(main)
