"""The four scripts, from the outside."""

import math
import re
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    DEMOS_NETWORK,
    QUICK,
    ROOT,
    SCRIPTS,
    TINY,
    interrupted_after,
    log,
    on_images,
    refusal,
    run,
    same_weights,
    save_images,
    textures,
    took_a_step,
    train,
    unscored,
    weights,
)
from PIL import Image

import augment
import data
import train_ssl
from model import Encoder
from plumbing import diagnosis
from plumbing.dataset import Dataset, Split

VIEWS = ["simsiam", "gaussian", "dacl", "dacl+", "simsiam+dacl"]


@pytest.mark.whole_files
@pytest.mark.parametrize("script", SCRIPTS)
def test_each_script_runs_offline_on_the_demo_and_writes_its_files(script):
    done = run(script, "--limit", 64, "--image-size", 8, "--epochs", 2)
    assert re.search(r"\ndemo.* 2,000 test.*\| (small|pooled).*\| cpu, (fp32|bf16)\n", done.stdout)
    assert "\r" not in done.stdout and done.stdout.count("\nepoch ") == 2
    (out,) = Path("runs").iterdir()
    files = ["checkpoint.pt", "log.jsonl", "neighbours.png", "result.json", "views.png"]
    assert sorted(file.name for file in out.glob("[!.]*")) == files
    assert str(out) in done.stdout and Image.open(out / "views.png").width > 200
    keys = {"epoch", "loss", "lr", "seconds", "views_per_s", "r0", "r2", "rank"}
    assert [entry["epoch"] for entry in log(out)] == [1, 2] and set(log(out)[1]) == keys


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        *((script, []) for script in SCRIPTS[1:]),
        *(("train_ssl", ["--views", views]) for views in VIEWS),
        ("train_sup", ["--precision", "bf16", *DEMOS_NETWORK]),
        ("train_ssl", ["--precision", "fp16", "--arch", "mlp", "--depth", 2]),
    ],
)
def test_an_interrupted_run_continues_bit_for_bit(script, flags):
    flags = [*on_images(script), *TINY, *flags, "--epochs", 3]
    whole = train(script, *flags, out="whole")
    with interrupted_after(2):  # the checkpoint is of epoch 1, and the log has gone further
        stopped = run(script, *flags, "--out", "out")
    assert stopped.returncode == 130 and "same command continues" in stopped.stderr
    resumed = train(script, *flags, "--device", "cpu", "--data-dir", "other")
    assert same_weights("whole", "out") and took_a_step()
    assert [entry["loss"] for entry in log()] == [entry["loss"] for entry in log("whole")]
    assert all(whole.get(key) == resumed.get(key) for key in ("linear", "pairs", "last5_std"))


@pytest.mark.parametrize("script", SCRIPTS)
def test_each_flag_of_the_method_changes_the_weights(script):
    own = {
        "train_ssl": [
            "--lr 0.2", "--weight-decay 0", "--warmup 0.9", "--clip 0", "--no-flip", "--seed 1",
            "--views gaussian", "--views gaussian --sigma 0.3", "--views dacl", "--views dacl+",
            "--views dacl --alpha 0.5", "--views dacl+ --rho 0.5", "--views simsiam+dacl",
        ],
        "train_noisy": [
            "--noise 0.9", "--noise-type pair", "--sup-weight 1", "--loss ce", "--loss focal",
            "--loss gce",
        ],
    }  # fmt: skip
    common = ["", "--tau 0", "--mu 1", "--loss infonce", "--loss infonce --tau 0"]
    changes = [*common, "--loss infonce --temperature 1", *own.get(script, [])]
    flags, learnt = [*unscored(script), *TINY, "--epochs", 1], set()
    for i, change in enumerate(changes):
        train(script, *flags, *change.split(), out=f"out{i}")
        learnt.add(weights(f"out{i}")["backbone.1.weight"].numpy().tobytes())
    assert len(learnt) == len(changes)


