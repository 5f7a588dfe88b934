"""What a user of specl.py relies on: symmetries, edge cases, precision, gradients and refusals."""

import ast
import inspect
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import specl
from specl import (
    decompose,
    diagnostics,
    focal_loss,
    gce_loss,
    infonce_loss,
    population_loss,
    spectral_loss,
)
from test_specl import randn, same

Z1, Z2 = randn(2, 6, 4)
LABELS = torch.tensor([0, 1, 0, 2, 1, 0])
GRAPH = same(LABELS) + 0.1

# Each function of specl.py, with the features that it differentiates and its other arguments.
CALLS = {
    "spectral_loss": ((Z1, Z2), {"labels": LABELS, "tau": 0.5}),
    "infonce_loss": ((Z1, Z2), {"labels": LABELS, "tau": 0.5}),
    "population_loss": ((Z1,), {"adjacency": GRAPH, "tau": 0.5}),
    "decompose": ((Z1, Z2), {}),
    "diagnostics": ((Z1, Z2), {}),
    "focal_loss": ((Z1,), {"labels": LABELS}),
    "gce_loss": ((Z1,), {"labels": LABELS}),
}

contrastive = pytest.mark.parametrize("loss", [spectral_loss, infonce_loss])


# ---- Symmetries


@contrastive
@pytest.mark.parametrize("supervised", [False, True])
@pytest.mark.parametrize("change", ["scale", "rotate", "permute", "swap", "rename"])
def test_a_symmetry_leaves_the_loss_unchanged(loss, supervised, change):
    for seed in range(10):
        random = {"generator": torch.Generator().manual_seed(seed)}
        n, d = torch.randint(2, 12, (2,), **random).tolist()
        tau = torch.rand((), **random).item()
        z1, z2 = randn(2, n, d, seed=seed)
        labels = torch.randint(4, (n,), **random)
        order = torch.randperm(n, **random)
        scale1, scale2 = (3 * randn(2, n, 1, seed=seed + 100)).exp()
        rotation = torch.linalg.qr(randn(d, d, seed=seed + 200)).Q
        new1, new2, new_labels = {
            "scale": (z1 * scale1, z2 * scale2, labels),
            "rotate": (z1 @ rotation, z2 @ rotation, labels),
            "permute": (z1[order], z2[order], labels[order]),
            "swap": (z2, z1, labels),
            "rename": (z1, z2, torch.tensor([7, -1, 10**12, 0])[labels]),
        }[change]
        before = loss(z1, z2, labels if supervised else None, tau=tau)
        after = loss(new1, new2, new_labels if supervised else None, tau=tau)
        assert_close(after, before, rtol=1e-10, atol=1e-10)


@contrastive
def test_no_labels_means_a_class_for_each_sample(loss):
    assert_close(loss(Z1, Z2, tau=0.5), loss(Z1, Z2, torch.arange(6), tau=0.5))


# ---- Edge cases

EDGES = {
    "a batch of one": (Z1[:1], Z2[:1], None),
    "a labelled batch of one": (Z1[:1], Z2[:1], LABELS[:1]),
    "one class only": (Z1, Z2, torch.zeros_like(LABELS)),
    "a class with one sample": (Z1, Z2, LABELS),
    "an all-zero row": (Z1 * (LABELS != 2)[:, None], Z2, None),
    "nothing but zeros": (0 * Z1, 0 * Z2, LABELS),
    "equal views": (Z1, Z1, None),
    "one dimension": (Z1[:, :1], Z2[:, :1], None),
}


@contrastive
@pytest.mark.parametrize("case", EDGES)
def test_an_edge_case_has_a_finite_loss_and_gradient(loss, case):
    *views, labels = EDGES[case]
    for tau in (0, 0.5, 0.999):
        z1, z2 = (z.float().requires_grad_() for z in views)
        value = loss(z1, z2, labels, tau=tau)
        assert all(t.isfinite().all() for t in (value, *torch.autograd.grad(value, (z1, z2))))


def test_a_low_temperature_does_not_overflow():
    found = infonce_loss(Z1.float(), Z2.float(), temperature=1e-3)
    assert_close(found, infonce_loss(Z1, Z2, temperature=1e-3).float())


@pytest.mark.parametrize("loss", [focal_loss, partial(focal_loss, gamma=0.5), gce_loss])
def test_a_baseline_stays_finite_when_it_is_certain(loss):
    logits = torch.tensor([[1e4, -1e4], [1e4, -1e4]], requires_grad=True)
    value = loss(logits, torch.tensor([0, 1]))  # once right, once wrong
    assert value.isfinite() and torch.autograd.grad(value, logits)[0].isfinite().all()


# ---- Precision and gradients


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_computed_in_float32(name, half, autocast):
    function, (features, options) = getattr(specl, name), CALLS[name]
    features = [(300 * z).to(half) for z in features]  # the squares would overflow float16
    expected = function(*(z.float() for z in features), **options)
    with torch.autocast("cpu", dtype=half, enabled=autocast):
        found = function(*features, **options)
    assert_close(found, expected, rtol=0, atol=0)  # compares the dtypes too


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_float32_and_float64_are_kept(name, dtype):
    features, options = CALLS[name]
    with torch.autocast("cpu", dtype=torch.bfloat16):
        found = getattr(specl, name)(*(z.to(dtype) for z in features), **options)
    values = found.values() if isinstance(found, dict) else found
    assert {v.dtype for v in ([found] if torch.is_tensor(found) else values)} == {dtype}


