"""The paper's evaluation: freeze the network, fit a classifier on its features, and test that.

The training scripts call accuracies (B.3, B.6) or transfer (B.4) when they end. The classifiers
are in classifiers.py. scoring.scored leaves out repeats, and copies of the training samples.
"""

from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import classifiers
import data
from augment import colour_map
from classifiers import Classifier, accuracy, class_means, knn, neighbours
from model import Encoder
from plumbing import devices, display, scoring
from plumbing.dataset import Dataset, Split, floats, random_part, random_rows
from plumbing.display import live
from plumbing.domains import few_pixels, part_of_target, sources_and_targets, transfer_result
from plumbing.errors import Mistake, is_main
from plumbing.scoring import Seen

KNN_QUERIES = 60_000  # kNN is slow on large data, so it gets at most this many test samples
BothSplits = tuple[Tensor, Tensor]  # the training samples' features, and the test samples'
ColourMap = Callable[[Tensor], Tensor]  # changes the colours of a batch of images

# ---- The frozen network, and the classifier that is fitted on it


@torch.no_grad()
def embed(model: Encoder, split: Split, match: ColourMap | None = None) -> Tensor:
    """The backbone's features of these samples, computed in eval mode and in float32."""
    device = next(model.parameters()).device
    size = devices.evaluation_batch(device, split.x.shape[1:])
    features = torch.empty(0)
    with model.evaluating():
        for start in range(0, max(len(split), 1), size):
            live(f"computing features: {start:,} of {len(split):,}")
            x = floats(split.x[start : start + size].to(device))
            f = model.backbone(match(x) if match else x)
            if start == 0:
                features = f.new_empty(len(split), f.shape[1])
            features[start : start + size] = f
    live("")
    if not features.sum(dim=1).isfinite().all():
        raise Mistake("some features are not finite: is the data in the training data's units?")
    return features


@torch.no_grad()
def project(model: Encoder, features: Tensor) -> Tensor:
    """The head's output for these features: embeddings, or a baseline's class scores."""
    with model.evaluating():
        return torch.cat([model.head(f) for f in features.split(4096)])


def choose_classifier(model: Encoder, args: Namespace, is_own_data: bool = True) -> str:
    """The kind of classifier that gives a run's accuracy, and also its predictions."""
    if model.classifies and is_own_data:
        return "own head"
    if args.script != "train_uda" or args.head is None:
        return "linear probe"
    if args.head == "ridge":  # or else it is linear: B.4's SGD classifier, and not B.3's probe
        return "ridge"
    return "SGD for DomainNet" if args.domains[0] in data.LARGE else "SGD"


def fit_classifier(kind: str, model: Encoder, dataset: Dataset, f: Tensor) -> Classifier:
    """Fit a classifier of this kind on f, the features of the data set's training samples."""
    y, r = dataset.train.labels.to(f.device), len(dataset.classes)
    if kind == "own head":  # a baseline has trained its classifier already
        return partial(project, model)
    if kind == "linear probe":  # B.3
        return classifiers.fit_linear(f, y, r, live)
    if kind == "ridge":  # Eq. 3.4
        return classifiers.fit_ridge(f, y, r)
    if kind == "SGD for DomainNet":  # B.4
        return classifiers.fit_scheduled(f, y, r, epochs=100, batch_size=2048, lr=0.1)
    # B.4's settings for the digits. The batch size is our choice.
    return classifiers.fit_scheduled(f, y, r, epochs=10, batch_size=512, lr=0.005)


# ---- The linear probe (B.3) and the class means (B.6)


def accuracies(model: Encoder, dataset: Dataset, seen: Seen, args: Namespace) -> dict[str, Any]:
    """Test accuracies in percent. seen records the samples whose labels the network has seen."""
    if not dataset.testable:
        return {}
    features = embed(model, dataset.train), embed(model, dataset.test)
    return score(model, dataset, features, seen, kind=choose_classifier(model, args))


