"""Folders of images, as people really have them."""

import errno
import os
import shutil
import unicodedata
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import (
    QUICK,
    SCRIPTS,
    log,
    posix,
    refusal,
    run,
    save_folder,
    snapshot,
    took_a_step,
    train,
)
from PIL import Image

import data
import train_ssl
from plumbing import files, images
from plumbing.dataset import checksum
from plumbing.domains import domain_names


def load(folder, *flags):
    args = train_ssl.parse_args(["--dataset", str(folder), "--image-size", "16", *map(str, flags)])
    return data.load(args.dataset, args)


@posix
def test_litter_is_no_class_and_no_sample(capsys):
    clean = load(save_folder("photos", {"a": 12, "b": 12}))
    save_folder("photos", {".ipynb_checkpoints": 1, "a/.thumbnails": 1, "__MACOSX/a": 1})
    save_folder(
        "photos", {"a/@eaDir/0-0.png": 1, "#recycle/b": 1, "$RECYCLE.BIN": 1, "lost+found": 1}
    )
    for name in ".DS_Store", "a/._a.jpg", "a/Thumbs.db", "b/notes.txt", "README.md":
        Path("photos", name).write_text("litter")
    Path("photos/a/loop").symlink_to(".")
    littered = load("photos")
    assert littered.classes == ["a", "b"] and torch.equal(littered.train.x, clean.train.x)
    assert capsys.readouterr().err == ""


def test_broken_files_are_skipped_and_named_from_the_cache_too():
    save_folder("photos", {"train/a": 8, "train/b": 8, "test/a": 2, "test/b": 2}, ".jpg")
    clean = load("photos")
    jpeg = Path("photos/train/a/0-0.jpg").read_bytes()
    broken = {
        "train/a/0-3cut.jpg": jpeg[:-100],
        "train/b/empty.png": b"",
        "test/a/1.jpg": b"<html>",
    }
    for name, content in broken.items():
        Path("photos", name).write_bytes(content)
    for out in "first", "second":
        done = run("train_sup", "--dataset", "photos", *QUICK, "--out", out)
        assert all(name in done.stderr for name in broken)
        assert ("decoding" in done.stdout) == (out == "first")
    assert train("train_sup", "--dataset", "photos", *QUICK)["skipped"] == list(broken)
    for split in "train", "test":
        ours, expected = getattr(load("photos"), split), getattr(clean, split)
        assert torch.equal(ours.x, expected.x) and torch.equal(ours.y, expected.y)


def test_classes_are_matched_by_name(capsys):
    nfd = unicodedata.normalize("NFD", "é")
    counts = {"train/a": 3, "train/empty": 0, "train/c": 3, "train/é": 3}
    dataset = load(save_folder("photos", counts | {"val/c": 2, f"val/{nfd}": 1, "val/new": 2}))
    assert dataset.classes == ["a", "c", "é"] and dataset.test.y.tolist() == [1, 1, 2]
    warnings = capsys.readouterr().err
    assert "empty has no images" in warnings and "not trained: new" in warnings


@pytest.mark.parametrize(
    ("folders", "classes", "sizes", "warning"),
    [
        ("bus car train", "bus car train", (27, 3), ""),
        ("Training/a Training/b testing/a", "a b", (20, 10), ""),
        ("train/a train/b", "a b", (18, 2), ""),
        ("train test", "", (10, 10), ""),
        ("train/a train/b test val/b", "a b", (20, 10), "test is not used"),
        ("train/a train/b eval/a", "a b", (18, 2), "eval is not used"),
        ("train/a train/b test", "a b", (18, 2), "hold out"),
        ("train/a train/b test val", "a b", (18, 2), "hold out"),
        ("my_train/a my_test/a", "my_test my_train", (18, 2), "no accuracy"),
        (". a b c", "a b c", (27, 3), "left out 10 images"),
        (". edited", "", (20, 0), "counts as unlabelled"),
        ("images", "", (10, 0), "only one class"),
        ("train/a/images train/b/images val/images test/images", "a b", (18, 2), "hold out"),
        ("train/a train/b val", "a b", (18, 2), "hold out"),
        ("train/a train/b test/images val/b", "a b", (20, 10), "test is not used"),
        ("train/a train/b test/a/2019 test/a/2020", "a b", (20, 20), ""),
        ("train/images test/images", "", (10, 10), "only one class"),
        ("train/unlabelled test/unlabelled", "", (10, 10), ""),
        ("train/train/a train/train/b test/test/a test/test/b", "a b", (20, 20), ""),
        (". data/a data/b", "a b", (18, 2), "0-9.png are not used"),
    ],
)
def test_a_layout_is_read_as_meant_or_gets_a_warning(folders, classes, sizes, warning, capsys):
    dataset = load(save_folder("photos", dict.fromkeys(folders.split(), 10)))
    assert dataset.classes == classes.split() and (len(dataset.train), len(dataset.test)) == sizes
    said = capsys.readouterr().err
    assert warning in said and bool(said) == bool(warning)


