"""A student's loop: call main from a notebook, edit the code, and run again."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from helpers import (
    ROOT,
    SCRIPTS,
    interrupted_after,
    on_images,
    output_of,
    refusal,
    run,
    snapshot,
    train,
)

import model
import probe
import train_ssl
from plumbing import VERSION, edits


def words(script, *more):
    return [str(word) for word in [*on_images(script), "--out", "out", *more]]


@pytest.mark.parametrize("script", SCRIPTS)
def test_main_returns_the_result_and_a_finished_runs_too(script):
    main = importlib.import_module(script).main
    first, again = main(words(script)), main(words(script))
    assert first == again == json.loads(Path("out/result.json").read_text())
    last = json.loads(Path("out/log.jsonl").read_text().splitlines()[-1])
    assert (first["r2"], first["rank"]) == (last["r2"], last["rank"])
    assert probe.main(["--checkpoint", "out"]).items() <= first.items()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("place", ["train_ssl.criterion", "augment.gaussian", "evaluate.score"])
def test_main_can_be_called_again_while_a_notebook_holds_the_traceback(place, error, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    argv = words("train_ssl", "--views", "gaussian")
    with monkeypatch.context() as patch, pytest.raises(error) as held:
        patch.setattr(place, fail)
        train_ssl.main(argv)
    assert "linear" in train_ssl.main(argv) and held.traceback


def test_nothing_that_a_script_calls_changes_a_flag_that_was_given(monkeypatch):
    args = train_ssl.parse_args(words("train_ssl", "--flip", "--recolour"))
    before = dict(vars(args))
    monkeypatch.setattr(train_ssl, "parse_args", lambda argv: args)
    train_ssl.main()
    assert vars(args) == before


def test_a_loss_a_view_and_a_backbone_are_added_at_the_top_level_and_the_edit_is_noticed():
    shutil.copytree(ROOT / "plumbing", "plumbing")
    for file in ROOT.glob("*.py"):
        shutil.copy(file, ".")
    train("train_ssl", *on_images("train_ssl"))

    def edit(file, old, new):
        assert old in (text := Path(file).read_text())
        Path(file).write_text(text.replace(old, new + old, 1))

    edit("train_ssl.py", '"spectral", "infonce"]', '"mine", "forgotten", ')
    branch = '    if args.loss == "mine":\n        return spectral_loss(z1, z2, mu=args.mu)\n'
    edit("train_ssl.py", '    if args.loss == "spectral"', branch)
    edit("augment.py", '"simsiam", "gaussian"', '"dim", ')
    edit("augment.py", '"gaussian": partial', '"dim": lambda x: x * (1 - args.sigma), ')
    edit("model.py", '"small", "pooled"', '"thin", ')
    branch = 'if arch == "thin":\n            self.backbone, head = mlp(768, width, 1), [width, 8]'
    edit("model.py", 'if arch == "preact18"', f"{branch}\n        el")
    mine = "--loss mine --mu 2 --views dim --sigma 0.2 --arch thin --width 9 --out mine"
    program = f"""
import train_ssl
for more in [], {mine.split()}, ["--loss", "forgotten", "--overwrite"]:
    try:
        print("accuracy", train_ssl.main({words("train_ssl")} + more)["linear"])
    except Exception as error:
        print(repr(error))
"""
    said = output_of(program)
    assert "train_ssl.py, augment.py, model.py has changed" in said and "--overwrite" in said
    assert said.count("test accuracy") == said.count("\naccuracy") == 1
    assert "criterion has no branch for --loss forgotten" in said


def test_overwrite_begins_again_and_removes_only_our_files():
    first = train("train_ssl", *on_images("train_ssl"))
    Path("out/notes.txt").write_text("mine")
    assert run("train_ssl", *words("train_ssl")).stderr == ""
    with FileLock("out/.lock"):
        before = snapshot("out")
        assert "alive" in refusal("train_ssl", *words("train_ssl", "--overwrite"))
        assert snapshot("out")[Path("out/result.json")] == before[Path("out/result.json")]
    second = train("train_ssl", *on_images("train_ssl"), "--tau", 0, "--overwrite")
    assert (first["args"]["tau"], second["args"]["tau"]) == (0.5, 0)
    assert Path("out/notes.txt").read_text() == "mine"
    assert "already finished" in run("train_ssl", *words("train_ssl", "--tau", 0)).stdout


@pytest.mark.parametrize("name", ["checkpoint.pt", "result.json"])
def test_overwrite_leaves_another_programs_files(name):
    Path("out").mkdir()
    torch.save({"weights": 1}, f"out/{name}")
    assert "move it away" in refusal("train_ssl", *words("train_ssl", "--overwrite"))
    assert torch.load(f"out/{name}") == {"weights": 1}


def test_a_run_records_the_version_that_is_installed():
    assert f'\nversion = "{VERSION}"' in (ROOT / "pyproject.toml").read_text()
    assert train("train_ssl", *on_images("train_ssl"))["versions"]["specl"] == VERSION


def change_checkpoint(change):
    checkpoint = torch.load("out/checkpoint.pt")
    change(checkpoint)
    torch.save(checkpoint, "out/checkpoint.pt")


SOURCE = """
def parse_args():
    add("--tau", 0.5)

