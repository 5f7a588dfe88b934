"""Printing, and ending a script. A user's mistake gets one line, also under torchrun."""

import io
import os
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist


class Mistake(Exception):
    """Something the user can mend. The message names the flag or file, and the remedy."""


def from_torchrun(name: str, default: int) -> int:
    """A number that torchrun puts into the environment. An empty variable counts as not set."""
    return int(os.environ.get(name) or default)


def is_main() -> bool:
    """Whether this is the one process that prints, evaluates and writes."""
    return from_torchrun("RANK", 0) == 0


def say(text: str) -> None:
    if is_main():
        print(text, flush=True)


def warn(text: str) -> None:
    if is_main():
        print(f"warning: {one_line(text)}", file=sys.stderr, flush=True)


def one_line(text: object) -> str:
    """Text with its control characters spelt out, since file names may hold any."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def some(items: list[str] | list[int], most: int = 10) -> str:
    """The first few items as text: "a, b, c and 7 more"."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def is_out_of_memory(error: Exception) -> bool:
    """Only some of torch's errors of this kind have a class. The others are known by their text."""
    has_text = "DefaultCPUAllocator" in str(error) or "out of memory" in str(error)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or has_text


def launch(main: Callable[[], object]) -> None:
    """Run a script's main function. A user's mistake gets one line; a bug gets a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack τ, or a folder's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
        if dist.is_initialized():  # not after an error, when it could wait for ever
            dist.barrier()  # the others wait while the first evaluates
            dist.destroy_process_group()
    except KeyboardInterrupt as stop:
        if is_main():
            print("\ninterrupted", *getattr(stop, "__notes__", []), sep=": ", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        # Each process waits five seconds longer than the one before. The first to report its error
        # makes torchrun end the others, so an error that all of them meet is printed only once.
        time.sleep(5 * from_torchrun("LOCAL_RANK", 0))
        if isinstance(error, Mistake | OSError):
            sys.exit(f"error: {one_line(error)}")
        if is_out_of_memory(error):
            sys.exit(
                "error: out of memory: if no other job fills the device, use a --limit, a smaller"
                " model, or a lower --batch-size, and lower --lr in proportion to it."
                " If only the evaluation failed, run the same command with --device cpu."
            )
        raise
