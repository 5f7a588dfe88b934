"""The grid of runs behind each table, at the paper's scale and at a laptop's.

A cell is a column's command with a row's flags. These flags must state all that the row's label
says, defaults too. paper.json has the means of Zhou et al. (2024), in the order of these columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

import data

TAUS = [0, 0.1, 0.2, 0.5, 1]
NAMES = ["1", "2", "3", "4", "5", "6", "8", "9", "10", "11", "12"]
ALWAYS_SMALL = ["2-fast", "10-fast", "heads"]  # these tables suit a CPU, whatever the --scale
NAMES += [*ALWAYS_SMALL, "dacl", "recipe", "flips"]  # these are not in the paper
LAPTOP_DIGITS = (
    "--domains mnist usps --limit 7000 --image-size 16 --arch small --batch-size 256 --epochs 10"
)
# Few images, seen often: in the demo's ten epochs, cross-entropy memorises no wrong labels.
LAPTOP_NOISY = "--limit 512 --image-size 16 --batch-size 64 --epochs 400"
# Adaptation needs a longer pre-training than the laptop's other settings give it.
FAST_DEMO = "--recipe fast --width 128 --epochs 20"
FAST_DIGITS = (
    "--domains mnist usps mnist-m --source mnist --limit 7000 --recipe fast --width 128 --epochs 18"
)

# This run has a sixth of the paper's steps, so it takes six times the paper's weight decay.
SMALL_CIFAR = (
    "--arch small --view-scale 0.5 --no-blur --epochs 16 --batch-size 256 --weight-decay 0.003"
)


@dataclass
class Table:
    title: str
    rows: dict[str, str]  # label: flags
    columns: dict[str, tuple[str, str]]  # label: (script and flags, key in result.json)
    average: bool = False


def by_tau(taus: list[float], flags: str = "") -> dict[str, str]:
    return {f"τ = {tau:g}": f"{flags} --tau {tau:.15g}" for tau in taus}


def by_pair(flags: str, pairs: list[tuple[str, ...]]) -> dict[str, tuple[str, str]]:
    return {
        " → ".join(pair).replace("domainnet-", ""): (f"train_uda {flags}", "->".join(pair))
        for pair in pairs
    }


def source_only(epochs: int) -> dict[str, str]:
    """Adaptation's baseline. It sees one domain, so it needs more epochs for as many steps."""
    return {"source only": f"--loss ce --source {{source}} --epochs {epochs}"}


def table(name: str, laptop: bool, taus: Sequence[float] = ()) -> Table:
    """A table's grid. Any of taus that it lacks gets a row of its own."""
    grid = definition(name, laptop)
    if plain := grid.rows.get("τ = 0"):
        grid.rows |= by_tau(sorted(taus), plain.removesuffix(" --tau 0"))
    if laptop or name in ALWAYS_SMALL:
        grid.rows = {"untrained": "--epochs 0", **grid.rows}
    return grid


