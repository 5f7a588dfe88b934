"""The theorems of Verma et al., Towards Domain-Agnostic Contrastive Learning (ICML 2021).

We have only their appendix, so each claim is the one that its proof arrives at. A view is
x + alpha * delta. For mixup, delta leads from x to another sample. So this alpha is the share of
the other sample, and not the scripts' --alpha. `pytest -s` prints the numbers that are compared.
"""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from test_specl import below, equal, minimise, randn

# ---- Lemma 2 and Theorem 1: contrasting is classifying

POINTS = randn(5, 3)
CLASSES = torch.tensor([0, 0, 1, 1, 1])


def embedded_views():
    """5 x 10 x 4: each point, mixed with each point at two strengths, encoded and normalised."""
    delta = POINTS[None, :] - POINTS[:, None]
    views = torch.cat([POINTS[:, None] + alpha * delta for alpha in (0.1, 0.3)], dim=1)
    return F.normalize((views @ randn(3, 8, seed=1)).tanh() @ randn(8, 4, seed=2), dim=-1)


def contrastive(anchor, positive, negative):
    """InfoNCE with one negative, on unit vectors."""
    near, far = (anchor * positive).sum(dim=-1).exp(), (anchor * negative).sum(dim=-1).exp()
    return -(near / (near + far)).log()


def classification(score, y):
    return F.binary_cross_entropy_with_logits(score, torch.full_like(score, y), reduction="none")


def triples(own, others):
    """Every two views of a point of `own`, with every view of every point of `others`."""
    return own[:, :, None, None], own[:, None, :, None], others.flatten(end_dim=1)


def test_the_contrastive_loss_is_a_logistic_loss_on_a_difference_of_cosines():
    """Lemma 2, for InfoNCE with one negative."""
    a, b, c = randn(3, 20, 4)
    score = F.cosine_similarity(a, b) - F.cosine_similarity(a, c)
    loss = contrastive(*(F.normalize(h, dim=1) for h in (a, b, c)))
    equal("DACL Lemma 2: contrastive = logistic", loss, classification(score, 1), tol=1e-12)


def test_the_contrastive_loss_is_a_classification_loss_plus_a_same_class_term():
    """Theorem 1, for two classes. The extra term is for negatives of the anchor's own class."""
    views, total = embedded_views(), 0
    for y in (0, 1):
        own, others = views[y == CLASSES], views[y != CLASSES]
        share = len(own) / len(views)
        anchor, positive, negative = triples(own, others)
        w = positive - negative if y == 1 else negative - positive  # from class 0 towards class 1
        total += share * (1 - share) * classification((anchor * w).sum(dim=-1), y).mean()
        anchor, positive, negative = triples(own, own)  # the negative has the anchor's class
        total += share**2 * F.softplus(-(anchor * (positive - negative)).sum(dim=-1)).mean()
    loss = contrastive(*triples(views, views)).mean()
    equal("DACL Theorem 1: contrastive = classification + a term", loss, total, tol=1e-12)


def test_the_same_class_term_is_bounded_by_the_covariance_of_the_views():
    """Lemma 5: the covariance of a point's views bounds Theorem 1's extra term from below."""
    own = embedded_views()[CLASSES == 1]
    covariance = own.mean(dim=1).var(dim=0, correction=0).sum()  # of two views of one point
    term = contrastive(*triples(own, own)).mean()
    below("DACL Lemma 5: the lower bound on that term", F.softplus(-covariance), term)


# ---- Theorem 2: noise in the views penalises the gradient

X = torch.tensor([1.5, -2.0, 1.0], dtype=torch.double)
PARTNERS = randn(7, 3, seed=3) - randn(7, 3, seed=3).mean(dim=0)  # Lemma 8 assumes a mean of 0
SIGMA = 0.5


def network(x):
    """ReLU without biases, so that f(x) = grad f(x) . x and the Hessian is 0."""
    return (x @ randn(3, 8, seed=4)).relu() @ randn(8, seed=5) / 4


def order(remainder):
    """k, if the remainder falls like alpha^k."""
    return math.log2(abs(remainder(0.002) / remainder(0.001)))


