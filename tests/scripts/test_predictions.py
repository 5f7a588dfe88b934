"""Using what was trained: predictions, a target without labels, real noise, and neighbours."""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, on_images, refusal, run, save_folder, save_images, train
from PIL import Image

import classifiers
import data
import evaluate
import probe
import train_ssl
from model import Encoder
from plumbing import probe_io
from plumbing.dataset import Split, check_size


def predict(path, *flags, run_folder="out"):
    Path("p.csv").unlink(missing_ok=True)
    done = run("probe", "--checkpoint", run_folder, "--predict", path, "--out", "p.csv", *flags)
    assert done.returncode == 0, done.stderr
    with open("p.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file)), done.stderr


def right(rows, y):
    return round(100 * np.mean([row["label"] == str(c) for row, c in zip(rows, y, strict=True)]), 2)


@pytest.mark.parametrize("loss", ["spectral", "gce"])
def test_predictions_are_those_behind_the_runs_figure_and_given_has_no_added_noise(loss):
    result = train("train_noisy", *on_images("train_noisy"), "--noise", 0.7, "--loss", loss)
    rows, _ = predict("a.npz")
    assert list(rows[0]) == ["row", "label", "confidence", "given"]
    assert [(row["row"], row["given"]) for row in rows] == [
        (f"{i}", f"{i % 4}") for i in range(104)
    ]
    assert right(rows[64:], np.arange(40) % 4) == result["linear"] < 100


def test_every_image_of_a_folder_gets_a_line_and_a_wrong_label_stands_out():
    train(
        "train_sup", "--dataset", save_folder("mine", {"é a": 20, "=b": 20}), *QUICK, "--epochs", 8
    )
    new = {"train/é a": 2, "test/=b": 2, "train/new c": 1, "unlabelled/x a": 1, ".": 1}
    save_folder("new", new)
    shutil.move("new/test/=b/1-0.png", "new/train/é a/wrong.png")
    Path("new/broken.png").write_bytes(b"no picture")
    rows, warnings = predict("new")
    assert Path("p.csv").read_bytes().startswith(b"\xef\xbb\xbffile,") and "broken.png" in warnings
    assert [row["given"] for row in rows] == ["", "'=b", "new c", "é a", "é a", "é a", ""]
    differ = [row["file"] for row in rows if row["given"] == "é a" != row["label"]]
    assert differ == ["train/é a/wrong.png"]
    ((one,), _) = predict("new/train/é a/wrong.png")
    assert (list(one), one["label"]) == (["file", "label", "confidence"], "'=b")


@pytest.mark.parametrize(
    "places",
    [
        "{}",
        "bus/{}",  # the wrapper has the name of a class
        "train/{} test/{}",
        "zip/train/images/{} zip/val/images/{}",
        "{}/train {}/test",
        "{}/images",
        "{}/tom {}/bus {}/ann unlabelled",
    ],
)
@pytest.mark.parametrize("classes", [("bus", "car"), ("bus", "train")])
def test_given_is_the_label_that_training_read(places, classes):
    if "train" in classes and places.startswith("{}/"):
        classes = "bus", "test"  # with subfolders, train/ is a split
    save_folder("mine", {place.format(name): 6 for place in places.split() for name in classes})
    args = train_ssl.parse_args(["--dataset", "mine", "--image-size", "8"])
    dataset, read = data.read(args.dataset, args), {}
    for split in dataset.train, dataset.test:
        read |= {file: dataset.classes[y] for file, y in zip(split.ids, split.y, strict=True)}
    new, given = probe_io.read_new(Path("mine"), args, dataset)
    assert {file: label for file, label in zip(new.ids, given, strict=True) if label} == read
    assert set(read.values()) == set(classes)


@pytest.mark.parametrize(
    ("places", "lines"), [("test/a", 1), ("test/a test/b val/a val/b", 1), (".", 0), ("a b", 0)]
)
def test_one_line_says_when_folders_give_no_labels(places, lines, capsys):
    args = train_ssl.parse_args(["--dataset", save_folder("mine", {"a": 3, "b": 3})])
    new = Path(save_folder("new", dict.fromkeys(places.split(), 2)))
    probe_io.read_new(new, args, data.read(args.dataset, args))
    assert capsys.readouterr().out.count("no labels") == lines


def test_one_line_gives_the_commonest_predictions_with_their_shares(capsys):
    new = Split(torch.zeros(10, 1), None, np.arange(10))
    probe_io.write_predictions(Path("p.csv"), new, list("abbbbbbccd"), torch.ones(10), [""] * 10)
    assert "b (60%), c (20%), a (10%) and 1 more" in capsys.readouterr().out


def test_what_begins_like_a_formula_stays_text():
    cells = ["=1+1", "+a", "-2+3", "@x", "\t=1", " =1", "-1", "a=b", 0.5]
    probe_io.write_csv(Path("a.csv"), {"label": cells})
    read = Path("a.csv").read_text(encoding="utf-8-sig").splitlines()[1:]
    assert read == ["'=1+1", "'+a", "'-2+3", "'@x", "'\t'=1", "' =1", "-1", "a=b", "0.5"]


@pytest.mark.parametrize("name", ["a;=1+1.jpg", "a; @x", "a\t+1", 'a;"=1"', "a\n=1", "-1\n=1"])
def test_no_formula_appears_where_a_spreadsheet_splits_at_semicolons_or_tabs(name):
    probe_io.write_csv(Path("a.csv"), {"row": [0], "file": [name]})
    cells = re.split("[;\t\r\n]", Path("a.csv").read_text(encoding="utf-8-sig"))
    assert not any(cell.lstrip(' "').startswith(tuple("=+-@")) for cell in cells)


def test_new_rows_get_the_runs_scaling_and_so_does_a_run_that_starts_from_it():
    y = np.arange(300) % 3
    x = 1000 * (np.random.default_rng(0).normal(size=(300, 6)) + 8 * np.eye(3, 6)[y])
    np.savez("t.npz", x_train=x, y_train=y)
    np.savez("new.npz", x_train=x[y == 2])
    train("train_sup", "--dataset", "t.npz", "--width", 16)
    assert right(predict("new.npz")[0], [2] * 100) == 100
    train("train_ssl", "--dataset", "new.npz", "--epochs", 1, "--init", "out", out="more")
    assert torch.equal(*(torch.load(f"{out}/checkpoint.pt")["ranges"] for out in ("out", "more")))


def test_a_mistake_gets_one_line_and_replaces_nothing():
    train("train_ssl", "--dataset", save_images("u.npz", y_train=None, y_test=None), *QUICK)
    np.savez("table.npz", x_train=np.eye(3))
    Path("old.csv").write_text("mine")
    labelled = ["--dataset", save_images("a.npz")]
    for flags, words in [
        ("--predict u.npz", "--out FILE.csv"),
        ("--predict u.npz --out old.csv", "exists already"),
        ("--predict table.npz --out p.csv", "trained on images"),
        ("--predict old.csv --out p.csv", "no images"),
        (f"--predict {save_folder('new', {'a': 1})} --data-dir new/d --out p.csv", "lies in"),
        ("--predict nowhere --out p.csv", "does not exist"),
    ]:
        assert words in refusal("probe", "--checkpoint", "out", *labelled, *flags.split())
    assert "--dataset" in refusal(
        "probe", "--checkpoint", "out", "--predict", "u.npz", "--out", "p.csv"
    )
    assert "train_uda.py" in refusal("probe", "--checkpoint", "out", "--source", "a")
    assert Path("old.csv").read_text() == "mine" and not Path("p.csv").exists()
    assert len(predict("u.npz", *labelled)[0]) == 104


@pytest.mark.parametrize("flags", [[], ["--head", "linear"], ["--loss", "ce", "--source", "a"]])
def test_a_target_without_labels_is_labelled_as_a_run_that_has_them_scores_it(flags):
    flags = [*on_images("train_uda"), *flags]
    scored = train("train_uda", *flags, out="scored")["pairs"]["a->b"]
    save_images("b.npz", 32, seed=1, y_train=None, y_test=None)
    assert train("train_uda", *flags)["pairs"] == {}
    assert right(predict("b.npz")[0][32:], np.arange(40) % 4) == scored


def test_an_adaptation_run_takes_one_of_its_sources_and_data_that_has_moved():
    pairs = train("train_uda", *on_images("train_uda"))["pairs"]
    assert "--source" in refusal(
        "probe", "--checkpoint", "out", "--predict", "a.npz", "--out", "p.csv"
    )
    Path("moved").mkdir()
    moved = [Path(name).rename(f"moved/{name}") for name in ("a.npz", "b.npz")]
    rows, warnings = predict(moved[0], "--domains", *moved, "--source", "b")
    assert right(rows[32:], np.arange(40) % 4) == pairs["b->a"] and warnings == ""
    rows, _ = predict(moved[1], "--domains", *moved, "--source", "b")  # the source has no map
    assert predict(moved[1], "--dataset", moved[1], "--head", "ridge")[0] == rows


def test_on_one_data_set_an_adaptation_run_scores_and_predicts_with_one_classifier():
    train("train_uda", *on_images("train_uda"), "--epochs", 0)
    rng, figures = np.random.default_rng(0), set()
    y_train, y_test = rng.integers(4, size=64), rng.integers(4, size=40)
    other = save_images("c.npz", y_train=y_train, y_test=y_test)
    for head in [], ["--head", "ridge"], ["--head", "linear"]:
        figure = probe.main(["--checkpoint", "out", "--dataset", other, *head])["linear"]
        rows = predict(other, "--dataset", other, *head)[0][64:]
        assert right(rows, y_test) == figure
        figures.add(tuple(row["confidence"] for row in rows))
    assert len(figures) == 3


def test_a_run_on_labels_that_are_noisy_already_says_what_its_accuracy_means():
    done = run("train_noisy", *on_images("train_noisy"), "--noise", 0)
    assert "understates" in done.stdout and done.stderr == ""


@pytest.mark.parametrize(
    ("classes", "kind", "harmless", "too_much"),
    [(2, "symmetric", 0.49, 0.5), (10, "symmetric", 0.89, 0.9), (10, "pair", 0.49, 0.5)],
)
def test_noise_that_hides_the_true_label_gets_a_warning(classes, kind, harmless, too_much):
    x = np.random.default_rng(0).normal(size=(300, 3))
    np.savez("t.npz", x_train=x, y_train=np.arange(300) % classes)
    flags = ["--dataset", "t.npz", "--width", 4, "--epochs", 0, "--noise-type", kind]
    assert "--noise" not in run("train_noisy", *flags, "--noise", harmless).stderr
    assert "Lower --noise" in run("train_noisy", *flags, "--noise", too_much).stderr


@pytest.mark.whole_files
def test_the_picture_of_neighbours_puts_like_beside_like():
    model = Encoder("small")
    model.backbone = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    x = torch.zeros(36, 3, 8, 8, dtype=torch.uint8)
    x[range(36), torch.arange(36) % 3] = 200  # red, green and blue
    evaluate.draw_neighbours(model, Split(x, None, np.arange(36)), Path("n.png"))
    pixels = np.asarray(Image.open("n.png"))
    for top in range(62, len(pixels), 112):  # through the left half of each row
        assert len({*map(tuple, pixels[top, :600])} - {(255, 255, 255)}) == 1
    assert len(Image.open("n.png").getcolors()) == 4


def test_a_training_sample_is_labelled_by_a_probe_that_has_not_seen_its_label():
    y = np.arange(120) % 3
    x = np.random.default_rng(0).normal(size=(120, 40)) + 6 * np.eye(3, 40)[y]
    given = np.r_[(y[:12] + 1) % 3, y[12:]]
    np.savez("t.npz", x_train=x, y_train=given, x_test=x[-3:] + 1e-3, y_test=y[-3:])
    train("train_ssl", "--dataset", "t.npz", "--recipe", "fast", "--epochs", 0)
    assert right(predict("t.npz")[0][:12], y[:12]) > 50
    train("train_ssl", "--dataset", "t.npz", "--width", 8, "--epochs", 0, out="narrow")
    done = run("probe", "--checkpoint", "narrow", "--predict", "t.npz", "--out", "narrow.csv")
    assert done.returncode == 0 and "without it" not in done.stdout  # 8 features memorise nothing
    train("train_noisy", "--dataset", "t.npz", "--epochs", 1, out="noisy")
    said = run("probe", "--checkpoint", "noisy", "--predict", "t.npz", "--out", "noisy.csv").stdout
    assert "train_ssl.py" in said and "without it" not in said  # the network knows the labels
    train("train_noisy", "--dataset", "t.npz", "--loss", "ce", "--epochs", 0, out="ce")
    assert "fitted on 120 of these" in predict("t.npz", run_folder="ce")[1]


def test_copies_do_not_vouch_for_a_wrong_label_and_a_class_of_one_keeps_its_label():
    y = np.arange(120) % 3
    x = np.random.default_rng(0).normal(size=(120, 40)) + 6 * np.eye(3, 40)[y]
    given, found = np.r_[(y[:12] + 1) % 3, y[12:-1], 3], []
    for name, rows in ("once", np.arange(120)), ("twice", np.r_[:120, :12]):
        np.savez(name, x_train=x[rows], y_train=given[rows], x_test=x[:3] + 0.1, y_test=y[:3])
        train("train_ssl", "--dataset", f"{name}.npz", "--recipe", "fast", "--epochs", 0, out=name)
        predicted = predict(f"{name}.npz", run_folder=name)[0]
        assert predicted[119]["label"] == "3"
        found.append(right(predicted[:12], y[:12]))
    assert found[1] == pytest.approx(found[0], abs=10) and found[1] > 50


def test_a_new_row_that_equals_a_training_row_gets_the_probe_that_was_fitted_on_all():
    rng = np.random.default_rng(0)
    x = rng.integers(3, size=(900, 3))
    y = rng.integers(2, size=(3, 3, 3))[*x.T]  # only a probe that saw a row can know its label
    np.savez("t.npz", x_train=x[:400], y_train=y[:400])
    np.savez("new.npz", x_train=x[400:], y_train=y[400:])
    np.savez("grown.npz", x_train=x)
    result = train("train_ssl", "--dataset", "t.npz", "--epochs", 0)
    said = run("probe", "--checkpoint", "out", "--predict", "new.npz", "--out", "n.csv").stdout
    assert "without it" not in said and "agree" not in said and "equal a training sample" in said
    said = run("probe", "--checkpoint", "out", "--predict", "t.npz", "--out", "t.csv").stdout
    assert f"of the {result['test_size']} labelled" in said
    new, grown = predict("new.npz")[0], predict("grown.npz")[0]
    assert right(new, y[400:]) > 85 and right(grown[400:], y[400:]) == right(new, y[400:])
    assert right(grown[:400], y[:400]) < 75


def test_pictures_that_differ_in_one_pixel_are_not_called_the_same():
    for i in range(20):
        Path("spots", "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        image = Image.new("L", (64, 64), 100)
        image.putpixel((i, 5), 101)
        image.save(f"spots/{'ab'[i % 2]}/{i}.png")
    train("train_ssl", "--dataset", "spots", *QUICK, "--epochs", 0)
    assert "same picture" not in predict("spots")[1]


def test_a_picture_in_two_classes_is_named():
    folder = save_folder("photos", {"a": 10, "b": 10})
    shutil.copy("photos/a/0-3.png", "photos/b/again.png")
    train("train_ssl", "--dataset", folder, *QUICK, "--epochs", 0)
    assert "a/0-3.png = b/again.png" in predict(folder)[1]


def test_the_share_that_agrees_counts_only_samples_that_were_not_trained_on():
    result = train("train_noisy", *on_images("train_noisy"), "--noise", 0.7)
    said = run("probe", "--checkpoint", "out", "--predict", "a.npz", "--out", "p.csv").stdout
    assert f"{result['linear']:.2f}% agree" in said and "of the 40 labelled" in said


def test_cross_validation_scores_a_sample_without_its_own_label():
    f = torch.randn(20, 30, generator=torch.Generator().manual_seed(0))
    y = torch.arange(20) % 2
    changed = torch.cat([1 - y[:1], y[1:]])
    groups = torch.arange(20)
    first, second = (classifiers.cross_validated(f, labels, 2, groups) for labels in (y, changed))
    assert torch.equal(first[0], second[0]) and not torch.equal(first, second)


def test_cross_validation_leaves_copies_out_together_and_fits_on_all_other_rows(monkeypatch):
    groups, fits = torch.arange(30) % 10, []

    def linear(f, y, f_test, r, report):
        fits.append((f.flatten().tolist(), f_test.flatten().tolist()))
        return torch.zeros(len(f_test), r)

    monkeypatch.setattr(classifiers, "linear", linear)
    classifiers.cross_validated(groups[:, None].float(), groups % 2, 2, groups)
    assert len(fits) == 5
    assert all(len(fitted) == 24 and not set(fitted) & set(judged) for fitted, judged in fits)


def test_features_are_computed_a_block_at_a_time(monkeypatch):
    train("train_ssl", *on_images("train_ssl"))
    new = save_images("new.npz", 200, seed=3)
    whole, sizes, embed = predict(new)[0], [], evaluate.embed
    monkeypatch.setattr(probe_io, "BLOCK", 70)
    monkeypatch.setattr(probe, "embed", lambda m, x, *more: sizes.append(len(x)) or embed(m, x))
    columns = probe.main(["--checkpoint", "out", "--predict", new, "--out", "blocks.csv"])
    assert max(sizes) == 70 and columns["label"] == [row["label"] for row in whole]


def test_a_fault_in_the_new_samples_is_named_as_theirs(monkeypatch):
    train("train_ssl", *on_images("train_ssl"), "--epochs", 0)

    def error(path):
        done = run("probe", "--checkpoint", "out", "--predict", path, "--out", "p.csv")
        assert done.returncode == 1
        return done.stderr.splitlines()[-1]

    np.savez("one.npz", x_train=np.zeros((16, 16, 3)))
    np.savez("grey.npz", x_train=np.zeros((16, 16)))
    assert "image[None]" in error("one.npz") and "image[None]" in error("grey.npz")
    np.savez("gap.npz", x_train=np.zeros((2, 8, 8)), x_test=np.full((2, 8, 8), np.nan))
    assert "x_test has nan" in error("gap.npz")
    Path("bad.png").write_text("no picture")
    assert "bad.png" in error("bad.png") and "training" not in error("bad.png")
    monkeypatch.setattr(probe_io, "check_size", lambda at, n, *rest: check_size(at, n << 30, *rest))
    for path in "a.npz", save_folder("new", {"a": 2}):
        assert "split it" in error(path) and "--limit" not in error(path)
    Path("a.npz").rename("b.npz")
    assert re.search("run's data .* --dataset", error("b.npz"))


@pytest.mark.parametrize("flags", ["--predict a.npz --out mine.csv", "--export mine.npz"])
def test_a_file_that_appears_while_probe_works_is_kept(flags, monkeypatch):
    train("train_ssl", *on_images("train_ssl"), "--epochs", 0)
    file, check = Path(flags.split()[-1]), probe_io.check_name
    monkeypatch.setattr(
        probe_io, "check_name", lambda *args: (check(*args), file.write_text("mine"))
    )
    assert run("probe", "--checkpoint", "out", *flags.split()).returncode == 1
    assert file.read_text() == "mine" and not list(Path().glob(".*.partial"))


def test_the_largest_score_gives_the_label_also_where_two_estimates_exceed_one(monkeypatch):
    train("train_uda", *on_images("train_uda"), "--epochs", 0)
    scores = torch.tensor([0.8, 0.9, -0.7, -1])
    monkeypatch.setattr(classifiers, "fit_ridge", lambda *_: lambda f: scores.repeat(len(f), 1))
    rows, _ = predict("b.npz", "--source", "a")
    assert {(row["label"], float(row["confidence"])) for row in rows} == {("1", 1)}
