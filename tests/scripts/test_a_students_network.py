"""A student's network may do anything that PyTorch allows."""

from pathlib import Path

import pytest
import torch
from helpers import (
    DEMOS_NETWORK,
    ROOT,
    interrupted_after,
    on_images,
    refusal,
    run,
    same_weights,
    took_a_step,
    train,
)
from torch import nn

import data
import model
import train_ssl
from plumbing import devices


class KeepsItsOutput(nn.Module):
    def forward(self, x):
        self.last = x
        return x


EDITS = {
    "weight_norm": lambda network: nn.utils.weight_norm(network.backbone[1]),
    "spectral_norm": lambda network: nn.utils.spectral_norm(network.backbone[1]),
    "an activation": lambda network: network.backbone.append(KeepsItsOutput()),
    "a parameter": lambda network: setattr(network, "scale", nn.Parameter(torch.ones(()))),
}


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("edit", EDITS)
def test_it_trains_continues_and_loads(edit, monkeypatch):
    def edited(self, *args, real=model.Encoder.__init__, **options):
        real(self, *args, **options)
        EDITS[edit](self)

    monkeypatch.setattr(model.Encoder, "__init__", edited)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    flags = [*on_images("train_ssl"), *DEMOS_NETWORK, "--limit", 16]
    assert devices.precision_for(model.Encoder("small"), train_ssl.parse_args([])) == "bf16"
    train("train_ssl", *flags, out="whole")
    with interrupted_after(1):
        run("train_ssl", *flags, "--out", "out")
    train("train_ssl", *flags)
    assert same_weights("whole", "out") and model.load("out")(torch.rand(2, 3, 8, 8)).shape == (
        2,
        256,
    )
    assert "test accuracy" in run("probe", "--checkpoint", "out").stdout and took_a_step()


def test_another_rounding_is_no_edit():
    train("train_ssl", *on_images("train_ssl"), "--epochs", 0)
    saved = torch.load("out/checkpoint.pt")
    saved["fingerprint"]["backbone"] *= 1.01
    torch.save(saved, "out/checkpoint.pt")
    with torch.autocast("cpu"):
        assert model.load("out").shape == [3, 16, 16]


def test_a_predictor_that_no_checkpoint_would_hold_is_refused_until_it_is_in_state():
    source = (ROOT / "train_ssl.py").read_text("utf-8")
    added = "    predictor = nn.Linear(128, 7)\n"
    added += '    optimizer.add_param_group({"params": predictor.parameters()})\n'
    source = source.replace("    steps = args", f"{added}    steps = args")
    script, flags = Path("mine").resolve(), [*on_images("train_ssl"), "--epochs", 0]
    Path("mine.py").write_text(source, "utf-8")
    line = refusal(script, *flags)
    assert "[7, 128]" in line and "state" in line
    Path("mine.py").write_text(source.replace("state = {", 'state = {"p": predictor, '), "utf-8")
    assert "linear" in train(script, *flags)


def test_a_key_of_a_recipe_needs_no_flag(monkeypatch):
    monkeypatch.setitem(data.RECIPES["demo"], "momentum", 0.5)
    args = train_ssl.parse_args([])
    assert (args.momentum, args.out) == (0.5, "runs/ssl-demo")


def test_a_linear_projection_is_not_taken_for_a_classifier(monkeypatch):
    monkeypatch.setattr(model, "projection", lambda widths, bn: torch.nn.Linear(widths[0], 128))
    assert train("train_ssl", *on_images("train_ssl"), "--epochs", 0)["linear"] > 90