def score(
    model: Encoder, dataset: Dataset, features: BothSplits, seen: Seen, kind: str
) -> dict[str, Any]:
    """What accuracies returns, given the features and the kind of classifier."""
    rows, problem, not_scored = scoring.scored(dataset.test, dataset, seen)
    if problem:
        left_out = len(dataset.test) + dataset.test.dropped.total()
        return {"test_size": 0, "left_out": left_out, "no_accuracy": problem}

    f, f_test = features[0], features[1][torch.from_numpy(rows)]
    y, y_test = dataset.train.labels.to(f.device), dataset.test.labels[rows]
    r = len(dataset.classes)
    logits = fit_classifier(kind, model, dataset, f)(f_test)  # B.3

    means = class_means(project(model, f), y, r)  # B.6: the largest inner product with a mean wins
    closeness = (project(model, f_test) @ means.T).masked_fill(
        y.bincount(minlength=r) == 0, -torch.inf
    )

    scores: dict[str, Any] = {
        "linear": accuracy(logits, y_test),
        "knn": knn_accuracy(dataset, f, f_test, y_test),  # not in the paper
        "class_mean": accuracy(closeness, y_test),  # Table 12
        **describe_test(y_test),
        "left_out": not_scored.total(),
        "not_scored": dict(not_scored),
    }
    if r >= 100:
        scores["linear_top5"] = accuracy(logits, y_test, top=5)  # Table 8
    if r <= 100:  # the cosines between class means, to compare with Theorem 3.3
        cosines = F.normalize(means, dim=1) @ F.normalize(means, dim=1).T
        scores["class_cosines"] = cosines.cpu().double().round(decimals=3).tolist()
    return scores


# ---- Adaptation (B.4)


def transfer(
    model: Encoder, domains: dict[str, Dataset], seen: Seen, args: Namespace
) -> dict[str, Any]:
    """Fit a classifier on each source's features, and test it on each target's."""
    kind = choose_classifier(model, args)
    embedded = cache(lambda name: embed_target(model, domains[name]))  # once, for all sources
    plain, matched = {}, {}  # the figures of each pair; (a, a) is source a's own test split
    for name, targets in sources_and_targets(domains, args.source).items():
        source = domains[name]
        if problem := scoring.too_many_classes(source):
            plain[name, name] = {"no_accuracy": problem}
            continue
        classify = fit_classifier(kind, model, source, embed(model, source.train))
        if source.testable:
            scores = classify(embed(model, source.test))
            plain[name, name] = score_test(scores, source.test, source, seen)
        for target in targets:
            plain[name, target] = score_pair(classify, source, embedded(target), seen)
            if match := match_colours(model, classify, source, domains[target]):  # not in the paper
                recoloured = embed_target(model, domains[target], match)
                matched[name, target] = score_pair(classify, source, recoloured, seen)
    return transfer_result(domains, plain, matched)


class Target(NamedTuple):
    test: Split  # empty if scoring.as_target finds nothing to score
    f_test: Tensor
    f_train: Tensor  # the features of up to 10,000 training samples, for the mismatch


def embed_target(model: Encoder, domain: Dataset, match: ColourMap | None = None) -> Target:
    test, train = scoring.as_target(domain), random_part(data.all_samples(domain), 10_000)
    return Target(test, embed(model, test, match), embed(model, train, match))


def score_pair(classify: Classifier, source: Dataset, target: Target, seen: Seen) -> dict[str, Any]:
    """How the source's classifier does on a target. The mismatch needs no labels of the target."""
    figures = {"mismatch": mismatch(classify(target.f_train), source.train.labels)}
    if not target.test:
        return figures
    return figures | score_test(classify(target.f_test), target.test, source, seen)


def score_test(scores: Tensor, test: Split, source: Dataset, seen: Seen) -> dict[str, Any]:
    """The accuracy of these class scores, on those test samples that may count."""
    rows, problem, not_scored = scoring.scored(test, source, seen)
    if problem:
        return {"no_accuracy": problem}
    y = test.labels[rows]
    return {
        "accuracy": accuracy(scores.cpu()[rows], y),
        "test": describe_test(y),
        "not_scored": dict(not_scored),
    }


