"""Ordinary files and weights work, or get advice that works when it is followed to the letter."""

import re
import struct
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from helpers import (
    ROOT,
    Trap,
    interrupted_after,
    refusal,
    run,
    save_folder,
    save_images,
    textures,
    train,
    weights,
)
from test_starting_weights import fine_tuning, pretrained, tiny  # noqa: F401

import data
import probe
import train_sup
import your_data
from plumbing import arrays, devices, scoring
from plumbing.dataset import Split

TABLE = ["--width", 16, "--depth", 1, "--precision", "fp32"]
IMAGES = ["--arch", "pooled", "--width", 8, "--image-size", 8, "--batch-size", 16, "--epochs", 0]
with_tiny_weights = pytest.mark.usefixtures("pretrained")

# ---- Data


@pytest.mark.parametrize("data_dir", ["mine", "mine/MNIST"])
def test_mnist_in_the_wrong_folder_gets_the_whole_path_that_works(data_dir, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [])
    monkeypatch.setattr(torchvision.datasets.MNIST, "download", lambda self: None)
    x, y = textures(20)
    Path("mine/MNIST").mkdir(parents=True)
    for split in "train", "t10k":
        images = struct.pack(">4i", 2051, 20, 16, 16) + x[..., 0].tobytes()
        labels = struct.pack(">2i", 2049, 20) + y.astype("uint8").tobytes()
        Path(f"mine/MNIST/{split}-images-idx3-ubyte").write_bytes(images)
        Path(f"mine/MNIST/{split}-labels-idx1-ubyte").write_bytes(labels)
    flags = ["--dataset", "mnist", "--data-dir", data_dir]
    wanted = Path(re.search(r"put it at (.*?), with", refusal("train_ssl", *flags))[1])
    assert wanted == Path(data_dir, "MNIST/raw/train-images-idx3-ubyte.gz").resolve()
    wanted.parent.mkdir(parents=True)
    for file in Path("mine/MNIST").glob("*ubyte"):
        file.rename(wanted.with_name(file.name))
    assert len(data.read("mnist", train_sup.parse_args(flags)).train) == 20


def test_a_test_folder_without_labels_costs_no_accuracy_and_stays_within_reach():
    save_folder("contest", {"train/a": 20, "train/b": 20, "val": 3, "test": 5})
    done = run("train_ssl", "--dataset", "contest", *IMAGES, "--out", "out")
    assert "test accuracy" in done.stdout and "--predict" in done.stderr
    labels = probe.main(["--checkpoint", "out", "--predict", "contest/test", "--out", "p.csv"])
    probe.main(["--checkpoint", "out", "--dataset", "contest/test", "--export", "f.npz"])
    assert len(labels["label"]) == len(np.load("f.npz")["x_train"]) == 5


@pytest.mark.parametrize("shape", [(16, 16, 16), (16, 16, 2), (8, 16, 16, 1)])
def test_volumes_are_not_read_and_get_no_line_that_would_cut_them(shape):
    np.savez("v.npz", x_train=np.zeros((4, *shape), dtype="uint8"))
    line = refusal("train_ssl", "--dataset", "v.npz")
    assert "no volumes" in line and "save" not in line.split("v.npz")[1]


def test_four_channels_in_front_get_a_line_that_keeps_the_colours():
    x = textures(4)[0]
    x_train = np.concatenate([x, x[..., :1]], axis=3).transpose(0, 3, 1, 2)
    np.savez("a.npz", x_train=x_train)
    assert (eval(refusal("train_ssl", "--dataset", "a.npz").split("save ")[-1]) == x).all()


