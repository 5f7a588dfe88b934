"""An .npz of images, or of a table."""

import re
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import (
    QUICK,
    SCRIPTS,
    Trap,
    fall_of_the_loss,
    interrupted_after,
    log,
    refusal,
    run,
    save_images,
    textures,
    train,
)

from plumbing import arrays, columns

X, Y = textures(64)


def read(**changes):
    path = save_images("a.npz", x_test=None, y_test=None, **changes)
    return arrays.read(Path(path), size=16, limit=None)


@pytest.mark.parametrize(
    "changes",
    [
        {"y_train": Y + 7},
        {"y_train": 2 * Y - 3},
        {"y_train": Y[:, None].astype(np.uint8)},
        {"y_train": Y.astype(float)},
        {"y_train": np.array(["ant", "bee", "cat", "é"])[Y]},
        {"y_train": np.array([b"a", b"b", b"c", b"d"])[Y]},
        {"x_train": X / 255},
        {"x_train": (X / 255).astype(np.float16)},
        {"x_train": np.asfortranarray(X.astype(">i8"))},
    ],
)
def test_an_ordinary_form_gives_the_clean_data(changes):
    ours, clean = read(**changes), read()
    assert torch.equal(ours.train.x, clean.train.x) and torch.equal(ours.train.y, clean.train.y)
    assert (clean.train.x.permute(0, 2, 3, 1).numpy() == X[clean.train.ids]).all()


def test_grey_images_may_have_a_channel_axis_or_none():
    expected = read(x_train=X[..., :1].repeat(3, axis=3)).train.x
    assert all(torch.equal(read(x_train=x).train.x, expected) for x in (X[..., 0], X[..., :1]))


@pytest.mark.parametrize(
    ("key", "wrong"),
    [
        ("x_train", X.transpose(0, 3, 1, 2)),
        ("x_train", X.astype(float)),
        ("x_train", np.concatenate([X, X[..., :1]], axis=3)),
        ("y_train", np.eye(4)[Y]),
        ("y_train", Y.astype(object)),
        ("y_train", Y.astype(getattr(np.dtypes, "StringDType", object))),  # new in numpy 2
    ],
)
def test_another_form_gets_the_line_of_numpy_that_mends_it(key, wrong):
    line = refusal("train_ssl", "--dataset", save_images("a.npz", **{key: wrong}))
    mended, clean = read(**{key: eval(line.split("save ")[-1], {key: wrong, "np": np})}), read()
    assert torch.equal(mended.train.x, clean.train.x) and torch.equal(mended.train.y, clean.train.y)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"x_train": None}, "no x_train"),
        ({"x_test": None}, "no x_test"),
        ({"x_train": X[:0], "y_train": None}, "x_train is (0,"),
        ({"y_train": Y[:9]}, "needs 64 labels"),
        ({"y_train": Y / 3}, "integers or strings"),
        ({"y_test": np.arange(40) + 9}, "no test class"),
        ({"x_test": np.ones((40, 5))}, "same columns"),
        ({"x_train": X // 128}, "both black"),
        ({"x_train": X / 127 - 1}, "floats in 0 to 1"),
        ({"y_train": np.array([Trap()] * 64)}, "pickled"),
    ],
)
def test_a_wrong_npz_gets_one_line(changes, words):
    assert words in refusal("train_ssl", "--dataset", save_images("a.npz", **changes))
    assert not Path("unpickled").exists()


def test_an_array_that_is_ignored_is_named(capsys):
    read(y_train=None, labels=Y, x_valid=X)
    assert "ignoring labels, x_valid" in capsys.readouterr().err


def test_a_damaged_npz_gets_one_line():
    whole = Path(save_images("a.npz")).read_bytes()
    for content in b"", b"<html>", whole[:-50], whole[:9000] + bytes(50) + whole[9050:]:
        Path("a.npz").write_bytes(content)
        assert "damaged" in refusal("train_ssl", "--dataset", "a.npz")