def mixup_remainder(alpha, sign=1, power=2, correct=True):
    """The exact loss of a mixed view, less Lemma 8's expansion with ||x||^power in c2."""
    f, gradient = sign * network(X), sign * torch.func.grad(network)(X)
    y = int(bool(f > 0) == correct)
    psi, cosine = f.sigmoid(), F.cosine_similarity(gradient, X, dim=0).abs()
    c1 = alpha * cosine * (y - psi).abs() * X.norm()
    c3 = alpha**2 / 2 * psi * (1 - psi)
    c2 = c3 * cosine**2 * X.norm() ** power
    moment = PARTNERS.T @ PARTNERS / len(PARTNERS)
    penalty = c1 * gradient.norm() + c2 * gradient.norm() ** 2 + c3 * gradient @ moment @ gradient
    exact = classification(sign * network(X + alpha * (PARTNERS - X)), y).mean()
    return exact - classification(f, y) - penalty


@pytest.mark.parametrize("sign", [1, -1])  # a point of each class
def test_mixup_penalises_the_gradient_up_to_third_order(sign):
    """Theorem 2 and Lemma 8: at a correctly classified point, mixup penalises the gradient.

    One of the penalties is weighted by the data's covariance.
    """
    found = order(lambda alpha: mixup_remainder(alpha, sign))
    equal("DACL Lemma 8: the order of the remainder", found, 3, tol=0.05)


def test_lemma_8_needs_the_squared_norm_in_c2():
    """c2 comes from f(x)^2 = ||grad f||^2 ||x||^2 cos^2, so it needs ||x||^2.

    Our copy of the text seems to have ||x||. But that copy does not tell subscripts from
    superscripts, so the paper itself may be right.
    """
    found = order(lambda alpha: mixup_remainder(alpha, power=1))
    equal("DACL Lemma 8: the order with ||x|| in c2", found, 2, tol=0.05)


def test_lemma_8_needs_a_point_that_is_classified_correctly():
    found = order(lambda alpha: mixup_remainder(alpha, correct=False))
    equal("DACL Lemma 8: the order at a misclassified point", found, 1, tol=0.05)


def test_gaussian_noise_penalises_the_gradient_up_to_fourth_order():
    """Theorem 2 and Lemma 9: this penalty is the same in all directions.

    The remainder has no third order, since the noise's odd moments vanish.
    """
    # Gauss-Hermite quadrature on this grid is exact for polynomials up to degree 19.
    nodes, weights = (torch.from_numpy(a) for a in np.polynomial.hermite_e.hermegauss(10))
    noise = SIGMA * torch.cartesian_prod(nodes, nodes, nodes)
    chance = torch.cartesian_prod(weights, weights, weights).prod(dim=1) / weights.sum() ** 3
    f, gradient = network(X), torch.func.grad(network)(X)

    def remainder(alpha):
        c3 = alpha**2 / 2 * f.sigmoid() * (1 - f.sigmoid())
        exact = chance @ classification(network(X + alpha * noise), 1)
        return exact - classification(f, 1) - SIGMA**2 * c3 * gradient.norm() ** 2

    # With a larger alpha the grid would reach a kink of the ReLU; a smaller one drowns in rounding.
    found = order(lambda alpha: remainder(10 * alpha))
    equal("DACL Lemma 9: the order of the remainder", found, 4, tol=0.05)


# ---- Theorem 3: under that penalty, the data's rank bounds the complexity


@pytest.mark.parametrize(("rank", "n"), [(2, 20), (5, 80)])
def test_the_rademacher_complexity_lies_under_its_bound(rank, n):
    """Theorem 3, for linear functions with w' sigma w <= b: the bound is sqrt(b * rank / n)."""
    b, draws = 3.0, 2000
    basis = randn(rank, 12)  # 12 columns, of which only `rank` are independent
    sigma = basis.T @ basis
    x, signs = randn(draws, n, rank, seed=1) @ basis, randn(draws, n, 1, seed=2).sign()
    mean = (signs * x).mean(dim=1)
    # The largest w . mean under w' sigma w <= b, in closed form for every draw; by search for one.
    suprema = (b * (mean @ torch.linalg.pinv(sigma) * mean).sum(dim=1)).sqrt()
    w = minimise(lambda w: w @ sigma @ w - w @ mean[0], 12)
    searched = w @ mean[0] * (b / (w @ sigma @ w)).sqrt()
    equal("DACL Theorem 3: the supremum of one draw", searched, suprema[0])
    claim = f"DACL Theorem 3: the complexity at rank {rank}, n = {n}"
    below(claim, suprema.mean(), math.sqrt(b * rank / n))
