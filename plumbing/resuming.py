"""Taking up the run that is in --out, if it is the same run, or clearing it away."""

import inspect
import json
from pathlib import Path
from typing import Any

from plumbing import VERSION, checkpoints
from plumbing.errors import Finished, Mistake, say, warn
from plumbing.flags import digest, settings
from plumbing.progress import summary
from plumbing.state import Run

FILES = ("result.json", "checkpoint.pt", "log.jsonl", "views.png", "neighbours.png")
AFRESH = "use another --out, or begin again by --overwrite"


def resume(run: Run) -> None:
    """Load the checkpoint. If the run is finished, print its result and raise Finished."""
    saved = checkpoints.read(run.out)
    if saved["args"]["script"] != run.args.script:
        raise Mistake(f"{run.out} is a run of {saved['args']['script']}.py; use another --out")
    if saved["args"].keys() - vars(run.args).keys():
        raise Mistake(f"{run.out} has flags of a newer specl or an edited script; {AFRESH}")
    # A new flag's default is what happened before there was a flag, so old runs need no migration.
    begun = getattr(run.args, "defaults", {}) | saved["args"]
    changes = [
        f"--{key.replace('_', '-')} {old} (now {new})"
        for key, new in settings(run.args).items()
        if (old := begun.get(key)) != new and (key == "init" or placeless(old) != placeless(new))
        if key != "batch_size" or saved["checksum"] == run.checksum  # it shrinks to fit the data
    ]
    if changes:
        raise Mistake(f"--out {run.out} was begun with {', '.join(changes)}; give those, {AFRESH}")
    if saved["checksum"] != run.checksum:
        cause = "" if "code" in saved else ", or specl 0.1.0 misread it"
        raise Mistake(f"the data has changed since {run.out} was begun{cause}; {AFRESH}")
    now, run.code, run.log = run.code, saved.get("code", {"specl": "0.1.0"}), saved["log"]
    if edited := ", ".join(name for name in run.code if now.get(name) != run.code[name]):
        warn(f"{run.out} was begun with another version of {edited}; --overwrite begins again")
    if run.epoch == run.args.epochs and (run.out / "result.json").exists():
        run.result = read_result(run.out)
        say(f"{summary(run.result)}\nthis run was already finished; its files are in {run.out}")
        raise Finished
    for name, part in run.parts.items():
        if saved[name]:  # a scaler that was off has no state
            part.load_state_dict(saved[name])


def placeless(setting: Any) -> Any:
    """A path as its last part. Data may move, since its checksum tells that it is the same."""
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


def clear(out: Path) -> None:
    """--overwrite. Someone else's checkpoint or result is refused, and then nothing is removed."""
    for name, read in ("checkpoint.pt", checkpoints.read), ("result.json", read_result):
        if (out / name).exists():
            read(out)
    for name in FILES:
        (out / name).unlink(missing_ok=True)


def code() -> dict[str, str]:
    """specl's version, and a digest of the calling script and of each module of ours it uses."""
    here = Path(__file__).parent
    script = next(call for call in inspect.stack(0) if Path(call.filename).parent != here)
    found, waiting = {"specl": VERSION}, [script.frame.f_globals]
    for names in waiting:
        file = Path(names.get("__file__") or "")
        ours = file.parent in (here.parent, Path(script.filename).parent) and file.is_file()
        if ours and file.name not in found:
            found[file.name] = digest(file.read_text(encoding="utf-8", errors="replace"))
            waiting += [vars(m) for m in map(inspect.getmodule, list(names.values())) if m]
    return found
