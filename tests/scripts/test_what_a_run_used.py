"""A run records its code, flags, data and starting weights, so no change gives an old figure."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, interrupted_after, log, refusal, run, same_weights, save_images, train

import data
import probe
import train_ssl
from experiments import methods, reproduce
from plumbing import edits

SMALL = ["--width", 8, "--depth", 1, "--batch-size", 16, "--precision", "fp32", "--epochs", 3]
TABLE = ["--dataset", "t.npz", *SMALL]


def save_table(name="t.npz", seed=0, labels=2):
    x = np.random.default_rng(seed).normal(size=(40, 4))
    np.savez(name, x_train=x, y_train=np.arange(40) % labels)


@pytest.fixture(autouse=True)
def with_a_table_and_imports_from_here(in_a_folder_of_its_own, monkeypatch):
    save_table()
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("my_loss", None)


def edited_copy(changes, script="train_ssl"):
    """A student's copy of a script, in which each key of changes is followed by its value."""
    text = (ROOT / f"{script}.py").read_text("utf-8")
    for old, more in changes.items():
        assert old in text
        text = text.replace(old, old + more, 1)
    Path("mine.py").write_text(text, "utf-8")
    return Path("mine").resolve()


def seeds_of_each_row(*folders):
    found, _ = methods.name_methods(methods.read_runs([*map(Path, folders)]))
    return {name: [each["seed"] for each in runs] for name, runs in found.items()}


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())


def recorded(skip=()):
    return set(list(edits.record(Path("mine.py"), skip))[2:])


# ---- The code


def test_an_edit_to_a_loss_in_its_own_file_is_refused_and_never_averaged():
    write({"my_loss.py": "from specl import spectral_loss as loss"})
    script = edited_copy({"infonce_loss, spectral_loss\n": "from my_loss import loss\n"})
    train(script, *TABLE)
    write({"my_loss.py": "from specl import infonce_loss as loss"})
    assert "my_loss.py has changed" in refusal(script, *TABLE, "--out", "out")
    train(script, *TABLE, "--seed", 1, out="second")
    rows = seeds_of_each_row("out", "second")
    assert {"stale" in name: seeds for name, seeds in rows.items()} == {True: [0], False: [1]}


def test_a_copy_of_a_script_gets_a_folder_and_a_row_of_its_own():
    script = edited_copy({"tau=args.tau, mu=args.mu)": " * 2"})
    for each in "train_ssl", script:
        assert run(each, *TABLE).returncode == 0
    mine, original = sorted(Path("runs").iterdir())
    assert original.name.startswith("ssl-") and mine.name == f"mine{original.name[3:]}"
    assert set(seeds_of_each_row(mine, original)) == {"script = mine", "script = train_ssl"}
    for each, out, maker in (script, original, "train_ssl.py"), ("train_ssl", mine, "mine.py"):
        line = refusal(each, *TABLE, "--out", out)
        assert f"run of {maker}" in line and "--overwrite" not in line


def test_an_edit_while_the_data_loads_is_no_part_of_the_runs_record(monkeypatch):
    write({"my_loss.py": "from specl import spectral_loss as loss"})
    script = edited_copy({"infonce_loss, spectral_loss\n": "from my_loss import loss\n"})
    imported = edits.record(script.with_suffix(".py"))

    def load_and_edit(*args, load=data.load):
        write({"my_loss.py": "from specl import infonce_loss as loss"})
        edited_copy({"import math\n": "import my_loss\n"})
        return load(*args)

    monkeypatch.setattr(data, "load", load_and_edit)
    assert train(script, *TABLE)["code"] == imported
    assert "my_loss.py has changed" in refusal(script, *TABLE, "--out", "out")


def test_imports_are_followed_through_packages_relative_imports_and_plain_folders():
    reached = {
        "pack/__init__.py": "from . import a",
        "pack/a.py": "from .deep.b import name",
        "pack/deep/b.py": "from ..c import *\nimport mine",
        "pack/c.py": "def later():\n    import loose.d",
        "loose/d.py": "",
        "loose/e.py": "",
    }
    write(reached | {"mine.py": "import pack, torch.nn\nfrom loose import e", "pack/unused.py": ""})
    assert recorded() == reached.keys()


