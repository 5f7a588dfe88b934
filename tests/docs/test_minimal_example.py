"""examples/minimal.py, pasted as a notebook's cell."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from helpers import ROOT

from specl import spectral_loss

SOURCE = (ROOT / "examples/minimal.py").read_text("utf-8")


@pytest.mark.parametrize(("tau", "mu"), [(0, 10), (0.5, 10), (1, 2)])
def test_its_loss_is_the_librarys(tau, mu):
    exec(SOURCE, cell := {"__name__": "pasted"})
    z1, z2 = torch.randn(2, 9, 5, generator=torch.Generator().manual_seed(0))
    expected = spectral_loss(z1, z2, tau=tau, mu=mu)
    torch.testing.assert_close(cell["spectral_loss"](z1, z2, tau, mu), expected)


def test_it_gains_three_points_on_the_demos_images(monkeypatch, capsys):
    def demo(root, train, download):
        with np.load(ROOT / "assets/demo.npz") as arrays:
            x, y = (arrays[f"{key}_{'train' if train else 'test'}"] for key in "xy")
        y = np.unique(y, return_inverse=True)[1]
        return SimpleNamespace(data=torch.from_numpy(x), targets=torch.from_numpy(y))

    monkeypatch.setattr(torchvision.datasets, "FashionMNIST", demo)
    exec(
        SOURCE.replace("EPOCHS, BATCH_SIZE, LR = 8", "EPOCHS, BATCH_SIZE, LR = 4"),
        {"__name__": "__main__"},
    )
    before, after = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert after > before + 3 > 50


def test_its_loss_and_the_readmes_are_finite_for_a_zero_row_in_fp16():
    z1, z2 = torch.eye(3, 4).half(), torch.zeros(3, 4).half()
    exec(SOURCE, cell := {"__name__": "pasted"})
    readme = (ROOT / "README.md").read_text("utf-8").split("```python")[1].split("```")[0]
    exec(readme, cell := cell | dict(z1=z1, z2=z2, tau=0.5, mu=10))
    for loss in cell["loss"], cell["spectral_loss"](z1, z2, 0.5, 10):
        torch.testing.assert_close(loss, spectral_loss(z1, z2, tau=0.5))
