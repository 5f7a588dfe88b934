from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    QUICK,
    SCRIPTS,
    TINY,
    interrupted_after,
    log,
    on_images,
    refusal,
    run,
    same_weights,
    save_folder,
    save_images,
    train,
    unscored,
    weights,
)

import classifiers
import data
import evaluate
import probe
import train_ssl
from model import Encoder
from plumbing.dataset import Split


def blobs(n, seed):
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(n) % 3
    return torch.randn(n, 6, generator=generator) + 2 * F.one_hot(y, 6), y


def test_the_linear_probe_is_near_the_best_rule_and_blind_to_scale():
    (f, y), (f_test, y_test) = blobs(600, 0), blobs(600, 1)
    best = classifiers.accuracy(f_test[:, :3], y_test)
    scores = classifiers.linear(f, y, f_test, 3)
    assert classifiers.accuracy(scores, y_test) == pytest.approx(best, abs=2)
    for scale in 1e-6, 1e6, torch.logspace(-2, 2, 6):
        assert (
            classifiers.linear(f * scale, y, f_test * scale, 3).argmax(1) == scores.argmax(1)
        ).all()


def test_constant_features_and_absent_classes_give_finite_scores():
    scores = classifiers.linear(
        torch.ones(9, 4), torch.zeros(9, dtype=torch.long), torch.rand(3, 4), 5
    )
    assert scores.isfinite().all() and (scores.argmax(1) == 0).all()


def test_the_linear_probe_copes_with_one_sample_a_class():
    generator = torch.Generator().manual_seed(0)
    centres, y = torch.randn(300, 32, generator=generator), torch.arange(300)
    f, f_test = (centres + 0.3 * torch.randn(2, 300, 32, generator=generator)).relu()
    assert classifiers.accuracy(classifiers.linear(f, y, f_test, 300), y) > 95


def test_the_linear_probe_is_a_minimum_of_its_objective_at_one_of_its_weights():
    f, y = blobs(300, 0)
    x = F.pad((f - f.mean(dim=0)) / f.std(dim=0, correction=0), (0, 1), value=1)
    scores = classifiers.linear(f, y, f, 3)
    w = torch.linalg.lstsq(x, scores).solution
    slope = x.T @ (scores.softmax(dim=1) - F.one_hot(y)) / len(x)
    assert min((slope + 2 * 10.0**-k * w).abs().max() for k in range(1, 6)) < 3e-3


def test_knn_is_asked_no_more_than_its_cap(monkeypatch):
    asked, real = [], classifiers.knn
    monkeypatch.setattr(evaluate, "KNN_QUERIES", 8)
    monkeypatch.setattr(evaluate, "knn", lambda *args: asked.append(len(args[2])) or real(*args))
    assert train("train_sup", *on_images("train_sup"), "--epochs", 10)["knn"] == 100
    assert asked == [8]


def test_large_images_are_embedded_in_batches_that_training_has_held():
    model, sizes = Encoder("small"), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    x = torch.randint(256, (3, 3, 256, 256), dtype=torch.uint8)
    f = evaluate.embed(model, Split(x, None, np.arange(3)))
    assert max(sizes) <= 2
    torch.testing.assert_close(f, model.eval().backbone(x / 255))


def test_knn_equals_a_vote_counted_one_by_one():
    (f, y), (f_test, _) = blobs(600, 0), blobs(3, 1)
    for query, votes in zip(f_test, classifiers.knn(f, y, f_test, 3), strict=True):
        expected = torch.zeros(3)
        cosines = F.cosine_similarity(f, query[None])
        for i in cosines.argsort(descending=True)[:200]:
            expected[y[i]] += torch.exp(cosines[i] / 0.1)
        torch.testing.assert_close(votes, expected, rtol=1e-4, atol=0)


def test_a_stray_class_of_two_does_not_change_the_votes_for_the_others():
    (f, y), (f_test, _) = blobs(900, 0), blobs(30, 1)
    f_more, y_more = torch.cat([f, -f_test.mean(dim=0).expand(2, -1)]), F.pad(y, (0, 2), value=3)
    expected = classifiers.knn(f, y, f_test, 3)
    torch.testing.assert_close(
        classifiers.knn(f_more, y_more, f_test, 4)[:, :3], expected, rtol=0.05, atol=2
    )


def test_a_large_class_does_not_outvote_small_ones():
    (f, y), (f_test, y_test) = blobs(450, 0), blobs(300, 1)
    kept = (y == 0) | (torch.arange(450) < 45)  # 150, 15 and 15
    f, f_test = f + 3 * F.one_hot(y, 6) + 20, f_test + 3 * F.one_hot(y_test, 6) + 20
    assert classifiers.accuracy(classifiers.knn(f[kept], y[kept], f_test, 3), y_test) > 90