def test_zero_epochs_keep_the_initial_weights_with_the_datas_batchnorm_statistics():
    train("train_ssl", *unscored("train_ssl"), *DEMOS_NETWORK, "--epochs", 0)
    torch.manual_seed(0)
    fresh, saved = Encoder("small"), weights()
    assert all(torch.equal(saved[name], value) for name, value in fresh.named_parameters())
    x = torch.from_numpy(textures(64)[0]).permute(0, 3, 1, 2) / 255
    mean = fresh.backbone[:2](x).mean(dim=(0, 2, 3))
    torch.testing.assert_close(saved["backbone.2.running_mean"], mean, atol=5e-3, rtol=0)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_checkpoint(monkeypatch):
    real, calls = augment.simsiam, iter(range(1000))
    monkeypatch.setattr(
        augment, "simsiam", lambda x, **_: real(x) * (1 if next(calls) < 12 else math.nan)
    )
    done = run("train_ssl", *on_images("train_ssl"), "--out", "out")
    assert done.returncode == 1 and "not finite in epoch 2" in done.stderr
    assert len(log()) == 1 and all(weight.isfinite().all() for weight in weights().values())


def test_collapse_is_reported_once_and_only_when_it_happens():
    assert run("train_ssl", *on_images("train_ssl")).stderr == ""
    done = run("train_ssl", *on_images("train_ssl"), "--mu", 1e-6, "--lr", 1, "--epochs", 4)
    assert done.stderr.count("collapsed") == 1


@pytest.mark.parametrize(("mu", "expected"), [("10", True), ("1", False)])
def test_two_or_three_directions_are_a_collapse_unless_mu_is_small(mu, expected):
    args, entry = train_ssl.parse_args(["--mu", mu]), {"r2": 0.6, "rank": 2.5}
    assert bool(diagnosis.collapse(entry, args, data.demo("demo", 8, 16))) == expected


@pytest.mark.parametrize(("epochs", "warns"), [(100, True), (80, False)])
def test_a_run_of_over_an_hour_names_a_quicker_recipe_in_its_first_steps(
    epochs, warns, monkeypatch
):
    steps, real = [], augment.gaussian
    clock = SimpleNamespace(perf_counter=lambda: 5 * len(steps))  # ten seconds for two views
    monkeypatch.setattr("plumbing.run.time", clock)
    monkeypatch.setattr(augment, "gaussian", lambda x, sigma: steps.append(1) or real(x))
    with interrupted_after(1):
        done = run("train_ssl", *on_images("train_ssl"), "--views", "gaussian", "--epochs", epochs)
    assert bool(re.search(r"take 66.\d min.*--recipe fast", done.stderr)) == warns
    assert ("take" in done.stderr) == warns


# Leaks only make the numbers look better, so they are looked for here.


def test_self_supervised_training_is_blind_to_labels():
    shuffled = np.random.default_rng(0).permutation(textures(64)[1])
    for name, changes in ("clean", {}), ("shuffled", {"y_train": shuffled}):
        flags = ["--dataset", save_images(f"{name}.npz", **changes), *QUICK, "--limit", 40]
        train("train_ssl", *flags, out=name)
        train("train_sup", *flags, out=f"sup-{name}")
    assert same_weights("clean", "shuffled") and not same_weights("sup-clean", "sup-shuffled")


@pytest.mark.parametrize("flags", [[], ["--head", "linear"], ["--loss", "ce", "--source", "a"]])
def test_a_targets_training_labels_reach_no_figure_into_it(flags):
    flags = [*on_images("train_uda")[:3], *QUICK, "--epochs", 6, *flags]  # the views are left open
    clean = train("train_uda", *flags, out="clean")["pairs"]
    save_images("b.npz", 32, seed=1, y_train=(textures(32)[1] + 1) % 4)
    moved = train("train_uda", *flags, out="moved")["pairs"]
    assert same_weights("clean", "moved") and moved["a->b"] == clean["a->b"] > 45
    assert "b->a" not in clean or moved["b->a"] < clean["b->a"] - 30


def test_the_source_only_baseline_sees_no_image_of_a_target():
    flags = [*on_images("train_uda"), "--loss", "ce", "--source", "b.npz"]
    assert list(train("train_uda", *flags, out="first")["pairs"]) == ["b->a"]
    save_images("a.npz", 48, seed=7)
    train("train_uda", *flags, out="second")
    assert same_weights("first", "second")


