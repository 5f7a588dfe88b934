"""The mathematics of Zhou et al. (ICLR 2024), executed: python test_specl.py

Each line of output is one claim, computed in two independent ways in float64. Where a theorem
speaks of a minimiser, one way is to optimise free features, with no network and no formula.
Words after the command choose checks by name: python test_specl.py reference
docs/theory.md explains the claims, and docs/errata.md the errata that are numbered here.
"""

import math
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from specl import decompose, infonce_loss, optimal_shares, population_loss, spectral_loss

# ---- Tools


def report(holds: bool, claim: str, left: float, sign: str, right: float) -> None:
    print(f"{'ok' if holds else 'FAIL':4} {claim:66} {left:z11.6f} {sign} {right:z11.6f}")
    if not holds:
        raise AssertionError(f"{claim}: expected {left} {sign} {right}")


def equal(claim: str, left: Tensor | float, right: Tensor | float, tol: float = 1e-5) -> None:
    """Matrices must agree in every entry. The entry in which they differ most is printed."""
    a, b = torch.broadcast_tensors(*(torch.as_tensor(x, dtype=torch.double) for x in (left, right)))
    worst = (a - b).abs().argmax()
    x, y = a.flatten()[worst].item(), b.flatten()[worst].item()
    report(abs(x - y) <= tol, claim, x, "=", y)


def below(claim: str, small: Tensor | float, large: Tensor | float) -> None:
    report(bool(small < large), claim, float(small), "<", float(large))


def randn(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.double)


def eye(size: int) -> Tensor:
    return torch.eye(size, dtype=torch.double)


def same(labels: Tensor) -> Tensor:
    """The graph that joins the samples with equal labels."""
    return (labels[:, None] == labels[None, :]).double()


