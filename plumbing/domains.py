"""The domains of an adaptation run: their names, their classes, and their images' colours."""

import math
import os
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from plumbing.copies import THUMBNAIL, colours_of, keys_of
from plumbing.dataset import Dataset, Split, join, random_part, with_classes
from plumbing.errors import Mistake, some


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
    So a single picture, or a folder of one class, finds its domain too.
    """

    def colours(split: Split) -> torch.Tensor:
        return torch.from_numpy(colours_of(few_pixels(split).numpy()))

    asked, distance = colours(random_part(new, 100)), {}
    for name, domain in domains.items():
        splits = filter(None, [domain.train, domain.unlabelled, domain.test])
        known = torch.cat([colours(split) for split in splits])
        distance[name] = torch.cdist(asked, known, p=1).amin(dim=1).mean().item()
    return min(distance, key=distance.__getitem__)
