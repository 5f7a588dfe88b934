"""Wrong labels collapse the plain spectral loss, and tau prevents that: a table and a picture.

    python experiments/wrong_labels.py                 # offline, in a few minutes
    python experiments/wrong_labels.py --seed 0 1 2

It runs train_noisy.py on the demo, with only the labels connecting samples. Finished runs are
not repeated. Other flags, such as --epochs, go to that script. docs/theory.md has the formula.
"""

import contextlib
import io
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import train_noisy  # noqa: E402
from experiments.plotting import COLOURS, Figure, figure, save, tidy  # noqa: E402
from experiments.results import markdown, spread  # noqa: E402
from experiments.run_figures import embeddings, scatter  # noqa: E402
from plumbing import flags  # noqa: E402
from plumbing.errors import Mistake, launch  # noqa: E402
from specl import optimal_shares  # noqa: E402

SMALL = "--ssl-weight 0 --recipe fast --width 64 --image-size 12 --view-scale 1 --epochs 3"
NOISES = [0, 0.2, 0.4, 0.6]
PLAIN, WITH_TAU = "plain loss: μ = 1, τ = 0", "with τ: μ = 1, τ = 1"
LOSSES = {PLAIN: (1, 0), WITH_TAU: (1, 1), "a stronger push: μ = 10, τ = 0": (10, 0)}
FIXED = {"--dataset", "--loss", "--mu", "--tau", "--noise", "--noise-type", "--ssl-weight"}
UNTRAINED = "untrained"
Results = dict[tuple[str, float], list[dict[str, Any]]]  # (loss, noise): a result for each seed


def predicted_r2(noise: float, mu: float, tau: float, r: int = 10, d: int = 128) -> float:
    """For r classes of equal size, when that share of the labels moves to other classes."""
    shrunk = (1 - noise * r / (r - 1)) ** 2  # the classes' eigenvalue; both labels are noisy
    eigenvalues = torch.tensor([1] + [shrunk] * (r - 1))
    return optimal_shares(eigenvalues, d, tau=tau, mu=mu)[0].item()


def train(loss: str, noise: float, seed: int, extra: list[str], folder: Path) -> dict[str, Any]:
    own = "--mu {} --tau {}".format(*LOSSES[loss]) if loss in LOSSES else "--epochs 0"
    argv = [*SMALL.split(), *extra, *f"{own} --noise {noise} --seed {seed}".split()]
    out = str(folder / Path(train_noisy.parse_args(argv).out).name)
    print(f"seed {seed}, {noise:.0%} of the labels wrong, {loss}", flush=True)
    with contextlib.redirect_stdout(io.StringIO()):
        return train_noisy.main([*argv, "--out", out]) | {"out": out}


def table(results: Results) -> str:
    rows = [["Wrong labels", "Training", "r2 predicted", "r2", "Class mean", "kNN", "Linear"]]
    for (loss, noise), runs in results.items():
        cells = [f"{noise:.0%}", loss, "", ""]
        if loss in LOSSES:
            r2 = predicted_r2(noise, *LOSSES[loss]), statistics.mean(run["r2"] for run in runs)
            cells[2:] = [f"{value:.2f}" for value in r2]
        cells += [spread([run[key] for run in runs]) for key in ("class_mean", "knn", "linear")]
        rows.append(cells)
    return markdown(rows)


def draw(results: Results) -> Figure:
    fig = figure(11, 7.6)
    fig.suptitle("Wrong labels pull all embeddings into one direction, and τ frees them", size=15)
    (share, accuracy), clouds = fig.subplots(2, 2)
    colours = dict(zip([WITH_TAU, PLAIN, *list(LOSSES)[2:]], COLOURS, strict=False))
    percent, fine = [100 * noise for noise in NOISES], range(round(100 * NOISES[-1]) + 1)

    def means(loss: str, key: str) -> list[float]:
        return [statistics.mean(run[key] for run in results[loss, noise]) for noise in NOISES]

    for loss, (mu, tau) in LOSSES.items():
        share.plot(fine, [predicted_r2(x / 100, mu, tau) for x in fine], color=colours[loss])
        share.plot(percent, means(loss, "r2"), "o", color=colours[loss])
        accuracy.plot(percent, means(loss, "class_mean"), "-o", color=colours[loss], label=loss)
    accuracy.plot(percent, means(UNTRAINED, "class_mean"), ":", color="0.4", label=UNTRAINED)
    share.plot([], "-", color="0.3", label="at the loss's minimum, in theory")
    share.plot([], "o", color="0.3", label="measured in a trained network")
    wrong = "wrong training labels, %"
    tidy(share, "Share of an embedding that is the same for all images", wrong, "r2 = ‖mean z‖²")
    tidy(accuracy, "Accuracy of the nearest class mean", wrong, "test accuracy, %")
    share.set_ylim(-0.03, 1.03)
    accuracy.set_ylim(0, 100)
    share.legend(frameon=False, loc="upper left")
    accuracy.legend(frameon=False, loc="lower left")
    for ax, loss in zip(clouds, [PLAIN, WITH_TAU], strict=True):
        scatter(ax, *embeddings(Path(results[loss, NOISES[-1]][0]["out"])), legend=loss == WITH_TAU)
        ax.set_title(f"Embeddings with {NOISES[-1]:.0%} wrong labels\n{loss}", color=colours[loss])
        ax.set_xlabel("test images, in the two strongest directions")
    return fig


def main(argv: list[str] | None = None) -> Results:
    parser = flags.Parser(__doc__)
    parser.add("--seed", [0], "the seeds to average over", nargs="+", type=flags.between(int, 0))
    parser.add("--out", "runs/wrong-labels", "the folder for the runs and the picture", type=Path)
    args, extra = parser.parse_known_args(argv)
    if fixed := {flag.partition("=")[0] for flag in extra} & FIXED:
        raise Mistake(f"the demonstration sets {', '.join(sorted(fixed))}; use train_noisy.py")
    results = {
        (loss, noise): [train(loss, noise, seed, extra, args.out) for seed in args.seed]
        for noise in NOISES
        for loss in [UNTRAINED, *LOSSES]
    }
    print(f"\n{table(results)}")
    save({"wrong_labels": draw(results)}, args.out)
    return results


if __name__ == "__main__":
    launch(main)
