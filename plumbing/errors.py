"""How a script speaks and ends: a mistake is one line, and it is said once under torchrun."""

import os
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist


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


def launch(main: Callable[[], None]) -> None:
    """Run a script's main function. Only a fault of ours ends in a traceback."""
    try:
        main()
        if dist.is_initialized():
            dist.barrier()  # the others wait while the first evaluates
    except KeyboardInterrupt:
        if is_main():
            print("\ninterrupted: the same command continues the run", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        # torchrun ends all processes when one exits. So if they take turns, an error that all
        # of them meet is reported once, and one that a single process meets is still reported.
        time.sleep(5 * int(os.environ.get("LOCAL_RANK", 0)))
        if isinstance(error, torch.OutOfMemoryError):
            sys.exit("error: the device is out of memory: lower --batch-size, or set --limit")
        if isinstance(error, Mistake | OSError):
            sys.exit(f"error: {one_line(error)}")
        raise
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