def minimise(loss: Callable[[Tensor], Tensor], *shape: int) -> Tensor:
    """The tensor of this shape that minimises the loss, by L-BFGS from a random start."""
    x = randn(*shape).requires_grad_()
    optimizer = torch.optim.LBFGS([x], max_iter=300, history_size=20, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        value = 1e8 * loss(x)  # L-BFGS has absolute tolerances; this makes it use every digit
        value.backward()
        return value

    optimizer.step(closure)
    return x.detach()


def best_features(graph: Tensor, d: int, tau: float) -> Tensor:
    """The free features, N x d, that minimise Eq. 3.1 on this graph."""
    return minimise(lambda f: population_loss(f, graph, tau), len(graph), d)


def gram(f: Tensor) -> Tensor:
    """All inner products of rows: what the loss sees, so all that a theorem can determine."""
    return f @ f.T


def reduced(graph: Tensor, tau: float) -> Tensor:
    """The uniform reduction of Eq. 3.3: every weight loses tau * |E| / N^2."""
    return graph - tau * graph.mean()


def low_rank(matrix: Tensor, d: int) -> Tensor:
    u, s, vh = torch.linalg.svd(matrix)
    return u[:, :d] * s[:d] @ vh[:d]


# ---- Section 3.1: one loss, read in three ways


def test_tau_is_a_penalty_on_the_mean() -> None:
    """With M = E[f f^T]: R0 = 2 tr M - 2 E[f . f+] and R1 = ||M||^2 - 2 tr M + d.

    The square in Eq. 3.1 expands to ||M||^2 + 2 tau R2 + tau^2.
    """
    f1, f2 = randn(2, 6, 3) + 0.5
    pairs = eye(12).roll(6, dims=0)  # node i is joined to its other view, node i + 6
    r0, r1, r2 = decompose(f1, f2)
    for name, tau in [("2.1", 0), ("3.2", 0.7)]:  # erratum 4: the constant is tau^2 - d
        loss = population_loss(torch.cat([f1, f2]), pairs, tau)
        claim = f"Eq. {name}: loss = R0 + R1 + 2 tau R2 + tau^2 - d, at tau = {tau}"
        equal(claim, loss, r0 + r1 + 2 * tau * r2 + tau**2 - 3)


def test_the_loss_factorises_the_uniformly_reduced_graph() -> None:
    size, d, tau = 9, 3, 0.5
    weights = randn(size).exp()
    graph = gram(torch.stack([weights.roll(i) for i in range(size)]))  # all degrees are equal
    target = size / graph.sum() * reduced(graph, tau)
    f = randn(size, d, seed=1)
    error = (target - gram(f) / size).square().sum()
    constant = tau**2 - target.square().sum()
    loss = population_loss(f, graph, tau)
    equal("Eq. 3.3: loss = factorisation error + constant", loss, error + constant)
    found = gram(best_features(graph, d, tau)) / size
    equal("Eq. 3.3: the minimiser is the best rank-3 approximation", found, low_rank(target, d))


def test_table_7_is_eq_3_1_on_a_sphere_with_another_tau() -> None:
    z1, z2 = randn(2, 6, 4)
    tau, mu = 0.3, 5.0
    f = math.sqrt(mu) * F.normalize(torch.cat([z1, z2]), dim=1)
    for name, labels in [("no labels", None), ("labels", torch.arange(6) % 3)]:
        graph = same((torch.arange(6) if labels is None else labels).repeat(2))
        table_7 = spectral_loss(z1, z2, labels, tau=tau, mu=mu)
        theory = population_loss(f, graph, mu * tau) / mu
        equal(f"Erratum 1: Table 7 = Eq. 3.1 at mu * tau, over mu ({name})", table_7, theory)


def test_table_7_counts_a_view_as_its_own_positive() -> None:
    z1, z2 = randn(2, 6, 4)
    first_term = 2 * spectral_loss(z1, z2, mu=1) - spectral_loss(z1, z2, mu=2)  # mu cancels
    cosine = F.cosine_similarity(z1, z2).mean()
    equal("Erratum 2: Table 7's first term is -(1 + mean cosine)", first_term, -(1 + cosine))


def test_table_7_needs_its_labels_as_a_column() -> None:
    labels = torch.tensor([0, 1, 0, 2])
    as_printed = torch.eq(labels, labels.t()).repeat(2, 2)
    below("Erratum 3: with 1-D labels the mask has too few rows", len(as_printed), 2 * len(labels))


def test_the_losses_give_their_reference_values() -> None:
    z1 = torch.tensor([[1, 2, 0], [0, 1, -1], [3, 0, 1], [-1, 1, 1]]).double()
    z2 = torch.tensor([[1, 1, 0], [1, 2, -2], [2, -1, 1], [0, 1, 2]]).double()
    y = torch.tensor([0, 1, 0, 2])
    for tau, values in [
        (0.0, [1.580818, 1.981006, 0.955492, 1.342325]),
        (0.5, [7.320574, 7.720763, 1.429821, 1.729482]),
    ]:  # by default mu = 10, as in the paper's text (erratum 3), and the temperature is 0.5
        at = f"at tau = {tau} (your value = the reference)"
        equal(f"Table 7 {at}", spectral_loss(z1, z2, tau=tau), values[0])
        equal(f"Table 7 with labels {at}", spectral_loss(z1, z2, y, tau=tau), values[1])
        equal(f"Eq. A.1 {at}", infonce_loss(z1, z2, tau=tau), values[2])
        equal(f"Eq. A.1 with labels {at}", infonce_loss(z1, z2, y, tau=tau), values[3])


# ---- Section 3.2: domain adaptation on the block model

P, R = 3, 4  # domains and classes
RHO, ALPHA, BETA, GAMMA = 0.6, 0.35, 0.3, 0.1  # nodes share both, the class, the domain, neither
D = P + R - 1
ETA = 0.01


def block_model(
    n: int, p: int = P, r: int = R, alpha: float = ALPHA
) -> tuple[Tensor, Tensor, Tensor]:
    """The expected graph, and each node's domain and class; n nodes share a domain and a class."""
    domains, labels, _ = torch.cartesian_prod(torch.arange(p), torch.arange(r), torch.arange(n)).T
    weights = torch.tensor([[GAMMA, alpha], [BETA, RHO]], dtype=torch.double)
    return weights[same(domains).long(), same(labels).long()], domains, labels


def sample_graph(expected: Tensor, seed: int) -> Tensor:
    edges = torch.bernoulli(expected, generator=torch.Generator().manual_seed(seed))
    return edges.triu() + edges.triu(1).T


def eigen_features(graph: Tensor, tau: float) -> Tensor:
    """The minimiser of Eq. 3.3 in closed form: quicker than optimising, for large graphs."""
    values, vectors = torch.linalg.eigh(reduced(graph, tau) / graph.mean())
    return vectors[:, -D:] * values[-D:].clamp(min=0).sqrt()


def centred_one_hot(labels: Tensor) -> Tensor:
    y = F.one_hot(labels).double()
    return y - 1 / y.shape[1]


def ridge_head(f: Tensor, labels: Tensor) -> Tensor:
    """Eq. 3.4, solved: d x r. Its eta stands inside the sum, so it counts once per sample."""
    matrix = f.T @ f + ETA * len(f) * eye(f.shape[1])
    return torch.linalg.solve(matrix, f.T @ centred_one_hot(labels))


def target_scores(f: Tensor, domains: Tensor, labels: Tensor) -> Tensor:
    """Fit the head on domain 0, and apply it to the others."""
    return f[domains > 0] @ ridge_head(f[domains == 0], labels[domains == 0])


def target_error(f: Tensor, domains: Tensor, labels: Tensor) -> float:
    wrong = target_scores(f, domains, labels).argmax(dim=1) != labels[domains > 0]
    return wrong.double().mean().item()


def spectrum(graph: Tensor, tau: float) -> Tensor:
    return torch.linalg.eigvalsh(reduced(graph, tau)).flip(0)  # the largest first


def test_tau_lowers_only_the_first_eigenvalue_of_the_block_model() -> None:
    n, tau = 40, 0.5
    graph, _, _ = block_model(n)
    constant = RHO + (R - 1) * BETA + (P - 1) * ALPHA + (P - 1) * (R - 1) * GAMMA
    of_domains = [RHO - ALPHA + (R - 1) * (BETA - GAMMA)] * (P - 1)
    of_classes = [RHO - BETA + (P - 1) * (ALPHA - GAMMA)] * (R - 1)
    rest = [RHO - ALPHA - BETA + GAMMA] * (P - 1) * (R - 1) + [0] * P * R * (n - 1)
    formula = n * torch.tensor([constant, *of_domains, *of_classes, *rest], dtype=torch.double)
    before, after = spectrum(graph, 0), spectrum(graph, tau)
    equal("Lemma C.4: all 480 eigenvalues in closed form", before, formula)
    equal("Prop. 3.2: lambda_1(tau) = (1 - tau) lambda_1(0)", after[0], (1 - tau) * before[0])
    gap = n * min(R * (BETA - GAMMA), P * (ALPHA - GAMMA))
    equal("Prop. 3.2: tau leaves the gap below lambda_d alone", after[D - 1] - after[D], gap)

    def bound(eigenvalues: Tensor) -> Tensor:  # the part of Eq. 3.6 in which tau appears
        return (eigenvalues[0] / (eigenvalues[D - 1] - eigenvalues[D])) ** 2

    factor = bound(after) / bound(before)
    equal("Theorem 3.1, Prop. 3.2: the bound shrinks by (1 - tau)^2", factor, (1 - tau) ** 2)
    factor = bound(spectrum(graph, 0.71)) / bound(before)  # lambda_2 has taken the lead
    below("Erratum 8: at tau = 0.71 it shrinks by less", (1 - 0.71) ** 2, factor)

    printed = n * min(P * ALPHA + R * (P - 1) * GAMMA, R * BETA + P * (R - 1) * GAMMA)
    mended = n * min(P * ALPHA + P * (R - 1) * GAMMA, R * BETA + R * (P - 1) * GAMMA)
    below("Erratum 7: lambda_1 - lambda_2 as printed is off", printed, before[0] - before[1])
    equal("Erratum 7: lambda_1 - lambda_2, mended", before[0] - before[1], mended)


def test_the_target_prediction_has_a_closed_form_without_tau() -> None:
    n = 2
    graph, domains, labels = block_model(n)
    source, y = domains == 0, centred_one_hot(labels)
    xi = graph.mean() * ETA * R * n
    of_classes = n * (RHO - BETA + (P - 1) * (ALPHA - GAMMA))
    lemma_c4 = of_classes / (of_classes + P * xi) * y[~source]
    for tau in [0, 0.9]:
        scores = target_scores(best_features(graph, D, tau), domains, labels)
        equal(f"Lemma C.4, erratum 8: the same target scores at tau = {tau}", scores, lemma_c4)
    a = low_rank(reduced(graph, tau), D)[:, source]
    lemma_c3 = a[~source] @ torch.linalg.solve(a[source] + xi * eye(R * n), y[source])
    equal("Lemma C.3: the scores follow from the graph alone", scores, lemma_c3)

    spectrum_0 = spectrum(graph, 0)
    limit = (P * ALPHA + R * BETA + (P * R - P - R) * GAMMA) / (P * R) / graph.mean()
    claim = "Errata 1, 8: Lemma C.4's limit on tau is 1 - lambda_d+1 / lambda_1"
    equal(claim, limit, 1 - spectrum_0[D] / spectrum_0[0])


def test_the_target_error_falls_as_a_sampled_graph_grows() -> None:
    errors = []
    for expected, domains, labels in [block_model(n=40), block_model(n=10)]:
        errors.append(target_error(eigen_features(sample_graph(expected, 0), 0.5), domains, labels))
    below("Theorem 3.1: target error on sampled graphs, n = 40 and n = 10", *errors)


def test_the_head_transfers_only_if_alpha_exceeds_gamma() -> None:
    for alpha, error in [(0.35, 0), (0.05, 1)]:
        graph, domains, labels = block_model(n=2, p=2, r=2, alpha=alpha)
        found = target_error(best_features(graph, 3, tau=0.2), domains, labels)
        equal(f"Figure 2: target error at alpha = {alpha}, gamma = {GAMMA}", found, error)


# ---- Section 3.3.1: with labels, each class becomes a point

LABELS = torch.arange(R).repeat_interleave(3)  # three samples of each class


def class_means(f: Tensor) -> Tensor:
    return f.view(R, -1, f.shape[1]).mean(dim=1)


def class_gram(pairs: Tensor, d: int, tau: float) -> Tensor:
    """The paper's H^T H, optimised, when classes c and k are joined with weight pairs[c, k]."""
    return gram(class_means(best_features(pairs[LABELS][:, LABELS], d, tau)))


def test_classes_collapse_to_means_whose_angle_opens_with_tau() -> None:
    f = best_features(same(LABELS), R, tau=0.5)
    h = class_means(f)
    equal("Theorem 3.3: each feature is its class's mean", f, h[LABELS])
    equal("Theorem 3.3: H^T H = r I - tau 11^T", gram(h), R * eye(R) - 0.5)
    for tau in [0, 0.5, 1]:
        g = class_gram(eye(R), R, tau)
        angle, formula = math.acos(g[0, 1] / g[0, 0]), math.acos(-tau / (R - tau))
        claim = f"Theorem 3.3: degrees between two classes at tau = {tau}"
        equal(claim, math.degrees(angle), math.degrees(formula), tol=1e-4)


def test_class_means_form_a_simplex_at_tau_one_and_beyond() -> None:
    simplex = R * (eye(R) - 1 / R)
    g = class_gram(eye(R), R - 1, tau=1)
    equal("Theorem 3.3: a simplex in r - 1 dimensions at tau = 1", g, simplex)
    below("Erratum 5: its printed squared length is too small", (R - 1) * (1 - 1 / R), g[0, 0])
    equal("Erratum 5: tau = 3 has the same minimiser", class_gram(eye(R), R, tau=3), simplex)
    g = class_gram(eye(R), R - 1, tau=0.5)
    equal("Erratum 5: with d = r - 1, so has tau = 0.5", g, simplex)
    below("Erratum 5: so its squared length falls short of r - tau", g[0, 0], R - 0.5)


def test_table_7_has_that_geometry_at_one_value_of_mu() -> None:
    """At tau = 0, a cosine c within a class adds a multiple of -2 c + (mu / r) c^2 to the loss."""

    def cosines(tau: float, mu: float) -> Tensor:
        z = minimise(lambda z: spectral_loss(z[0], z[1], LABELS, tau=tau, mu=mu), 2, 12, 24)
        return gram(F.normalize(z.flatten(end_dim=1), dim=1))

    tau = 0.5  # the theorem's
    found = cosines(tau / (R - tau), mu=R - tau)
    theorem = (R * same(LABELS.repeat(2)) - tau) / (R - tau)
    # On the sphere this minimum is very flat, so the optimiser gets fewer digits than elsewhere.
    equal("Theorem 3.3: the same cosines from Table 7 at mu = r - tau", found, theorem, tol=1e-4)
    equal("Erratum 5: at mu = 10 the cosine within a class is r / mu", cosines(0, 10)[0, 1], R / 10)


# ---- Section 3.3.2: noisy labels

OMEGA = 0.15
NOISE = (1 - R * OMEGA) * eye(R) + OMEGA  # Figure 3's W: 45% of the labels are wrong


def test_tau_subtracts_from_the_noise_matrix() -> None:
    f = best_features(NOISE[LABELS][:, LABELS], R, tau=0.4)
    equal("Theorem 3.4: each feature is its true class's mean", f, class_means(f)[LABELS])
    g = gram(class_means(f))
    equal("Theorem 3.4: H^T H = r W - tau 11^T", g, R * NOISE - 0.4)
    equal("Figure 3, erratum 1: tau = r * 10% leaves 25% noise", 1 - g.trace() / g.sum(), 0.25)
    g = class_gram(NOISE, R, tau=0.6)
    equal("Figure 3: tau = r * 15% leaves none", g / g.sum(dim=1, keepdim=True), eye(R))


def test_enough_tau_makes_symmetric_noise_a_change_of_scale() -> None:
    tau, scale = 0.8, 1 - R * OMEGA
    noisy, clean = class_gram(NOISE, R, tau), class_gram(eye(R), R, (tau - R * OMEGA) / scale)
    equal("Prop. 3.5: the noisy minimiser, rescaled, is a clean one", noisy / scale, clean)


def test_two_noisy_labels_apply_the_noise_twice() -> None:
    """Samples of the true classes c and k share a noisy label with probability (W W^T)[c, k]."""
    true = torch.arange(R).repeat_interleave(20)
    shift = torch.tensor([0] * 11 + [1, 2, 3] * 3).repeat(R)  # 9 of 20 move, exactly as in NOISE
    graph = same((true + shift) % R)
    h = minimise(lambda h: population_loss(h[true], graph, 0.4), R, R)  # one feature a true class
    g = gram(h)
    equal("Erratum 6: in training, H^T H = r W W^T - tau 11^T", g, R * NOISE @ NOISE.T - 0.4)
    below("Erratum 6: so tau = r * 10% leaves more than 25% noise", 0.25, 1 - g.trace() / g.sum())


# ---- Beyond the paper: when tau helps


def test_the_eigenvectors_share_unit_features_as_predicted() -> None:
    graph = (NOISE @ NOISE.T)[LABELS][:, LABELS]  # erratum 6
    eigenvalues = torch.linalg.eigvalsh(graph / graph.sum(dim=1)).flip(0)
    for mu, tau, d in (1, 0, 8), (1, 0.5, 8), (1, 2, 8), (2, 0.1, 8), (10, 0, 8), (10, 0.05, 6):

        def loss(f: Tensor, mu: float = mu, tau: float = tau) -> Tensor:  # Table 7, by erratum 1
            return population_loss(mu**0.5 * F.normalize(f, dim=1), graph, mu * tau)

        z = F.normalize(minimise(loss, len(graph), d), dim=1)
        p = optimal_shares(eigenvalues, d, tau=tau, mu=mu)
        equal(f"Ours: r2 at mu = {mu}, tau = {tau}", z.mean(dim=0).square().sum(), p[0], 1e-4)
        equal("Ours: its rank", 1 / gram(z).square().mean(), 1 / p.square().sum(), 1e-3)


def main() -> None:
    torch.set_num_threads(1)  # the matrices are too small to share out
    tests = {name: test for name, test in globals().items() if name.startswith("test_")}
    tests = {name: tests[name] for name in tests if all(word in name for word in sys.argv[1:])}
    if not tests or sys.version_info < (3, 11):
        sys.exit("error: this needs Python 3.11 or later, and words from the name of a check")
    failed = []
    for name, test in tests.items():
        print(f"\n{name}")
        try:
            test()
        except AssertionError:
            failed.append(name)
    if failed:
        sys.exit(f"\n{len(failed)} of {len(tests)} checks failed: {', '.join(failed)}")
    print(f"\nAll {len(tests)} checks hold.")


if __name__ == "__main__":
    main()
