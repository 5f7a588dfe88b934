"""`python ...` in a process of its own, without the seconds that importing torch takes.

A server imports torch and torchvision once, and forks for each command. It imports no file of the
project, so the command reads those from the disk, as a new Python does.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

TESTS = Path(__file__).parent


class Forked:
    """The part of subprocess.Popen that our tests use. args are the words after `python`."""

    def __init__(self, args, env):
        server = multiprocessing.get_context("forkserver")
        server.set_forkserver_preload(["torch", "torchvision"])
        self.args, self.folder = args, tempfile.TemporaryDirectory()
        self.files = [Path(self.folder.name, name) for name in ("stdout", "stderr")]
        self.process = server.Process(target=be_python, args=(args, env, self.files))
        self.process.start()

    @property
    def returncode(self):
        return self.process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.process.pid, number)

    def terminate(self):
        self.process.terminate()

    def communicate(self, timeout=None):
        self.process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        with self.folder:
            return [file.read_text(errors="replace") for file in self.files]


def be_python(args, env, files):
    """Do what Python does with `-c program`, `-m module ...` or `script.py ...`."""
    gc.freeze()  # so that collections pass over torch's own objects
    for descriptor, file in enumerate(files, start=1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(env)
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    multiprocessing.set_start_method(None, force=True)  # back to the platform's default

    first = os.getcwd() if args[0] in ("-c", "-m") else str(Path(args[0]).resolve().parent)
    ours = [TESTS.parent, TESTS, *TESTS.iterdir()]  # pytest has added these
    sys.path[:] = [first, *(path for path in sys.path if path and Path(path) not in ours)]
    if args[0] == "-c":
        sys.argv = ["-c", *args[2:]]
        exec(args[1], {"__name__": "__main__"})
    elif args[0] == "-m":
        sys.argv = args[1:]
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = args
        runpy.run_path(args[0], run_name="__main__")
