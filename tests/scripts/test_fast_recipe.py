"""--recipe fast, and its ingredients one by one."""

import numpy as np
import pytest
import torch
from helpers import (
    DEMOS_NETWORK,
    SCRIPTS,
    fall_of_the_loss,
    interrupted_after,
    on_images,
    refusal,
    run,
    same_weights,
    train,
    unscored,
    weights,
)

import augment
import train_ssl
from model import Muon, orthogonalise

FAST = ["--recipe", "fast", "--arch", "pooled", "--width", 32]


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_newton_schulz_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).double()
    u, _, v = torch.linalg.svd(x, full_matrices=False)
    result = u.T @ orthogonalise(u * torch.logspace(-1.5, -0.2, 8) @ v) @ v.T
    torch.testing.assert_close(result, result.diag().diag())
    assert 0.65 < result.diag().min() < result.diag().max() < 1.25


def test_muon_follows_nesterovs_direction_at_a_fixed_pace():
    ours, theirs = (torch.zeros(5, requires_grad=True) for _ in range(2))
    optimizers = Muon([ours], 0.1), torch.optim.SGD([theirs], 1, momentum=0.9, nesterov=True)
    for gradient in torch.randn(3, 5, generator=torch.Generator().manual_seed(0)):
        before = ours.detach().clone(), theirs.detach().clone()
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
        direction = torch.nn.functional.normalize(theirs - before[1], dim=0)
        torch.testing.assert_close(ours - before[0], 0.1 * direction)


def test_the_geometric_mix_takes_a_tables_low_outliers_for_zero():
    x = torch.tensor([[-1.0, 0.5], [0.5, 0.5]])
    torch.testing.assert_close(augment.geometric_mix(x), torch.tensor([[0, 0.5], [0, 0.5]]))


def test_a_smaller_crop_is_the_box_resized():
    images = torch.rand(1, 3, 20, 20)
    box, mirror = torch.tensor([[2.0, 4, 12, 10]]), torch.tensor([False])
    expected = torch.nn.functional.interpolate(images[..., 2:14, 4:14], 8, mode="bilinear")
    torch.testing.assert_close(augment.crop(images, box, mirror, out=8), expected)
    assert augment.simsiam(images, scale=0.8).shape == (1, 3, 16, 16)


@pytest.mark.parametrize(
    ("script", "precision"),
    [*((script, "fp32") for script in SCRIPTS), ("train_ssl", "bf16"), ("train_ssl", "fp16")],
)
def test_it_learns_and_resumes_bit_for_bit(script, precision):
    flags = [*on_images(script), *FAST, "--epochs", 2, "--precision", precision]
    whole = train(script, *flags, out="whole")
    with interrupted_after(1):
        run(script, *flags, "--out", "out")
    train(script, *flags)
    assert same_weights("whole", "out") and whole.get("linear", whole.get("average")) > 70
    assert fall_of_the_loss() > 0.7


def test_each_ingredient_changes_the_weights_of_the_papers_recipe():
    changes = ["", "--optimizer muon", "--view-scale 0.5", "--no-blur", "--views binary"]
    changes += ["--arch pooled --width 32", "--views simsiam+dacl --view-scale 0.5"]
    for i, change in enumerate(changes):
        flags = [*unscored("train_ssl"), *DEMOS_NETWORK, "--limit", 16, "--epochs", 1]
        train("train_ssl", *flags, *change.split(), out=f"{i}")
    learnt = {weights(f"{i}")["backbone.1.weight"].sum().item() for i in range(len(changes))}
    assert len(learnt) == len(changes)


def test_a_flag_overrides_it_and_the_folder_is_named_for_that_alone():
    args = train_ssl.parse_args(["--recipe", "fast", "--blur"])
    assert (args.optimizer, args.blur) == ("muon", True)
    assert args.out == "runs/ssl-demo-blur=True-recipe=fast"
    assert "--view-scale 1" in refusal("train_ssl", "--recipe", "fast", "--arch", "mlp")


@pytest.mark.parametrize("script", ["train_ssl", "train_sup"])
def test_a_table_gets_a_shallow_network_and_the_binary_mix(script):
    y = np.arange(600) % 3
    x = np.random.default_rng(0).normal(size=(600, 12)) + 3 * np.eye(3)[y].repeat(4, axis=1)
    np.savez("table.npz", x_train=x, y_train=y)
    result = train(script, "--dataset", "table.npz", "--recipe", "fast", "--epochs", 2)
    assert (result["args"]["arch"], result["args"]["views"]) == ("mlp", "binary")
    assert result["linear"] > 95 and fall_of_the_loss() > 0.3
