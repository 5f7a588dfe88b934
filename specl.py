"""The losses of Zhou et al., Zero-Mean Regularized Spectral Contrastive Learning (ICLR 2024).

This file needs only torch, and each function can be pasted alone under these imports.
Half-precision inputs are converted to float32, also under autocast. float64 stays float64.

The paper uses the letter tau on two scales. Its experiments use the tau of spectral_loss. Its
theorems use the tau of population_loss, which is mu times as large. Erratum 1 in docs/errata.md
explains this, and a further factor of 2 without labels.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# ---- The paper's losses, as they are used in training


def spectral_loss(
    z1: Tensor, z2: Tensor, labels: Tensor | None = None, *, tau: float = 0.0, mu: float = 10.0
) -> Tensor:
    """The spectral loss with zero-mean regularisation (Table 7; with labels, Eq. 3.8).

    z1 and z2 are N x d. Their rows i are the embeddings of two views of sample i.
    mu weighs the push against the pull. tau = 0 gives the plain loss of HaoChen et al. (2021).
    tau adds the constant mu * tau**2, so do not compare the losses of runs with different taus.
    """
    if z1.ndim != 2 or z1.shape != z2.shape or len(z1) == 0:
        raise ValueError(f"z1 and z2 must both be N x d, not {z1.shape} and {z2.shape}")
    if labels is not None and labels.shape != (len(z1),):
        raise ValueError(f"labels must have shape ({len(z1)},), not {labels.shape}")
    if not (0 <= tau < math.inf and 0 < mu < math.inf):
        raise ValueError(f"need tau >= 0 and mu > 0, not tau = {tau} and mu = {mu}")

    if labels is None:
        labels = torch.arange(len(z1), device=z1.device)  # each sample is a class of its own
    labels = labels.to(z1.device).repeat(2)
    positive = labels[:, None] == labels[None, :]  # 2N x 2N; a view is its own positive too

    with torch.autocast(z1.device.type, enabled=False):
        z = torch.cat([z1, z2]).to(torch.promote_types(z1.dtype, torch.float32))
        z = F.normalize(z, dim=1)
        cosine = z @ z.T
        pull = (cosine * positive).sum() / positive.sum()  # the mean cosine of the positive pairs
        push = (cosine + tau).square().mean()  # "+ tau" is the zero-mean regularisation
        return -2 * pull + mu * push


def infonce_loss(
    z1: Tensor,
    z2: Tensor,
    labels: Tensor | None = None,
    *,
    tau: float = 0.0,
    temperature: float = 0.5,
) -> Tensor:
    """InfoNCE with the margin of Eq. A.1, which is added to the logits of the negative pairs.

    That is the same as giving each positive pair the weight 1 - tau.
    tau = 0 is SimCLR's loss and, with labels, SupCon's L_out (Khosla et al., 2020).
    """
    if z1.ndim != 2 or z1.shape != z2.shape or len(z1) == 0:
        raise ValueError(f"z1 and z2 must both be N x d, not {z1.shape} and {z2.shape}")
    if labels is not None and labels.shape != (len(z1),):
        raise ValueError(f"labels must have shape ({len(z1)},), not {labels.shape}")
    if not (0 <= tau < 1 and temperature > 0):
        raise ValueError(f"need 0 <= tau < 1 and temperature > 0, not {tau} and {temperature}")

    if labels is None:
        labels = torch.arange(len(z1), device=z1.device)
    labels = labels.to(z1.device).repeat(2)
    itself = torch.eye(len(labels), dtype=torch.bool, device=z1.device)
    negative = labels[:, None] != labels[None, :]  # 2N x 2N
    positive = ~negative & ~itself  # each row has at least one: the sample's other view

    with torch.autocast(z1.device.type, enabled=False):
        z = torch.cat([z1, z2]).to(torch.promote_types(z1.dtype, torch.float32))
        z = F.normalize(z, dim=1)
        margin = math.log(1 / (1 - tau))  # written tau' in Eq. A.1
        logits = z @ z.T / temperature + margin * negative.to(z.dtype)
        log_p = logits - logits.masked_fill(itself, -math.inf).logsumexp(dim=1, keepdim=True)
        return -((log_p * positive).sum(dim=1) / positive.sum(dim=1)).mean()


# ---- The paper's loss as its theorems state it


def population_loss(f: Tensor, adjacency: Tensor, tau: float = 0.0) -> Tensor:
    """Eq. 3.1, exactly, on a graph of N nodes with features f (N x d, not normalised).

    adjacency is N x N and symmetric. Entry (i, j) is proportional to the probability that nodes
    i and j are drawn as a positive pair. This tau is on the scale of the theorems.
    """
    if f.ndim != 2 or adjacency.shape != (len(f), len(f)):
        raise ValueError(f"need f N x d and adjacency N x N, not {f.shape} and {adjacency.shape}")
    if not 0 <= tau < math.inf:
        raise ValueError(f"need tau >= 0, not {tau}")

    with torch.autocast(f.device.type, enabled=False):
        f = f.to(torch.promote_types(f.dtype, torch.float32))
        adjacency = adjacency.to(f.dtype)
        p_pos = adjacency / adjacency.sum()  # the probability of each positive pair
        p_data = p_pos.sum(dim=1)  # the probability of each node
        inner = f @ f.T
        return -2 * (p_pos * inner).sum() + p_data @ (inner + tau).square() @ p_data


def decompose(f1: Tensor, f2: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(R0, R1, R2) of Eq. 3.2, for N positive pairs f1, f2 (both N x d, not normalised).

    On those pairs, Eq. 3.1 equals R0 + R1 + 2 * tau * R2 + tau**2 - d.
    """
    if f1.ndim != 2 or f1.shape != f2.shape or len(f1) == 0:
        raise ValueError(f"f1 and f2 must both be N x d, not {f1.shape} and {f2.shape}")

    with torch.autocast(f1.device.type, enabled=False):
        f = torch.cat([f1, f2]).to(torch.promote_types(f1.dtype, torch.float32))
        f1, f2 = f.chunk(2)
        identity = torch.eye(f.shape[1], dtype=f.dtype, device=f.device)
        r0 = (f1 - f2).square().sum(dim=1).mean()  # 0 if the two views agree
        r1 = (f.T @ f / len(f) - identity).square().sum()  # 0 if E[f f^T] is the identity
        r2 = f.mean(dim=0).square().sum()  # 0 if the mean is zero
        return r0, r1, r2


