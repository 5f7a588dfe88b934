"""--init: starting from a run, or from torchvision's weights."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torchvision
from helpers import (
    QUICK,
    SCRIPTS,
    Trap,
    interrupted_after,
    on_images,
    refusal,
    run,
    same_weights,
    save_images,
    textures,
    train,
    unscored,
    weights,
)
from torchvision.models.resnet import Bottleneck

import data
import model
import train_ssl


@pytest.mark.parametrize("script", SCRIPTS)
def test_with_no_epochs_the_weights_stay_exactly_as_they_are(script):
    train("train_ssl", *unscored("train_ssl"), out="first")
    train(script, *unscored(script), "--image-size", 12, "--init", "first", "--epochs", 0)
    assert same_weights("first", "out")


def test_a_head_that_does_not_fit_starts_afresh_and_the_run_outlives_its_source():
    train("train_ssl", *unscored("train_ssl"), out="first")
    flags = [*unscored("train_noisy"), "--loss", "ce", "--init", "first/checkpoint.pt"]
    assert "the backbone of first" in run("train_noisy", *flags, "--out", "whole").stdout
    with interrupted_after(1):
        run("train_noisy", *flags, "--out", "out")
    shutil.rmtree("first")
    train("train_noisy", *flags)
    train("train_noisy", *flags[:-2], out="scratch")
    assert same_weights("whole", "out") and not same_weights("scratch", "out")


@pytest.mark.parametrize("archive", [True, False])
def test_torchvisions_resnet_50_is_taken_in_either_file_format(archive):
    theirs = {
        k: v for k, v in torchvision.models.resnet50().state_dict().items() if "tracked" not in k
    }
    torch.save(theirs, "r.pth", _use_new_zipfile_serialization=archive)
    flags = fine_tuning("--init", "r.pth", "--epochs", 0)
    assert "--arch resnet50" in refusal("train_sup", *flags, "--arch", "small")
    if archive:
        train("train_sup", *flags)
        ours = weights()
        assert all(torch.equal(ours[f"backbone.1.{k}"], theirs[k]) for k in theirs if "fc" not in k)


def test_weights_that_cannot_be_used_get_one_line_and_are_kept():
    flags = on_images("train_ssl")
    train("train_ssl", *flags)
    torch.save({"weight": Trap()}, "trap.pth")
    assert "pickled" in refusal("train_ssl", *flags, "--init", "trap.pth")
    assert "had --arch pooled" in refusal("train_ssl", *flags, "--init", "out", "--arch", "halves")
    train("train_ssl", *flags, "--init", "out/", out="more")
    shutil.copytree("out", "other/out")
    assert "add --init out " in refusal("train_ssl", *flags, "--init", "other/out", "--out", "more")
    assert "delete" in refusal("train_ssl", *flags, "--init", "out", "--out", "out", "--overwrite")
    assert Path("out/checkpoint.pt").exists() and not Path("unpickled").exists()


def tiny(blocks=(1, 1, 1, 1)):
    """A small stand-in for ResNet-50, with statistics of its own."""
    network = torchvision.models.resnet.ResNet(Bottleneck, blocks, width_per_group=1)
    network(torch.rand(4, 3, 8, 8))
    return network


@pytest.fixture
def pretrained(monkeypatch):
    """The weights in w.pth, for an --arch resnet50 that has been made small."""
    monkeypatch.setattr(torchvision.models, "resnet50", tiny)
    monkeypatch.setattr(
        model, "projection", lambda widths, bn: torch.nn.Sequential(*model.dense([2048, 8]))
    )
    torch.save(theirs := tiny().state_dict(), "w.pth")
    return theirs


def fine_tuning(*more):
    """All test images are copies of training ones, so no probe is fitted on 2,048 features."""
    x, y = textures(32)
    images = ["--dataset", save_images("a.npz", 32, x_test=x, y_test=y), "--flip", "--recolour"]
    return [*images, *QUICK[4:], "--arch", "resnet50", "--init", "w.pth", *more]


def has_statistics_of(theirs, out):
    ours = weights(out)
    return all(torch.equal(ours[f"backbone.1.{k}"], theirs[k]) for k in theirs if "running" in k)


def test_fine_tuning_keeps_the_statistics_also_when_it_is_continued_or_goes_on(pretrained):
    result = train("train_sup", *fine_tuning("--recipe", "fast"), out="whole")
    assert result["args"]["optimizer"] == "sgd" and result["args"]["lr"] < data.EVERY["lr"]
    with interrupted_after(1):
        run("train_sup", *fine_tuning("--recipe", "fast"), "--out", "out")
    Path("w.pth").unlink()
    train("train_sup", *fine_tuning("--recipe", "fast"))
    assert same_weights("whole", "out") and has_statistics_of(pretrained, "out")
    assert not torch.equal(weights()["backbone.1.conv1.weight"], pretrained["conv1.weight"])
    more = train("train_ssl", "--dataset", "a.npz", "--init", "out", out="more")
    assert has_statistics_of(pretrained, "more") and more["args"]["lr"] == result["args"]["lr"]


@pytest.mark.parametrize("wrapper", [None, "state_dict", "teacher"])
def test_the_backbone_is_found_under_any_prefix_and_the_rest_is_counted(wrapper, pretrained):
    inner = {f"module.encoder_q.{name}": value for name, value in pretrained.items()}
    inner["module.prototypes.weight"] = torch.ones(2)
    torch.save({wrapper: inner, "epoch": 3} if wrapper else inner, "w.pth")
    done = run("train_sup", *fine_tuning("--epochs", 0, "--out", "out"))
    assert "3 other tensors" in done.stdout and has_statistics_of(pretrained, "out")


def test_other_names_and_a_deeper_network_are_refused_with_a_key_of_each(pretrained):
    torch.save({"resnet.embedder.weight": torch.ones(2)}, "w.pth")
    line = refusal("train_sup", *fine_tuning())
    assert "conv1.weight" in line and "resnet.embedder.weight" in line
    torch.save(tiny((1, 1, 2, 1)).state_dict(), "w.pth")
    assert "layer3.1.conv1.weight" in refusal("train_sup", *fine_tuning())


def test_a_safetensors_file_loads_or_names_the_package(pretrained, monkeypatch):
    flags = fine_tuning("--epochs", 0, "--init", Path("w.pth").rename("w.safetensors"))
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert "pip install safetensors" in refusal("train_sup", *flags)
    package = SimpleNamespace(SafetensorError=KeyError, load_file=lambda file: pretrained)
    monkeypatch.setitem(sys.modules, "safetensors", package)
    monkeypatch.setitem(sys.modules, "safetensors.torch", package)
    train("train_sup", *flags)
    assert has_statistics_of(pretrained, "out")


def test_a_backbone_that_brings_its_own_statistics_keeps_them_at_zero_epochs(
    pretrained, monkeypatch
):
    network = tiny()
    network.load_state_dict(pretrained)
    monkeypatch.setattr(torchvision.models, "resnet50", lambda: network)
    train("train_sup", *fine_tuning()[:-2], "--epochs", 0)
    assert has_statistics_of(pretrained, "out") and weights()["head.1.running_mean"].any()


def test_a_run_hands_on_its_recipe_and_network_and_a_given_flag_wins():
    images = ["--dataset", save_images("a.npz")]
    own = "--recipe photos --width 8 --image-size 12 --view-scale 0.9 --output-bn --epochs 1"
    own += " --optimizer sgd"
    first = train("train_ssl", *images, *own.split(), out="first")
    again = train("train_ssl", *images, "--init", "first", "--epochs", 0)
    assert all(again[key] == first[key] for key in ("linear", "knn", "class_mean"))
    differ = {key for key, value in first["args"].items() if again["args"][key] != value}
    assert differ == {"init", "epochs", "out"}

    plain, given = (
        train_ssl.parse_args([*images, "--init", "first", *more])
        for more in ([], ["--image-size", "32"])
    )
    assert (plain.image_size, given.image_size) == (12, 32) and plain.out != given.out
    line = refusal("train_ssl", *images, "--init", "first", "--arch", "pooled", "--batch-size", 8)
    assert "had --arch halves" in line and "edit" not in line


def test_more_epochs_for_a_finished_run_are_told_of_init():
    train("train_ssl", *on_images("train_ssl"), "--epochs", 0)
    assert "--init" in refusal("train_ssl", *on_images("train_ssl"), "--out", "out")


@pytest.mark.parametrize("start", [b"\x80\x02\0\0\0\0\0\0{}", b"version https://git-lfs"])
def test_a_file_that_torch_did_not_save_is_named_as_such(start):
    Path("w.pth").write_bytes(start)
    line = refusal("train_ssl", *on_images("train_ssl"), "--init", "w.pth")
    assert "not written by torch.save" in line and "--out" not in line


def test_a_run_cannot_start_from_its_own_folder():
    line = refusal("train_ssl", "--init", "r1", "--out", "r1")
    assert "another --out" in line and "--overwrite" not in line
