"""Theorem A.1, Lemma C.2, sampled graphs and the fine print of Zhou et al. (ICLR 2024).

The checks are written as those of test_specl.py; `pytest -s` prints the numbers they compare.
"""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from specl import infonce_loss, population_loss, spectral_loss
from test_specl import (
    BETA,
    GAMMA,
    LABELS,
    D,
    P,
    R,
    below,
    best_features,
    block_model,
    centred_one_hot,
    class_gram,
    class_means,
    eigen_features,
    equal,
    eye,
    gram,
    low_rank,
    minimise,
    randn,
    reduced,
    ridge_head,
    same,
    sample_graph,
    spectrum,
    target_error,
    target_scores,
)

# ---- Lemma C.2: the vectors that stand for the clusters. They are white if E[v v^T] = I.

WEIGHTS = torch.tensor([0.1, 0.2, 0.3, 0.4], dtype=torch.double)  # the p_i of m = 4 clusters


def regulariser(v, p, tau):
    """R1 + 2 tau R2 of the features that are v[i] with probability p[i]."""
    return (v.T * p @ v - eye(v.shape[1])).square().sum() + 2 * tau * (p @ v).square().sum()


def test_more_clusters_than_dimensions_can_be_white_and_centred():
    v = minimise(lambda v: regulariser(v, WEIGHTS, 0.5), 4, 2)
    equal("Lemma C.2(a): the minimum is 0", regulariser(v, WEIGHTS, 0.5), 0)
    equal("Lemma C.2(a): the minimiser is white", v.T * WEIGHTS @ v, eye(2))
    equal("Lemma C.2(a): the minimiser is centred", WEIGHTS @ v, 0)


@pytest.mark.parametrize(("d", "tau"), [(4, 0.0), (4, 1.0), (6, 0.5)])
def test_fewer_clusters_than_dimensions_have_the_stated_gram_matrix(d, tau):
    """The Gram matrix is P^-1 - tau 11^T, with the clusters' probabilities on P's diagonal."""
    m, stated = 4, torch.diag(1 / WEIGHTS) - tau
    v = minimise(lambda v: regulariser(v, WEIGHTS, tau), m, d)
    minimum = regulariser(v, WEIGHTS, tau)
    equal(f"Lemma C.2(b): the minimum at d = {d}, tau = {tau}", minimum, d - m + 2 * tau - tau**2)
    equal("Lemma C.2(b): the minimiser's Gram matrix", gram(v), stated, tol=1e-4)
    values, vectors = torch.linalg.eigh(stated)
    built = vectors * values.clamp(min=0).sqrt() @ eye(d)[:m]
    equal("Lemma C.2(b): the stated vectors attain it", regulariser(built, WEIGHTS, tau), minimum)


# ---- Theorem A.1, on clusters of two nodes, with d = 1 and free features


def theorem_a1(graph, v, tau):
    """Confirm the assumptions; return the best head's error, Eq. A.2's bound and the minimiser."""
    clusters = torch.arange(len(graph)) // 2
    p_pos = graph / graph.sum()
    p_data = p_pos.sum(dim=1)
    p = p_data.view(-1, 2).sum(dim=1)
    epsilon = (p_pos * (1 - same(clusters))).sum()
    # On two nodes, Q is the same for every g: the chance that a positive pair holds both nodes,
    # over the chance that an independent pair does.
    quotients = []
    for a in range(0, len(graph), 2):
        inside, marginal = graph[a : a + 2, a : a + 2], p_data[a : a + 2]
        quotients.append((inside[0, 1] / inside.sum()) / (marginal.prod() / marginal.sum() ** 2))
    delta = min(quotients)
    spread = epsilon * (v.max() - v.min()) ** 2  # epsilon * Delta
    assert len(v.unique()) == len(v) > 1 and regulariser(v, p, tau) < 1e-12
    assert spread < 1 and epsilon < p.min()
    bound = spread * (1 + spread.sqrt()) * p.min() / (2 * delta * (p.min() - epsilon))

    f = best_features(graph, 1, tau)
    head = (p_data @ (f * v[clusters])) / (p_data @ f.square())  # weighted least squares
    return (p_data @ (head * f - v[clusters]).square()).item(), bound.item(), f


