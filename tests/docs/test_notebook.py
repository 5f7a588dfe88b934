"""examples/four_tasks.ipynb: its cells at a tiny size, and the outputs that it stores."""

import ast
import contextlib
import functools
import inspect
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from helpers import ROOT, textures
from PIL import Image

import augment
import classifiers
import specl

plt = pytest.importorskip("matplotlib.pyplot")

PATH = ROOT / "examples/four_tasks.ipynb"
CELLS = json.loads(PATH.read_text("utf-8"))["cells"]
CODE = {cell["id"]: "".join(cell["source"]) for cell in CELLS if cell["cell_type"] == "code"}
TASKS = [name for name in CODE if name.startswith("task-")] + ["what-tau-does"]
SHARED = [name for name in CODE if name not in TASKS]
TINY = {"STEPS": 2, "BATCH_SIZE": 8, "TRAIN_IMAGES": 48, "TEST_IMAGES": 24}


@functools.cache
def demo(split):
    with np.load(ROOT / "assets/demo.npz") as arrays:
        labels = np.unique(arrays[f"y_{split}"], return_inverse=True)[1]
        return arrays[f"x_{split}"][:64], labels[:64].tolist()


def grey_images(root, train, transform, download):
    images, labels = demo("train" if train else "test")
    return list(zip(map(transform, images), labels, strict=True))


def colour_images(root, train, transform, download):
    return torchvision.datasets.FakeData(64, (3, 32, 32), num_classes=3, transform=transform)


@pytest.fixture(autouse=True)
def without_a_download_or_a_window(monkeypatch):
    monkeypatch.setattr(torchvision.datasets, "FashionMNIST", grey_images)
    monkeypatch.setattr(torchvision.datasets, "CIFAR10", colour_images)
    monkeypatch.setattr(plt, "show", lambda: plt.close("all"))
    plt.switch_backend("agg")


def run(names, code=CODE):
    """Run these cells in a new kernel. Returns its variables, and what each cell printed."""
    kernel, printed = {}, {}
    for name in names:
        with contextlib.redirect_stdout(io.StringIO()) as out:
            exec(code[name], kernel)
        printed[name] = out.getvalue()
        if name == "settings":
            assert TINY.keys() <= kernel.keys()
            kernel.update(TINY)
    return kernel, printed


@functools.cache
def printed_from_top_to_bottom():
    return run(CODE)[1]


def without_figures(text):
    return re.sub(r" *[\d.]+%", " %", text)


@pytest.mark.parametrize("task", TASKS)
def test_a_task_prints_the_same_accuracies_when_the_others_are_deleted(task):
    printed = run([*SHARED, task])[1][task]
    assert printed.count("%") >= 2
    assert printed == printed_from_top_to_bottom()[task]


def test_one_word_swaps_in_colour_images_of_another_size_and_other_classes():
    swapped = CODE | {"data": CODE["data"].replace("FashionMNIST", "CIFAR10")}
    kernel, _ = run(CODE, swapped)
    assert kernel["x_train"].shape[1:] == (3, 32, 32) and kernel["CLASSES"] == 3


def test_its_instructions_give_class_folders_of_mixed_sizes_a_test_split_of_their_own():
    for i, (image, label) in enumerate(zip(*textures(40), strict=True)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).resize((20 + i, 50 - i)).save(f"photos/{label}/{i}.png")
    lines = re.search(r"```python\n(resize.*?)```", "".join(CELLS[-1]["source"]), re.S)[1]
    edited = CODE | {"data": re.sub(r"train_set = .*\ntest_set = .*\n", lines, CODE["data"])}
    kernel, _ = run(CODE, edited)
    x = torch.cat([kernel["x_train"], kernel["x_test"]])
    assert len(x.unique(dim=0)) == len(x) == 40 and len(kernel["x_test"]) == 8
    again, _ = run(["settings", "data"], edited)
    assert torch.equal(again["x_train"], kernel["x_train"]) and kernel["CLASSES"] == 4


@pytest.mark.parametrize("labels", [None, torch.tensor([0, 0, 0, 0, 1, 1, 1, 2, 5])])
def test_its_loss_is_the_librarys(labels):
    kernel, _ = run(["settings", "loss"])
    z1, z2 = torch.randn(2, 9, 5, generator=torch.Generator().manual_seed(0))
    for tau, mu in (0, 10), (0.5, 10), (1, 2):
        expected = specl.spectral_loss(z1, z2, labels, tau=tau, mu=mu)
        actual = kernel["spectral_loss"](z1, z2, labels, tau=tau, mu=mu)
        torch.testing.assert_close(actual, expected)


def test_a_loss_pasted_from_the_library_trains_with_labels_and_without():
    kernel, _ = run(SHARED)
    exec(inspect.getsource(specl.infonce_loss), kernel)
    unlabelled = eval("train(infonce_loss, view, x_train)", kernel)
    labelled = eval("train(infonce_loss, view, x_train, y_train)", kernel)
    assert not torch.allclose(unlabelled.head[0].weight, labelled.head[0].weight)


def test_its_ridge_is_the_librarys():
    kernel, _ = run([*SHARED, "task-adaptation"])
    f, labels = torch.randn(40, 6, generator=torch.Generator().manual_seed(0)), torch.arange(40) % 7
    expected = classifiers.fit_ridge(f, labels, kernel["CLASSES"])(f).float()
    torch.testing.assert_close(kernel["ridge"](torch.nn.Identity(), f, labels)(f), expected)


def test_its_colour_map_is_the_librarys():
    kernel, _ = run([*SHARED, "task-adaptation"])
    pair = kernel["x_target"], torch.rand(9, 3, 5, 5) * torch.rand(9, 3, 1, 1)
    expected = augment.colour_map(*pair)(pair[0])
    torch.testing.assert_close(kernel["colour_map"](*pair)(pair[0]), expected, atol=1e-4, rtol=0)


def test_the_share_of_wrong_labels_is_the_one_asked_for():
    kernel, _ = run(["settings", "data"])
    torch.manual_seed(0)
    labels = torch.arange(20_000) % 10
    changed = kernel["with_wrong_labels"](labels, share=0.6) != labels
    assert changed.float().mean().item() == pytest.approx(0.6, abs=0.02)


def test_it_imports_nothing_of_ours():
    nodes = list(ast.walk(ast.parse("\n".join(CODE.values()))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    allowed = {"collections", "functools", "math", "matplotlib", "torch", "torchvision"}
    assert {module.split(".")[0] for module in modules} <= allowed


def test_it_stores_the_outputs_of_one_run_from_top_to_bottom():
    cells = {cell["id"]: cell for cell in CELLS if cell["cell_type"] == "code"}
    assert [cell["execution_count"] for cell in cells.values()] == list(range(1, len(cells) + 1))
    for name, cell in cells.items():
        assert all(output["output_type"] != "error" for output in cell["outputs"])
        stored = "".join("".join(output.get("text", "")) for output in cell["outputs"])
        assert without_figures(stored) == without_figures(printed_from_top_to_bottom()[name])
    assert any("image/png" in out.get("data", {}) for out in cells["what-tau-does"]["outputs"])


def test_it_has_about_200_lines_of_code_and_300_kb():
    lines = [line for source in CODE.values() for line in source.splitlines() if line.strip()]
    assert len(lines) <= 210
    assert PATH.stat().st_size < 300_000
