"""What to do with the files that are in --out already: continue, delete or refuse."""

import inspect
import json
from pathlib import Path
from typing import Any

from plumbing import VERSION, checkpoints, progress, weights
from plumbing.errors import Finished, Mistake, say, warn
from plumbing.files import read_source
from plumbing.flags import digest, ours, plain, settings
from plumbing.state import Run

FILES = ("result.json", "checkpoint.pt", "log.jsonl", "views.png", "neighbours.png")
AFRESH = "use another --out, or begin again by --overwrite"


def resume(run: Run) -> None:
    """Load the checkpoint. If the run is finished, print its result and raise Finished."""
    saved = checkpoints.read(run.out)
    check_same_run(run, saved)

    now, run.code, run.log = run.code, saved.get("code", {"specl": "0.1.0"}), saved["log"]
    if run.code.get("specl") != VERSION:  # all files differ then, so we cannot tell an edit
        warn(f"{run.out} was begun with another version of specl; --overwrite trains again")
    elif edited := ", ".join(name for name in run.code if now.get(name) != run.code[name]):
        run.edited = edited
        warn(f"{run.out} was begun with another version of {edited}; --overwrite trains again")

    if run.epoch == run.args.epochs and (run.out / "result.json").exists():
        run.result = read_result(run.out)
        note = f"from before you edited {run.edited}; --overwrite trains again"
        progress.report(run.result, note if run.edited else "")
        say(f"this run was already finished; its files are in {run.out}")
        raise Finished

    weights.load(run.parts["model"], saved["model"], f"undo the edit, {AFRESH}")
    for name, part in run.parts.items():
        if name != "model" and saved[name]:  # a scaler that was off has no state
            try:
                part.load_state_dict(saved[name])
            except ValueError as error:
                raise Mistake(f"the {name} has been edited since this run; {AFRESH}") from error


def check_same_run(run: Run, saved: dict[str, Any]) -> None:
    """Refuse a checkpoint from another script, with other settings, or on other data."""
    if saved["args"]["script"] != run.args.script:
        raise Mistake(f"{run.out} is a run of {saved['args']['script']}.py; use another --out")
    if saved["args"].keys() - vars(run.args).keys():
        raise Mistake(f"{run.out} has flags of a newer specl or an edited script; {AFRESH}")

    # A flag that an old checkpoint lacks gets its default.
    begun = plain(ours(run.args, "defaults") or {}) | saved["args"]
    same_data = saved["checksum"] == run.checksum
    changes = []
    for key, new in settings(run.args).items():
        old = begun.get(key)
        has_moved = key in ("dataset", "domains") and placeless(old) == placeless(new)
        has_shrunk = key == "batch_size" and not same_data  # then the data is the cause to name
        if old != new and not has_moved and not has_shrunk:
            changes.append(f"--{key.replace('_', '-')} {old} (now {new})")
    if changes:
        raise Mistake(
            f"--out {run.out} was begun with {', '.join(changes)}. To continue it, give the old"
            " values. To start a new run, use another --out or add --overwrite"
        )
    if not same_data:
        cause = checkpoints.or_misread(saved)
        raise Mistake(f"the data has changed since {run.out} was begun{cause}; {AFRESH}")


def placeless(setting: Any) -> Any:
    """A path without its folders: /old/place/cats becomes cats.

    Data may move while a run is under way, since its checksum shows whether it is the same data.
    """
    if isinstance(setting, list):
        return [placeless(part) for part in setting]
    return Path(setting).name if isinstance(setting, str) else setting


def read_result(out: Path) -> dict[str, Any]:
    try:
        result = json.loads((out / "result.json").read_bytes())
        result["args"]["script"]
    except (ValueError, LookupError, TypeError) as error:
        raise Mistake(f"{out}/result.json is damaged or not ours; move it away") from error
    return result


def check_unused(out: Path) -> None:
    """Refuse a folder in which a new run would replace a log or a picture of the user's."""
    if (out / "checkpoint.pt").exists() or (out / "result.json").exists():
        return  # resume or clear checks whether these are ours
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


def code() -> dict[str, str]:
    """A record of the running code, by which a later command notices that the user has edited it.

    It holds specl's version, a digest of the script, and one of each top-level file that it uses.
    """
    here = Path(__file__).parent
    script = next(call for call in inspect.stack(0) if Path(call.filename).parent != here)
    found, waiting = {"specl": VERSION}, [script.frame.f_globals]
    for names in waiting:
        file = Path(names.get("__file__") or "")
        is_ours = file.parent in (here.parent, Path(script.filename).parent) and file.is_file()
        if is_ours and file.name not in found:
            found[file.name] = digest(read_source(file))
            waiting += [vars(m) for m in map(inspect.getmodule, list(names.values())) if m]
    return found
