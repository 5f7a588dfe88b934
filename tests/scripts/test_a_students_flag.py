"""A flag that a student adds to a script, as docs/usage.md says."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, interrupted_after, on_images, refusal, run

PARSE = "    args = parser.parse_args(argv)"


def with_flag(line, script="train_ssl"):
    """A copy of the script, with a line added to its flags."""
    text = (ROOT / f"{script}.py").read_text("utf-8")
    Path("mine.py").write_text(text.replace(PARSE, f"    {line}\n{PARSE}"), "utf-8")
    return Path("mine").resolve()


def test_it_does_not_stop_the_runs_begun_without_it():
    flags = [*on_images("train_ssl"), "--out", "out"]
    with interrupted_after(1):
        run(with_flag("pass"), *flags)
    script = with_flag('add("--gamma", 2, "")')
    assert "leave out --gamma" in run(script, *flags, "--gamma", 3).stderr
    assert "continuing" in run(script, *flags).stdout


@pytest.mark.parametrize(
    ("script", "name"),
    [
        *(
            ("train_ssl", name)
            for name in ["checkpoint", "domains", "noise", "predict", "defaults"]
        ),
        ("train_sup", "source"),
        ("train_noisy", "domains"),
        ("train_uda", "noise"),
    ],
)
def test_it_may_have_any_name_that_the_script_does_not_define(script, name):
    for seed, file in enumerate(["t.npz", "u.npz"]):
        np.savez(
            file, x_train=np.random.default_rng(seed).random((20, 3)), y_train=np.arange(20) % 2
        )
    data = ["--domains", "t.npz", "u.npz"] if script == "train_uda" else ["--dataset", "t.npz"]
    mine = with_flag(f'add("--{name}", 1, "", type=int)', script)
    command = [*data, "--depth", 1, "--width", 8, "--epochs", 1, "--out", "out", f"--{name}"]
    trained = run(mine, *command, 3)
    assert "no effect" not in trained.stderr
    assert "already finished" in run(mine, *command, 3).stdout
    assert f"add --{name} 3 " in run(mine, *command, 4).stderr
    probed = run("probe", "--checkpoint", "out").stdout
    assert probed[probed.index("test accuracy") :] in trained.stdout
    assert run("experiments/figures", "--runs", "out").returncode == 0
    assert Path("runs/pictures/embeddings.png").exists()


def test_the_one_name_that_a_run_needs_for_itself_is_refused():
    assert "something else" in refusal(with_flag('add("--script", 1, "")'))


def test_it_may_be_a_path():
    script = with_flag('from pathlib import Path; add("--notes", Path("n"), "", type=Path)')
    command = [*on_images("train_ssl"), "--epochs", 1, "--notes", "../a/n"]
    assert run(script, *command).returncode == 0
    (out,) = Path("runs").iterdir()
    assert json.loads((out / "result.json").read_text())["args"]["notes"] == str(Path("../a/n"))
    assert "already finished" in run(script, *command).stdout
    assert "--notes" in run(script, *command, "--notes", "b/n", "--out", out).stderr
