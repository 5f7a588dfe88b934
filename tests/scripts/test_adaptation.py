"""What train_uda.py tells a user who has no labels for the target."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import QUICK, on_images, refusal, run, save_folder, save_images, textures, train

import evaluate
import train_uda
from plumbing import display
from plumbing.flags import settings


def test_the_mismatch_is_the_least_share_of_errors_that_the_class_shares_allow():
    labels = torch.tensor([0, 0, 1, 1, 2, 2, 3, 3])
    assert evaluate.mismatch(F.one_hot(labels.flip(0)), labels) == 0
    predicted = torch.tensor([0, 0, 0, 0, 0, 2, 3, 3])  # the three errors are all forced
    assert evaluate.mismatch(F.one_hot(predicted), labels) == (predicted != labels).float().mean()


@pytest.mark.parametrize(("loss", "epochs"), [("", 20), ("--loss ce --source demo-original", 42)])
def test_without_flags_the_demo_has_the_settings_of_the_stored_runs_that_adapt(loss, epochs):
    spelt_out = f"{loss} --recipe fast --width 128 --epochs {epochs} --tau 0.1"
    plain, stored = (train_uda.parse_args(words.split()) for words in (loss, spelt_out))
    assert settings(plain) == settings(stored)


def test_the_papers_recipe_on_the_demo_has_its_optimiser_and_a_folder_of_its_own():
    plain, paper = (train_uda.parse_args(words) for words in ([], ["--recipe", "paper"]))
    assert (paper.recipe, paper.optimizer, paper.tau) == ("paper", "sgd", 0.5)
    assert paper.out != plain.out


def test_a_source_is_scored_on_its_own_test_split_and_a_good_run_gets_no_warning():
    done = run("train_uda", *on_images("train_uda"), "--epochs", 10, "--out", "out")
    result = train("train_uda", *on_images("train_uda"), "--epochs", 10)
    # Both domains have the same test images, so a source scores alike on both.
    assert result["sources"] == {"a": result["pairs"]["a->b"], "b": result["pairs"]["b->a"]}
    assert list(result["mismatch"]) == ["a->b", "b->a"] and done.stderr == ""
    assert "-" not in done.stdout.split("test accuracy")[1].split()


def test_a_target_without_labels_gets_a_mismatch_and_is_named():
    x, y = textures(128, seed=1)
    np.savez("new.npz", x_train=x[y == 0])  # all of one class
    flags = ["--domains", save_images("a.npz"), "new.npz", *QUICK, "--epochs", 6]
    done = run("train_uda", *flags, "--out", "out")
    assert train("train_uda", *flags)["mismatch"] == {"a->new": 0.75}
    assert "no accuracy, on new" in done.stdout
    for said in done, run("probe", "--checkpoint", "out"):
        assert "at least 75%" in said.stderr


def test_a_source_only_run_announces_only_its_source():
    said = run("train_uda", *on_images("train_uda"), "--loss", "ce", "--source", "b").stdout
    assert "\nb alone: 32 train" in said


def test_a_target_may_lack_classes_of_the_source():
    x, y = textures(64, seed=1)
    np.savez("few.npz", x_train=x[y > 1], y_train=y[y > 1])
    flags = ["--domains", "few.npz", save_images("a.npz"), *QUICK, "--epochs", 6]
    done = run("train_uda", *flags, "--source", "a", "--out", "out")
    result = train("train_uda", *flags, "--source", "a")
    assert result["pairs"]["a->few"] == 100 and result["mismatch"]["a->few"] >= 0.5
    assert "mismatch" not in done.stderr  # the target's own labels refute that warning
    assert "few lacks: 0, 1" in refusal("train_uda", *flags, "--source", "few")
    unasked = train("train_uda", *flags, "--epochs", 0, out="unasked")
    assert list(unasked["pairs"]) == ["a->few"] and unasked["average"] == unasked["pairs"]["a->few"]


@pytest.mark.parametrize("more", [[], ["--predict", "b", "--out", "p.csv"]])
def test_a_source_only_classifier_is_not_given_other_class_names(more):
    domains = [save_folder("a", {"xa": 10, "xb": 10}), save_folder("b", {".": 16})]
    train("train_uda", "--domains", *domains, "--source", "a", "--loss", "ce", *QUICK)
    Path("a/xa").rename("a/z")
    assert "They were: xa, xb" in refusal("probe", "--checkpoint", "out", *more)


def test_the_recipe_of_init_takes_the_place_of_the_demos():
    train("train_ssl", *on_images("train_ssl"), "--epochs", 0)
    args = train_uda.parse_args(["--init", "out"])
    assert (args.recipe, args.optimizer, args.blur) == ("paper", "sgd", True)


@pytest.mark.parametrize("layout", ["npz", "train/{}", "{}/train"])
def test_a_targets_test_split_may_have_classes_that_only_the_source_teaches(layout):
    source = save_folder("a", dict.fromkeys("0123", 8))
    if layout == "npz":
        x, y = textures(32, seed=1)
        target = save_images("b.npz", x_train=x[y > 1], y_train=y[y > 1])
    else:
        tests = {layout.replace("train", "test").format(name): 10 for name in "0123"}
        target = save_folder("b", {layout.format(name): 8 for name in "23"} | tests)
    flags = ["--domains", target, source, "--source", "a", "--loss", "ce", "--flip", *QUICK]
    assert "left out" not in run("train_uda", *flags, "--out", "out").stderr
    result = train("train_uda", *flags)
    assert result["tests"]["b"]["test_size"] == 40 and result["classes"] == list("0123")


@pytest.mark.parametrize("order", [1, -1])
def test_an_export_keeps_the_sources_labels_beside_a_target_without_any(order):
    np.savez("new.npz", x_train=textures(24, seed=1)[0])
    domains = [save_images("a.npz", 32), "new.npz"][::order]
    train("train_uda", "--domains", *domains, *QUICK, "--epochs", 0)
    run("probe", "--checkpoint", "out", "--export", "f.npz")
    exported = np.load("f.npz")
    first, second = [[0, 1, 2, 3] * 8, [-1] * 24][::order]
    assert exported["y_train"].tolist() == first + second and len(exported["x_train"]) == 56
    assert exported["y_test"].tolist() == [0, 1, 2, 3] * 10


@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.parametrize("of_images", [False, True])
def test_a_large_mismatch_advises_published_weights_where_they_are_missing(
    of_images, pretrained, capsys
):
    result = {"pairs": {}, "sources": {}, "mismatch": {"a->b": 0.6}, "domains": ["a", "b"]}
    display.report(result | ({"matched": result} if of_images else {}), pretrained)
    advice = capsys.readouterr().err.partition("Try")[2]
    assert "--epochs" in advice and "--loss" not in advice
    assert ("--init" in advice) == (of_images and not pretrained)


def test_an_export_names_each_rows_domain_and_is_read_as_a_table():
    x, y = textures(24, seed=1)
    np.savez("a.npz", x_train=x, y_train=np.r_[y[:20], [-1] * 4], x_test=x[:5] // 2, y_test=y[:5])
    np.savez("b.npz", x_train=textures(7, seed=2)[0])
    train("train_uda", "--domains", "a.npz", "b.npz", *QUICK, "--epochs", 0)
    run("probe", "--checkpoint", "out", "--export", "f.npz")
    exported = np.load("f.npz")
    assert "".join(exported["domains_train"]) == "a" * 20 + "b" * 7 + "a" * 4
    assert exported["rows_train"].tolist() == [*range(20), *range(7), *range(20, 24)]
    assert "".join(exported["domains_test"]) == "a" * 5
    done = run("train_ssl", "--dataset", "f.npz", "--width", 8, "--epochs", 0)
    assert done.returncode == 0 and "ignoring" not in done.stderr


@pytest.mark.parametrize("flags", ["--dataset bench", "--domains bench/a bench/b bench/list.csv"])
def test_a_folder_of_domains_gets_the_command_that_names_its_folders(flags):
    save_folder("bench", {"a/x0": 4, "b/x0": 4})
    Path("bench/list.csv").write_text("file,label")
    assert "--domains bench/*/" in refusal("train_uda", *flags.split())