def definition(name: str, laptop: bool) -> Table:
    datasets = ["demo"] if laptop else ["cifar10", "cifar100", "svhn"]

    def both_tasks(key: str) -> dict[str, tuple[str, str]]:
        return {
            f"{task} {dataset}": (f"train_{task} --dataset {dataset}", key)
            for task in ("ssl", "sup")
            for dataset in datasets
        }

    match name:
        case "1":
            return Table("linear accuracy", by_tau(TAUS), both_tasks("linear"))
        case "4":
            rows = by_tau([0, 0.05, 0.1, 0.2, 0.5, 0.9], "--loss infonce")
            return Table("InfoNCE with a margin", rows, both_tasks("linear"))
        case "9":
            return Table("large τ", by_tau([*TAUS, 5, 10, 20]), both_tasks("linear"))
        case "12":
            return Table("class-mean accuracy", by_tau(TAUS), both_tasks("class_mean"))
        case "5" | "6":
            task = "ssl" if name == "5" else "sup"
            keys = {"": "linear", " class mean": "class_mean"} if laptop else {"": "linear"}
            columns = {
                f"μ = {mu} {dataset}{label}": (f"train_{task} --dataset {dataset} --mu {mu}", key)
                for mu in (1, 5, 10, 20)
                for dataset in datasets
                for label, key in keys.items()
            }
            return Table(f"train_{task}.py by μ", by_tau(TAUS), columns)
        case "3" | "11":
            rows = {label: f"--loss {label.lower()}" for label in ("CE", "Focal", "GCE")}
            rows |= by_tau(TAUS if name == "3" else [*TAUS, 5, 10])
            start = f"train_noisy {LAPTOP_NOISY if laptop else ''}"
            keys = {"": "last5_mean"}
            if laptop:  # a baseline's accuracy is its own classifier's; kNN treats all rows alike
                keys |= {" kNN": "knn", " class mean": "class_mean"}
            columns = {
                f"{dataset} {noise}{label}": (f"{start} --dataset {dataset} --noise {noise}", key)
                for dataset in datasets[:2]
                for noise in (0.2, 0.4, 0.6, 0.8)
                for label, key in keys.items()
            }
            return Table("accuracy under label noise", rows, columns)
        case "8":
            keys = {"top-1": "linear"} | ({} if laptop else {"linear top-5": "linear_top5"})
            columns = {
                f"{dataset} {label}": (f"train_ssl --dataset {dataset}", key)
                for dataset in (datasets if laptop else ["imagenet100", "domainnet"])
                for label, key in keys.items()
            }
            return Table("self-supervised", by_tau(TAUS), columns)
        case "2" | "flips":
            if laptop:
                columns = by_pair(LAPTOP_DIGITS, list(permutations(["mnist", "usps"], 2)))
            else:
                s, m, u, mm = data.DOMAINS["digits"]
                pairs = [(s, m), (s, u), (s, mm), (m, u), (m, mm), (mm, s)]
                columns = by_pair("--dataset digits --head linear", list(pairs))
            flips = {"no flips": "--no-flip", "flips, as printed": "--flip"}
            rows = by_tau(TAUS) if name == "2" else flips
            rows = source_only(epochs=20) | rows if laptop else rows
            return Table("adaptation between digits", rows, columns, average=True)
        case "2-fast":
            columns = by_pair(FAST_DIGITS, [("mnist", "usps"), ("mnist", "mnist-m")])
            rows = source_only(epochs=55) | by_tau([0, 0.1])
            return Table("adaptation between digits, by the fast recipe", rows, columns, True)
        case "10-fast":
            columns = by_pair(FAST_DEMO, list(permutations(data.DOMAINS["demo"], 2)))
            rows = source_only(epochs=42) | by_tau([0, 0.1])
            return Table("adaptation on the demo, by the fast recipe", rows, columns, True)
        case "10":
            group = "demo" if laptop else "domainnet"
            flags = f"--dataset {group}" + (" --recipe paper" if laptop else " --head linear")
            columns = by_pair(flags, list(permutations(data.DOMAINS[group], 2)))
            rows = {"ERM": "--loss ce --source {source}"} | by_tau(TAUS)
            return Table("adaptation between all pairs of domains", rows, columns, average=True)
        case "heads":
            keys = {"linear": "linear", "class mean": "class_mean", "rank": "rank"}
            heads = {"no BatchNorm": "--no-output-bn", "BatchNorm": "--output-bn"}
            rows = {
                f"{head}, {tau}": flags
                for head, flag in heads.items()
                for tau, flags in by_tau([0, 0.5, 5], flag).items()
            }
            columns = {
                f"{dataset} {label}": (f"train_ssl --dataset {dataset} {flags}", key)
                for dataset, flags in {"cifar100": SMALL_CIFAR, "demo": ""}.items()
                for label, key in keys.items()
            }
            return Table("the head's last layer; rank counts directions", rows, columns)
        case "recipe":
            ours = "--warmup {warmup} --clip {clip}".format(**data.EVERY)
            rows = {"our defaults": ours, "no warm-up or clip": "--warmup 0 --clip 0"}
            columns = {d: (f"train_ssl --dataset {d}", "linear") for d in datasets}
            return Table("warm-up and clipping", rows, columns)
        case _:
            kinds = ["gaussian", "dacl", "dacl+", "simsiam", "simsiam+dacl"]
            losses = {
                "InfoNCE": "infonce --tau 0 --temperature 1",
                "spectral": "spectral --tau 0.5",
            }
            columns = {
                f"{dataset} {label}": (f"train_ssl --dataset {dataset} --loss {loss}", "linear")
                for dataset in datasets[:2]
                for label, loss in losses.items()
            }
            return Table("views", {k: f"--views {k}" for k in kinds}, columns)
