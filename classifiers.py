"""Classifiers on given features: linear, kNN, class means (B.6), Eq. 3.4 and B.4's head.

Each is fitted to features f with labels y, of r classes, and returns class scores for f_test.
Test labels choose nothing: no classifier is given them.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import sgd

ETA = 0.01  # the eta of Eq. 3.4


def accuracy(scores: Tensor, labels: Tensor, top: int = 1) -> float:
    """The percentage of rows in which the label has one of the top scores."""
    hits = (scores.topk(top).indices.cpu() == labels[:, None]).sum().item()
    return round(100 * hits / len(labels), 2)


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
