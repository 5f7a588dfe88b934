"""--recipe photos, and its backbone."""

import numpy as np
import pytest
import torch
from helpers import SCRIPTS, fall_of_the_loss, on_images, refusal, train

import data
import train_ssl
from model import TopAndBottom

PHOTOS = ["--recipe", "photos", "--arch", "halves", "--width", 32]


@pytest.mark.parametrize("height", [1, 2, 5, 8])
def test_the_halves_are_those_of_torchs_adaptive_pooling(height):
    x = torch.randn(3, 4, height, 6, generator=torch.Generator().manual_seed(0))
    top, bottom = torch.nn.functional.adaptive_avg_pool2d(x, (2, 1))[..., 0].unbind(dim=2)
    torch.testing.assert_close(TopAndBottom()(x), torch.cat([top, bottom], dim=1))


@pytest.mark.parametrize("script", SCRIPTS)
def test_it_learns(script):  # test_fast_recipe.py shows that a run with Muon continues
    result = train(script, *on_images(script), *PHOTOS, "--epochs", 6)
    assert result.get("linear", result.get("average")) > 70 and fall_of_the_loss() > 1
    assert result["args"]["view_scale"] == data.RECIPES["photos"]["view_scale"]


def test_it_brings_its_own_backbone_and_a_flag_overrides_it():
    args = train_ssl.parse_args(["--recipe", "photos", "--epochs", "2"])
    assert (args.arch, args.epochs) == ("halves", 2)
    assert args.out == "runs/ssl-demo-epochs=2-recipe=photos"


@pytest.mark.parametrize("flags", [["--recipe", "photos"], ["--arch", "halves"]])
def test_a_table_is_refused(flags):
    np.savez("t.npz", x_train=np.random.default_rng(0).random((20, 3)), y_train=np.arange(20) % 2)
    assert " ".join(flags) in refusal("train_ssl", "--dataset", "t.npz", "--batch-size", 2, *flags)
