"""A script's distributed CUDA path on a single GPU: `one_gpu.py BACKEND SCRIPT FLAGS`.

NCCL takes one process for each GPU, so it gets a group of one. Under gloo, two can share it.
"""

import importlib
import os
import sys
from pathlib import Path

import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[2]))

from plumbing import devices, errors  # noqa: E402

if __name__ == "__main__":
    backend, sys.argv = sys.argv[1], sys.argv[2:]
    os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}

    device = devices.choose("cuda")
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    errors.launch(importlib.import_module(sys.argv[0]).main)
