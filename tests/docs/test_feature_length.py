"""experiments/feature_length.py, on runs whose features differ only in their length."""

import pytest
import torch
from helpers import TINY, on_images, refusal, train

pytest.importorskip("matplotlib")

from experiments import feature_length  # noqa: E402


def lengthen(out, factor):
    """Multiply a run's features, by scaling the backbone's last BatchNorm."""
    saved = torch.load(f"{out}/checkpoint.pt")
    for name in "weight", "bias":
        saved["model"][f"backbone.13.{name}"] *= factor
    del saved["fingerprint"]
    torch.save(saved, f"{out}/checkpoint.pt")


@pytest.mark.parametrize(("script", "more"), [("train_ssl", []), ("train_uda", ["--source", "a"])])
def test_rescaling_undoes_a_change_of_length(script, more, capsys):
    for tau in "0", "1":
        train(script, *on_images(script), *TINY, *more, "--epochs", 0, "--tau", tau, out=tau)
    lengthen("1", 0.01)
    plain, short = feature_length.main(["1", "0"])[script]
    assert short["length"] == pytest.approx(0.01 * plain["length"], rel=1e-3)
    assert short["as they are"][0] < plain["as they are"][0]
    assert short["rescaled"][:2] == plain["as they are"][:2]
    assert f"| {script}, τ = 1, rescaled |" in capsys.readouterr().out
    assert "--tau 0" in refusal("experiments/feature_length", "1")