def test_a_folder_of_the_clone_is_followed_once_it_is_on_the_path_but_not_pythons(monkeypatch):
    write({"mine.py": "import a, b", "src/a.py": "", ".venv/lib/b.py": ""})
    monkeypatch.setattr(edits, "CLONE", Path.cwd())
    monkeypatch.setattr(sys, "prefix", ".venv")
    monkeypatch.setattr(sys, "path", ["src", ".venv/lib", *sys.path])
    assert recorded() == {"src/a.py"}


@pytest.mark.parametrize("text", ["print 'old'", "\0", "x = " + "1 + " * 2000 + "1"], ids=len)
def test_a_file_that_cannot_be_parsed_counts_byte_for_byte(text):
    write({"mine.py": "if False:\n    import odd\n    from ... import nothing", "odd.py": text})
    before = edits.record(Path("mine.py"))
    write({"odd.py": text + " "})
    assert edits.edited(before, edits.record(Path("mine.py"))) == ["odd.py"]


def test_a_file_that_gets_the_text_of_another_is_edited_and_a_renamed_script_is_not():
    write({"mine.py": "import a, b", "a.py": "x = 1", "b.py": "x = 2"})
    before = edits.record(Path("mine.py"))
    shutil.copy("b.py", "a.py")
    assert edits.edited(before, edits.record(Path("mine.py").rename("other.py"))) == ["a.py"]


def test_what_only_the_evaluation_imports_is_no_part_of_the_training():
    write({"mine.py": "import evaluate, both", "evaluate.py": "import metric, both"})
    write({"metric.py": "", "both.py": ""})
    assert recorded(skip=edits.EVALUATION) == {"both.py"} < recorded()


def test_a_script_of_ours_reaches_the_plumbing_and_not_probe():
    code = edits.record(ROOT / "train_ssl.py")
    assert {"specl.py", "classifiers.py", "plumbing/dataset.py"} < code.keys()
    assert "probe.py" not in code and not edits.is_stale(code)


# ---- The flags, and state of a student's own


def test_a_tau_that_rises_is_continued_to_the_same_weights_and_drawn_as_logged():
    rising = "            args.tau = top * (epoch + 1) / args.epochs\n"
    script = edited_copy(
        {"parse_args(argv)\n\n    # ---- Processes": "\n    top = args.tau\n    #"}
        | {"range(run.epoch, args.epochs):\n": rising}
    )
    assert train(script, *TABLE, out="whole")["args"]["tau"] == 0.5
    with interrupted_after(1):
        run(script, *TABLE, "--out", "out")
    train(script, *TABLE)
    assert same_weights("whole", "out")

    run_figures = pytest.importorskip("experiments.run_figures")
    curve = run_figures.curve(methods.read_run(Path("out")), "loss")
    assert list(curve.values()) == [entry["loss"] for entry in log()]


def test_a_momentum_encoder_in_state_is_continued_to_the_same_weights():
    script = edited_copy(
        {
            "import math\n": "import copy\n",
            '"scaler": scaler}\n': '    state["teacher"] = teacher = copy.deepcopy(model)\n',
            "z1, z2 = embed(view1), embed(view2)\n": "            z2 = teacher(view2).detach()\n",
            "                schedule.step()\n": (
                "                for slow, fast in zip(teacher.parameters(), model.parameters()):\n"
                "                    slow.data.lerp_(fast.data, 0.1)\n"
            ),
        }
    )
    train(script, *TABLE, out="whole")
    with interrupted_after(1):
        run(script, *TABLE, "--out", "out")
    train(script, *TABLE)
    assert same_weights("whole", "out")
    assert "momentum encoder" in (ROOT / "docs/usage.md").read_text("utf-8")


def test_ctrl_c_names_the_epoch_that_is_saved():
    with interrupted_after(2):  # the second epoch ended too soon after the first to be saved
        said = run("train_ssl", *TABLE, "--out", "out").stderr
    assert said.endswith(f"after epoch {len(torch.load('out/checkpoint.pt')['log'])}\n")


# ---- The data, and the weights of --init


@pytest.mark.parametrize(
    ("script", "flags"),
    [("train_ssl", "--dataset {0}"), ("train_uda", "--domains {0} u.npz --source {0}")],
)
def test_a_run_continues_on_renamed_data_but_never_advises_a_path_that_is_gone(script, flags):
    save_table("u.npz", seed=1)
    with interrupted_after(1):
        run(script, *flags.format("t.npz").split(), *SMALL, "--out", "out")
    Path("t.npz").unlink()
    renamed = [*flags.format("new.npz").split(), *SMALL, "--out", "out"]
    save_table("new.npz", seed=2)
    assert "the data has changed" in refusal(script, *renamed)
    save_table("new.npz")
    assert "continuing" in run(script, *renamed).stdout and len(log()) == 3


