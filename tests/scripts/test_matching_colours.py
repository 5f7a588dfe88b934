"""Adaptation matches a target's colours to the source's before it classifies the target."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import torch
from helpers import QUICK, ROOT, run, textures, train
from PIL import Image

import augment
import evaluate
from plumbing import display
from plumbing.dataset import Dataset, Split
from plumbing.domains import closest, part_of_target

FLAGS = [*QUICK, "--flip", "--no-recolour", "--source", "a", "--epochs", 4]


def pictures(y, seed, faded=False):
    """Textures of these classes, from a good camera or from one that fades and tints them."""
    x = textures(4 * len(y), seed)[0][4 * np.arange(len(y)) + y]
    return (x * [0.2, 0.15, 0.1] + [170, 70, 20] if faded else x).astype(np.uint8)


def save(name, y, seed, faded=False):
    np.savez(name, x_train=pictures(y, seed, faded), y_train=y)
    return name


def two_cameras(*flags):
    y = np.arange(81) % 3
    domains = save("a.npz", y, seed=0), save("b.npz", y, seed=1, faded=True)
    return train("train_uda", "--domains", *domains, *FLAGS, *flags)


def predict(path):
    """What probe.py says, and the rows of its file."""
    Path("labels.csv").unlink(missing_ok=True)
    done = run("probe", "--checkpoint", "out", "--predict", path, "--out", "labels.csv")
    assert done.returncode == 0, done.stderr
    return done.stdout, list(csv.DictReader(Path("labels.csv").read_text("utf-8-sig").splitlines()))


def pixels(images):
    return images.transpose(0, 1).flatten(1).double().numpy()


def test_the_map_gives_the_sources_moments_and_moves_the_colours_least():
    torch.manual_seed(0)
    mixes = 0.04 * (torch.eye(3) + 0.4 * torch.randn(2, 3, 3))
    target, source = torch.einsum("dij,dnjhw->dnihw", mixes, torch.randn(2, 50, 3, 8, 8)) + 0.4
    source += 0.15
    before, after, wanted = map(
        pixels, (target, augment.colour_map(target, source)(target), source)
    )
    np.testing.assert_allclose(after.mean(axis=1), wanted.mean(axis=1), atol=1e-6)

    # The map that moves least is the only symmetric, positive one: M = (S T)^(1/2) T^-1.
    t, s = (np.cov(x) + 1e-4 * np.eye(3) for x in (before, wanted))
    expected = scipy.linalg.sqrtm(s @ t) @ np.linalg.inv(t)
    fitted = np.linalg.lstsq((before.T - before.mean(axis=1)), after.T, rcond=None)[0].T
    np.testing.assert_allclose(fitted, expected, atol=1e-3)


@pytest.mark.parametrize("target", [torch.zeros(2, 3, 4, 4), torch.eye(4).expand(2, 3, 4, 4)])
def test_blank_and_grey_images_get_colours_in_0_to_1(target):
    matched = augment.colour_map(target, torch.rand(2, 3, 4, 4))(torch.rand(5, 3, 4, 4))
    assert matched.min() >= 0 and matched.max() <= 1


@pytest.mark.parametrize("loss", ["ce", "spectral"])
def test_matching_repairs_a_second_camera_and_predict_gives_that_figure(loss):
    result = two_cameras("--loss", loss, "--epochs", 4 if loss == "ce" else 0)
    assert result["pairs"]["a->b"] <= 75 and result["matched"]["pairs"]["a->b"] >= 95
    assert result["matched"]["mismatch"]["a->b"] < 0.1 < result["mismatch"]["a->b"]
    said, _ = predict("b.npz")
    assert "domain b" in said and f"{result['matched']['average']:.2f}% agree" in said
    probed = run("probe", "--checkpoint", "out")
    assert probed.stdout.count("average") == 2 and probed.stderr == ""


def test_a_target_that_differs_only_in_its_shares_of_the_classes_keeps_its_colours(monkeypatch):
    colours = np.array([[170, 90, 90], [90, 170, 90], [90, 90, 170], [120, 120, 120]])
    for seed, (name, y) in enumerate({"a": np.arange(80) % 4, "b": np.arange(80) // 70}.items()):
        noise = np.random.default_rng(seed).integers(-30, 30, (80, 16, 16, 3))
        np.savez(name, x_train=colours[y][:, None, None] + noise, y_train=y)  # colour is the class
    maps = []
    monkeypatch.setattr(
        evaluate, "colour_map", lambda *pair: maps.append(augment.colour_map(*pair)) or maps[-1]
    )
    result = train("train_uda", "--domains", "a.npz", "b.npz", *FLAGS, "--loss", "ce")
    target = torch.from_numpy(np.load("b.npz")["x_train"]).movedim(3, 1) / 255
    assert (maps[-1](target) - target).abs().mean() < 0.02
    assert result["pairs"]["a->b"] == result["matched"]["pairs"]["a->b"] == 100


def test_the_common_share_is_one_minus_the_share_of_the_variance_whatever_the_scale():
    scores = torch.randn(50, 4, generator=torch.Generator().manual_seed(0)) + torch.arange(4)
    rows = scores.numpy() @ (np.eye(4) - 1 / 4)
    expected = 1 - rows.var(axis=0).sum() / (rows**2).mean(axis=0).sum()
    for same in scores, 7 * scores, scores + torch.arange(50)[:, None]:
        assert evaluate.common_share(same) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("after", "is_kept"), [(0.47, True), (0.49, False), (0.6, False)])
def test_a_map_must_lower_the_common_share_by_the_margin(after, is_kept, monkeypatch):
    shares = iter([after, 0.5])
    monkeypatch.setattr(evaluate, "common_share", lambda scores: next(shares))
    assert two_cameras("--epochs", 0)["matched"]["unchanged"] == ["a->b"] * (not is_kept)


def test_a_map_that_would_harm_is_left_out_and_predict_agrees(monkeypatch):
    for seed, name in enumerate(["a.npz", "b.npz"]):
        save(name, np.arange(81) % 3, seed)
    monkeypatch.setattr(evaluate, "colour_map", lambda *pair: torch.zeros_like)
    done = run("train_uda", "--domains", "a.npz", "b.npz", *FLAGS, "--loss", "ce", "--out", "out")
    result = json.loads(Path("out/result.json").read_text())
    assert result["matched"]["pairs"] == result["pairs"] and result["average"] > 90
    assert result["matched"]["unchanged"] == ["a->b"] and "their colours: a->b" in done.stdout
    said, _ = predict("b.npz")
    assert "keep their colours" in said and f"{result['average']:.2f}% agree" in said


def photographs(start, count, tint=(1, 1, 1)):
    grey = np.load(ROOT / "assets/demo.npz")["x_train"][start : start + count, None]
    x = torch.from_numpy((grey * np.reshape(tint, (3, 1, 1))).astype(np.uint8))
    return Split(x, None, np.arange(count))


def as_domains(**splits):
    return {name: Dataset(split, split[:0], []) for name, split in splits.items()}


def test_later_pictures_of_a_small_domain_are_not_taken_for_the_large_ones():
    warm = (1, 0.97, 0.9)
    domains = as_domains(large=photographs(0, 4000), small=photographs(4000, 60, warm))
    for start in range(5000, 5500, 100):
        assert closest(photographs(start, 100, warm), domains) == "small"
        assert closest(photographs(start, 100), domains) == "large"


def test_a_domains_own_pictures_find_it_beside_a_domain_of_the_same_camera():
    domains = as_domains(small=photographs(0, 20), large=photographs(20, 2000))
    assert {closest(photographs(i, 1), domains) for i in range(20, 50)} == {"large"}


@pytest.mark.parametrize("wrong", [lambda x: 255 * x, lambda x: (255 * x).byte(), lambda x: x - 1])
def test_pixels_in_another_range_are_refused(wrong):
    x = torch.rand(4, 3, 4, 4)
    for target, source, later in (wrong(x), x, x), (x, wrong(x), x), (x, x, wrong(x)):
        with pytest.raises(ValueError, match="0 to 1"):
            augment.colour_map(target, source)(later)


def test_a_finished_run_of_another_release_is_evaluated_again_and_keeps_its_old_result():
    result = two_cameras("--epochs", 0)
    old = result | {"code": {"specl": "0.6.9"}, "matched": result["matched"] | {"average": 1.0}}
    Path("out/result.json").write_text(json.dumps(old))
    again = two_cameras("--epochs", 0)
    assert again["matched"] == result["matched"] and again["earlier"] == old


def test_one_class_or_one_picture_takes_the_map_of_its_own_domain():
    two_cameras("--loss", "ce")
    for label in range(3):
        for domain, faded in ("a", False), ("b", True):
            x = pictures(np.full(6, label), seed=5, faded=faded)
            np.savez("class.npz", x_train=x)
            Image.fromarray(x[0]).save("one.png")
            for said, rows in map(predict, ["class.npz", "one.png"]):
                assert f"domain {domain}" in said and {row["label"] for row in rows} == {str(label)}


def test_no_label_of_a_target_changes_a_prediction():
    two_cameras("--loss", "ce")
    _, expected = predict("b.npz")
    x, y = np.load("b.npz")["x_train"], np.random.default_rng(0).integers(3, size=81)
    for labels in {"y_train": y}, {"y_train": np.where(y == 0, -1, y)}, {}:
        np.savez("b.npz", x_train=x, **labels)
        for old, new in zip(expected, predict("b.npz")[1], strict=True):
            assert (old["label"], old["confidence"]) == (new["label"], new["confidence"])


def test_a_repeated_picture_counts_once_in_a_targets_colours():
    x = torch.from_numpy(pictures(np.arange(5) % 4, seed=0)).movedim(3, 1)
    images = Split(x[[0, 1, 2, 3, 4] * 20], None, np.arange(100))
    part = part_of_target(Dataset(images, images[:0], []), most=5)
    assert len(part.x.unique(dim=0)) == 5


def test_tables_are_left_as_they_are():
    for seed, name in enumerate("ab"):
        x = np.random.default_rng(seed).random((40, 3))
        np.savez(name, x_train=x, y_train=x[:, 0] > 0.5)
    flags = ["--domains", "a.npz", "b.npz", "--source", "a", "--width", 8, "--epochs", 0]
    assert "matched" not in train("train_uda", *flags) and "colours" not in predict("b.npz")[0]


def test_the_warning_goes_by_the_matched_mismatch(capsys):
    for plain, matched in (0.6, 0.1), (0.1, 0.6):
        result = {"domains": ["a", "b"], "sources": {}, "pairs": {}, "mismatch": {"a->b": plain}}
        display.report(result | {"matched": {"pairs": {}, "mismatch": {"a->b": matched}}}, False)
        assert ("mismatch of 0.60" in capsys.readouterr().err) == (matched == 0.6)


def test_a_run_of_the_first_release_gets_matched_figures():
    shutil.copytree(ROOT / "tests/stored_runs/0.1.0/train_uda", "out")
    assert "colours matched" in run("probe", "--checkpoint", "out").stdout


def test_the_program_in_the_docs_matches_colours():
    page = (ROOT / "docs/your-code.md").read_text("utf-8")
    (program,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "_map" in code]
    y = np.arange(40) % 4
    source, target = (torch.tensor(pictures(y, 0, f)).movedim(3, 1) / 255 for f in (False, True))
    names = {"source": source, "target": target, "encoder": torch.nn.Identity()}
    exec(program.replace("specl.scripts.", ""), names)
    torch.testing.assert_close(names["features"], source, atol=0.1, rtol=0)
