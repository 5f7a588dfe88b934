"""The losses of Zhou et al., Zero-Mean Regularized Spectral Contrastive Learning (ICLR 2024).

This file needs only torch, and each function can be pasted alone under these imports.
Every function computes in float32 at least, under autocast too; float64 stays float64.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def spectral_loss(
    z1: Tensor, z2: Tensor, labels: Tensor | None = None, *, tau: float = 0.0, mu: float = 10.0
) -> Tensor:
    """The zero-mean regularised spectral loss of Table 7; with labels, of Eq. 3.8.

    Row i of z1 and of z2 (both N x d) embeds two views of sample i. tau = 0 is the plain
    spectral loss. This tau is that of the paper's tables: the theorems' tau is mu * tau.
    It adds the constant mu * tau**2, so losses at different tau cannot be compared.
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
        pull = (cosine * positive).sum() / positive.sum()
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
    """InfoNCE with the margin of Eq. A.1, which weighs each positive pair by 1 - tau.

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
    positive = ~negative & ~itself  # never an empty row: the other view is there

    with torch.autocast(z1.device.type, enabled=False):
        z = torch.cat([z1, z2]).to(torch.promote_types(z1.dtype, torch.float32))
        z = F.normalize(z, dim=1)
        margin = math.log(1 / (1 - tau))  # the paper's tau'
        logits = z @ z.T / temperature + margin * negative.to(z.dtype)
        log_p = logits - logits.masked_fill(itself, -math.inf).logsumexp(dim=1, keepdim=True)
        return -((log_p * positive).sum(dim=1) / positive.sum(dim=1)).mean()


def population_loss(f: Tensor, adjacency: Tensor, tau: float = 0.0) -> Tensor:
    """Eq. 3.1, exactly, on a graph of N nodes with features f (N x d, not normalised).

    adjacency (N x N, symmetric) weighs the positive pairs. This tau is that of the theorems.
    """
    if f.ndim != 2 or adjacency.shape != (len(f), len(f)):
        raise ValueError(f"need f N x d and adjacency N x N, not {f.shape} and {adjacency.shape}")
    if not 0 <= tau < math.inf:
        raise ValueError(f"need tau >= 0, not {tau}")

    with torch.autocast(f.device.type, enabled=False):
        f = f.to(torch.promote_types(f.dtype, torch.float32))
        adjacency = adjacency.to(f.dtype)
        p_pos = adjacency / adjacency.sum()
        p_data = p_pos.sum(dim=1)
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
        r0 = (f1 - f2).square().sum(dim=1).mean()  # the views agree
        r1 = (f.T @ f / len(f) - identity).square().sum()  # every direction is used
        r2 = f.mean(dim=0).square().sum()  # the mean is zero
        return r0, r1, r2


@torch.no_grad()
def diagnostics(z1: Tensor, z2: Tensor) -> dict[str, Tensor]:
    """What a run logs: the terms of Eq. 3.2 on the unit vectors z of one batch.

    In place of R1 = d - 2 + 1 / rank stands rank, which counts the directions in use.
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
    """The share p of the features that each eigenvector takes at the minimum of spectral_loss.

    This is ours, not the paper's: docs/theory.md derives it. The eigenvalues are those of the
    normalised graph of positive pairs, the constant vector's 1 first; d zeros are appended.
    The features have d dimensions. Then p[0] predicts r2, and 1 / sum(p**2) predicts rank.
    """
    gain = F.pad(eigenvalues.to(torch.promote_types(eigenvalues.dtype, torch.float32)), (0, d))
    gain[0] -= mu * tau  # all that tau does
    best, chosen = gain.topk(d)
    level = ((best.cumsum(0) - mu) / torch.arange(1, d + 1, device=gain.device)).max()  # sum(p) = 1
    return torch.zeros_like(gain).scatter(0, chosen, (best - level).clamp(min=0) / mu)


def focal_loss(logits: Tensor, labels: Tensor, *, gamma: float = 2.0) -> Tensor:
    """The focal baseline of Table 3: -(1 - p)**gamma * log p, with p the label's probability.

    The paper gives no gamma. 2 is the choice of Lin et al. (2017); 0 is cross-entropy.
    """
    if logits.ndim != 2 or labels.shape != (len(logits),):
        raise ValueError(f"need logits N x r and N labels, not {logits.shape} and {labels.shape}")
    if not gamma >= 0:
        raise ValueError(f"need gamma >= 0, not {gamma}")

    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_p = -F.cross_entropy(logits, labels.to(logits.device), reduction="none")
    doubt = (1 - log_p.exp()).clamp(min=1e-12)  # at 0, a gamma below 1 has an infinite slope
    return -(doubt**gamma * log_p).mean()


def gce_loss(logits: Tensor, labels: Tensor, *, q: float = 0.7) -> Tensor:
    """The generalised cross-entropy baseline of Table 3: (1 - p**q) / q.

    The paper gives no q. 0.7 is the choice of Zhang and Sabuncu (2018).
    """
    if logits.ndim != 2 or labels.shape != (len(logits),):
        raise ValueError(f"need logits N x r and N labels, not {logits.shape} and {labels.shape}")
    if not 0 < q <= 1:
        raise ValueError(f"need 0 < q <= 1, not {q}")

    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_p = -F.cross_entropy(logits, labels.to(logits.device), reduction="none")
    return (-torch.expm1(q * log_p) / q).mean()
