"""The paper's networks end their head in a BatchNorm, if they are trained from scratch."""

import importlib
import shlex
from unittest import mock

import pytest
import torch
from helpers import (
    SCRIPTS,
    interrupted_after,
    log,
    refusal,
    run,
    save_images,
    train,
    weights,
)

import data
import model
import train_noisy
import train_ssl


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--dataset digits", True),
        ("--dataset domainnet", True),
        ("--arch preact18", True),
        ("--dataset digits --no-output-bn", False),
        ("--dataset digits --recipe photos", False),
        ("--dataset digits --arch small", False),
        ("", False),
        ("--output-bn", True),
    ],
)
def test_only_the_papers_networks_get_it_by_default(script, flags, expected):
    assert importlib.import_module(script).parse_args(flags.split()).output_bn is expected


def test_published_weights_and_baselines_do_not_get_it():
    torch.save({"conv1.weight": torch.zeros(1)}, "w.pth")
    assert train_ssl.parse_args(["--dataset", "cifar10", "--init", "w.pth"]).output_bn is False
    assert train_noisy.parse_args(["--dataset", "cifar10", "--loss", "ce"]).output_bn is False


@pytest.mark.parametrize(
    ("flags", "end"),
    [("", ""), ("--output-bn", "-output_bn=True"), ("--no-output-bn", "-output_bn=False")],
)
def test_only_a_given_flag_names_the_folder(flags, end):
    args = train_ssl.parse_args(["--dataset", "cifar10", *flags.split()])
    assert args.out == f"runs/ssl-cifar10{end}"


def test_a_run_from_before_this_default_opens_serves_as_init_and_continues_by_its_refusal():
    flags = ["--dataset", save_images("a.npz", 8, y_train=None, y_test=None), "--image-size", 8]
    flags += ["--batch-size", 8, "--epochs", 2, "--precision", "fp32"]
    with mock.patch.object(data, "WITH_OUTPUT_BN", ()), interrupted_after(1):
        run("train_ssl", *flags, "--out", "old")
    advice = refusal("train_ssl", *flags, "--out", "old").partition("add ")[2].partition(". ")[0]
    assert "continuing" in run("train_ssl", *flags, *shlex.split(advice)).stdout
    assert len(log("old")) == 2 and model.load("old")(torch.rand(2, 3, 8, 8)).shape == (2, 512)

    train("train_ssl", *flags, "--epochs", 0, "--init", "old", out="child")
    train("train_ssl", *flags, "--epochs", 0, out="new")
    assert weights("child").keys() == weights("old").keys() < weights("new").keys()