def loss(z):
    "The push."
    for _ in range(2):
        z = z + 1  # a comment
    return z
"""


@pytest.mark.parametrize(
    ("old", "new", "is_edit"),
    [
        ("a comment", "another", False),
        ('"The push."', "", False),
        ('add("--tau", 0.5)', 'add("--tau", 0.5); add("--gamma", 2)', False),
        ("\n", "\r\n", False),
        ("z + 1", "(z+1)", False),
        ("z + 1", "z + 1.0", True),
        ("z + 1", "z - 1", True),
        ("    return z", "        return z", True),
    ],
)
def test_only_a_change_to_what_is_computed_is_an_edit(old, new, is_edit):
    records = []
    for source in SOURCE, SOURCE.replace(old, new):
        Path("mine.py").write_bytes(source.encode())
        records.append(edits.record(Path("mine.py")))
    assert edits.edited(*records) == [str(Path("mine.py").resolve())] * is_edit


@pytest.mark.parametrize("stop", [1, None], ids=["interrupted", "finished"])
def test_an_edited_run_is_refused_until_the_edit_is_undone(stop):
    source, script = (ROOT / "train_ssl.py").read_text("utf-8"), Path("mine.py").resolve()
    script.write_text(source, "utf-8")
    with interrupted_after(stop):
        run(script.with_suffix(""), *words("train_ssl"))
    before = snapshot("out")
    script.write_text(source.replace("mu=args.mu)", "mu=1e-9)"), "utf-8")
    line = refusal(script.with_suffix(""), *words("train_ssl"))
    assert "mine.py" in line and "--overwrite" in line and snapshot("out") == before
    script.write_text(source, "utf-8")
    assert "test accuracy" in run(script.with_suffix(""), *words("train_ssl")).stdout


def test_a_finished_run_is_evaluated_again_after_an_edit_to_the_classifiers():
    result = train("train_ssl", *on_images("train_ssl"))
    stale = result | {"knn": 1.0, "code": result["code"] | {"classifiers.py": "before"}}
    Path("out/result.json").write_text(json.dumps(stale))
    assert train("train_ssl", *on_images("train_ssl"))["knn"] == result["knn"] > 1


@pytest.mark.parametrize(("stop", "has_mean"), [(1, True), (3, False), (None, False)])
def test_the_last_five_epochs_are_averaged_only_if_one_code_evaluated_them(
    stop, has_mean, monkeypatch
):
    monkeypatch.setattr("plumbing.run.SAVE_EVERY", 0)
    flags = [*on_images("train_noisy"), "--epochs", 6, "--limit", 16]
    with interrupted_after(stop):
        run("train_noisy", *flags, "--out", "out")
    read = edits.read
    edited = {ROOT / "classifiers.py": ("edited", [])}
    monkeypatch.setattr(edits, "read", lambda file: edited.get(file) or read(file))
    with interrupted_after(4):  # a second interruption does not make the run forget the edit
        run("train_noisy", *flags, "--out", "out")
    assert ("last5_mean" in train("train_noisy", *flags)) == has_mean


def test_a_network_that_computes_something_else_is_refused_everywhere(monkeypatch):
    train("train_ssl", *on_images("train_ssl"))
    monkeypatch.setattr(torch.nn, "ReLU", lambda inplace=False: torch.nn.GELU())
    assert "backbone computes" in refusal("probe", "--checkpoint", "out", "--export", "f.npz")
    assert "--init" in refusal("train_sup", *on_images("train_sup"), "--init", "out")
    with pytest.raises(ValueError, match="undo the edit"):
        model.load("out")
    assert not Path("f.npz").exists()


def test_a_network_that_no_longer_fits_its_run_gets_one_line():
    with interrupted_after(1):
        run("train_ssl", *words("train_ssl"))
    change_checkpoint(lambda saved: saved["model"].update({"head.3.bias": torch.zeros(7)}))
    assert "head.3.bias was [7]" in refusal("train_ssl", *words("train_ssl"))
    assert "head.3.bias was [7]" in refusal("probe", "--checkpoint", "out")
    change_checkpoint(lambda saved: saved["args"].update(arch="thin"))
    assert "'thin'" in refusal("probe", "--checkpoint", "out")


@pytest.mark.parametrize("name", ["log.jsonl", "views.png", "neighbours.png"])
@pytest.mark.parametrize("more", [[], ["--overwrite"]])
def test_the_users_own_log_or_picture_is_not_replaced(name, more):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert name in refusal("train_ssl", *words("train_ssl", *more))
    assert Path("out", name).read_text() == "mine"


def test_a_run_that_stopped_in_its_first_epoch_begins_again():
    with interrupted_after(0):
        run("train_ssl", *words("train_ssl"))
    assert Path("out/views.png").exists() and "linear" in train_ssl.main(words("train_ssl"))
