"""Data with repeated samples or edited copies gets an honest accuracy, or none."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, has_accuracy, refusal, run, train
from PIL import Image
from test_folders import load

import probe
import your_data
from classifiers import accuracy
from plumbing import arrays, columns, copies, scoring, splits
from plumbing.dataset import Listing, Split

PHOTOS = np.load(ROOT / "assets/demo.npz")["x_train"]
TABLE = ["--width", 16, "--depth", 1, "--epochs", 1, "--precision", "fp32"]
IMAGES = ["--arch", "pooled", "--width", 8, "--image-size", 8, "--batch-size", 32, "--epochs", 1]
IMAGES += ["--flip", "--recolour", "--precision", "fp32"]


def built(x, y, **test):
    return arrays.build("t", {"x_train": x, "y_train": y, **test}, 16, None)


def scored(dataset):
    return scoring.scored(dataset.test, dataset, scoring.Seen())


def plain_test_rows(y):
    return np.flatnonzero(splits.a_tenth(Listing(np.arange(len(y)), y))).tolist()


def survey(n=1500):
    """Answers to seven questions, and an arbitrary rare class whose rows are there nine times."""
    rng = np.random.default_rng(0)
    answers, is_rare = rng.choice(4, size=(n, 7), p=[0.55, 0.25, 0.15, 0.05]), rng.random(n) < 0.1
    rows = rng.permutation(np.arange(n).repeat(np.where(is_rare, 9, 1)))
    return answers[rows], is_rare[rows].astype(int)


def edited(photos, each):
    """Each photograph several times, shifted and dimmed."""
    rng = np.random.default_rng(0)
    shifted = [np.roll(x, rng.integers(-1, 2, 2), (0, 1)) for x in photos.repeat(each, axis=0)]
    return (shifted * rng.uniform(0.9, 1, (len(shifted), 1, 1))).astype(np.uint8)


def save(files):
    for name, pixels in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(name)


# ---- Equal samples


@pytest.mark.parametrize("seed", range(30))
def test_whatever_is_repeated_no_test_sample_was_trained_on_and_memory_scores_at_chance(seed):
    rng = np.random.default_rng(seed)
    n, r = rng.integers(500, 1500), rng.integers(2, 5)
    x, y = rng.normal(size=(n, 3)), rng.integers(r, size=n)
    is_repeated = rng.random(n) < rng.choice([0.002, 0.05, 1]) if seed % 2 else y == 0
    rows = np.arange(n).repeat(np.where(is_repeated, rng.integers(2, 7, size=n), 1))
    rows = [rows, rng.permutation(rows), rows[y[rows].argsort(stable=True)]][seed % 3]
    row_numbers = np.arange(len(rows))[:, None][:, : seed % 5 == 0]  # in some of the tables
    dataset = built(np.c_[x[rows], row_numbers], y[rows])

    test = dataset.test[scored(dataset).rows]
    assert not set(rows[test.ids]) & set(rows[dataset.train.ids]) and len(test.y.unique()) == r
    # The nearest training sample gives a copy its label. Count each test sample once.
    test = test[copies.distinct(rows[test.ids])]
    guesses = dataset.train.y[torch.cdist(test.x, dataset.train.x).argmin(dim=1)]
    error = 100 * (1 / r * (1 - 1 / r) / len(test)) ** 0.5
    assert abs(accuracy(torch.eye(r)[guesses], test.y) - 100 / r) < 3.5 * error


def test_an_oversampled_survey_scores_near_chance_through_every_door(capsys):
    x, y = survey()
    np.savez("t.npz", x_train=x, y_train=y)
    result = train("train_sup", "--dataset", "t.npz", "--width", 64, "--eval-every", 10)
    watched = torch.load("out/checkpoint.pt")["log"][-1]["knn"]
    guessing = result["largest_class"] + 3  # memory would come close to 100
    assert max(result["linear"], result["knn"], watched) < guessing < 92
    for more in [], ["--dataset", shutil.copy("t.npz", "u.npz")], ["--limit", "100"]:
        assert probe.main(["--checkpoint", "out", *more])["linear"] < guessing
    probe.main(["--checkpoint", "out", "--predict", "t.npz", "--out", "p.csv"])
    assert f"{result['linear']:.2f}% agree" in capsys.readouterr().out


@pytest.mark.parametrize("script", ["train_ssl", "train_sup", "train_noisy"])
def test_a_split_made_after_oversampling_gets_no_accuracy_and_advice_that_works(script):
    x, y = survey(400)
    np.savez("t.npz", x_train=x[100:], y_train=y[100:], x_test=x[:100], y_test=y[:100])
    done = run(script, "--dataset", "t.npz", *TABLE, "--eval-every", 1, "--out", "out")
    predicted = run("probe", "--checkpoint", "out", "--predict", "t.npz", "--out", "p.csv")
    for said in done.stdout, done.stderr, run("probe", "--checkpoint", "out").stdout:
        assert "Remove the test split" in said and "%" not in said
    assert "no accuracy" in predicted.stdout and "agree" not in predicted.stdout
    assert scored(built(x[100:], y[100:])).problem == ""


def test_a_table_of_few_patterns_is_scored_on_its_distinct_rows_and_counts_the_repeats():
    rng = np.random.default_rng(0)
    x = rng.random((2000, 8)) < 0.15
    np.savez("t.npz", x_train=x, y_train=x[:, 0] ^ (rng.random(2000) < 0.2))
    said = run("train_ssl", "--dataset", "t.npz", *TABLE, "--out", "out").stdout
    result = json.loads(Path("out/result.json").read_text())
    held = x[arrays.read(Path("t.npz"), 16, None).test.ids]
    distinct = len(np.unique(held, axis=0))
    assert result["test_size"] == distinct and result["left_out"] == len(held) - distinct > 0
    assert result["not_scored"] == {"repeated": result["left_out"]}
    assert f"{result['left_out']} repeated" in said and "trained on" not in said
    said = run("probe", "--checkpoint", "out", "--predict", "t.npz", "--out", "p.csv").stdout
    assert f"{result['linear']:.2f}% agree" in said and f"the {distinct} labelled" in said


def with_placeholder():
    """Images of which every tenth is one tile, which falls into our test split."""
    x, y = PHOTOS[:400].copy(), np.arange(400) % 4
    first = min(plain_test_rows(y))
    x[first::9] = PHOTOS[400]
    return x, y, len(x[first::9])


def test_a_placeholder_counts_once_in_our_split_and_in_the_users():
    x, y, tiles = with_placeholder()
    dataset = built(x, y)
    rows, _, not_scored = scored(dataset)
    assert not_scored == {"repeated": tiles - 1} and len(rows) == len(dataset.test) - tiles + 1
    train_rows, test_rows = dataset.train.ids, dataset.test.ids
    own = built(x[train_rows], y[train_rows], x_test=x[test_rows], y_test=y[test_rows])
    assert scored(own).not_scored == not_scored


@pytest.mark.parametrize(("repeats", "size"), [(2, 200), (3, 197)])
def test_up_to_one_percent_of_repeats_stay_in_the_users_split(repeats, size):
    x, rows = np.random.default_rng(0).normal(size=(300, 3)), np.r_[: 200 - repeats, :repeats]
    dataset = built(x[200:], np.arange(100) % 2, x_test=x[rows], y_test=rows % 2)
    assert len(scored(dataset).rows) == size


def test_an_old_result_that_counted_repeats_is_not_repeated():
    x, y, _ = with_placeholder()
    np.savez("a.npz", x_train=x, y_train=y)
    flags = ["--dataset", "a.npz", *IMAGES, "--epochs", 0]
    old = train("train_ssl", *flags) | {"code": {"specl": "0.5.9"}}
    old["test_size"] += old["left_out"]
    Path("out/result.json").write_text(json.dumps(old))
    assert "probe.py" in refusal("train_ssl", *flags, "--out", "out")


def test_a_repeated_samples_label_is_drawn_fairly_though_the_rows_are_sorted_by_label():
    x = torch.arange(400.0)[:, None].repeat(4, 1)
    test = Split(x, torch.arange(1600) // 1200, np.arange(1600))
    assert test.y[scoring.once_each(test)].float().mean() == pytest.approx(0.25, abs=0.06)


def test_images_that_differ_in_a_small_spot_are_no_copies():
    x, y = np.full((60, 64, 64), 100, np.uint8), np.arange(60) % 2
    x[range(60), range(60), 5] += 1
    save({f"spots/{y[i]}/{i}.png": x[i] for i in range(60)})
    array = arrays.build("t", {"x_train": x, "y_train": y}, 64, None)
    for dataset in load("spots", "--image-size", 64), array:
        assert len(scored(dataset).rows) == 6
    assert "--image-size" in scored(load("spots", "--image-size", 8)).problem


def test_an_old_numbering_is_found_beside_the_one_that_was_made_after_oversampling():
    rows = np.r_[:400, np.arange(360, 400).repeat(8)]
    x = np.c_[np.arange(400), np.random.default_rng(0).normal(size=(400, 3))][rows]
    assert columns.row_numbers(np.c_[x, np.arange(len(x))]) == [0, 4]


def test_a_class_that_is_one_sample_many_times_gets_no_accuracy():
    rows = np.r_[:300, [300] * 20]
    x = np.random.default_rng(0).normal(size=(301, 3))
    assert "class 1 has only copies" in scored(built(x[rows], rows // 300)).problem


def test_a_class_whose_rows_all_occur_in_an_earlier_class_is_tested():
    x = np.random.default_rng(0).normal(size=(300, 3))
    dataset = built(x[np.r_[:300, :5]], np.arange(305) // 300)
    assert set(dataset.test.y.tolist()) == {0, 1} and scored(dataset).problem == ""


def test_a_few_copies_keep_the_split_and_are_not_scored():
    y = np.arange(2000) % 2
    x, held = np.random.default_rng(0).normal(size=(2000, 3)), plain_test_rows(y)
    x[held[0]] = x[min(set(range(2000)) - set(held))]
    dataset = built(x, y)
    assert dataset.test.ids.tolist() == held and scored(dataset).rows.tolist() == [*range(1, 200)]


def test_a_rare_class_is_tested_though_its_copies_are_few_among_all():
    rows = np.r_[:3000, np.arange(3000, 3005).repeat(4)]
    dataset = built(np.random.default_rng(0).normal(size=(3005, 3))[rows], rows // 3000)
    assert dataset.test.y[scored(dataset).rows].bincount().tolist() == [300, 1]


def test_a_class_whose_files_were_copied_is_tested_whatever_the_limit_and_size():
    save({f"photos/common/{i}.png": PHOTOS[i] for i in range(100)})
    save({f"photos/rare/{i} ({n}).png": PHOTOS[i] for i in range(100, 120) for n in range(5)})
    dataset = load("photos")
    assert dataset.test.y[scored(dataset).rows].bincount().tolist() == [10, 2]
    other = load("photos", "--limit", 20, "--image-size", 8)
    assert other.test.ids.tolist() == dataset.test.ids.tolist()


def test_a_subject_that_was_copied_stays_with_its_copy():
    names = [(subject, name) for subject in range(24) for name in (subject, f"{subject} copy")]
    save({f"photos/{s % 2}/{name}/{i}.png": PHOTOS[2 * s + i] for s, name in names for i in (0, 1)})
    dataset = load("photos")
    assert len(dataset.test) == 8 and scored(dataset).not_scored == {"repeated": 4}


# ---- Edited copies


@pytest.mark.parametrize("each", [3, 7])
def test_edited_copies_stay_on_one_side_in_a_folder_and_in_an_array(each):
    x = edited(PHOTOS[:94], each)
    photo = np.arange(len(x)) // each
    save({f"photos/{p % 2}/photo{p}_{i % each}.png": x[i] for i, p in enumerate(photo)})
    folder, array = load("photos"), built(x, photo % 2)
    trained, tested = ({name.split("_")[0] for name in s.ids} for s in (folder.train, folder.test))
    assert not trained & tested and 0.09 < len(folder.test) / len(x) <= 0.2
    assert not set(photo[array.train.ids]) & set(photo[array.test.ids])


def test_copies_of_another_brightness_and_contrast_are_found():
    rng, photo = np.random.default_rng(0), np.arange(300) // 3
    x = PHOTOS[photo] * rng.uniform(0.5, 0.8, (300, 1, 1)) + rng.uniform(0, 50, (300, 1, 1))
    dataset = built(x.astype(np.uint8), photo % 2)
    assert not set(photo[dataset.train.ids]) & set(photo[dataset.test.ids])


def in_blocks(photos, blocks):
    """All photographs, and then all of them again in each further edit."""
    copies = edited(photos, blocks).reshape(len(photos), blocks, 28, 28)
    return np.concatenate(copies.swapaxes(0, 1))


@pytest.mark.parametrize("blocks", [2, 3, 7, 10])
@pytest.mark.parametrize("unchanged", [0, 9], ids=["all edited", "some exact"])
def test_copies_in_blocks_stay_on_one_side_in_a_folder_and_in_an_array(blocks, unchanged):
    x, photo = in_blocks(PHOTOS[:62], blocks), np.tile(np.arange(62), blocks)
    x[62 : 62 + unchanged] = x[:unchanged]  # as when a random edit does nothing
    save({f"photos/{p % 2}/{chr(97 + i // 62)}_{p}.png": x[i] for i, p in enumerate(photo)})
    folder, array = load("photos"), built(x, photo % 2)
    trained, tested = ({name.split("_")[1] for name in s.ids} for s in (folder.train, folder.test))
    assert not trained & tested and 0.09 < len(folder.test) / len(x) <= 0.2
    assert not set(photo[array.train.ids]) & set(photo[array.test.ids])

    images, folds = copies.folds_without_leaks(array.train)
    assert len(set(zip(photo[images.ids], folds, strict=True))) == len(set(photo[images.ids]))
    assert set(folds) == set(range(5))


def test_only_the_one_class_of_ten_with_edited_copies_is_split_by_its_order():
    x = np.concatenate([PHOTOS[:540], edited(PHOTOS[540:560], 5)])
    y = np.r_[np.arange(540) % 9, [9] * 100]
    held = built(x, y).test.ids.tolist()
    assert held[:54] == plain_test_rows(y)[:54] and held[54:] == [*range(held[54], 640)]


@pytest.mark.parametrize("n", [40, 400, 2000])
def test_images_without_copies_keep_their_split(n):
    y = np.arange(n) % 10
    dataset = built(PHOTOS[:n], y)
    assert dataset.test.ids.tolist() == plain_test_rows(y) and not dataset.held_out.in_order


def test_images_that_lie_kind_by_kind_keep_their_split():
    kinds = np.unique(np.load(ROOT / "assets/demo.npz")["y_train"], return_inverse=True)[1][:2000]
    rows = kinds.argsort(stable=True)
    y = kinds[rows] % 2
    assert built(PHOTOS[rows], y).test.ids.tolist() == plain_test_rows(y)


def test_one_line_says_when_the_order_of_the_images_decides_the_split(capsys):
    mirrored = np.stack([PHOTOS[:100], PHOTOS[:100, :, ::-1]], axis=1).reshape(200, 28, 28)
    for name, x, lines in ("mirrored.npz", mirrored, 1), ("clean.npz", PHOTOS[:200], 0):
        np.savez(name, x_train=x, y_train=np.arange(200) // 100)
        load(name)
        assert capsys.readouterr().out.count("look like copies") == lines


@pytest.mark.parametrize(
    ("close", "classes", "found"),
    [(38, 2, 0), (42, 2, 2), (48, 1, 0), (52, 1, 1)],
)
def test_all_classes_need_40_percent_of_close_successors_and_one_alone_50(
    close, classes, found, monkeypatch
):
    shares = iter([close] * classes + [20] * (2 - classes))
    monkeypatch.setattr(copies, "successor_is_close", lambda _: np.arange(100) < next(shares))
    listing = Listing(np.arange(200), np.arange(200) % 2)
    assert len(copies.side_by_side(listing, np.zeros((200, 1)), np.ones(200, bool))) == found


def test_a_handful_of_clean_images_is_not_taken_for_copies_by_chance():
    colours = copies.colours_of(PHOTOS[:3000, None].repeat(3, axis=1))
    listing = Listing(np.arange(10), np.arange(10) % 2)
    for ten in np.split(colours, 300):
        assert not copies.side_by_side(listing, ten, np.ones(10, bool))


@pytest.mark.parametrize("x", [PHOTOS[:60].repeat(5, axis=0), edited(PHOTOS[:60], 5)], ids="ab")
def test_the_test_of_the_views_judges_no_image_by_its_copy(x, monkeypatch):
    errors = []
    monkeypatch.setattr(your_data.diagnosis, "report_views", lambda *a: errors.append(a[0]))
    images = torch.from_numpy(x)[:, None].repeat(1, 3, 1, 1)
    arbitrary = Split(images, torch.arange(300) // 5 % 2, np.arange(300))
    your_data.keeps_labels(arbitrary, [], torch.device("cpu"))
    assert errors[0] > 30


# ---- Adaptation, and the runs of earlier releases


def test_a_target_that_we_split_is_scored_whole_and_a_source_is_not():
    for name, photos in ("studio", PHOTOS[:60]), ("street", PHOTOS[60:120]):
        save({f"{name}/{i % 2}/{i}.png": x for i, x in enumerate(photos)})
    result = train("train_uda", "--domains", "studio", "street", *IMAGES, "--epochs", 0)
    assert [test["test_size"] for test in result["tests"].values()] == [60, 60]
    assert result["left_out"] == {} and len(result["sources"]) == 2


def test_a_target_that_is_a_copy_of_the_source_gets_no_accuracy():
    x, y = survey(200)
    for name in "a", "b":
        np.savez(name, x_train=x, y_train=y)
    said = run("train_uda", "--domains", "a.npz", "b.npz", "--source", "a", *TABLE).stdout
    assert "a->b has no accuracy" in said and "average" not in said


@pytest.mark.parametrize("name", ["oversampled_ssl", "oversampled_sup"])
def test_a_run_of_0_5_0_whose_split_has_changed_gets_a_figure_only_if_it_saw_no_labels(name):
    shutil.copytree(ROOT / "tests/stored_runs/0.5.0" / name, "out")
    x, y = survey(200)
    np.savez("survey.npz", x_train=x, y_train=y)
    saved = torch.load("out/checkpoint.pt")
    saved["args"]["dataset"] = str(Path("survey.npz").resolve())  # as a run here would store it
    torch.save(saved, "out/checkpoint.pt")
    flags = ["--dataset", "survey.npz", "--width", 4, "--depth", 1, "--epochs", 1]
    line = refusal(f"train_{name[-3:]}", *flags, "--batch-size", 64, "--out", "out")
    assert "split it in another way" in line
    for more in "--limit 50", "--predict survey.npz --out p.csv", "--export f.npz":
        said = run("probe", "--checkpoint", "out", "--dataset", "survey.npz", *more.split()).stdout
        assert ("no accuracy" in said) == (not has_accuracy(said)) == (name == "oversampled_sup")
    exported = np.load("f.npz")
    stored = np.load("out/features.npy")[exported["rows_test"]]
    np.testing.assert_allclose(exported["x_test"], stored, atol=1e-5)


def as_of_an_earlier_release(out):
    saved = torch.load(f"{out}/checkpoint.pt")
    saved["code"]["specl"] = "0.6.9"
    torch.save(saved, f"{out}/checkpoint.pt")


@pytest.mark.parametrize("was_split_by_order", [False, True])
def test_an_old_run_is_not_scored_on_edited_copies_of_its_samples(was_split_by_order, monkeypatch):
    """With --limit, most test samples are new to the run, but their copies are not."""
    np.savez("a.npz", x_train=edited(PHOTOS[:60], 5), y_train=np.arange(300) // 5 % 2)
    flags = ["--dataset", "a.npz", *IMAGES, "--limit", 64]
    monkeypatch.setattr(copies, "is_above", lambda *_: was_split_by_order)
    train("train_sup", *flags)
    as_of_an_earlier_release("out")

    monkeypatch.setattr(copies, "is_above", lambda *_: not was_split_by_order)
    for more in "", "--limit 100", "--predict a.npz --out p.csv":
        said = run("probe", "--checkpoint", "out", *more.split()).stdout
        assert "Train it again" in said and not has_accuracy(said)
    assert "linear" not in train("train_ssl", *flags, "--init", "out", out="child")
    assert "linear" not in train("train_ssl", *flags, "--init", "child", out="last")
    assert "linear" not in probe.main(["--checkpoint", "last"])


def test_an_old_run_whose_split_is_the_same_keeps_its_accuracy():
    save({f"photos/{['train/a', 'train/b', 'val'][i % 3]}/{i}.png": PHOTOS[i] for i in range(60)})
    result = train("train_sup", "--dataset", "photos", *IMAGES)
    as_of_an_earlier_release("out")
    assert probe.main(["--checkpoint", "out"])["linear"] == result["linear"]
    assert probe.main(["--checkpoint", "out", "--limit", "20"])["test_size"] == 4
