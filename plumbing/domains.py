"""The domains of an adaptation run: their names, classes and colours, and their result."""

import math
import os
import shlex
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from plumbing.copies import THUMBNAIL, colours_of, keys_of
from plumbing.dataset import Dataset, Split, join, random_rows, with_classes
from plumbing.errors import Mistake, some

ByPair = dict[tuple[str, str], dict[str, Any]]  # the figures of each (source, target)


def domain_names(paths: list[str]) -> list[str]:
    """A short name for each domain: its file's or folder's name, without a suffix.

    Where two such names are equal, the parts of the paths that differ are used. So amazon/images
    and dslr/images become amazon and dslr.
    """
    names = []
    for path in map(Path, paths):
        places = set()  # counted from the end: where this path first differs from each namesake
        for other in map(Path, paths):
            if other != path and other.stem == path.stem:
                places.add(len(os.path.commonprefix([path.parts[::-1], other.parts[::-1]])))
        names.append("-".join(path.parts[-1 - i] for i in sorted(places)[::-1]) or path.stem)
    return names


def check_folders(names: list[str], count: int) -> None:
    """Refuse a folder of domains that is given whole, or with its stray files, as by bench/*.

    names leaves out the built-in data sets, and count includes them.
    """
    paths = [Path(os.path.expanduser(name)) for name in names]
    folders = [path for path in paths if path.is_dir()]
    strays = [path for path in paths if path.is_file() and path.suffix.lower() != ".npz"]
    if folders and (strays or count == 1):
        cause = f"{strays[0]} is no domain" if strays else "adaptation needs two or more domains"
        parent = shlex.quote(str(strays[0].parent if strays else folders[0]))
        raise Mistake(f"{cause}. If each folder in {parent} is one, give --domains {parent}/*/")


def source_name(paths: list[str], source: str | None) -> str | None:
    """The short name of --source, which may be given as a path. This checks --domains too."""
    names = domain_names(paths)
    if len(set(names)) < max(len(names), 2):
        raise Mistake(f"adaptation needs two or more --domains of different names, not {names}")
    if source and source not in names:
        path = Path(os.path.expanduser(source))
        source = dict(zip(paths, names, strict=True)).get(str(path.resolve()), path.stem)
    if source and source not in names:
        raise Mistake(f"--source must be one of {', '.join(names)}")
    return source


def match_classes(domains: dict[str, Dataset], source: str | None) -> dict[str, Dataset]:
    """The domains, with each class under one number. A target may lack classes of the source."""
    if len({tuple(dataset.shape) for dataset in domains.values()}) > 1:
        raise Mistake("--domains must be all images or all tables")
    labelled = {name: dataset for name, dataset in domains.items() if dataset.classes}
    if not labelled:
        return domains

    # Of the domains with training labels, the one with the most classes numbers them for all.
    sources = [name for name in labelled if labelled[name].train.y is not None]
    fullest = max(sources or labelled, key=lambda name: len(labelled[name].classes))
    classes = labelled[fullest].classes
    teacher = source if source in sources else fullest
    for name, dataset in labelled.items():
        if unknown := sorted(set(dataset.classes) - set(labelled[teacher].classes)):
            raise Mistake(
                f"{name} has classes that {teacher} lacks: {some(unknown, 5)}."
                " A source must have every class of the other --domains, under the same names"
            )
    return domains | {name: with_classes(dataset, classes) for name, dataset in labelled.items()}


def sources_and_targets(domains: dict[str, Dataset], source: str | None) -> dict[str, list[str]]:
    """Each source, with all other domains as its targets. A source needs labels of every class."""
    plan = {
        name: [other for other in domains if other != name]
        for name, dataset in domains.items()
        if dataset.train.y is not None and not dataset.lacks_classes and source in (None, name)
    }
    if not plan:
        lacking = source or " or ".join(domains)
        raise Mistake(f"--domains needs a source with training labels; there are none in {lacking}")
    return plan


def part_of_target(target: Dataset, most: int) -> Split:
    """At most this many of a target's distinct images. No label affects which ones.

    We take the smallest hashes, since the images' order can depend on their labels. So does a
    test split that we held out, and we put those images back first.
    """
    splits = [target.train, target.unlabelled, target.test if target.held_out else None]
    images = join([split for split in splits if split])
    return replace(images[np.unique(keys_of(images), return_index=True)[1][:most]], y=None)


def few_pixels(images: Split) -> torch.Tensor:
    """An even grid of each image's pixels, which is enough to judge its colours."""
    step = math.ceil(images.x.shape[-1] / THUMBNAIL)
    return images.x[..., ::step, ::step]


def closest(new: Split, domains: dict[str, Dataset]) -> str:
    """The domain whose colours are closest to those of the new images.

    We compare each new image with the domain's most similar image, and not with its average.
    So a single picture, or a folder of one class, finds its domain too. A large domain more often
    has a similar image, so we draw equally many images of each.
    """

    def colours(split: Split) -> torch.Tensor:
        return torch.from_numpy(colours_of(few_pixels(split).numpy()))

    splits = {
        name: [split for split in (domain.train, domain.unlabelled, domain.test) if split]
        for name, domain in domains.items()
    }
    fewest = min(sum(map(len, parts)) for parts in splits.values())
    asked, distance = new[random_rows(len(new), 100).numpy()], {}
    for name, parts in splits.items():
        known = torch.cat([colours(part) for part in parts])
        nearest = torch.cdist(colours(asked), known[random_rows(len(known), fewest)], p=1).amin(1)
        # A domain's own image belongs to it, even if that image was not drawn.
        is_own = np.isin(keys_of(asked), np.concatenate([keys_of(part) for part in parts]))
        distance[name] = np.where(is_own, 0, nearest).mean()
    return min(distance, key=distance.__getitem__)


def transfer_result(domains: dict[str, Dataset], plain: ByPair, matched: ByPair) -> dict[str, Any]:
    """An adaptation run's figures, as result.json holds them.

    plain has every pair. matched has only the pairs whose target got a colour map.
    """

    def by_name(figures: ByPair, key: str) -> dict[str, Any]:
        return {f"{a}->{b}": found[key] for (a, b), found in figures.items() if key in found}

    def on_targets(figures: ByPair) -> dict[str, Any]:
        pairs = by_name(figures, "accuracy")
        average = {"average": round(statistics.mean(pairs.values()), 2)} if pairs else {}
        return {"pairs": pairs, "mismatch": by_name(figures, "mismatch"), **average}

    targets = {(a, b): found for (a, b), found in plain.items() if a != b}
    own = {a: found for (a, b), found in plain.items() if a == b}
    not_scored = {pair: causes for pair, causes in by_name(plain, "not_scored").items() if causes}
    result = {
        "domains": list(domains),
        **on_targets(targets),
        "sources": {name: found["accuracy"] for name, found in own.items() if "accuracy" in found},
        "left_out": {pair: sum(causes.values()) for pair, causes in not_scored.items()},
    }
    optional = {
        "not_scored": not_scored,
        "no_accuracy": by_name(plain, "no_accuracy"),
        "tests": {b: found["test"] for (_, b), found in targets.items() if "test" in found},
    }
    if targets and all(domain.ranges is None for domain in domains.values()):  # they are images
        unchanged = [f"{a}->{b}" for a, b in targets if (a, b) not in matched]
        optional["matched"] = on_targets(targets | matched) | {"unchanged": unchanged}
    return result | {key: value for key, value in optional.items() if value}