@pytest.mark.parametrize("loss", ["spectral", "infonce", "ce", "focal", "gce"])
def test_when_every_label_is_wrong_no_accuracy_is_above_chance(loss):
    flags = ["--loss", loss, "--noise-type", "pair", "--noise", 1, "--epochs", 7]
    result = train("train_noisy", *on_images("train_noisy"), *flags)
    assert max(result[key] for key in ("linear", "knn", "class_mean", "last5_mean")) <= 25
    probed = re.findall(r"(\d+\.\d\d)%", run("probe", "--checkpoint", "out").stdout)
    assert result["noise_rate"] == 1 and max(map(float, probed)) <= 25


def test_the_last_five_epochs_are_averaged():
    result = train("train_noisy", *on_images("train_noisy"), "--epochs", 7, "--noise", 0.7)
    last5 = [entry["linear"] for entry in log()[2:6]] + [result["linear"]]
    assert result["last5_mean"] == pytest.approx(np.mean(last5))
    assert result["last5_std"] == pytest.approx(np.std(last5)) and np.std(last5) > 0


@pytest.mark.parametrize(
    ("kind", "row"), [("symmetric", [0.4, 0.2, 0.2, 0.2]), ("pair", [0.4, 0.6, 0, 0])]
)
def test_noise_follows_its_transition_matrix(kind, row):
    y = torch.arange(40_000) % 4
    split = Split(torch.zeros(len(y), 1), y, np.arange(len(y)))
    noisy, rate = data.add_noise(Dataset(split, split, list("abcd")), 0.6, kind, seed=0)
    assert (((noisy.train.y - y) % 4).bincount(minlength=4) / len(y)).tolist() == pytest.approx(
        row, abs=0.01
    )
    assert rate == (noisy.train.y != y).double().mean() and torch.equal(noisy.test.y, y)


def test_domains_are_matched_by_class_name_and_refused_when_their_classes_differ():
    def domain(name, labels):
        labels = np.array(labels)
        return save_images(name, y_train=np.tile(labels, 16), y_test=np.tile(labels, 10))

    numbers, strings = domain("a.npz", [2, 10, 3, 4]), domain("b.npz", ["2", "10", "3", "4"])
    unlabelled = save_images("u.npz", y_train=None, y_test=None)
    result = train("train_uda", "--domains", numbers, strings, unlabelled, *QUICK)
    assert list(result["pairs"]) == ["a->b", "b->a"] and result["average"] > 90
    other = domain("c.npz", [2, 10, 3, 5])
    assert "c has classes that a lacks: 5" in refusal(
        "train_uda", "--domains", numbers, other, *QUICK
    )


def test_plumbing_imports_no_top_level_file_and_no_script_imports_another():
    def imports(file):
        return set(re.findall(r"^\s*(?:from|import) (\w+)", file.read_text(), re.MULTILINE))

    top = {file.stem for file in ROOT.glob("*.py")} | {"experiments"}
    assert not any(imports(file) & top for file in ROOT.glob("plumbing/*.py"))
    assert not any(imports(file) & {*SCRIPTS, "experiments"} for file in ROOT.glob("*.py"))
    third_party = {"math", "collections", "torch"}
    assert not imports(ROOT / "model.py") & {*top, "plumbing"}
    assert not imports(ROOT / "data.py") & top
    assert imports(ROOT / "classifiers.py") <= third_party | {"model"}
    assert imports(ROOT / "examples/minimal.py") <= third_party | {"torchvision"}


def test_the_wheel_lists_every_top_level_file():
    files = {file.name for file in ROOT.glob("*.py")}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"].keys() == files


@pytest.mark.parametrize("key", ["lr", "weight_decay", "warmup", "clip"])
def test_the_recipe_at_the_top_level_decides_the_optimisers_numbers(key, monkeypatch):
    monkeypatch.setitem(data.RECIPES["demo"], key, 0.123)
    assert getattr(train_ssl.parse_args([]), key) == 0.123


def test_the_advice_after_a_failure_fits_its_cause(monkeypatch):
    blank = save_images("blank.npz", x_train=np.zeros((64, 8, 8), dtype=np.uint8))
    warnings = run("train_ssl", "--dataset", blank, *QUICK).stderr
    assert "collapsed" in warnings and "--lr" not in warnings
    monkeypatch.setattr(augment, "simsiam", lambda x, **_: x * math.nan)
    for precision in "bf16", "fp32":
        flags = [*on_images("train_ssl"), "--image-size", 8, "--precision", precision]
        assert ("--precision fp32" in run("train_ssl", *flags).stderr) == (precision == "bf16")
