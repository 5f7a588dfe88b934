"""Flags, files, logs and processes: what is not in the paper. It imports no top-level file."""

import sys

import torch

VERSION = "0.7.0"
if sys.version_info < (3, 11) or torch.__version__ < "2.10.0.dev0":  # compared as versions
    sys.exit("error: specl needs Python 3.11 or later, and torch 2.10 or later")
