"""The installed command: `specl train_ssl --dataset demo` runs that script of the wheel."""

import runpy
import sys
from pathlib import Path

SCRIPTS = ("train_ssl", "train_sup", "train_noisy", "train_uda", "probe", "test_specl")


def main() -> None:
    usage = f"specl SCRIPT [flags], where SCRIPT is one of {', '.join(SCRIPTS)}"
    name = sys.argv[1].removesuffix(".py") if len(sys.argv) > 1 else ""
    if name in ("-h", "--help"):
        print(f"usage: {usage}")
    elif name not in SCRIPTS:
        sys.exit(f"error: use {usage}")
    else:
        folder = Path(__file__).parent.parent
        sys.path.insert(0, str(folder))  # ahead of any model.py or data.py of the user's
        del sys.argv[0]
        runpy.run_path(str(folder / f"{name}.py"), run_name="__main__")
