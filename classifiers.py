"""Classifiers on given features: linear, kNN, class means (B.6), Eq. 3.4 and B.4's head.

Each is fitted to features f with labels y, of r classes, and returns class scores for f_test.
Test labels choose nothing: no classifier is given them.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import sgd

ETA = 0.01  # the eta of Eq. 3.4


def accuracy(scores: Tensor, labels: Tensor, top: int = 1) -> float:
    """The percentage of rows in which the label has one of the top scores."""
    hits = (scores.topk(top).indices.cpu() == labels[:, None]).sum().item()
    return round(100 * hits / len(labels), 2)


def linear(
    f: Tensor, y: Tensor, f_test: Tensor, r: int, report: Callable[[str], object] = str
) -> Tensor:
    """Softmax regression on standardised features, with no learning rate to tune.

    The L2 weight is the one that best predicts a held-out fifth of the training labels.
    report is told what is under way.
    """
    mean, std = f.mean(dim=0), f.std(dim=0, correction=0)
    largest = torch.linalg.vector_norm(f, torch.inf)
    std = torch.where(std > 1e-6 * largest, std, torch.inf)  # a constant feature becomes 0
    order = torch.randperm(len(f), generator=torch.Generator().manual_seed(0)).to(f.device)
    f, y, f_test = f[order].sub_(mean).div_(std), y[order], (f_test - mean) / std
    # L-BFGS needs far fewer steps along the features' principal axes, each scaled by its curvature.
    covariance = torch.block_diag((f.T @ f).cpu() / len(f), torch.ones(1, 1))  # 1: the bias
    variances, axes = torch.linalg.eigh(covariance.double())

    def scores(f: Tensor, w: Tensor) -> Tensor:
        w = w.to(f.device)  # it lives on the CPU, since L-BFGS's many tiny steps would stall a GPU
        return F.linear(f, w[:-1].T.contiguous(), w[-1])  # f @ w + b, with a faster backward pass

    def fit(f: Tensor, y: Tensor, l2: float, start: Tensor) -> Tensor:
        basis = (axes / (variances.clamp(min=0) / (2 * r) + 2 * l2).sqrt()).to(f.dtype)
        move = torch.zeros_like(start, requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [move], max_iter=100, tolerance_change=1e-5, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            report(f"fitting the linear probe, at an L2 weight of {l2}")
            optimizer.zero_grad()
            w = start + basis @ move
            loss = F.cross_entropy(scores(f, w), y).cpu() + l2 * w.square().sum()
            loss.backward()
            return loss

        optimizer.step(objective)
        return start + basis @ move.detach()

    held = max(len(f) // 5, 1)
    known = y[held:].bincount(minlength=r)[y[:held]] > 0  # no weight predicts an unseen class
    best, w, least = 1e-1, torch.zeros(f.shape[1] + 1, r, dtype=f.dtype), math.inf
    for l2 in 1e-1, 1e-2, 1e-3, 1e-4, 1e-5:  # each fit starts from the one before
        trial = fit(f[held:], y[held:], l2, w)
        error = F.cross_entropy(scores(f[:held], trial)[known], y[:held][known], reduction="sum")
        if error > least:  # it has begun to overfit
            break
        best, w, least = l2, trial, error.item()
    return scores(f_test, fit(f, y, best, w))


def knn(
    f: Tensor, y: Tensor, f_test: Tensor, r: int, report: Callable[[str], object] = str
) -> Tensor:
    """The 200 nearest training samples vote, each with weight exp(cosine / 0.1)."""
    cosine, nearest = neighbours(f, f_test, 200, report)
    return f.new_zeros(len(f_test), r).scatter_add(1, y[nearest], (cosine / 0.1).exp())


@torch.no_grad()
def neighbours(
    f: Tensor, f_test: Tensor, k: int, report: Callable[[str], object] = str
) -> tuple[Tensor, Tensor]:
    """For each row of f_test, the cosines of its k nearest rows of f, and their numbers."""
    f, found = F.normalize(f, dim=1), []
    size = max(2**24 // len(f), 32)  # of a block of queries, whose cosines must fit in memory
    block = f.new_empty(min(size, len(f_test)), len(f))  # reused: new ones can pile up on the heap
    for i, queries in enumerate(F.normalize(f_test, dim=1).split(size)):
        report(f"finding neighbours: {i * size:,} of {len(f_test):,}")
        cosines = torch.mm(queries, f.T, out=block[: len(queries)])
        found.append(cosines.topk(min(k, len(f))))
    return torch.cat([top.values for top in found]), torch.cat([top.indices for top in found])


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
