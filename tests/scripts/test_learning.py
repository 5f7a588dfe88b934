"""Each script learns. `make quick` runs this file, so keep it fast."""

import pytest
from helpers import DEMOS_NETWORK, SCRIPTS, fall_of_the_loss, log, on_images, train


@pytest.mark.parametrize(
    ("script", "loss"),
    [*((s, "spectral") for s in SCRIPTS), ("train_ssl", "infonce"), ("train_sup", "infonce")],
)
def test_training_lowers_the_loss_and_separates_the_classes(script, loss):
    noise = ["--noise", 0.1] if script == "train_noisy" else []
    network = DEMOS_NETWORK if script == "train_ssl" else []
    result = train(script, *on_images(script), *network, *noise, "--loss", loss, "--epochs", 10)
    assert log()[-1]["loss"] < log()[0]["loss"] - 0.2
    keys = ["average"] if script == "train_uda" else ["linear", "knn"]
    assert min(result[key] for key in keys) > 90 and result["train_size"] == 64


@pytest.mark.parametrize("arch", ["pooled", "mlp"])
def test_a_backbone_trains_with_the_fast_recipe(arch):
    flags = ["--recipe", "fast", "--arch", arch, "--image-size", 8, "--view-scale", 1]
    result = train("train_sup", *on_images("train_sup"), *flags, "--limit", 32, "--epochs", 6)
    assert result["linear"] > 25 and fall_of_the_loss() > 1