@pytest.mark.parametrize("name", [name for name in CALLS if name != "diagnostics"])
def test_the_gradient_matches_finite_differences(name):
    features, options = CALLS[name]
    features = [z.clone().requires_grad_() for z in features]
    assert torch.autograd.gradcheck(partial(getattr(specl, name), **options), features)


@contrastive
def test_the_gradient_without_labels_matches_finite_differences(loss):
    features = [z.clone().requires_grad_() for z in (Z1, Z2)]
    assert torch.autograd.gradcheck(partial(loss, tau=0.5), features)


# ---- Values, from plain arithmetic


def label_probabilities():
    rows = zip(Z1.tolist(), LABELS.tolist(), strict=True)
    return [math.exp(row[label]) / sum(map(math.exp, row)) for row, label in rows]


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_loss_weighs_cross_entropy_by_the_doubt(gamma):
    terms = [-((1 - p) ** gamma) * math.log(p) for p in label_probabilities()]
    assert focal_loss(Z1, LABELS, gamma=gamma).item() == pytest.approx(sum(terms) / 6, rel=1e-12)


@pytest.mark.parametrize("q", [0.1, 0.7, 1])
def test_gce_loss_is_a_power_of_the_probability(q):
    terms = [(1 - p**q) / q for p in label_probabilities()]
    assert gce_loss(Z1, LABELS, q=q).item() == pytest.approx(sum(terms) / 6, rel=1e-12)


def test_both_baselines_have_cross_entropy_as_a_limit():
    assert_close(focal_loss(Z1, LABELS, gamma=0), F.cross_entropy(Z1, LABELS))
    assert_close(gce_loss(Z1, LABELS, q=1e-10), F.cross_entropy(Z1, LABELS))


def test_the_baselines_default_to_their_authors_choices():
    assert focal_loss(Z1, LABELS) == focal_loss(Z1, LABELS, gamma=2)
    assert gce_loss(Z1, LABELS) == gce_loss(Z1, LABELS, q=0.7)


def test_diagnostics_are_the_terms_of_eq_3_2_on_unit_vectors():
    r0, r1, r2 = decompose(F.normalize(Z1, dim=1), F.normalize(Z2, dim=1))
    d = Z1.shape[1]
    assert_close(diagnostics(Z1, Z2), {"r0": r0, "r2": r2, "rank": 1 / (r1 - d + 2)})


@pytest.mark.parametrize("directions", [1, 3, 8])
def test_rank_counts_the_directions_in_use(directions):
    z = torch.eye(8)[:directions].repeat(2, 1).requires_grad_()
    rank = diagnostics(z, z)["rank"]
    assert rank.item() == pytest.approx(directions) and not rank.requires_grad


# ---- Refusals


@pytest.mark.parametrize("function", [spectral_loss, infonce_loss, decompose])
@pytest.mark.parametrize(
    "views", [(Z1, Z2[:5]), (Z1, Z2[:, :3]), (Z1[0], Z2[0]), (Z1[None], Z2[None]), (Z1[:0], Z2[:0])]
)
def test_views_of_the_wrong_shape_are_refused(function, views):
    with pytest.raises(ValueError, match="N x d"):
        function(*views)


@pytest.mark.parametrize("name", ["spectral_loss", "infonce_loss", "focal_loss", "gce_loss"])
@pytest.mark.parametrize("labels", [LABELS[:5], LABELS[:, None], LABELS.repeat(2)])
def test_labels_of_the_wrong_shape_are_refused(name, labels):
    with pytest.raises(ValueError, match="labels"):
        getattr(specl, name)(*CALLS[name][0], labels)


@pytest.mark.parametrize("graph", [GRAPH[:5, :5], GRAPH[:, :5], GRAPH[0]])
def test_a_graph_of_the_wrong_shape_is_refused(graph):
    with pytest.raises(ValueError, match="adjacency"):
        population_loss(Z1, graph)


@pytest.mark.parametrize(
    ("name", "option", "values"),
    [
        ("spectral_loss", "tau", [-0.1, math.inf]),
        ("spectral_loss", "mu", [0, -1, math.inf]),
        ("infonce_loss", "tau", [-0.1, 1]),
        ("infonce_loss", "temperature", [0, -1]),
        ("population_loss", "tau", [-0.1, math.inf]),
        ("focal_loss", "gamma", [-1]),
        ("gce_loss", "q", [0, 1.1]),
    ],
)
def test_a_setting_out_of_range_is_refused(name, option, values):
    features, options = CALLS[name]
    for value in [*values, math.nan]:
        with pytest.raises(ValueError, match=option):
            getattr(specl, name)(*features, **options | {option: value})


# ---- Pasting


@pytest.mark.parametrize("name", CALLS)
def test_a_function_works_when_pasted_alone_under_the_imports(name):
    statements = ast.parse(inspect.getsource(specl)).body
    imports = [ast.unparse(s) for s in statements if isinstance(s, ast.Import | ast.ImportFrom)]
    assert {line.split()[1].split(".")[0] for line in imports} == {"math", "torch"}
    function, (features, options), pasted = getattr(specl, name), CALLS[name], {}
    exec("\n".join([*imports, inspect.getsource(function)]), pasted)
    assert_close(pasted[name](*features, **options), function(*features, **options))
