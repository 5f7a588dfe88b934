"""model.load gives the features of probe.py --export, and the docs' programs run."""

import re
import struct
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from helpers import (
    QUICK,
    ROOT,
    interrupted_after,
    on_images,
    run,
    save_folder,
    save_images,
    textures,
    train,
)
from PIL import Image

import model
from plumbing import checkpoints

PAGE = (ROOT / "docs/your-code.md").read_text("utf-8")
SEARCH, _, OWN_LOOP = re.findall(r"```python\n(.*?)```", PAGE, re.S)


def export(*flags):
    assert run("probe", "--checkpoint", "out", "--export", "f.npz", *flags).returncode == 0
    return np.load("f.npz")


@pytest.mark.parametrize(
    ("script", "flags"),
    [("train_ssl", ["--output-bn"]), ("train_noisy", ["--loss", "ce"]), ("train_uda", [])],
)
def test_ordinary_images_get_the_features_of_the_export(script, flags):
    train(script, *on_images(script), *flags)
    Path("mine").mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(30, 50, 4), dtype=np.uint8)
    for mode in "RGBA", "RGB", "L", "LA", "P", "1":
        Image.fromarray(pixels).convert(mode).save(f"mine/{mode}.png")
    turned = Image.Exif()
    turned[274] = 6
    Image.fromarray(pixels[..., :3]).save("mine/phone.jpg", exif=turned)
    # The same orientation, beside a resolution that is stored as text.
    tags = struct.pack("<HHI4s", 274, 3, 1, b"\6") + struct.pack("<HHI4s", 282, 2, 3, b"72")
    mistyped = b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4)
    Image.fromarray(pixels[..., :3]).save("mine/mistyped.jpg", exif=mistyped)
    Image.fromarray(pixels).convert("CMYK").save("mine/print.jpg")

    exported, encoder = export("--dataset", "mine"), model.load("out")
    features = encoder([Image.open(Path("mine", name)) for name in exported["files_train"]])
    np.testing.assert_allclose(features, exported["x_train"], atol=1e-5)
    assert not encoder.training and not features.requires_grad

    floats = torch.from_numpy(pixels[..., :3]).permute(2, 0, 1)[None] / 255
    same = features[list(exported["files_train"]).index("RGB.png")]
    assert (encoder(floats)[0] - same).norm() < 0.02 * same.norm()  # the resize rounds to bytes


@pytest.mark.parametrize("first_cell", [0, 1e9])
def test_a_tables_rows_are_scaled_as_in_training(first_cell):
    x = 1000 * np.random.default_rng(0).normal(size=(100, 4))
    x[0, 0], x[:, 1] = first_cell, 7
    np.savez("t.npz", x_train=x)
    train("train_ssl", "--dataset", "t.npz", "--depth", 2, "--epochs", 1)
    encoder = model.load("out/checkpoint.pt")
    np.testing.assert_allclose(encoder(x), export()["x_train"], atol=1e-5)
    for wrong in x[:, :3], x[0], x * np.nan, [Image.new("L", (4, 4))]:
        with pytest.raises(ValueError, match="N x 4"):
            encoder(wrong)


def test_a_wrong_kind_of_input_is_told_what_is_expected():
    train("train_ssl", *on_images("train_ssl"), "--epochs", 0)
    encoder, x = model.load("out"), torch.rand(2, 3, 8, 8)
    for wrong in (255 * x).byte(), 255 * x, x - 0.5, x[0], x.permute(0, 2, 3, 1), x.numpy(), []:
        with pytest.raises(ValueError, match="floats in 0 to 1"):
            encoder(wrong)
    Image.new("L", (4, 6)).save("turned.tif", tiffinfo={274: 6})
    with Image.open("turned.tif") as turned:
        turned.load()  # which deletes the tag
        for item, words in ("a.png", "PIL"), (Image.new("I;16", (4, 4)), "8-bit"), (turned, "TIFF"):
            with pytest.raises(ValueError, match=words):
                encoder([item])


def test_an_unfinished_run_gets_a_warning_and_a_damaged_one_an_error():
    with interrupted_after(1):
        run("train_ssl", *on_images("train_ssl"), "--out", "out")
    with pytest.warns(UserWarning, match="epoch 1 of 2"):
        model.load("out")
    content = Path("out/checkpoint.pt").read_bytes()
    for damaged in content[:99_000] + bytes(256) + content[99_256:], content[:99_000]:
        Path("out/checkpoint.pt").write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            model.load("out")


