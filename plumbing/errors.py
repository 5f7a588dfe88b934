"""How a script speaks and ends: a mistake is one line, and it is said once under torchrun."""

import contextlib
import io
import os
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

CPU_OOM = "DefaultCPUAllocator"  # which raises a plain RuntimeError


class Finished(Exception):
    """Nothing is left to do."""


class Mistake(Exception):
    """Something the user can mend. The message names the flag or file, and the remedy."""


def is_main() -> bool:
    """Whether this is the one process that prints, evaluates and writes."""
    return os.environ.get("RANK", "0") == "0"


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
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def launch(main: Callable[[], object]) -> None:
    """Run a script's main function. Only a fault of ours ends in a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack τ, or a folder's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with contextlib.suppress(Finished):
            main()
        if dist.is_initialized():  # not after an error, when it could wait for ever
            dist.barrier()  # the others wait while the first evaluates
            dist.destroy_process_group()
    except KeyboardInterrupt as stop:
        if is_main():
            print("\ninterrupted", *getattr(stop, "__notes__", []), sep=": ", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        # torchrun ends all processes when one exits. So if they take turns, an error that all
        # of them meet is reported once, and one that a single process meets is still reported.
        time.sleep(5 * int(os.environ.get("LOCAL_RANK", 0)))
        if isinstance(error, Mistake | OSError):
            sys.exit(f"error: {one_line(error)}")
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or CPU_OOM in str(error):
            sys.exit(
                "error: out of memory: use a lower --batch-size, a --limit or a smaller model."
                " If a GPU has done all the epochs, add --device cpu to evaluate them."
            )
        if "InvalidCxxCompiler" in repr(error):
            sys.exit("error: --compile needs a C++ compiler; install one, or leave the flag out")
        raise
