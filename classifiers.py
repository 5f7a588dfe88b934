"""The classifiers that judge features: linear, class means (B.6), adaptation's heads, and kNN.

A classifier is fitted to the features f and labels y of training samples from r classes. Each fit_
function returns a function from features to class scores. No classifier is given a test label.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import cosine

ETA = 0.01  # the eta of Eq. 3.4. The paper gives no value, so this one is our choice.
FOLDS = 5  # of cross_validated
Classifier = Callable[[Tensor], Tensor]  # N x features in, N x r class scores out
Report = Callable[[str], None]  # a function that is called with lines of progress


def silent(line: str) -> None:
    """Show no progress."""


def accuracy(scores: Tensor, labels: Tensor, top: int = 1) -> float:
    """The percentage of rows in which the label has one of the top scores."""
    hits = (scores.topk(top).indices.cpu() == labels[:, None]).sum().item()
    return round(100 * hits / len(labels), 2)


# ---- The paper's classifiers


def linear(f: Tensor, y: Tensor, f_test: Tensor, r: int, report: Report = silent) -> Tensor:
    """The class scores of the linear probe (B.3) for the features f_test."""
    return fit_linear(f, y, r, report)(f_test)


def class_means(z: Tensor, y: Tensor, r: int) -> Tensor:
    """B.6's h_c, as r x d: the mean of each class's embeddings, after scaling them to length 1."""
    sums = z.new_zeros(r, z.shape[1]).index_add(0, y, F.normalize(z, dim=1))
    return sums / y.bincount(minlength=r).clamp(min=1)[:, None]


def fit_ridge(f: Tensor, y: Tensor, r: int, eta: float = ETA) -> Classifier:
    """Adaptation's --head ridge: the minimiser of Eq. 3.4, in closed form."""
    f = f.cpu().double()
    targets = F.one_hot(y.cpu(), r).double() - 1 / r
    penalty = eta * len(f) * torch.eye(f.shape[1], dtype=f.dtype)  # Eq. 3.4 adds eta per sample
    w = torch.linalg.solve(f.T @ f + penalty, f.T @ targets)
    return lambda f_new: f_new.cpu().double() @ w