@pytest.mark.parametrize("folders", ["a b", "train/a train/b test/a test/b", "a b unlabelled"])
def test_folders_that_wrap_the_data_change_nothing(folders):
    inner = load(save_folder("archive/v1/data", dict.fromkeys(folders.split(), 10)))
    Path("archive/annotations").mkdir()
    outer = load("archive")
    assert outer.classes == ["a", "b"] and checksum(outer) == checksum(inner)
    assert all(Path("archive", name).is_file() for name in outer.train.ids)


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("/o/amazon/images /o/dslr/images /p/webcam/images", "amazon dslr webcam"),
        ("/a/x/data.npz /b/x/data.npz /a/y/data.npz", "a-x b-x y"),
        ("/a/site.v1 /a/site.v2 /a/other.npz mnist", "site.v1 site.v2 other mnist"),
    ],
)
def test_domains_that_share_a_last_name_go_by_what_differs(paths, names):
    assert domain_names(paths.split()) == names.split()


@pytest.mark.parametrize("last", ["", "/images"])
def test_domains_in_folders_of_one_name_train_by_either_path(last):
    shop, camera = (f"{site}{last}" for site in ("shop", "camera"))
    save_folder("shop/images", {"a": 10, "b": 10})
    save_folder("camera/images", {"b": 10, "a": 10})  # in this order, the images differ
    result = train(
        "train_uda", "--domains", shop, camera, "--source", camera, *QUICK, "--epochs", 0
    )
    assert list(result["pairs"]) == ["camera->shop"]


def test_a_run_of_the_first_release_may_have_misread_its_data():
    flags = ["--dataset", save_folder("photos", {"a": 10, "b": 10}), *QUICK[:6], "--epochs", 0]
    train("train_ssl", *flags)
    save_folder("photos", {"unlabelled": 3})  # which also changes the batch size that fits
    assert "was begun; use" in run("train_ssl", *flags, "--out", "out").stderr
    saved = torch.load("out/checkpoint.pt")
    del saved["code"], saved["seen"]  # which 0.1.0 did not store
    torch.save(saved, "out/checkpoint.pt")
    assert "specl 0.1.0 read" in run("train_ssl", *flags, "--out", "out").stderr
    assert "test accuracy" in run("probe", "--checkpoint", "out").stdout


def test_a_run_folder_without_locks_gets_one_line(monkeypatch):
    flags = ["--dataset", save_folder("photos", {".": 16}), *QUICK, "--out", "out"]
    load("photos")
    monkeypatch.setattr(files.FileLock, "acquire", failing(errno.ENOLCK))
    line = refusal("train_ssl", *flags)
    assert "cannot lock out" in line and "--out" in line


def test_many_files_that_fail_for_one_reason_make_one_line_and_over_a_tenth_stop_the_run(capsys):
    for i in range(8):
        Path(save_folder("photos", {".": 72}), f"{i}.heic").write_bytes(b"....ftypheic" + bytes(i))
    assert len(load("photos").skipped) == 8
    (line,) = capsys.readouterr().err.splitlines()
    assert "and 3 more" in line and "HEIC" in line
    Path("photos/0-0.png").unlink()
    assert "8 of 79 images cannot be read" in refusal("train_ssl", "--dataset", "photos")


@posix
@pytest.mark.parametrize("link", ["test", "train/c"])
def test_a_dead_link_in_place_of_a_split_or_a_class_stops_the_run(link):
    Path(save_folder("photos", {"train/a": 9, "train/b": 9}), link).symlink_to("/no/such/disk")
    assert f"lead nowhere: {link}/" in refusal("train_ssl", "--dataset", "photos")


def test_an_image_that_does_not_fit_in_memory_is_named_and_not_skipped(monkeypatch):
    monkeypatch.setattr(Image, "open", mock.Mock(side_effect=MemoryError))
    line = refusal("train_ssl", "--dataset", save_folder("photos", {".": 2}))
    assert "0-0.png" in line and "memory" in line


def failing(number):
    def fail(*args, **options):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_file_that_failed_in_passing_is_tried_again(monkeypatch):
    real = images.decode
    with monkeypatch.context() as patch:
        flaky = failing(errno.EIO)
        patch.setattr(images, "decode", lambda p, *rest: flaky() if "0-1" in p else real(p, *rest))
        assert load(save_folder("photos", {".": 5})).skipped == ["0-1.png"]
    assert len(load("photos").train) == 5


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOLCK])
def test_a_data_dir_that_is_read_only_or_has_no_locks_is_read(number, monkeypatch, capsys):
    before = load(save_folder("photos", {".": 5}))
    monkeypatch.setattr(files, "FileLock", failing(number))
    assert checksum(load("photos")) == checksum(before) and not capsys.readouterr().err
    assert len(load(save_folder("others", {".": 7})).train) == 7
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("warning") and "datasets" in line and "--data-dir" in line
    assert "--data-dir" in refusal("train_ssl", "--dataset", "usps")