def test_an_npz_past_the_limit_is_refused_from_its_header():
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**7, 32, 32, 3)}
    with zipfile.ZipFile("big.npz", "w") as archive, archive.open("x_train.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)
    assert "28.6 GiB" in refusal("train_ssl", "--dataset", "big.npz")


@pytest.mark.parametrize(
    "text",
    [
        '\ufeffa,b,kind\r\n1,2.5,"x, y"\r\n3,4,C#\r\n',
        "a;b;kind\n1;2,5;x, y\n3;4;C#\n",
        "a\tb\tkind\n1\t2.5\tx, y\n3\t4\tC#\n",
    ],
)
def test_a_csv_gets_a_line_of_numpy_that_works(text):
    Path("my table.csv").write_bytes(text.encode())
    exec(refusal("train_ssl", "--dataset", "my table.csv").split("column: ")[1], {"np": np})
    table = np.load("table.npz")
    assert table["x_train"].tolist() == [[1, 2.5], [3, 4]]
    assert table["y_train"].tolist() == ["x, y", "C#"]


def test_an_npz_that_does_not_fit_in_memory_is_named(monkeypatch):
    monkeypatch.setattr(np, "load", mock.Mock(side_effect=MemoryError("3 GiB")))
    line = refusal("train_ssl", "--dataset", save_images("a.npz"))
    assert "a.npz" in line and "3 GiB" in line and "--limit" not in line


def test_an_archive_or_an_npy_gets_advice():
    for name in "photos.zip", "photos.tar", "photos.tar.gz":
        assert "unpack it" in refusal("train_ssl", "--dataset", name)
    np.save("x.npy", X)
    exec(refusal("train_ssl", "--dataset", "x.npy").split("y_train: ")[1], {"np": np})
    assert (np.load("data.npz")["x_train"] == X).all()


def table(name="t.npz", change=lambda x: x, seed=0):
    y = np.arange(300) % 3
    x = np.random.default_rng(seed).normal(size=(300, 6)) + 4 * np.eye(6)[y]
    x[:, 5] = -7  # constant
    x = change(x)
    np.savez(name, x_train=x[:240], y_train=y[:240], x_test=x[240:], y_test=y[240:])
    return name


SMALL = ["--depth", 2, "--width", 32, "--epochs", 2, "--batch-size", 60, "--precision", "fp32"]


@pytest.mark.parametrize("change", [lambda x: x * np.logspace(-20, 30, 6), lambda x: x + 1e9])
def test_the_scale_and_offset_of_a_column_do_not_matter(change):
    plain, changed = (arrays.read(Path(t), 32, None) for t in (table(), table("u.npz", change)))
    torch.testing.assert_close(changed.train.x, plain.train.x)
    torch.testing.assert_close(changed.test.x, plain.test.x)
    assert plain.train.x.amin(0).tolist() == [0] * 6
    assert plain.train.x.amax(0).tolist() == [1] * 5 + [0]


@pytest.mark.parametrize("views", ["gaussian", "dacl", "dacl+"])
def test_a_table_of_negative_integers_trains(views):
    integers = table(change=lambda x: (20 * x).clip(-128, 127).astype(np.int8))
    result = train("train_ssl", "--dataset", integers, "--views", views, *SMALL)
    assert result["linear"] > 90 and np.isfinite(log()[-1]["loss"])
    assert fall_of_the_loss() > 0.7


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_table_gets_an_mlp_and_dacls_binary_mix_in_every_script(script):
    both = [table(), table("u.npz", seed=1)]
    where = ["--domains", *both] if script == "train_uda" else ["--dataset", both[0]]
    result = train(script, *where, *SMALL)
    assert (result["args"]["arch"], result["args"]["views"]) == ("mlp", "binary")
    assert result.get("linear", result.get("average")) > 75 and fall_of_the_loss() > 0.7


def test_new_rows_are_scaled_as_the_training_rows_were():
    train("train_ssl", "--dataset", table(), *SMALL)
    np.savez("new.npz", x_train=np.load("t.npz")["x_test"][:1])
    run("probe", "--checkpoint", "out", "--export", "all.npz")
    run("probe", "--checkpoint", "out", "--dataset", "new.npz", "--export", "one.npz")
    expected = np.load("all.npz")["x_test"][:1]
    np.testing.assert_allclose(np.load("one.npz")["x_train"], expected, atol=1e-5)
    np.savez("narrow.npz", x_train=np.ones((5, 4)))
    assert "4 columns" in refusal("probe", "--checkpoint", "out", "--dataset", "narrow.npz")
    assert "a table" in refusal("probe", "--checkpoint", "out", "--dataset", save_images("a.npz"))


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_gap_in_a_table_is_named_by_row_and_column(value):
    def spoil(x):
        x[243, 2] = value
        return x

    line = refusal("train_ssl", "--dataset", table(change=spoil))
    assert re.search(r"x_test has (nan|-inf) in row 3, column 2", line)


def test_what_needs_images_is_refused_on_a_table():
    assert "--views dacl" in refusal("train_ssl", "--dataset", table(), "--views", "simsiam+dacl")
    assert "--arch mlp" in refusal("train_sup", "--dataset", table(), *QUICK)


def test_an_image_checkpoint_on_a_table_is_not_sent_to_a_flag_that_probe_lacks():
    train("train_ssl", "--dataset", save_images("a.npz"), *QUICK, "--epochs", 0)
    line = refusal("probe", "--checkpoint", "out", "--dataset", table())
    assert "trained on images" in line and "--arch" not in line


@pytest.mark.parametrize(
    "codes", [[999], [-999, 1e9, 999], [9999] * 12], ids=["one", "both ends", "a twentieth"]
)
def test_outliers_leave_the_other_rows_their_scale(codes, capsys):
    def spoil(x):
        x[:, 3] = np.arange(300) % 5 == 0  # mostly 0
        x[:40] = x[40:80]  # so that the rows below hold every extreme
        x[: len(codes), [1, 3]] = np.array(codes)[:, None]
        return x

    raw = np.load(table(change=spoil))["x_train"]
    x = arrays.read(Path("t.npz"), 32, None).train.x.numpy()
    expected = (raw - raw[40:].min(0))[40:, :5] / np.ptp(raw[40:, :5], axis=0)
    np.testing.assert_allclose(x[40:, :5], expected, atol=1e-6)
    np.testing.assert_allclose(x[: len(codes), 1], np.where(np.array(codes) > 0, 2, -1), atol=1e-6)
    assert "outliers in columns 1, 3," in capsys.readouterr().err


def test_skewed_sparse_and_rare_columns_keep_their_whole_range(capsys):
    rng = np.random.default_rng(0)
    skewed = rng.lognormal(size=(2000, 20))
    x = np.hstack([skewed, skewed * (rng.random((2000, 20)) < 0.02), skewed > 15, skewed.round()])
    assert (columns.measure("t", x) == [x.min(0), x.max(0)]).all() and not capsys.readouterr().err


def test_a_continued_run_keeps_the_ranges_with_which_it_began(monkeypatch):
    def spoil(x):
        x[0, 0] = 999
        return x

    flags = ["--dataset", table(change=spoil), *SMALL]
    with monkeypatch.context() as patch, interrupted_after(1):
        patch.setattr(columns, "measure", lambda source, x: np.array([x.min(0), x.max(0)]))
        assert run("train_sup", *flags, "--out", "out").returncode == 130
    train("train_sup", *flags)
    train("train_sup", *flags, out="new")
    old, new = (torch.load(f"{out}/checkpoint.pt")["ranges"] for out in ("out", "new"))
    assert len(log()) == 2 and old[1, 0] == 999 and new[1, 0] < 8


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_column_that_varies_only_by_rounding_is_constant(dtype):
    sums = np.random.default_rng(0).dirichlet(np.ones(5), size=200).astype(dtype).sum(axis=1)
    low, high = columns.measure("t", sums[:, None])
    assert np.ptp(sums) > 0 and low == high


@pytest.mark.parametrize(("scale", "offset"), [(1e30, 0), (1e-30, 0), (1, 1.7e12)])
def test_a_column_of_any_real_spread_keeps_its_range(scale, offset):
    x = scale * np.random.default_rng(0).random((200, 1)) + offset
    assert columns.measure("t", x).flatten().tolist() == [x.min(), x.max()]


def test_tags_are_told_that_a_sample_takes_one_label():
    np.savez("tags.npz", x_train=np.eye(4), y_train=np.ones((4, 3), dtype=int))
    assert "takes one label" in refusal("train_sup", "--dataset", "tags.npz")
