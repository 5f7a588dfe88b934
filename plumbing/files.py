"""Writing a file so that a crash, a full disk or another process leaves the old one whole."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from plumbing.devices import processes
from plumbing.errors import Mistake, warn

PATIENCE = 60  # seconds of waiting for a lock, before we say so


class CannotWrite(Mistake):
    """The disk is full or read-only, or has no locks."""


@contextmanager
def atomic(path: Path, replace: bool = True) -> Iterator[BinaryIO]:
    """A file that gets the name path once it is complete. Unless replace, path must not exist."""
    writer = "" if replace else f".{uuid.uuid4().hex[:8]}"  # two commands may write at once
    partial = path.with_name(f".{path.name}{writer}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not replace:
            path.touch(exist_ok=False)  # of two commands, only one can claim the name
        partial.replace(path)
    except FileExistsError as error:
        raise Mistake(f"{path} has appeared meanwhile, and is kept; choose another name") from error
    except OSError as error:
        problem = f"cannot write {path}: {error.strerror}"
        raise CannotWrite(f"{problem}; mend that and run again") from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """One process at a time, for work that writes into --data-dir."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(path).acquire(timeout=PATIENCE)
        except Timeout:  # on a disk without flock, a killed job leaves its lock behind
            is_alone = processes() == 1  # or else another process of this job may well hold it
            advice = "; if there is none, delete that file" if is_alone else ""
            warn(f"waiting for the process that holds {path}{advice}")
            lock = FileLock(path).acquire()
    except (OSError, NotImplementedError) as error:  # the second, on a disk without locks
        remedy = "set --data-dir to a local folder"
        raise CannotWrite(f"cannot write or lock in {path.parent} ({error}); {remedy}") from error
    with lock:
        yield
