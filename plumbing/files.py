"""Writing a file so that a crash, a full disk or another process leaves the old one whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from plumbing.errors import Mistake


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of path once it is complete."""
    partial = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise Mistake(f"cannot write {path}: {error.strerror}; mend that and run again") from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """One process at a time, for work that writes into --data-dir."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path).acquire()
    except (OSError, NotImplementedError) as error:  # the second, on a disk without locks
        remedy = "set --data-dir to a local folder"
        raise Mistake(f"cannot write or lock in {path.parent} ({error}); {remedy}") from error
    with lock:
        yield
