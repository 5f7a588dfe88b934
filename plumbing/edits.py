"""A record of a run's code, by which we notice that the code has been edited."""

import ast
import functools
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from plumbing import VERSION, flags

CLONE = Path(__file__).resolve().parents[1]
INSTALLED_LOSSES = CLONE.parent / "__init__.py"  # where `pip install .` puts specl.py
EVALUATION = ("evaluate.py", "classifiers.py")  # an edit to these does not change the weights
Record = dict[str, str]  # in this order: specl's version, the script's digest, each other file's
Import = tuple[int, str]  # the number of dots that it begins with, and the name after them
Sources = dict[Path, tuple[str, list[Import]]]  # each file's digest and imports


def sources(script: Path, skip: Collection[str] = (), known: Sources | None = None) -> Sources:
    """The script, and each file beside it or in the clone that its imports reach.

    The files in skip are left out, and so are the files that only they import.
    A file in known is not read again.
    """
    script, known = script.resolve(), known or {}
    folders = tuple(dict.fromkeys([script.parent, CLONE, *added_to_the_path()]))
    find = functools.cache(files_of)  # most names are imported many times
    found = {}
    for file in (queue := [script]):
        found[file] = known.get(file) or read(file)
        for dots, module in found[file][1]:
            for other in find(module, file.parents[dots - 1 : dots] if dots else folders):
                if other not in queue and name_of(other, script.parent) not in skip:
                    queue.append(other)
    return found


def record(script: Path, skip: Collection[str] = (), known: Sources | None = None) -> Record:
    """The digests of the script's sources, by their names."""
    first, *others = (found := sources(script, skip, known))
    names = {first: name_of(first, None)} | {file: name_of(file, first.parent) for file in others}
    return {"specl": VERSION} | {name: found[file][0] for file, name in names.items()}


def edited(then: Record, now: Record) -> list[str]:
    """The files that differ between two records. A moved script is no edit.

    All files differ between two releases, so another release's run counts as unedited.
    """
    if then["specl"] != now["specl"] or len(then) == 1:  # some records name only their release
        return []
    moved = then | {script_of(now): then[script_of(then)]}
    return [name for name in now if now[name] != moved.get(name)]


def is_stale(then: Record) -> bool:
    """Whether a file of this record has been edited since. A file that is gone does not count."""
    if then["specl"] != VERSION:
        return False
    folders = (CLONE / script_of(then)).parent, CLONE
    for name in then.keys() - {"specl"}:
        today = [read(folder / name)[0] for folder in folders if (folder / name).is_file()]
        if today and then[name] not in today:
            return True
    return False


def made_by(run: dict[str, Any]) -> str:
    """The name of the script's file that made this checkpoint or result, such as train_mine.py."""
    has_files = len(run["code"]) > 1
    return Path(script_of(run["code"])).name if has_files else f"{run['args']['script']}.py"


def script_of(code: Record) -> str:
    return list(code)[1]


def name_of(file: Path, beside: Path | None) -> str:
    """A file's name in a record: its path from the clone, or else from the script's folder."""
    if file == INSTALLED_LOSSES:
        return "specl.py"
    for folder in CLONE, beside:
        if folder and file.is_relative_to(folder):
            return file.relative_to(folder).as_posix()
    return str(file)


# ---- Following the imports


def added_to_the_path() -> list[Path]:
    """The clone's folders in sys.path, as after sys.path.append("src"), but not those of .venv."""
    folders = [Path(entry).resolve() for entry in sys.path]
    python = Path(sys.prefix).resolve()
    return [f for f in folders if f.is_relative_to(CLONE) and not f.is_relative_to(python)]


def files_of(module: str, folders: Sequence[Path]) -> list[Path]:
    """The files in these folders that an import runs. Importing a.b runs both a and a.b."""
    found, places = [], [str(folder) for folder in folders]
    for part in module.split("."):
        candidates = [f"{place}/{part}{end}" for place in places for end in ("/__init__.py", ".py")]
        if file := next(filter(os.path.isfile, candidates), None):
            found.append(Path(file))
        places = [f"{place}/{part}" for place in places if os.path.isdir(f"{place}/{part}")]
    return [INSTALLED_LOSSES] if not found and module.split(".")[0] == "specl" else found


def read(file: Path) -> tuple[str, list[Import]]:
    """A digest of what a file computes, and its imports."""
    return parsed(file.read_bytes() if os.access(file, os.R_OK) else b"")


@functools.cache
def parsed(source: bytes) -> tuple[str, list[Import]]:
    try:
        tree = ast.parse(source)
        digest = flags.digest(code_only(tree))
    except (SyntaxError, ValueError, RecursionError):  # then every byte counts
        return flags.digest(repr(source)), []
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):  # in `from a import b`, b can be a file too
            package = f"{node.module}." if node.module else ""
            imports += [(node.level, package + alias.name) for alias in node.names]
    return digest, imports


def code_only(node: Any) -> str:
    """A syntax tree as text, without its docstrings and parse_args. It has no comments anyway.

    Empty fields are left out, since each version of Python adds some.
    """
    if isinstance(node, list):
        return ",".join(code_only(part) for part in node if not is_ignored(part))
    if isinstance(node, ast.AST):
        fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
        inside = "".join(f"{name}[{code_only(value)}]" for name, value in fields)
        return f"{type(node).__name__}({inside})"
    return repr(node)


def is_ignored(node: Any) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or (isinstance(node, ast.FunctionDef) and node.name == "parse_args")
