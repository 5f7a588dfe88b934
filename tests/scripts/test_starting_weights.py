"""--init: starting from a run, or from torchvision's weights."""

import shutil
from pathlib import Path

import pytest
import torch
import torchvision
from helpers import (
    SCRIPTS,
    Trap,
    interrupted_after,
    on_images,
    refusal,
    run,
    same_weights,
    train,
    weights,
)

from plumbing import checkpoints


@pytest.mark.parametrize("script", SCRIPTS)
def test_with_no_epochs_the_weights_stay_exactly_as_they_are(script):
    train("train_ssl", *on_images("train_ssl"), out="first")
    train(script, *on_images(script), "--image-size", 12, "--init", "first", "--epochs", 0)
    assert same_weights("first", "out")


def test_a_head_that_does_not_fit_starts_afresh_and_the_run_outlives_its_source():
    train("train_ssl", *on_images("train_ssl"), out="first")
    flags = [*on_images("train_noisy"), "--loss", "ce", "--init", "first/checkpoint.pt"]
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
    flags = [*on_images("train_sup"), "--init", "r.pth", "--epochs", 0, "--limit", 16]
    assert "--arch resnet50" in refusal("train_sup", *flags)
    if archive:
        train("train_sup", *flags, "--arch", "resnet50")
        ours = weights()
        assert all(torch.equal(ours[f"backbone.1.{k}"], theirs[k]) for k in theirs if "fc" not in k)


def test_weights_that_cannot_be_used_get_one_line_and_are_kept():
    flags = on_images("train_ssl")
    train("train_ssl", *flags)
    torch.save({"weight": Trap()}, "trap.pth")
    assert "pickled" in refusal("train_ssl", *flags, "--init", "trap.pth")
    assert "had --arch small" in refusal("train_ssl", *flags, "--init", "out", "--arch", "pooled")
    train("train_ssl", *flags, "--init", "out/", out="more")
    shutil.copytree("out", "other/out")
    assert "add --init out " in refusal("train_ssl", *flags, "--init", "other/out", "--out", "more")
    assert "delete" in refusal("train_ssl", *flags, "--init", "out", "--out", "out", "--overwrite")
    assert Path("out/checkpoint.pt").exists() and not Path("unpickled").exists()


@pytest.mark.parametrize("wrapper", [None, "state_dict", "model"])
def test_the_wrappers_of_other_training_programs_are_taken_off(wrapper):
    names = ["conv1.weight", "layer1.0.bn1.bias"]
    inner = {f"module.encoder_q.{name}": torch.ones(2) for name in names}
    torch.save({wrapper: inner, "epoch": 3} if wrapper else inner, "w.pth")
    assert list(checkpoints.read(Path("w.pth"), foreign=True)) == names


@pytest.mark.parametrize("start", [b"\x80\x02\0\0\0\0\0\0{}", b"version https://git-lfs"])
def test_a_file_that_torch_did_not_save_is_named_as_such(start):
    Path("w.pth").write_bytes(start)
    line = refusal("train_ssl", *on_images("train_ssl"), "--init", "w.pth")
    assert "not written by torch.save" in line and "--out" not in line


def test_a_run_cannot_start_from_its_own_folder():
    line = refusal("train_ssl", "--init", "r1", "--out", "r1")
    assert "another --out" in line and "--overwrite" not in line
