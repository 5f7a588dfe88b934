"""examples/minimal.py and the README's step, pasted as a notebook's cell."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from helpers import ROOT

import augment
import data
from model import Encoder
from specl import diagnostics, spectral_loss

SOURCE = (ROOT / "examples/minimal.py").read_text("utf-8")
README = (ROOT / "README.md").read_text("utf-8").split("```python")[1].split("```")[0]


@pytest.mark.parametrize(("tau", "mu"), [(0, 10), (0.5, 10), (1, 2)])
def test_its_loss_is_the_librarys(tau, mu):
    exec(SOURCE, cell := {"__name__": "pasted"})
    z1, z2 = torch.randn(2, 9, 5, generator=torch.Generator().manual_seed(0))
    expected = spectral_loss(z1, z2, tau=tau, mu=mu)
    torch.testing.assert_close(cell["spectral_loss"](z1, z2, tau, mu), expected)


def test_its_call_of_the_loss_also_suits_the_librarys():
    (call,) = re.findall(r"loss = (spectral_loss.*)", SOURCE)
    assert (
        eval(call, dict(spectral_loss=spectral_loss, z1=torch.eye(2), z2=torch.eye(2), TAU=0, MU=2))
        == -1
    )


def test_it_gains_two_points_on_the_demos_images(monkeypatch, capsys):
    def demo(root, train, download):
        with np.load(ROOT / "assets/demo.npz") as arrays:
            x, y = (arrays[f"{key}_{'train' if train else 'test'}"] for key in "xy")
        y = np.unique(y, return_inverse=True)[1]
        return SimpleNamespace(data=torch.from_numpy(x), targets=torch.from_numpy(y))

    monkeypatch.setattr(torchvision.datasets, "FashionMNIST", demo)
    shorter = SOURCE.replace("LR = 8, 128", "LR = 5, 64").replace("count=8000", "count=2000")
    exec(shorter, {"__name__": "__main__"})
    before, after = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert after > before + 2 > 50


def test_its_loss_and_the_readmes_are_finite_for_a_zero_row_in_fp16():
    z1, z2 = torch.eye(3, 4).half(), torch.zeros(3, 4).half()
    exec(SOURCE, cell := {"__name__": "pasted"})
    exec(README, cell)
    network = torch.nn.Linear(4, 4, bias=False).half()
    torch.nn.init.eye_(network.weight)
    step = cell["train_step"](network, torch.optim.SGD(network.parameters()), z1, z2)
    for loss in step, cell["spectral_loss"](z1, z2, 0.5, 10):
        assert float(loss) == pytest.approx(spectral_loss(z1, z2, tau=0.5).item())


def test_the_readmes_step_does_not_collapse_under_plain_sgd():
    exec(README, cell := {})
    torch.manual_seed(0)
    images, network = data.demo("demo", 12, 2048).train.x / 255, Encoder("pooled", width=32)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    for x in images.split(128) * 2:
        views = augment.simsiam(x), augment.simsiam(x)
        cell["train_step"](network, optimizer, *views)
    assert diagnostics(*map(network, views))["rank"] > 10  # without the clip, it is about 3