@pytest.mark.parametrize("fine_tunes", [False, True])
def test_a_frozen_encoder_stays_frozen_inside_a_network_that_trains(fine_tunes):
    train("train_ssl", *on_images("train_ssl"), "--epochs", 0)
    encoder, x = model.load("out").requires_grad_(fine_tunes), torch.rand(4, 3, 16, 16)
    before = encoder(x)
    torch.nn.Sequential(encoder, torch.nn.Linear(128, 2)).train()(x / 2)
    assert torch.equal(encoder.eval()(x), before) != fine_tunes


def test_the_docs_search_finds_pictures_of_the_same_kind():
    folder = save_folder("photos", {"a": 12, "b": 12}, suffix=".jpg")
    train("train_sup", "--dataset", folder, *QUICK, "--epochs", 8, out="runs/mine")
    exec(SEARCH.replace("specl.scripts.", ""), scope := {})
    assert {scope["files"][i].parent.name for i in scope["nearest"]} == {"a"}


def test_the_docs_loop_trains_a_backbone_of_ones_own(capsys):
    torch.manual_seed(0)
    x = torch.from_numpy(textures(128)[0]).permute(0, 3, 1, 2) / 255
    layers = [torch.nn.Conv2d(3, 512, 4, 4), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1)]
    backbone = torch.nn.Sequential(*layers, torch.nn.Flatten())
    dataset = torch.utils.data.TensorDataset(x, torch.zeros(128))
    exec(OWN_LOOP.replace("specl.scripts.", ""), {"backbone": backbone, "dataset": dataset})
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] - 0.2


def test_a_resnet_50_goes_back_into_torchvision_and_a_backbone_can_be_exported():
    images = ["--dataset", save_images("a.npz", 16, y_train=None, y_test=None), *QUICK]
    train("train_ssl", *images, "--arch", "resnet50", "--epochs", 0)
    encoder, x = model.load("out"), torch.rand(2, 3, 16, 16)
    theirs = torchvision.models.resnet50().eval()
    missing, unexpected = theirs.load_state_dict(encoder.backbone[1].state_dict(), strict=False)
    assert missing == ["fc.weight", "fc.bias"] and not unexpected
    theirs.fc = torch.nn.Identity()
    torch.testing.assert_close(theirs(encoder.backbone[0](x)), encoder(x))
    torch.testing.assert_close(torch.export.export(encoder.backbone, (x,)).module()(x), encoder(x))


def table_encoder():
    np.savez("t.npz", x_train=np.random.default_rng(0).random((40, 4)))
    train("train_ssl", "--dataset", "t.npz", "--width", 8, "--depth", 2, "--epochs", 0)
    return model.load("out")


@pytest.mark.parametrize(("is_training", "sizes"), [(True, [257]), (False, [256, 1])])
def test_a_batch_is_cut_only_in_eval_mode(is_training, sizes):
    encoder, seen = table_encoder().requires_grad_(True).train(is_training), []
    encoder.backbone.register_forward_pre_hook(lambda _, x: seen.append(len(x[0])))
    encoder(torch.rand(257, 4)).sum().backward()
    assert seen == sizes and all(weight.grad is not None for weight in encoder.parameters())


def test_rows_on_a_device_are_moved_before_they_are_cast():
    class OnMps(torch.Tensor):
        """Like torch 2.14.0 on MPS, it gives zeros unless it is first moved to the CPU."""

        def cpu(self):
            return rows

    encoder, rows = table_encoder(), torch.rand(5, 4)
    assert torch.equal(encoder(torch.zeros(5, 4).as_subclass(OnMps)), encoder(rows))


@pytest.mark.parametrize("size", [8, 258])
def test_update_bn_measures_a_frozen_encoders_statistics_and_leaves_it_frozen(size):
    train("train_ssl", *on_images("train_ssl"))
    encoder, x = model.load("out"), torch.rand(size, 3, 16, 16)
    x[-2:] /= 4
    torch.optim.swa_utils.update_bn([x], encoder)
    place, norm = next((i, m) for i, m in enumerate(encoder.backbone) if hasattr(m, "running_mean"))
    torch.testing.assert_close(norm.running_mean, encoder.backbone[:place](x).mean(dim=(0, 2, 3)))
    assert not encoder.training and not encoder.train().training


@pytest.mark.parametrize("allowed", [[], [Namespace]])
def test_opening_a_run_leaves_the_classes_that_the_user_allows_as_they_are(allowed):
    folder = ROOT / "tests/stored_runs/0.5.0/finished"
    with torch.serialization.safe_globals(allowed):
        model.load(folder), checkpoints.read(folder)
        assert (Namespace in torch.serialization.get_safe_globals()) == bool(allowed)