@pytest.mark.parametrize("offset", [0, -500])
def test_images_in_other_units_get_one_formula_for_both_splits(offset):
    x = (4 * textures(8)[0].astype("int16") + offset).astype("int16")
    bright = np.concatenate([x, np.full_like(x[:1], 2000)])
    np.savez("a.npz", x_train=x, x_test=bright)
    formulas = refusal("train_ssl", "--dataset", "a.npz").split("save ")[-1].split(" and ")
    x_train, x_test = (eval(each, {"x_train": x, "x_test": bright}) for each in formulas)
    dataset = arrays.build("a", {"x_train": x_train, "x_test": x_test}, 16, None)
    assert torch.equal(dataset.train.x, dataset.test.x[:8]) and dataset.test.x.max() > 120


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("labels", [["0", "1"], ["Adelie", "Gentoo"], ["True", "False"]])
def test_the_docs_recipe_for_pandas_keeps_the_labels_as_they_are_written(labels):
    pytest.importorskip("pandas")
    rows = [f"{label},{i},{'ab'[i % 2]}" for i, label in enumerate([*labels, ""])]
    Path("penguins.csv").write_text("\n".join(["species,mass,island", *rows, f"{labels[0]},,"]))
    page = (ROOT / "docs/your-data.md").read_text("utf-8")
    exec(re.search(r"```python\n(import numpy as np, pandas.*?)```", page, re.S)[1], {})
    with np.load("penguins.npz") as table:
        assert table["y_train"].tolist() == [*labels, "", labels[0]]
        assert np.isfinite(table["x_train"]).all()


def test_new_rows_whose_labels_are_no_classes_get_no_share_that_agrees():
    x, y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 2
    np.savez("t.npz", x_train=x, y_train=(y * 1.0).astype(str))
    np.savez("new.npz", x_train=x + 0.1, y_train=y)
    train("train_ssl", "--dataset", "t.npz", *TABLE, "--epochs", 0)
    said = run("probe", "--checkpoint", "out", "--predict", "new.npz", "--out", "p.csv").stdout
    assert "0.0, 1.0" in said and "agree" not in said


def test_past_the_limit_of_samples_times_classes_the_run_says_so_first(monkeypatch):
    monkeypatch.setattr(scoring, "MAX_SCORES", 500)
    np.savez(
        "t.npz", x_train=np.random.default_rng(0).random((100, 3)), y_train=np.arange(100) % 10
    )
    with interrupted_after(0):
        warning = run("train_sup", "--dataset", "t.npz", *TABLE).stderr
    assert "no accuracy" in warning and "linear" not in train(
        "train_sup", "--dataset", "t.npz", *TABLE
    )
    assert "--limit" in refusal(
        "probe", "--checkpoint", "out", "--predict", "t.npz", "--out", "p.csv"
    )
    assert "linear" in probe.main(
        ["--checkpoint", "out", *re.search(r"--limit \d+", warning)[0].split()]
    )


def test_the_test_of_the_views_says_when_it_could_not_have_failed(capsys):
    noise = torch.randint(256, (200, 3, 8, 8), generator=torch.Generator().manual_seed(0))
    images = Split(noise.byte(), torch.arange(200) % 50, np.arange(200))
    assert your_data.keeps_labels(images, ["flip"], torch.device("cpu")) == {}
    assert "cannot tell" in capsys.readouterr().out


# ---- --init, and continuing


def test_published_weights_alone_mean_a_resnet_50_at_128_pixels_and_keep_old_folders():
    torch.save({"conv1.weight": torch.ones(1)}, "w.pth")
    args = train_sup.parse_args(["--init", "w.pth"])
    assert (args.arch, args.image_size) == ("resnet50", 128)
    sized = train_sup.parse_args(["--arch", "resnet50", "--image-size", "64", "--init", "w.pth"])
    assert sized.image_size == 64 and sized.out.startswith(
        "runs/sup-demo-arch=resnet50-image_size=64-init=w."
    )
    np.savez("t.npz", x_train=np.eye(3))
    assert "for images" in refusal("train_sup", "--dataset", "t.npz", "--init", "w.pth")


@with_tiny_weights
@pytest.mark.parametrize("archive", [True, False])
def test_flags_beside_the_weights_load_and_any_other_object_is_refused_by_name(archive):
    def save(flags):
        content = {"flags": flags, "net": tiny().state_dict()}
        torch.save(content, "w.pth", _use_new_zipfile_serialization=archive)

    for flags, name in (Namespace(rate=Trap()), "mkdir"), (Path("a"), "Path"):
        save(flags)
        line = refusal("train_sup", *fine_tuning())
        assert name in line and "damaged" not in line and not Path("unpickled").exists()
    save(Namespace(rate=0.1))
    assert "under net." in run("train_sup", *fine_tuning("--epochs", 0)).stdout


