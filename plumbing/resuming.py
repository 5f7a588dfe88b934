"""What to do with the files that are in --out already: continue, delete or refuse."""

import json
import os
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from plumbing import checkpoints, devices, display, edits, flags, scoring, weights
from plumbing.copies import FEW
from plumbing.dataset import Dataset
from plumbing.domains import domain_names
from plumbing.errors import Mistake, some
from plumbing.scoring import Seen

FILES = ("result.json", "checkpoint.pt", "log.jsonl", "views.png", "neighbours.png")
GO_ON = "To go on from its weights, give it as --init to a run in another --out"
AFRESH = "use another --out, or add --overwrite to train again"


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
        if name not in saved:
            raise Mistake(f"the checkpoint has no {name}, which was added to state later; {AFRESH}")
        if name != "model" and saved[name]:  # a scaler that was off has no state
            try:
                part.load_state_dict(saved[name])
            except ValueError as error:
                raise Mistake(f"the {name} has been edited since this run; {AFRESH}") from error


def check_same_run(script: Path, args: Namespace, checksum: int, saved: dict[str, Any]) -> None:
    """Refuse a checkpoint from another script, with other settings, or on other data."""
    out = args.out
    if (edits.made_by(saved), saved["args"]["script"]) != (script.name, args.script):
        raise Mistake(f"{out} is a run of {edits.made_by(saved)}; use another --out")
    if saved["args"].keys() - vars(args).keys() - set(flags.FREE):
        raise Mistake(f"{out} has flags of a newer specl or an edited script; {AFRESH}")

    same_data, old = saved["checksum"] == checksum, Namespace(**saved["args"])
    is_gone = any(
        os.path.isabs(name) and not os.path.exists(name) for name in flags.data_names(old)
    )
    ignored = []
    if same_data or is_gone:  # the data has moved, so its checksum decides, and not its path
        ignored += ["dataset", flags.data_key(args.script)]
    if args.script == "train_uda" and place_of_source(old) == place_of_source(args):
        ignored += ["source"]  # a renamed folder gives the same source a new name
    if not same_data:  # these defaults follow the data, so blame the data
        ignored += ["batch_size", "epochs"]
    changed = {k: v for k, v in flags.differing(args, saved["args"]).items() if k not in ignored}
    if changed:
        raise Mistake(
            f"{out} was begun with other settings. To continue it, {way_back(changed, out)}."
            f" To start a new run, use another --out or add --overwrite. {GO_ON}"
        )
    if not same_data:
        cause = checkpoints.why_data_differs(saved)
        raise Mistake(f"--out {out} cannot continue: {cause}; {AFRESH}")
    if weights.have_changed(args.init, saved["init_digest"]):
        raise Mistake(f"the weights of --init {args.init} have changed since {out} began; {AFRESH}")


def place_of_source(args: Namespace) -> int | None:
    """Which of --domains is the --source, counted from 0."""
    return domain_names(args.domains).index(args.source) if args.source else None


def check_same_code(script: Path, args: Namespace, saved: dict[str, Any]) -> None:
    """Refuse a checkpoint that other code has trained."""
    training = edits.record(script, skip=edits.EVALUATION, known=args._sources)
    if names := edits.edited(saved["code"], training):
        raise Mistake(
            f"the code in {some(names)} has changed since the run in {args.out}. Undo the change,"
            f" or train again: with --overwrite, or in another --out. {GO_ON}"
        )


def check_processes(out: str, batch_size: int) -> None:
    """Refuse to continue a run whose batch these processes cannot share."""
    possible = [n for n in range(1, batch_size // 2 + 1) if batch_size % n == 0]
    if devices.processes() not in possible:
        raise Mistake(
            f"{out} has batches of {batch_size}, so only these numbers of processes can continue"
            f" it: {some(possible)}. For a new run, {AFRESH}"
        )


def way_back(settings: dict[str, Any], out: str) -> str:
    """How to get these settings, as in "add --tau 0.5 --no-flip --out runs/a"."""
    words, dropped = [], []
    for key, value in settings.items():
        flag = key.replace("_", "-")
        if value is False and key in ("flip", "recolour", "blur", "output_bn"):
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
    if "linear" not in result:
        return
    if dataset.leak:
        raise Mistake(f"the accuracy in {out} is false: {dataset.leak}; {AFRESH}")
    if not dataset.testable or scoring.too_many_classes(dataset):
        return
    rows, problem, _ = scoring.scored(dataset.test, dataset, seen)
    if problem:
        raise Mistake(f"the accuracy in {out} is false: {problem}. Then {AFRESH}")
    if abs(len(rows) - result["test_size"]) > FEW * len(dataset.test):
        remedy = f"probe.py --checkpoint {out} gives the true figure"
        raise Mistake(f"the accuracy in {out} rests on the wrong test samples; {remedy}")


def read_result(out: Path) -> dict[str, Any]:
    try:
        return checkpoints.upgraded(json.loads((out / "result.json").read_bytes()))
    except (ValueError, LookupError, TypeError) as error:
        raise Mistake(f"{out}/result.json is damaged or not ours; move it away") from error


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