def test_all_blocks_of_queries_share_one_buffer(monkeypatch):
    blocks, topk = [], torch.Tensor.topk  # holding the blocks keeps a new one off an old address
    monkeypatch.setattr(torch.Tensor, "topk", lambda x, k: blocks.append(x) or topk(x, k))
    f = torch.randn(2**16, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    _, nearest = classifiers.neighbours(f, f[:600], 1)
    assert nearest.flatten().tolist() == list(range(600))
    assert len(blocks) == 3 and len({block.data_ptr() for block in blocks}) == 1


def test_the_ridge_head_is_a_stationary_point_of_equation_3_4():
    f, y = blobs(30, 0)
    b = classifiers.fit_ridge(f, y, 3, eta=0.2)(torch.eye(6)).requires_grad_()
    rows = zip(f.double(), F.one_hot(y, 3).double() - 1 / 3, strict=True)
    sum((b.T @ x - target).square().sum() + 0.2 * b.square().sum() for x, target in rows).backward()
    assert b.grad.abs().max() < 1e-9


def test_top_5_counts_a_label_among_the_five_best():
    scores = torch.arange(10.0).expand(4, 10)
    assert classifiers.accuracy(scores, torch.tensor([9, 5, 4, 0]), top=5) == 50


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        *((script, []) for script in SCRIPTS),
        ("train_noisy", ["--loss", "gce"]),
        ("train_uda", ["--loss", "ce", "--source", "b"]),
        ("train_uda", ["--head", "linear"]),
        ("train_ssl", ["--epochs", 0, "--output-bn"]),
    ],
)
def test_probe_prints_the_figures_of_the_run(script, flags, monkeypatch):
    trained = run(script, *on_images(script), *flags, "--out", "out").stdout
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    done = run("probe", "--checkpoint", "../out/checkpoint.pt")
    probed = done.stdout
    assert done.stderr == ""
    assert probed[probed.index("test accuracy") :] in trained
    assert ("noisy labels" in probed) == (script == "train_noisy")


@pytest.mark.parametrize("script", ["train_sup", "train_uda"])
def test_data_that_changed_since_the_run_is_named(script):
    train(script, *on_images(script))
    save_images("a.npz", seed=9)
    assert "data has changed" in run("probe", "--checkpoint", "out").stdout


def test_the_other_adaptation_head_needs_no_new_training():
    train("train_uda", *on_images("train_uda"))
    linear = run("train_uda", *on_images("train_uda"), "--head", "linear").stdout
    probed = run("probe", "--checkpoint", "out", "--head", "linear").stdout
    assert probed[probed.index("test accuracy") :] in linear
    assert run("probe", "--checkpoint", "out").stdout.split("test accuracy")[1] not in linear


def test_a_checkpoint_is_evaluated_on_other_data():
    train("train_noisy", *on_images("train_noisy"), "--noise", 1, "--loss", "ce")
    other = save_folder("other", {"a": 20, "b": 20})
    assert "linear 100.00%" in run("probe", "--checkpoint", "out", "--dataset", other).stdout
    np.savez("table.npz", x_train=np.ones((9, 3)))
    assert "trained on images" in refusal("probe", "--checkpoint", "out", "--dataset", "table.npz")


def test_an_export_keeps_the_labels_is_a_data_set_and_replaces_nothing():
    labels = np.arange(64) % 4 * 5 - 2
    data = save_images("a.npz", y_train=labels, x_test=None, y_test=None)
    train("train_ssl", "--dataset", data, *QUICK)
    run("probe", "--checkpoint", "out", "--export", "f.npz")
    exported = np.load("f.npz")
    assert (exported["y_test"] == labels[exported["rows_test"]]).all()
    assert train("train_ssl", "--dataset", "f.npz", "--epochs", 1, out="table")["test_size"] == 4
    assert "exists" in refusal("probe", "--checkpoint", "out", "--export", data)


@pytest.mark.parametrize(("epochs", "measured"), [(2, True), (25, False)])
def test_only_a_run_of_under_100_steps_gets_the_datas_batchnorm_statistics(epochs, measured):
    train("train_sup", *unscored("train_sup"), "--image-size", 8, "--epochs", epochs)
    model = probe.restore(torch.load("out/checkpoint.pt"))
    x = data.read("a.npz", train_ssl.parse_args(["--image-size", "8"])).train.x / 255
    mean = model.backbone[:3](x).mean(dim=(0, 2, 3))
    assert torch.allclose(model.backbone[3].running_mean, mean, atol=1e-5) == measured


@pytest.mark.parametrize(("loss", "batches"), [("spectral", 2 * 3), ("ce", 1)])
def test_a_short_run_on_a_table_gets_them_only_for_its_own_classifier(loss, batches):
    f, y = blobs(30, 0)
    np.savez("t.npz", x_train=f, y_train=y)
    train("train_noisy", "--dataset", "t.npz", "--depth", 1, "--epochs", 3, "--loss", loss)
    assert weights()["backbone.2.num_batches_tracked"] == batches


@pytest.mark.parametrize("script", SCRIPTS[:3])
def test_eval_every_logs_the_test_knn_and_changes_no_weight_and_no_name(script):
    flags = [*on_images(script), *TINY, "--epochs", 4]
    plain = train(script, *flags, out="plain")
    with interrupted_after(1):
        assert "test kNN" in run(script, *flags, "--eval-every", 1).stdout
    assert "continuing" in run(script, *flags, "--eval-every", 2).stdout
    (out,) = Path("runs").iterdir()
    assert [entry["epoch"] for entry in log(out) if "knn" in entry] == [1, 2, 4]
    assert log(out)[-1]["knn"] == plain["knn"] and same_weights("plain", out)