# ---- The paper's baselines under noisy labels


def focal_loss(logits: Tensor, labels: Tensor, *, gamma: float = 2.0) -> Tensor:
    """The focal baseline of Table 3: -(1 - p)**gamma * log p, with p the label's probability.

    The paper gives no gamma, so we take the 2 of Lin et al. (2017). gamma = 0 is cross-entropy.
    """
    if logits.ndim != 2 or labels.shape != (len(logits),):
        raise ValueError(f"need logits N x r and N labels, not {logits.shape} and {labels.shape}")
    if not gamma >= 0:
        raise ValueError(f"need gamma >= 0, not {gamma}")

    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_p = -F.cross_entropy(logits, labels.to(logits.device), reduction="none")
    doubt = (1 - log_p.exp()).clamp(min=1e-12)  # keeps the gradient finite if gamma < 1
    return -(doubt**gamma * log_p).mean()


def gce_loss(logits: Tensor, labels: Tensor, *, q: float = 0.7) -> Tensor:
    """The generalised cross-entropy baseline of Table 3: (1 - p**q) / q.

    The paper gives no q, so we take the 0.7 of Zhang and Sabuncu (2018).
    """
    if logits.ndim != 2 or labels.shape != (len(logits),):
        raise ValueError(f"need logits N x r and N labels, not {logits.shape} and {labels.shape}")
    if not 0 < q <= 1:
        raise ValueError(f"need 0 < q <= 1, not {q}")

    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_p = -F.cross_entropy(logits, labels.to(logits.device), reduction="none")
    return (-torch.expm1(q * log_p) / q).mean()


# ---- Not in the paper: the numbers in a run's log, and a formula that predicts them


@torch.no_grad()
def diagnostics(z1: Tensor, z2: Tensor) -> dict[str, Tensor]:
    """What a run logs for one batch: the terms of Eq. 3.2, on embeddings of length 1.

    r0 is the squared distance between two views. r2 is the squared length of the mean embedding.
    rank counts the directions in use. It is easier to read than R1, which is d - 2 + 1 / rank.
    """
    with torch.autocast(z1.device.type, enabled=False):
        z = torch.cat([z1, z2]).to(torch.promote_types(z1.dtype, torch.float32))
        z = F.normalize(z, dim=1)
        z1, z2 = z.chunk(2)
        return {
            "r0": (z1 - z2).square().sum(dim=1).mean(),
            "r2": z.mean(dim=0).square().sum(),
            "rank": 1 / (z.T @ z / len(z)).square().sum(),
        }


def optimal_shares(eigenvalues: Tensor, d: int, *, tau: float = 0.0, mu: float = 10.0) -> Tensor:
    """The share of the embeddings that lies along each eigenvector, at spectral_loss's minimum.

    Give the eigenvalues of the normalised graph of positive pairs. The first must be the 1 that
    belongs to the constant vector. d is the embeddings' dimension. The result p has a share for
    each eigenvalue, and for d more eigenvalues of 0. p[0] predicts r2, and 1 / sum(p**2) predicts
    rank. docs/theory.md derives the formula.
    """
    gain = F.pad(eigenvalues.to(torch.promote_types(eigenvalues.dtype, torch.float32)), (0, d))
    gain[0] -= mu * tau  # tau only lowers the constant vector's eigenvalue
    best, chosen = gain.topk(d)
    # An eigenvalue's share is its height above a level, which is set so that the shares sum to 1.
    level = ((best.cumsum(0) - mu) / torch.arange(1, d + 1, device=gain.device)).max()
    return torch.zeros_like(gain).scatter(0, chosen, (best - level).clamp(min=0) / mu)
