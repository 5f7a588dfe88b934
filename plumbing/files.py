"""Writing a file so that a crash or a full disk leaves the old one whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from plumbing.errors import Mistake


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of path once it is complete."""
    partial = path.with_name(f".{path.name}.partial")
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
