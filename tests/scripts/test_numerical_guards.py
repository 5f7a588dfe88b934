"""What could spoil the weights in silence: a bad gradient, or a frozen layer that changes."""

from argparse import Namespace

import pytest
import torch
from helpers import on_images, refusal, train, weights

import model
import specl
from plumbing import devices


def test_a_gradient_that_is_not_finite_stops_the_run_although_the_clip_would_hide_it(monkeypatch):
    real = specl.spectral_loss

    def steep(*args, **options):
        loss = real(*args, **options)
        loss.register_hook(lambda gradient: 1e30 * gradient)  # the norm overflows, and no entry
        return loss

    monkeypatch.setattr(specl, "spectral_loss", steep)
    assert "not finite" in refusal("train_ssl", *on_images("train_ssl"))


@pytest.mark.parametrize(
    ("arch", "side", "expected"),
    [("resnet50", 16, "fp32"), ("small", 4, "fp32"), ("small", 16, "bf16")],
)
def test_auto_avoids_bf16_where_a_cpu_gets_its_gradient_wrong(arch, side, expected, monkeypatch):
    monkeypatch.setattr(devices, "precision", lambda asked, device: "bf16")
    args = Namespace(precision="auto", view_scale=0.5, image_size=2 * side)
    assert devices.precision_for(model.Encoder(arch), args) == expected


def test_a_backbone_that_a_student_froze_keeps_its_statistics_and_its_mode(monkeypatch):
    train("train_ssl", *on_images("train_ssl"), out="first")
    real = model.Encoder.__init__

    def frozen(self, *args, **options):
        real(self, *args, **options)
        self.backbone.eval().requires_grad_(False)

    monkeypatch.setattr(model.Encoder, "__init__", frozen)
    train("train_sup", *on_images("train_sup"), "--init", "first", "--eval-every", 1)
    before, after = weights("first"), weights()
    changed = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"head"} and not torch.equal(before["head.0.weight"], after["head.0.weight"])
