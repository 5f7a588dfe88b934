"""What to do with the files that are in --out already: continue, delete or refuse."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from plumbing import VERSION, checkpoints, flags
from plumbing.errors import Mistake, warn
from plumbing.files import read_source

FILES = ("result.json", "checkpoint.pt", "log.jsonl", "views.png", "neighbours.png")
AFRESH = "use another --out, or begin again by --overwrite"


def load(state: dict[str, Any], saved: dict[str, Any]) -> None:
    """Load a checkpoint into the model, the optimiser, the schedule and the scaler."""
    checkpoints.load_weights(state["model"], saved["model"], f"undo the edit, {AFRESH}")
    for name, part in state.items():
        if name != "model" and saved[name]:  # a scaler that was off has no state
            try:
                part.load_state_dict(saved[name])
            except ValueError as error:
                raise Mistake(f"the {name} has been edited since this run; {AFRESH}") from error


def warn_if_edited(out: Path, then: dict[str, str], now: dict[str, str]) -> str:
    if then["specl"] != VERSION:  # all files differ then, so we cannot tell an edit
        warn(f"{out} was begun with another version of specl; --overwrite trains again")
        return ""
    if edited := ", ".join(name for name in then if now.get(name) != then[name]):
        warn(f"{out} was begun with another version of {edited}; --overwrite trains again")
    return edited


def check_same_run(args: Namespace, checksum: int, saved: dict[str, Any]) -> None:
    """Refuse a checkpoint from another script, with other settings, or on other data."""
    out = args.out
    if saved["args"]["script"] != args.script:
        raise Mistake(f"{out} is a run of {saved['args']['script']}.py; use another --out")
    if saved["args"].keys() - vars(args).keys() - set(flags.FREE):
        raise Mistake(f"{out} has flags of a newer specl or an edited script; {AFRESH}")

    begun = flags.plain(args._defaults) | saved["args"]  # a flag that is new gets its default
    same_data = saved["checksum"] == checksum
    changes = []
    for key, new in flags.settings(args).items():
        old = begun.get(key)
        has_moved = key in ("dataset", flags.data_key(args.script)) and same_name(old, new)
        has_shrunk = key == "batch_size" and not same_data  # then the data is the cause to name
        if old != new and not has_moved and not has_shrunk:
            changes.append(f"--{key.replace('_', '-')} {old} (now {new})")
    if changes:
        raise Mistake(
            f"--out {out} was begun with {', '.join(changes)}. To continue it, give the old"
            " values. To start a new run, use another --out or add --overwrite"
        )
    if not same_data:
        cause = checkpoints.or_misread(saved)
        raise Mistake(f"the data has changed since {out} was begun{cause}; {AFRESH}")


def same_name(old: Any, new: Any) -> bool:
    """Whether two paths, or two lists of paths, differ only in their folders.

    Data may move while a run is under way, since its checksum shows whether it is the same data.
    """
    if isinstance(old, list):
        return len(old) == len(new) and all(map(same_name, old, new))
    return Path(old).name == Path(new).name


def read_result(out: Path) -> dict[str, Any]:
    try:
        result = json.loads((out / "result.json").read_bytes())
        result["args"]["script"]
    except (ValueError, LookupError, TypeError) as error:
        raise Mistake(f"{out}/result.json is damaged or not ours; move it away") from error
    return result


def check_unused(out: Path, overwrite: bool) -> None:
    """Refuse a folder in which a new run would replace a result, or a file of the user's."""
    if (out / "checkpoint.pt").exists():
        return  # continuing or clearing the run checks whether it is ours
    if (out / "result.json").exists():
        if overwrite:
            return
        raise Mistake(f"{out} has a result.json but no checkpoint; {AFRESH}")
    # A run that stopped in its first epoch leaves its pictures, and an empty log.
    log = out / "log.jsonl"
    if log.is_file() and all(b'"views_per_s"' in line for line in log.read_bytes().splitlines()):
        return
    if taken := [name for name in FILES if (out / name).exists()]:
        raise Mistake(
            f"{out} holds no run, and a new one would replace its {' and '.join(taken)};"
            " use another --out, or move that away"
        )


def clear(out: Path) -> None:
    """Delete a run, for --overwrite. If another program wrote its files, delete nothing."""
    for name, read in ("checkpoint.pt", checkpoints.read), ("result.json", read_result):
        if (out / name).exists():
            read(out)
    # The log goes last. If we are interrupted, it shows that the other files are ours.
    for name in sorted(FILES, key=lambda name: name == "log.jsonl"):
        (out / name).unlink(missing_ok=True)


def code(script: Path) -> dict[str, str]:
    """specl's version, and a digest of the script and of each top-level file that it uses."""
    names = "specl.py", "model.py", "augment.py", "data.py", "classifiers.py", "probe.py"
    files = [script, *(Path(__file__).parents[1] / name for name in names)]
    digests = {file.name: flags.digest(read_source(file)) for file in files if file.is_file()}
    return {"specl": VERSION} | digests