# ---- Not in the paper: matching a target's colours to the source's

MARGIN = 0.02  # a colour map must lower common_share by more than this


def match_colours(
    model: Encoder, classify: Classifier, source: Dataset, target: Dataset
) -> ColourMap | None:
    """The map from the target's colours to the source's, if it lowers common_share. Else None.

    A target with more frogs than the source is greener, and should stay so. So we predict the
    target's classes, and match it to source images that are drawn in the predicted shares. Better
    colours give better predictions, so we do that three times. No label of the target is read.
    """
    if len(source.shape) == 1:  # a table has no colours
        return None
    images, y, r = part_of_target(target, 500), source.train.labels, len(source.classes)
    generator = torch.Generator().manual_seed(0)
    scores = unmatched = classify(embed(model, images))
    for _ in range(3):
        predicted = scores.argmax(dim=1).cpu()
        counts = predicted.bincount(minlength=r) + 1e-3  # so that the weights are never all 0
        weights = counts[y] / y.bincount()[y]  # of each source image
        drawn = torch.multinomial(weights, 1000, replacement=True, generator=generator)
        match = colour_map(floats(few_pixels(images)), floats(few_pixels(source.train)[drawn]))
        scores = classify(embed(model, images, match))
    return match if common_share(scores) < common_share(unmatched) - MARGIN else None


def common_share(scores: Tensor) -> float:
    """How much of their class scores all images have in common, from 0 to 1.

    This is the squared length of the mean row, divided by the rows' mean squared length. A wrong
    colour pushes the scores of all images the same way, which raises this share.
    """
    rows = scores - scores.mean(dim=1, keepdim=True)  # only the differences between classes count
    return (rows.mean(dim=0).square().sum() / rows.square().sum(dim=1).mean()).item()


# ---- Not in the paper: further figures, and a picture


def mismatch(scores: Tensor, y_source: Tensor) -> float:
    """How differently the classes are spread in a target's predictions and the source's labels.

    It runs from 0 to 1. If each class is as common in the target as in the source, at least this
    share of the predictions is wrong.
    """
    r = scores.shape[1]
    predicted = scores.argmax(dim=1).cpu().bincount(minlength=r) / len(scores)
    expected = y_source.bincount(minlength=r) / len(y_source)
    return round((predicted - expected).abs().sum().item() / 2, 3)


def describe_test(y_test: Tensor) -> dict[str, Any]:
    """What an accuracy is based on: the number of test samples, and the largest class's share."""
    largest = 100 * y_test.bincount().max().item() / len(y_test)
    return {"test_size": len(y_test), "largest_class": round(largest, 2)}


def knn_accuracy(dataset: Dataset, f: Tensor, f_test: Tensor, y_test: Tensor) -> float:
    asked = random_rows(len(f_test), KNN_QUERIES)
    y, r = dataset.train.labels.to(f.device), len(dataset.classes)
    votes = knn(f, y, f_test[asked.to(f.device)], r, live)
    live("")
    return accuracy(votes, y_test[asked])


def watch(model: Encoder, dataset: Dataset, seen: Seen, epoch: int, every: int) -> dict[str, float]:
    """--eval-every: the kNN test accuracy, if it is due after this epoch."""
    if not (every and (epoch + 1) % every == 0 and is_main() and dataset.testable):
        return {}
    test = dataset.test[scoring.scored(dataset.test, dataset, seen).rows]
    if len(test) == 0:
        return {}
    f, f_test = embed(model, dataset.train), embed(model, test)
    return {"knn": knn_accuracy(dataset, f, f_test, test.labels)}


def draw_neighbours(model: Encoder, train: Split, path: Path) -> None:
    """Draw twelve training samples, each followed by the five with the most similar features."""
    part = random_part(train, 10_000)
    f = embed(model, part)
    _, nearest = neighbours(f, f[:12], 6)  # the nearest of all is the sample itself
    display.draw_rows(path, [part.x[:12], *part.x[nearest.T[1:]]])