def fit_scheduled(
    f: Tensor, y: Tensor, r: int, epochs: int, batch_size: int, lr: float, decay: float = 1e-5
) -> Classifier:
    """Adaptation's --head linear (B.4): a linear layer, trained by SGD with a weight decay.

    B.4 does not give the momentum or the cosine schedule, so those are our choices.
    """
    torch.manual_seed(0)
    head = nn.Linear(f.shape[1], r).to(f.device)
    optimizer = torch.optim.SGD(head.parameters(), lr, momentum=0.9, weight_decay=decay)
    schedule = cosine(optimizer, steps=epochs * math.ceil(len(f) / batch_size))
    for _ in range(epochs):
        for rows in torch.randperm(len(f)).to(f.device).split(batch_size):
            optimizer.zero_grad()
            F.cross_entropy(head(f[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
    return head.requires_grad_(False)


# ---- Not in the paper: how we fit the linear probe, and kNN


def fit_linear(f: Tensor, y: Tensor, r: int, report: Report = silent) -> Classifier:
    """Softmax regression on standardised features. Returns a function from features to scores.

    It has no learning rate to tune. Its L2 weight is the one that best predicts the labels of a
    fifth of the training samples, which are held out for that choice.
    """
    mean, std = f.mean(dim=0), f.std(dim=0, correction=0)
    largest = torch.linalg.vector_norm(f, torch.inf)
    std = torch.where(std > 1e-6 * largest, std, torch.inf)  # a constant feature becomes 0
    order = torch.randperm(len(f), generator=torch.Generator().manual_seed(0)).to(f.device)
    f, y = f[order].sub_(mean).div_(std), y[order]
    covariance = torch.block_diag((f.T @ f).cpu() / len(f), torch.ones(1, 1))  # 1 is for the bias
    principal = torch.linalg.eigh(covariance.double())

    held = max(len(f) // 5, 1)
    f_held, y_held, f_rest, y_rest = f[:held], y[:held], f[held:], y[held:]
    fitted = y_rest.bincount(minlength=r)[y_held] > 0  # skip samples whose class is not fitted
    w = torch.zeros(f.shape[1] + 1, r, dtype=f.dtype)
    best_l2, least_error = 1e-1, math.inf
    for l2 in 1e-1, 1e-2, 1e-3, 1e-4, 1e-5:
        trial = softmax_regression(f_rest, y_rest, l2, start=w, principal=principal, report=report)
        error = F.cross_entropy(affine(f_held, trial)[fitted], y_held[fitted], reduction="sum")
        if error > least_error:  # the fit has begun to overfit
            break
        best_l2, least_error, w = l2, error.item(), trial

    w = softmax_regression(f, y, best_l2, start=w, principal=principal, report=report)
    return lambda f_new: affine((f_new - mean) / std, w)


def affine(f: Tensor, w: Tensor) -> Tensor:
    """f @ weights + bias, where the bias is the last row of w."""
    w = w.to(f.device)  # w is kept on the CPU, since L-BFGS's many tiny steps would stall a GPU
    return F.linear(f, w[:-1].T.contiguous(), w[-1])  # this form has the fastest backward pass


def softmax_regression(
    f: Tensor,
    y: Tensor,
    l2: float,
    start: Tensor,
    principal: tuple[Tensor, Tensor],
    report: Report,
) -> Tensor:
    """The w that minimises cross-entropy + l2 * |w|^2, found by L-BFGS from start.

    principal holds the eigenvalues and eigenvectors of the features' covariance. We search along
    those eigenvectors, each scaled to the loss's curvature. L-BFGS then needs far fewer steps.
    """
    variances, axes = principal
    curvature = variances.clamp(min=0) / (2 * start.shape[1]) + 2 * l2
    directions = (axes / curvature.sqrt()).to(f.dtype)
    move = torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [move], max_iter=100, tolerance_change=1e-5, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        report(f"fitting the linear probe, at an L2 weight of {l2}")
        optimizer.zero_grad()
        w = start + directions @ move
        loss = F.cross_entropy(affine(f, w), y).cpu() + l2 * w.square().sum()
        loss.backward()
        return loss

    optimizer.step(objective)
    return start + directions @ move.detach()


def cross_validated(
    f: Tensor, y: Tensor, r: int, groups: Tensor, report: Report = silent
) -> Tensor:
    """Scores for the training samples themselves, each from a linear probe fitted without it.

    groups numbers the distinct samples from 0. Equal samples are left out together, since the
    probe would learn a sample's label from its copy.
    """
    scores = f.new_empty(len(f), r)
    order = torch.randperm(int(groups.max()) + 1, generator=torch.Generator().manual_seed(0))
    for chosen in order.chunk(FOLDS):
        is_left_out = torch.isin(groups, chosen)
        fold, rest = (rows.nonzero()[:, 0].to(f.device) for rows in (is_left_out, ~is_left_out))
        scores[fold] = linear(f[rest], y[rest], f[fold], r, report)
        # If the probe never saw a sample's class, keep that sample's label, at low confidence.
        alone = fold[y[rest].bincount(minlength=r)[y[fold]] == 0]
        scores[alone] = 1e-3 * F.one_hot(y[alone], r).to(f.dtype)
    return scores


def knn(f: Tensor, y: Tensor, f_test: Tensor, r: int, report: Report = silent) -> Tensor:
    """The k nearest training samples vote, each with the weight exp(cosine / 0.1).

    k is 200. If a class has fewer samples, larger classes would outvote it. So k is then a third
    of the smallest class, but at least 5. Stray classes do not count as the smallest. A stray
    class is ten times smaller than the average, and all strays hold under 1% of the samples.
    """
    sizes = y.cpu().unique(return_counts=True)[1].sort().values
    is_stray = (10 * sizes < len(y) / len(sizes)) & (sizes.cumsum(0) < 0.01 * len(y))
    smallest = int(sizes[~is_stray].min())
    k = 200 if smallest >= 200 else max(smallest // 3, 5)
    cosines, nearest = neighbours(f, f_test, k, report)
    return f.new_zeros(len(f_test), r).scatter_add(1, y[nearest], (cosines / 0.1).exp())


@torch.no_grad()
def neighbours(f: Tensor, f_test: Tensor, k: int, report: Report = silent) -> tuple[Tensor, Tensor]:
    """For each row of f_test, its k nearest rows of f: their cosines, and their row numbers."""
    f, found = F.normalize(f, dim=1), []
    # All cosines at once may not fit in memory, so compute them a block at a time. The blocks
    # share one buffer, since freed ones are not always returned to the system.
    size = max(2**24 // len(f), 32)
    block = f.new_empty(min(size, len(f_test)), len(f))
    for i, queries in enumerate(F.normalize(f_test, dim=1).split(size)):
        report(f"finding neighbours: {i * size:,} of {len(f_test):,}")
        cosines = torch.mm(queries, f.T, out=block[: len(queries)])
        found.append(cosines.topk(min(k, len(f))))
    return torch.cat([top.values for top in found]), torch.cat([top.indices for top in found])
