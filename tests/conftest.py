import functools
import gc
from types import SimpleNamespace

import pytest
import torch

from plumbing import devices


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def on_one_cpu_thread():
    """As in the processes that tests start, so that weights can be compared bit for bit."""
    torch.set_num_threads(1)
    gc.freeze()  # so that collections pass over torch's own objects
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        patch.setattr(devices, "shutil", SimpleNamespace(which=lambda name: None))  # no nvidia-smi
        # Cached like the original: torch unwraps it when the first optimiser is made.
        patch.setattr(torch.backends.mps, "is_available", functools.cache(lambda: False))
        yield
