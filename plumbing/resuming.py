"""What to do with the files that are in --out already: continue, delete or refuse."""

import ast
import functools
import json
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from plumbing import VERSION, checkpoints, display, flags, splits, weights
from plumbing.dataset import Dataset
from plumbing.errors import Mistake, some
from plumbing.splits import Seen

FILES = ("result.json", "checkpoint.pt", "log.jsonl", "views.png", "neighbours.png")
# The top-level files that a result depends on, beside its script.
TRAINING = ("specl.py", "model.py", "augment.py", "data.py", "your_data.py")
EVALUATION = ("classifiers.py", "evaluate.py", "probe.py")
GO_ON = "To go on from its weights, give it as --init to a run in another --out"
AFRESH = "use another --out, or begin again by --overwrite"


def check_all_is_saved(state: dict[str, Any]) -> None:
    """Refuse to train a parameter that no checkpoint holds. A continued run would reset it."""
    modules = [part for part in state.values() if isinstance(part, nn.Module)]
    optimizers = [part for part in state.values() if isinstance(part, Optimizer)]
    saved = {weight for module in modules for weight in module.parameters()}
    trained = [w for each in optimizers for group in each.param_groups for w in group["params"]]
    if missing := [str(list(weight.shape)) for weight in trained if weight not in saved]:
        raise Mistake(
            f"the optimiser trains parameters that state lacks, of the shapes {some(missing, 5)}."
            " A continued run would reset them. Put them into Encoder, or add their module to state"
        )


def load(state: dict[str, Any], saved: dict[str, Any]) -> None:
    """Load a checkpoint into the model, the optimiser, the schedule and the scaler."""
    weights.restore(state["model"], saved, f"undo the edit, {AFRESH}")
    for name, part in state.items():
        if name != "model" and saved[name]:  # a scaler that was off has no state
            try:
                part.load_state_dict(saved[name])
            except ValueError as error:
                raise Mistake(f"the {name} has been edited since this run; {AFRESH}") from error


def check_same_run(args: Namespace, checksum: int, saved: dict[str, Any]) -> None:
    """Refuse a checkpoint from another script, with other settings, or on other data."""
    out = args.out
    if saved["args"]["script"] != args.script:
        raise Mistake(f"{out} is a run of {saved['args']['script']}.py; use another --out")
    if saved["args"].keys() - vars(args).keys() - set(flags.FREE):
        raise Mistake(f"{out} has flags of a newer specl or an edited script; {AFRESH}")

    begun = flags.plain(args._defaults) | saved["args"]  # a flag that is new gets its default
    same_data = saved["checksum"] == checksum
    idle, changed = flags.idle(Namespace(**begun)), {}
    for key, new in flags.settings(args).items():
        old = begun.get(key)
        has_moved = key in ("dataset", flags.data_key(args.script)) and same_name(old, new)
        follows_data = key in ("batch_size", "epochs") and not same_data  # so name the data
        if old != new and not (has_moved or follows_data or key in idle):
            changed[key] = old
    if changed:
        raise Mistake(
            f"{out} was begun with other settings. To continue it, {way_back(changed, out)}."
            f" To start a new run, use another --out or add --overwrite. {GO_ON}"
        )
    if not same_data:
        cause = checkpoints.why_data_differs(saved)
        raise Mistake(f"--out {out} cannot continue: {cause}; {AFRESH}")


def way_back(settings: dict[str, Any], out: str) -> str:
    """How to get these settings, as in "add --tau 0.5 --no-flip --out runs/a"."""
    words, dropped = [], []
    for key, value in settings.items():
        flag = key.replace("_", "-")
        if value is False and key in ("flip", "recolour", "blur"):
            words.append(f"--no-{flag}")
        elif value is None or value is False:
            dropped.append(f"--{flag}")
        elif value is True:
            words.append(f"--{flag}")
        else:
            words += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    leave_out = f"leave out {' and '.join(dropped)}, and " if dropped else ""
    return f"{leave_out}add {shlex.join([*words, '--out', out])}"


def check_old_result(out: Path, result: dict[str, Any], dataset: Dataset, seen: Seen) -> None:
    """Refuse to repeat another release's accuracy, if we now score other test samples."""
    # An adaptation run that has left_out has counted its test samples for each pair.
    if "linear" in result or (result.get("pairs") and "left_out" not in result):
        if dataset.leak:
            raise Mistake(f"the accuracy in {out} is false: {dataset.leak}; {AFRESH}")
        scored = splits.unseen(dataset.test, dataset, seen)
        if dataset.testable and len(scored) != result["test_size"]:
            remedy = f"probe.py --checkpoint {out} gives the true figure"
            raise Mistake(f"the accuracy in {out} rests on the wrong test samples; {remedy}")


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
    if taken := [name for name in FILES if (out / name).exists() and not is_left_over(out / name)]:
        raise Mistake(
            f"{out} holds no run, and a new one would replace its {' and '.join(taken)};"
            " use another --out, or move that away"
        )


def is_left_over(file: Path) -> bool:
    """Whether this is the log or a picture of a run that stopped before its first checkpoint."""
    if file.suffix == ".png":
        return display.is_our_picture(file)
    return all(b'"views_per_s"' in line for line in file.read_bytes().splitlines())


def clear(out: Path) -> None:
    """Delete a run, for --overwrite. If another program wrote its files, delete nothing."""
    for name, read in ("checkpoint.pt", checkpoints.read), ("result.json", read_result):
        if (out / name).exists():
            read(out)
    # The checkpoint goes last. If we are interrupted, it shows that the other files are ours.
    for name in sorted(FILES, key=lambda name: name == "checkpoint.pt"):
        (out / name).unlink(missing_ok=True)


# ---- Noticing that the code has been edited


def code(script: Path) -> dict[str, str]:
    """specl's version, and a digest of the script and of each top-level file that it uses."""
    files = [script, *(Path(__file__).parents[1] / name for name in TRAINING + EVALUATION)]
    digests = {file.name: digest(file.read_bytes()) for file in files if file.is_file()}
    return {"specl": VERSION} | digests


@functools.cache
def digest(source: bytes) -> str:
    return flags.digest(repr(code_only(ast.parse(source))))


def code_only(node: Any) -> Any:
    """A syntax tree without its docstrings and without parse_args. It has no comments anyway.

    Empty fields are left out, since each version of Python adds some.
    """
    if isinstance(node, list):
        return [code_only(part) for part in node if not is_ignored(part)]
    if isinstance(node, ast.AST):
        fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
        return type(node).__name__, [(name, code_only(value)) for name, value in fields]
    return node


def is_ignored(node: Any) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or (isinstance(node, ast.FunctionDef) and node.name == "parse_args")


def edited(then: dict[str, str], now: dict[str, str]) -> list[str]:
    """The files that differ between two records of the code. A renamed script is no edit.

    All files differ between two releases, so another release's run counts as unedited.
    """
    if then["specl"] != now["specl"]:
        return []
    return [name for name in now if now[name] not in then.values()]
