"""What is not in the paper. It imports no top-level file, and has five jobs:

Job                                 Files
----------------------------------  ----------------------------------------------------------
Reading data                        dataset, arrays, columns, folders, images, downloads,
                                    domains, diagnosis
A run's life                        run, checkpoints, resuming, edits, weights, batchnorm, files
The command line                    flags, command, display, errors, probe_io
Keeping copies out of an accuracy   copies, splits, scoring
The machine                         devices
"""

import sys

import torch

VERSION = "0.8.0"
if sys.version_info < (3, 11) or torch.__version__ < "2.10.0.dev0":  # compared as versions
    sys.exit("error: specl needs Python 3.11 or later, and torch 2.10 or later")