def test_a_source_only_run_keeps_its_result_for_another_target_and_is_probed_when_renamed():
    save_table("u.npz", seed=1), save_table("v.npz", seed=2)
    flags = ["--source", "t", "--loss", "ce", *SMALL]
    result = train("train_uda", "--domains", "t.npz", "u.npz", *flags)
    assert "probe.py" in refusal("train_uda", "--domains", "t.npz", "v.npz", *flags, "--out", "out")
    Path("t.npz").rename("new.npz")
    probed = probe.main(["--checkpoint", "out", "--domains", "new.npz", "u.npz", "--source", "new"])
    assert probed["average"] == result["average"]


def test_another_source_is_another_run():
    save_table("u.npz", seed=1)
    flags = ["--domains", "t.npz", "u.npz", *SMALL, "--out", "out"]
    run("train_uda", *flags, "--source", "t")
    assert "add --source t" in refusal("train_uda", *flags, "--source", "u")


@pytest.mark.parametrize("change", [{"seed": 1}, {"labels": 3}], ids=["samples", "labels"])
def test_seeds_are_averaged_whatever_their_noise_but_not_if_the_data_was_replaced(change):
    for seed in 0, 1, 2:
        train("train_noisy", *TABLE, "--epochs", 0, "--noise", 0.5, "--seed", seed, out=f"{seed}")
        if seed == 1:
            save_table(**change)
    assert list(seeds_of_each_row("0", "1", "2").values()) == [[0, 1], [2]]


def test_a_source_only_run_is_evaluated_again_on_a_target_that_was_replaced():
    save_table("u.npz", seed=1)
    flags = ["--domains", "t.npz", "u.npz", "--source", "t", "--loss", "ce", *SMALL]
    train("train_uda", *flags)
    np.savez("u.npz", x_train=np.ones((3, 4)), x_test=np.eye(4), y_test=[0, 1, 0, 1])
    assert train("train_uda", *flags)["pairs"] == train("train_uda", *flags, out="new")["pairs"]
    assert train("train_uda", *flags)["tests"]["u"]["test_size"] == 4


def test_a_target_whose_test_labels_were_corrected_is_evaluated_again():
    x, y = np.random.default_rng(1).normal(size=(25, 4)), np.arange(25) % 2
    figures = []
    for labels in y, 1 - y:
        np.savez("u.npz", x_train=x + 1, x_test=x, y_test=labels)
        figures.append(train("train_uda", "--domains", "t.npz", "u.npz", *SMALL)["average"])
    assert sum(figures) == pytest.approx(100)


def test_a_run_on_a_students_images_fills_its_row_though_the_data_chose_its_views():
    flags = ["--dataset", save_images("a.npz", 16), "--recipe", "fast", "--image-size", "8"]
    planned = train_ssl.parse_args([*flags, "--width", "8", "--epochs", "0"])
    result = train("train_ssl", *flags, "--width", 8, "--epochs", 0)
    assert planned.flip is None and reproduce.is_run_of(planned, result)


def test_other_weights_under_the_name_of_init_are_refused_and_never_averaged():
    train("train_ssl", *TABLE, out="first")
    flags = [*TABLE, "--init", "first"]
    train("train_sup", *flags)
    train("train_ssl", *TABLE, "--overwrite", out="first")  # which gives the same weights
    assert "already finished" in run("train_sup", *flags, "--out", "out").stdout

    train("train_ssl", *TABLE, "--overwrite", "--seed", 1, out="first")
    assert "--init first" in refusal("train_sup", *flags, "--out", "out")
    train("train_sup", *flags, "--seed", 1, out="second")
    assert len(seeds_of_each_row("out", "second")) == 2
    shutil.rmtree("first")
    assert "already finished" in run("train_sup", *flags, "--out", "out").stdout


def test_probe_says_that_a_run_on_labels_from_its_script_had_other_figures():
    own_labels = "    dataset.train.y[:9] = 0\n"
    script = edited_copy({"data.load(args.dataset, args)\n": own_labels}, "train_noisy")
    train(script, *TABLE)
    assert "not the run's own figures" in run("probe", "--checkpoint", "out").stdout
