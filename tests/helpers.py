"""Small data, and the ways in which tests start a script."""

import contextlib
import io
import json
import os
import re
import runpy
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from forked import Forked
from PIL import Image

ROOT = Path(__file__).parent.parent
STARTUP = ROOT / "tests/startup"
SCRIPTS = ["train_ssl", "train_sup", "train_noisy", "train_uda"]
QUICK = ["--arch", "pooled", "--width", 32, "--image-size", 16, "--batch-size", 16, "--epochs", 2]
QUICK += ["--precision", "fp32"]  # the same on machines with bf16 and without
DEMOS_NETWORK = ["--arch", "small", "--width", 256]  # after QUICK; a run then takes twice as long
TINY = ["--image-size", 8, "--limit", 32]  # after QUICK, for a run that need not learn
ENV = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
ENV["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def run(script, *flags):
    """The script as `python script.py` runs it, but in this process, which saves its start-up."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    argv = [str(ROOT / f"{script}.py"), *map(str, flags)]
    with (
        mock.patch.object(sys, "argv", argv),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            runpy.run_path(argv[0], run_name="__main__")
        except SystemExit as stop:
            code = stop.code or 0
    if isinstance(code, str):
        print(code, file=err)
        code = 1
    return subprocess.CompletedProcess(argv, code, out.getvalue(), err.getvalue())


def train(script, *flags, out="out"):
    """The result.json of a run that must succeed."""
    done = run(script, *flags, "--out", out)
    assert done.returncode == 0, done.stderr
    return json.loads(Path(out, "result.json").read_text())


def refusal(script, *flags):
    """The one line with which a script must refuse, before it trains."""
    done = run(script, *flags)
    assert done.returncode == 1 and "epoch " not in done.stdout
    assert len(done.stderr.splitlines()) == 1, done.stderr
    line = done.stderr.strip()
    assert line.startswith("error: ")
    return line


def has_accuracy(said):
    """Whether this output gives an accuracy. Unlike other shares, those have two decimals."""
    return bool(re.search(r"\d\.\d\d%", said))


def start(script, *flags, processes=None, env=ENV):
    """The script in a process of its own, or under torchrun."""
    if processes and os.name != "posix":
        pytest.skip("torchrun does not start on Windows")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launcher = [*launcher, "--nproc-per-node", str(processes)] if processes else []
    return python(*launcher, ROOT / f"{script}.py", *flags, env=env)


def python(*args, env=ENV):
    """Start `python args`. Another env gets a new Python, which reads its variables at start-up."""
    if env is ENV and sys.platform == "linux":
        return Forked([*map(str, args)], env)
    command, pipe = [sys.executable, *map(str, args)], subprocess.PIPE
    return subprocess.Popen(command, env=env, stdout=pipe, stderr=pipe, errors="replace")


def finish(process):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.terminate()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def call(*command):
    """The output of any command, which must succeed."""
    done = subprocess.run(command, env=ENV, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def output_of(program):
    """What `python -c program` prints. It must succeed."""
    done = finish(python("-c", program))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wait_for(path, process):
    while not Path(path).exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


@contextlib.contextmanager
def interrupted_after(epoch):
    """Ctrl-C at the start of the next epoch."""
    from plumbing import dataset

    real = dataset.batches

    def until(train, size, seed, current):
        if current == epoch:
            raise KeyboardInterrupt
        return real(train, size, seed, current)

    with mock.patch.object(dataset, "batches", until):
        yield


def weights(out="out"):
    return torch.load(Path(out, "checkpoint.pt"), weights_only=True)["model"]


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def log(out="out"):
    return [json.loads(line) for line in Path(out, "log.jsonl").read_text().splitlines()]


def fall_of_the_loss(out="out"):
    """From the first epoch to the last. Unlike an accuracy, it shows that a run has learnt.

    Even an untrained network tells our textures apart, and the classes of our tables.
    """
    first, *_, last = log(out)
    return first["loss"] - last["loss"]


def took_a_step(out="out"):
    """For a run too short to learn: whether the backbone's biases, which begin at 0, have moved."""
    backbone = {name: value for name, value in weights(out).items() if name.startswith("backbone.")}
    return any(value.any() for name, value in backbone.items() if name.endswith(".bias"))


def snapshot(folder):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in Path(folder).rglob("*.*")}


def textures(n, seed=0, side=16):
    """n noisy images in four classes: stripes across, stripes down, checks and plain."""
    rng = np.random.default_rng(seed)
    across = np.broadcast_to(np.arange(side)[:, None] // 2 % 2, (side, side))
    patterns = np.stack([across, across.T, across ^ across.T, np.full((side, side), 0.5)])
    y = np.arange(n) % 4
    x = 150 * patterns[y][..., None] + rng.integers(0, 100, (n, side, side, 3))
    return x.astype(np.uint8), y


def save_images(path, n=64, seed=0, **changes):
    (x, y), (x_test, y_test) = textures(n, seed), textures(40, seed + 100)
    arrays = {"x_train": x, "y_train": y, "x_test": x_test, "y_test": y_test} | changes
    np.savez(path, **{key: array for key, array in arrays.items() if array is not None})
    return str(path)


def save_folder(folder, counts, suffix=".png"):
    """counts maps a subfolder to its number of images. Its last letter chooses their texture."""
    for seed, (name, count) in enumerate(counts.items()):
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        x, _ = textures(4 * count, seed)
        for i, image in enumerate(x[ord(name[-1]) % 4 :: 4]):
            Image.fromarray(image).save(Path(folder, name, f"{seed}-{i}{suffix}"))
    return str(folder)


def on_images(script):
    """Flags for a quick run of any script. They name the views, which saves testing those."""
    flags = ["--flip", "--recolour", *QUICK]
    if script == "train_uda":
        return ["--domains", save_images("a.npz", 32), save_images("b.npz", 32, seed=1), *flags]
    noise = ["--noise", 0.4] if script == "train_noisy" else []
    return ["--dataset", save_images("a.npz"), *noise, *flags]


def unscored(script):
    """on_images, without test labels. A run then warns of that, and saves fitting the probe."""
    flags = on_images(script)
    if script != "train_uda":  # whose ridge head costs nothing
        save_images("a.npz", y_test=None)
    return flags


class Trap:
    """Unpickling this makes a folder named unpickled."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)