def two_clusters():
    graph = same(torch.arange(4) // 2)
    graph[1, 2] = graph[2, 1] = 0.01
    return graph, torch.tensor([[1.0], [-1.0]], dtype=torch.double)


def four_clusters():
    """Clusters 0 and 1 are a little closer, as are 2 and 3. The minimiser tells these two pairs
    apart, while v, which is as white and as centred, varies only within them."""
    nodes = torch.arange(8)
    graph = torch.maximum(same(nodes // 2), 0.001 + 0.001 * same(nodes // 4))
    return graph, torch.tensor([[1.0], [-1.0], [2.0], [-2.0]], dtype=torch.double) / math.sqrt(2.5)


def test_theorem_a1_holds_on_two_clusters():
    error, bound, _ = theorem_a1(*two_clusters(), tau=0.5)
    below("Theorem A.1: on two clusters the error is under the bound", error, bound)


def test_theorem_a1_fails_for_vectors_orthogonal_to_the_minimiser():
    """The minimiser is proportional to (1, 1, -1, -1) on the clusters.

    v meets every assumption of the theorem, and is orthogonal to that minimiser.
    """
    error, bound, _ = theorem_a1(*four_clusters(), tau=0.5)
    equal("Erratum 9: on four clusters no head beats predicting 0", error, 1)
    below("Erratum 9: the bound is under the error", bound, error)


def test_theorem_a1_fails_on_two_clusters_without_tau():
    error, bound, _ = theorem_a1(*two_clusters(), tau=0)  # the minimiser is constant
    below("Erratum 9: at tau = 0, on two clusters too", bound, error)


def test_eq_c6_needs_a_residual_that_is_centred_on_every_cluster():
    """Eq. C.6 replaces the residual's variance within each cluster by its second moment."""
    graph, v = four_clusters()
    _, _, f = theorem_a1(graph, v, tau=0.5)
    white, ideal = f / f.square().mean().sqrt(), v.repeat_interleave(2, dim=0)  # p_data is uniform
    residual = white - (white * ideal).mean() * ideal
    equal("Eq. C.5: the residual is uncorrelated with v", (residual * ideal).mean(), 0)
    by_cluster = residual.view(4, 2)
    left = (by_cluster[:, :, None] - by_cluster[:, None, :]).square().mean()
    right = 2 * residual.square().mean()
    below("Erratum 9: the two sides of the last equality in Eq. C.6", left, right)
    missing = 2 * by_cluster.mean(dim=1).square().mean()
    equal("Erratum 9: they differ by the clusters' squared means", right - left, missing)


# ---- The block model


def test_the_ridge_head_minimises_eq_3_4():
    f, y = randn(len(LABELS), 5), centred_one_hot(LABELS)
    found = minimise(lambda b: ((f @ b - y).square().sum(1) + 0.01 * b.square().sum()).sum(), 5, R)
    equal("Eq. 3.4: the closed form is the minimiser", ridge_head(f, LABELS), found)


def test_eigenvectors_minimise_eq_3_3_on_a_sampled_graph():
    """A node's degree is the sum of its weights. Eq. 3.1's push weighs the nodes by degree.

    Eq. 3.3's push treats all nodes alike. So the two losses agree only if all degrees are equal,
    as on the expected graph. On sampled graphs we follow Eq. 3.3.
    """
    graph, tau = sample_graph(block_model(n=3)[0], seed=0), 0.5

    def eq_3_3(f):
        return -2 * (graph * gram(f)).sum() / graph.sum() + (gram(f) + tau).square().mean()

    f = eigen_features(graph, tau)
    found = minimise(eq_3_3, len(graph), D)
    equal("Eq. 3.3: on a sampled graph, eigenvectors minimise it", gram(found), gram(f), tol=1e-4)
    difference = (population_loss(f, graph, tau) - eq_3_3(f)).abs()
    below("Eq. 3.3: with unequal degrees it differs from Eq. 3.1", 0.01, difference)


@pytest.mark.parametrize("tau", [0.0, 0.5])
def test_the_target_error_falls_as_sampled_graphs_grow(tau):
    errors = {}
    for n in [5, 10, 20, 40]:
        expected, domains, labels = block_model(n)
        features = [eigen_features(sample_graph(expected, seed), tau) for seed in range(10)]
        errors[n] = sum(target_error(f, domains, labels) for f in features) / 10
    for few, many in itertools.pairwise(errors):
        claim = f"Theorem 3.1: error at n = {many} and at n = {few}, tau = {tau}"
        below(claim, errors[many], errors[few])


def test_tau_changes_the_target_scores_beyond_the_limit_of_lemma_c4():
    graph, domains, labels = block_model(n=2)
    inside, beyond = (target_scores(best_features(graph, D, t), domains, labels) for t in (0, 1))
    below("Erratum 8: at tau = 1 the target scores do move", 0.001, (inside - beyond).abs().max())


def test_the_block_model_has_p_times_r_eigenvalues_that_are_not_zero():
    rank = torch.linalg.matrix_rank(reduced(block_model(n=5)[0], 0.5))
    equal("Erratum 13: the expected graph has rank p r", rank, P * R)


def test_the_printed_gap_needs_a_fourth_eigenvalue_that_is_not_negative():
    """The printed gap needs rho + gamma >= alpha + beta. Otherwise lambda_d+1 is 0."""
    n, alpha = 40, 0.55  # rho > max(alpha, beta) and min(alpha, beta) > gamma still hold
    eigenvalues = spectrum(block_model(n, alpha=alpha)[0], 0)
    below("Erratum 13: an eigenvalue is negative", eigenvalues[-1], -1e-6)
    printed = n * min(R * (BETA - GAMMA), P * (alpha - GAMMA))
    gap = eigenvalues[D - 1] - eigenvalues[D]
    below("Erratum 13: the gap is under the printed one", gap, printed)


# ---- Theorem 3.4 when W is not symmetric


def test_only_the_symmetric_part_of_the_noise_matrix_counts():
    w = 0.7 * eye(R) + 0.3 * eye(R).roll(1, dims=0)  # 30% of each class move to the next
    found = class_gram(w, R, tau=0.4)
    equal("Erratum 14: H^T H = r (W + W^T) / 2 - tau 11^T", found, R * (w + w.T) / 2 - 0.4)
    below("Erratum 14: it is not r W - tau 11^T", 0.1, (found - (R * w - 0.4)).abs().max())


def test_theorem_3_4_holds_for_noise_that_unbalances_the_classes():
    w, tau = eye(R), 0.4
    w[:2, 0] = torch.tensor([0.75, 0.25])  # a quarter of class 0 is called 1; columns sum to 1

    def eq_c48(f):  # C.49 and C.50, which draw negatives uniformly whatever W is
        return -2 * R * (w[LABELS][:, LABELS] * gram(f)).mean() + (gram(f) + tau).square().mean()

    found = class_means(minimise(eq_c48, len(LABELS), R))
    stated = minimise(lambda h: (R * w - tau - gram(h)).square().sum(), R, R)
    equal("Theorem 3.4: as stated, it needs no symmetry", gram(found), gram(stated))


def test_too_few_dimensions_give_a_best_low_rank_approximation():
    target = R * eye(R) - 0.5
    error = (target - class_gram(eye(R), 2, tau=0.5)).square().sum()
    least = (target - low_rank(target, 2)).square().sum()  # many matrices attain it
    equal("Theorem 3.3: with d = 2, the least error that rank 2 allows", error, least)


def test_a_lighter_positive_is_a_margin_in_infonce():
    z1, z2 = randn(2, 5, 4)
    tau = 0.3
    margin = math.log(1 / (1 - tau))
    sim = gram(F.normalize(torch.cat([z1, z2]), dim=1)) / 0.5
    partner = torch.arange(10).roll(5)
    pos = sim[torch.arange(10), partner]
    neg = sim[same(torch.arange(10) % 5) == 0].view(10, 8)
    for name, top, rest in [
        ("positive times 1 - tau", (1 - tau) * pos.exp(), neg.exp()),
        ("positive minus a margin", (pos - margin).exp(), neg.exp()),
        ("negatives plus a margin", pos.exp(), (neg + margin).exp()),
    ]:
        form = -(top / (top + rest.sum(dim=1))).log().mean()
        equal(f"Eq. A.1: {name}", infonce_loss(z1, z2, tau=tau), form)
    plain = F.cross_entropy(sim.fill_diagonal_(-math.inf), partner)
    equal("Eq. A.1: tau = 0 is plain InfoNCE", infonce_loss(z1, z2), plain)


def test_without_labels_the_halved_pull_doubles_the_theorems_tau():
    z1, z2 = randn(2, 6, 4)
    tau, mu = 0.3, 5.0
    two_views = torch.eye(12, dtype=torch.double).roll(6, dims=0)  # no view is its own positive
    z = F.normalize(torch.cat([z1, z2]), dim=1)
    table_7 = spectral_loss(z1, z2, tau=tau, mu=mu)
    doubled = population_loss((2 * mu) ** 0.5 * z, two_views, 2 * mu * tau) / (4 * mu) - 1
    equal("Erratum 1: without labels, Table 7 is Eq. 3.1 at 2 mu tau", table_7, doubled)
    undoubled = population_loss(mu**0.5 * z, two_views, mu * tau) / mu
    below("Erratum 1: and it is not Eq. 3.1 at mu tau", 0.1, (table_7 - undoubled).abs())