def test_a_tenth_of_each_class_is_held_out_whatever_the_seed_and_limit():
    dataset = load(save_folder("photos", {"a": 50, "b": 20, "c": 1}))
    assert dataset.test.y.bincount().tolist() == [5, 2] and len(dataset.train) == 64
    assert not set(dataset.train.ids) & set(dataset.test.ids)
    limited = load("photos", "--limit", 9, "--seed", 3)
    assert list(limited.test.ids) == list(dataset.test.ids) and len(limited.train) == 9


def test_moving_files_between_classes_moves_no_sample():
    before = load(save_folder("photos", {"train/a": 9, "train/b": 9, "test/a": 1}), "--limit", 12)
    for file in list(Path("photos/train/a").iterdir())[:4]:
        shutil.move(file, "photos/train/b")
    assert torch.equal(load("photos", "--limit", 12).train.x, before.train.x)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_few_images_and_a_class_of_one_train_with_a_smaller_batch(script):
    first, second = (save_folder(name, {"a": 4, "b": 3, "c": 1}) for name in ("first", "second"))
    where = ["--domains", first, second] if script == "train_uda" else ["--dataset", first]
    done = run(script, *where, "--arch", "small", "--epochs", 1, "--out", "out")
    assert done.returncode == 0 and "so the batch size is" in done.stderr
    assert np.isfinite(log()[0]["loss"]) and took_a_step()


def test_a_last_batch_of_one_is_dropped():
    result = train("train_ssl", "--dataset", save_folder("photos", {".": 17}), *QUICK)
    assert result["train_size"] == 17 and "linear" not in result and np.isfinite(log()[0]["loss"])


def test_what_cannot_train_is_refused():
    unlabelled = save_folder("photos", {".": 20})
    for script in "train_sup", "train_noisy":
        assert "no labels" in refusal(script, "--dataset", unlabelled, *QUICK)
    assert "--out" in refusal("train_ssl", "--dataset", unlabelled, "--out", "photos/run")
    assert "--data-dir" in refusal("train_ssl", "--dataset", ".")
    assert "needs 2" in refusal("train_ssl", "--dataset", save_folder("one", {".": 1}))
    assert "no images" in refusal("train_ssl", "--dataset", save_folder("none", {"a": 0}))


def test_a_folder_past_the_limit_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr(images, "decode_all", None)
    line = refusal("train_ssl", "--dataset", save_folder("big", {".": 350}), "--image-size", 4096)
    assert "16.4 GiB" in line and "--limit" in line and "--image-size" in line


def test_the_cache_notices_every_change_and_the_folder_is_never_written(capsys):
    def decodes():
        before, dataset = snapshot("photos"), load("photos")
        assert snapshot("photos") == before
        return "decoding" in capsys.readouterr().out, dataset.train.x

    file = Path(save_folder("photos", {".": 70}, ".bmp"), "0-0.bmp")
    (first, x), (second, again) = decodes(), decodes()
    assert first and not second and torch.equal(x, again)

    (cache,) = Path("datasets/cache").glob("*.npz")
    for spoil in lambda b: b[:999], lambda b: b[:5000] + bytes(50) + b[5050:]:
        cache.write_bytes(spoil(cache.read_bytes()))
        rebuilt, again = decodes()
        assert rebuilt and torch.equal(x, again)

    stat = file.stat()
    Image.new("RGB", (16, 16)).save(file)  # the same size, and then the same time
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert decodes()[1][0].max() == 0
    file.unlink()
    assert len(decodes()[1]) == 69
    save_folder("photos", {".": 2})
    assert len(decodes()[1]) == 71


@pytest.mark.parametrize(("readable", "classes"), [("a", []), ("ac", ["a", "c"])])
def test_a_class_whose_files_all_fail_is_no_class(readable, classes, capsys):
    save_folder("phone", dict.fromkeys(readable, 10))
    Path("phone/b").mkdir()
    for i in range(5):
        Path(f"phone/b/{i}.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    dataset = load("phone")
    assert dataset.classes == classes and dataset.testable == bool(classes)
    assert "convert these files to JPEG" in capsys.readouterr().err
    for split in (dataset.train, dataset.test) if classes else ():
        assert [classes[y] for y in split.y] == [name[0] for name in split.ids]
