import json
import re
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    QUICK,
    ROOT,
    SCRIPTS,
    TINY,
    fall_of_the_loss,
    finish,
    log,
    on_images,
    posix,
    python,
    run,
    same_weights,
    save_folder,
    save_images,
    start,
    took_a_step,
    train,
    weights,
)
from two_processes import train_alike

from model import Encoder
from plumbing.dataset import Split, batches


def test_two_processes_give_one_processs_weights_and_every_script_resumes_under_them():
    images, domains = (
        " ".join(map(str, [*on_images(script), *TINY])) for script in ("train_ssl", "train_uda")
    )
    torch.save(Encoder("pooled", width=32).backbone.state_dict(), "pretrained.pth")
    commands = [
        *(f"train_ssl {images} --views {v}" for v in ("gaussian", "dacl", "dacl+", "simsiam+dacl")),
        f"train_sup {images}",
        f"train_sup {images} --init pretrained.pth",
        f"train_ssl {images} --arch small --width 256",
        f"train_ssl {images} --recipe fast --arch pooled --width 16",
        f"train_noisy {images}",
        f"train_noisy {images} --loss ce",
        f"train_uda {domains}",
        f"train_uda {domains} --loss ce --source a",
    ]
    done = finish(start("tests/machines/two_processes", "everything", *commands, processes=2))
    assert done.returncode == 0, done.stderr
    for script in SCRIPTS:
        train_alike(script, (domains if script == "train_uda" else images).split(), out=script)
        torch.testing.assert_close(weights(f"two-{script}"), weights(script))
    assert done.stdout.count("continuing") == len(commands)
    assert all(same_weights(f"whole{i}", f"resumed{i}") for i in range(len(commands)))
    assert all(took_a_step(f"whole{i}") for i in range(len(commands)))


def test_two_processes_decode_once_and_learn_as_one_does_and_their_checkpoint_opens_in_one():
    folder = save_folder("photos", dict.fromkeys("abcd", 30))
    flags = ["--dataset", folder, *QUICK, "--batch-size", 32, "--epochs", 10]
    done = finish(start("train_ssl", *flags, "--out", "two", processes=2))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("decoding") == done.stdout.count("test accuracy") == 1
    assert done.stdout.count("4 classes") == 1
    one, two = train("train_ssl", *flags), json.loads(Path("two/result.json").read_text())
    assert two["hardware"]["processes"] == 2 and two["linear"] >= one["linear"] - 10
    assert log("two")[-1]["loss"] == pytest.approx(log()[-1]["loss"], abs=0.2)
    assert fall_of_the_loss("two") > 1
    assert run("probe", "--checkpoint", "two").stdout.splitlines()[-1] in done.stdout


@posix
def test_the_docs_command_for_several_machines_joins_two_agents():
    page = (ROOT / "docs/usage.md").read_text("utf-8")
    (options,) = re.findall(r"^torchrun (--nnodes .*) train_ssl.py", page, re.M)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options = options.replace("first-machine:29400", address).replace("gpu", "1").split()
    launcher = ["-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]
    flags = ["--dataset", save_images("a.npz"), *map(str, QUICK)]
    script = [ROOT / "train_ssl.py", *flags, "--out", "out"]
    command = [*launcher, *options, *script]
    agents = [python(*command) for _ in "ab"]
    said = "".join(finish(agent).stdout for agent in agents)
    assert [agent.returncode for agent in agents] == [0, 0] and said.count("views tested") == 1
    assert json.loads(Path("out/result.json").read_text())["hardware"]["processes"] == 2


def test_the_processes_shares_make_up_the_batches_of_one_process(monkeypatch):
    split = Split(torch.zeros(21, 1), None, np.arange(21))

    def rows(rank, processes, epoch=0):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(processes))
        return torch.stack([rows for _, rows in batches(split, 6, 0, epoch)]), torch.rand(1)

    (first, draw0), (second, draw1), (whole, _) = rows(0, 2), rows(1, 2), rows(0, 1)
    assert torch.equal(torch.cat([first, second], dim=1), whole) and len(whole.unique()) == 18
    assert draw0 != draw1 and not torch.equal(rows(0, 1, epoch=1)[0], whole)


def test_a_mistake_is_said_once_ahead_of_torchruns_report():
    done = finish(start("train_ssl", *on_images("train_ssl"), "--batch-size", 15, processes=2))
    line = "error: --batch-size 15 must divide among 2 processes"
    assert done.returncode != 0 and done.stderr.count(line) == 1
    assert "Traceback" not in done.stderr.split(line)[0]


@pytest.mark.parametrize(("how", "cause"), [("dies", "SIGKILL"), ("loading", "disk is gone")])
def test_the_job_ends_with_the_cause_when_one_process_fails(how, cause):
    done = finish(start("tests/machines/two_processes", how, *on_images("train_ssl"), processes=2))
    assert done.returncode != 0 and cause in done.stderr
