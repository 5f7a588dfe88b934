"""examples/graph.py, run as a notebook's cells."""

import math
from pathlib import Path

import pytest
import torch
from helpers import ROOT

from specl import population_loss

pytest.importorskip("matplotlib").use("agg")


def test_the_network_finds_the_exact_answer_and_tau_undoes_the_wrong_connections():
    exec((ROOT / "examples/graph.py").read_text("utf-8"), cells := {})
    assert Path("graph.png").exists()

    f, epsilon = torch.randn(300, 3), cells["EPSILON"]
    for graph, tau in cells["cases"].values():
        torch.testing.assert_close(
            cells["spectral_loss"](f, graph, tau), population_loss(f, graph, tau)
        )

    # Three separate clouds would have exactly these eigenvalues, and these cosines between them.
    expected = [([1, 1, 1], 0), ([1, 1 - epsilon, 1 - epsilon], epsilon / (3 - 2 * epsilon))]
    expected.append(([1 - epsilon] * 3, 0))
    for result, (eigenvalues, cosine) in zip(cells["results"], expected, strict=True):
        values, _, _, error, angles = result
        assert values[:3].tolist() == pytest.approx(eigenvalues, abs=0.03) and error < 0.03
        assert angles.tolist() == pytest.approx([math.degrees(math.acos(cosine))] * 3, abs=2)
