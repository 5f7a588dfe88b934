import functools
import gc
import os
from types import SimpleNamespace

import pytest
import torch

torch.set_num_threads(1)  # also for test_specl.py, which the fixtures below do not reach


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def with_quick_files(request, monkeypatch):
    """A run's pictures show only two samples, and no write waits for the disk."""
    from plumbing import display  # not at the top: see test_one_test_alone.py

    def draw_two_rows(path, batches, real=display.draw_rows):
        real(path, [x[:2] for x in batches])

    if not request.node.get_closest_marker("whole_files"):
        monkeypatch.setattr(display, "draw_rows", draw_two_rows)
        monkeypatch.setattr(os, "fsync", lambda file: None)


@pytest.fixture(autouse=True, scope="session")
def on_one_cpu_thread():
    """As in the processes that tests start, so that weights can be compared bit for bit."""
    torch.set_num_threads(1)
    gc.freeze()  # so that collections pass over torch's own objects
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        no_nvidia_smi = SimpleNamespace(which=lambda name: None)
        patch.setattr("plumbing.devices.shutil", no_nvidia_smi)
        # Cached like the original: torch unwraps it when the first optimiser is made.
        patch.setattr(torch.backends.mps, "is_available", functools.cache(lambda: False))
        yield
