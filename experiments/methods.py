"""Read the user's runs, gather the seeds of each method, and name it by how it differs."""

import importlib
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import data
from experiments import results
from experiments.results import MEASURES, Result, can_average
from plumbing import display, edits, flags
from plumbing.errors import Mistake, one_line, warn

Methods = dict[str, list[Result]]  # a name, and the runs that differ only in their seed
FIRST = ("script", "dataset", "domains", "loss", "tau", "mu")  # the order of a name's parts
SYMBOLS = {"tau": "τ", "mu": "μ"}
OUR_LOSSES = ("spectral", "infonce", "ce", "focal", "gce")
FOR_ANY_LOSS = {"script", "dataset", "domains", "loss", "limit", "init", *data.RECIPES["demo"]}


def read_run(folder: Path) -> Result:
    """A run's result.json, with its log and what we derive from both."""
    run = results.read((folder / "result.json").read_bytes())
    args = Namespace(**run["args"])
    ignored = {"seed", *flags.idle(args), "dataset" if args.script == "train_uda" else ""}
    settings = {key: value for key, value in flags.settings(args).items() if key not in ignored}
    if "chosen" not in run:  # a run from before 0.4.0, so compare it with today's defaults
        defaults = flags.settings(importlib.import_module(args.script).parse_args([]))
        defaults |= data.recipe(args.dataset, choice=args.recipe) | {"output_bn": False}
        run["chosen"] = [key for key in settings if settings[key] != defaults.get(key)]
    settings["script"] = Path(edits.made_by(run)).stem  # a student's copy gets a row of its own
    scores = {name: run[key] for key, name in MEASURES.items() if key in run}
    if "average" in run:  # adaptation
        scores = {pair.replace("->", " → "): x for pair, x in display.accuracies(run).items()}
        scores["average of the targets"] = run["average"]
        if "matched" in run:
            scores["average, colours matched"] = run["matched"]["average"]
    log = folder / "log.jsonl"
    lines = log.read_bytes().splitlines() if log.exists() else []
    return run | {
        "folder": folder,
        "seed": args.seed,
        # The order of the rows: untrained first, then our loss, then the others.
        "place": (args.epochs > 0, args.loss != "spectral", args.loss, args.mu, args.tau),
        "settings": settings,
        "chosen": {"script", flags.data_key(args.script), *run["chosen"]} & settings.keys(),
        "untrained": args.epochs == 0 and not args.init,
        "scores": scores,
        "log": {entry["epoch"]: entry for entry in map(json.loads, lines)},
    }


def read_runs(folders: list[Path]) -> list[Result]:
    """The finished runs among these folders, in the order of a table's rows."""
    runs = []
    for folder in {folder.resolve(): folder for folder in folders}.values():
        if (folder / "result.json").exists():
            try:
                runs.append(read_run(folder))
            except (*results.DAMAGE, ImportError):
                raise Mistake(f"{folder} is not as a run writes it; leave it out") from None
        elif not folder.exists():
            raise Mistake(f"{folder} is not a folder; name a training run's --out")
        elif not display.is_our_picture(folder / "accuracy.png"):
            warn(f"{folder} is unfinished or no run, and is left out: it has no result.json")
    if not runs:
        raise Mistake("none of these folders holds a finished run")
    return sorted(runs, key=lambda run: (run["place"], run["seed"]))


def differences(runs: list[Result]) -> set[str]:
    """The settings that differ. A flag that some runs lack counts only if another run chose it."""
    found = set()
    for key in set().union(*(run["settings"] for run in runs)):
        chosen = any(key in run["chosen"] for run in runs)
        values = [run["settings"].get(key) for run in runs if chosen or key in run["settings"]]
        if any(value != values[0] for value in values):
            found.add(key)
    return found


def shown(value: Any) -> str:
    if isinstance(value, list):
        return " + ".join(map(shown, value))
    text = f"{value:.12g}" if isinstance(value, float) else one_line(value)
    return "/".join(Path(text).parts[-2:])  # the end of a path is enough


def describe(run: Result, keys: set[str]) -> str:
    """As in "loss = barlow, lambd = 0.02"."""
    ordered = [key for key in dict.fromkeys([*FIRST, *sorted(keys)]) if key in keys]
    values = {key: shown(run["settings"][key]) for key in ordered if key in run["settings"]}
    return ", ".join(f"{SYMBOLS.get(key, key)} = {value}" for key, value in values.items())


def group_seeds(runs: list[Result]) -> list[list[Result]]:
    """Groups of runs that differ only in their seed."""
    groups: list[list[Result]] = []
    for run in runs:
        for group in groups:
            is_new_seed = all(run["seed"] != other["seed"] for other in group)
            if is_new_seed and can_average([run, *group]) and not differences([run, *group]):
                group.append(run)
                break
        else:  # it fits no group
            groups.append([run])
    return groups


def chosen_settings(run: Result, runs: list[Result]) -> set[str]:
    """The settings that any of the runs chose, as far as they matter to this run's loss.

    We cannot know which flags a student's loss reads, or which new flags belong to it. So a flag
    such as --tau counts for that loss only if a run of that loss chose it.
    """
    loss = run["args"]["loss"]
    alike = OUR_LOSSES if loss in OUR_LOSSES else (loss,)
    chosen = {"output_bn"}  # its default depends on the network, and on the release
    for other in runs:
        is_alike = other["args"]["loss"] in alike
        chosen |= other["chosen"] if is_alike else other["chosen"] & FOR_ANY_LOSS
    return chosen


def name_methods(runs: list[Result]) -> tuple[Methods, str]:
    """Each method under its name, and a line that lists the flags that all methods share."""
    groups = group_seeds(runs)
    trained = [run for run in runs if not run["untrained"]] or runs
    varied = (differences(runs) - {"epochs"}) | differences(trained)
    names = []
    for run, *_ in groups:
        keys = chosen_settings(run, runs) & varied
        if run["untrained"]:  # the settings of training do not matter to it
            name = f"untrained, {describe(run, (keys & run['chosen']) - {'epochs'})}".strip(", ")
        else:
            name = describe(run, keys or {"loss"})
        if len({other["code"]["specl"] for other in runs}) > 1:
            name += f", specl {one_line(run['code']['specl'])}"
        names.append(name + (" (stale)" if run["stale"] else ""))
    methods = {
        name if names.count(name) == 1 else f"{name}, in {one_line(group[0]['folder'])}": group
        for name, group in zip(names, groups, strict=True)
    }
    return methods, describe(trained[0], trained[0]["chosen"] - varied)