@with_tiny_weights
@pytest.mark.parametrize("is_flat", [False, True])
def test_a_second_network_that_fits_is_named_with_a_line_that_saves_it(is_flat):
    pair = {"student": tiny().state_dict(), "teacher": tiny().state_dict()}
    flat = {f"{who}.{name}": pair[who][name] for who in pair for name in pair[who]}
    torch.save({"flags": Namespace(), "nets": flat if is_flat else pair}, "w.pth")
    said = run("train_sup", *fine_tuning("--epochs", 0)).stdout
    assert "under nets.student." in said and "under 'nets.teacher.'" in said
    with torch.serialization.safe_globals([Namespace]):  # which the line would leave switched on
        exec(re.search("line of Python: (.*)", said)[1], {})
    train("train_sup", *fine_tuning("--epochs", 0, "--init", "other.pth"))
    assert torch.equal(weights()["backbone.1.conv1.weight"], pair["teacher"]["conv1.weight"])


def test_a_column_that_was_constant_gets_a_range_from_the_new_data():
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=(400, 3)), rng.integers(2, size=400)]
    np.savez("one.npz", x_train=x[x[:, 3] == 1])
    np.savez("both.npz", x_train=x, y_train=x[:, 3])
    train("train_ssl", "--dataset", "one.npz", *TABLE, "--epochs", 1, out="first")
    flags = ["--dataset", "both.npz", "--init", "first", "--batch-size", 64]
    assert train("train_sup", *flags)["linear"] > 90
    assert "already finished" in run("train_sup", *flags, "--out", "out").stdout
    then, now = (torch.load(f"{out}/checkpoint.pt")["ranges"] for out in ("first", "out"))
    assert torch.equal(then[:, :3], now[:2, :3]) and now[1, 3] > now[0, 3]


def test_the_rows_of_init_are_known_again_after_a_column_has_got_a_range():
    rng = np.random.default_rng(0)
    x, y = np.c_[rng.normal(size=(400, 3)), np.arange(400) % 4 > 0], rng.integers(2, size=400)
    np.savez("one.npz", x_train=x[x[:, 3] == 1], y_train=y[x[:, 3] == 1])
    np.savez("both.npz", x_train=x, y_train=y)
    train("train_sup", "--dataset", "one.npz", *TABLE, "--epochs", 1, out="first")
    result = train("train_sup", "--dataset", "both.npz", "--init", "first", "--epochs", 0)
    assert "training sample of the network" in result["no_accuracy"]


def test_views_that_were_off_stay_off_where_no_test_decides():
    def views(*flags, out):
        args = train("train_ssl", *IMAGES, *flags, out=out)["args"]
        return args["flip"], args["recolour"]

    unlabelled = ["--dataset", save_images("u.npz", y_train=None, y_test=None)]
    assert views(*unlabelled, "--no-flip", "--no-recolour", out="first") == (False, False)
    assert views(*unlabelled, "--init", "first", out="a") == (False, False)
    assert views(*unlabelled, "--init", "first", "--flip", out="b") == (True, False)
    assert views("--dataset", save_images("a.npz"), "--init", "first", out="c") == (True, True)


def test_a_run_that_starts_from_an_unfinished_one_says_so():
    np.savez("t.npz", x_train=np.eye(8))
    with interrupted_after(1):
        run("train_ssl", "--dataset", "t.npz", *TABLE, "--out", "first")
    said = run("train_ssl", "--dataset", "t.npz", "--init", "first", "--epochs", 0).stdout
    assert "unfinished: epoch 1 of 10" in said


@pytest.mark.parametrize("flags", [["--batch-size", "63"], []])
def test_a_batch_that_two_processes_cannot_continue_gets_the_numbers_that_can(flags, monkeypatch):
    np.savez("t.npz", x_train=np.eye(63))
    flags = ["--dataset", "t.npz", *map(str, TABLE), *flags, "--out", "out"]
    with interrupted_after(1):
        run("train_ssl", *flags)
    args = train_sup.parse_args(flags)
    monkeypatch.setattr(devices, "processes", lambda: 2)
    with pytest.raises(Exception, match="processes can continue it: 1, 3, 7, 9, 21"):
        your_data.fit_settings(args, data.read(args.dataset, args).train)
