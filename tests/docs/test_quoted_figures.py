"""The docs' figures are those of the runs in docs/results.jsonl, and their links work."""

import json
import re
import statistics

import pytest
from helpers import ROOT, run

import train_ssl

STORED = ROOT / "docs/results.jsonl"
RUNS = [json.loads(line) for line in STORED.read_text("utf-8").splitlines()]
RESULTS = (ROOT / "docs/results.md").read_text("utf-8")
SECTIONS = [
    section
    for page in (RESULTS, (ROOT / "docs/dacl.md").read_text("utf-8"))
    for section in page.split("\n## ")
    if "python experiments/reproduce.py" in section
]
FIGURE = r"\d+\.\d\d ± \d+\.\d\d"


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.split("\n")[0])
def test_a_sections_figures_are_those_that_its_commands_report(section):
    commands = re.findall(r"^python experiments/reproduce.py (.*)$", section, re.M)
    reports = [
        run("experiments/reproduce", *c.split(), "--report", "--runs", STORED) for c in commands
    ]
    reported = re.findall(FIGURE, "".join(report.stdout for report in reports))
    quoted = re.findall(FIGURE, section)
    assert quoted and set(quoted) <= set(reported)


def by_seed(key, **flags):
    unedited = [result for result in RUNS if not result["run"].endswith("-view")]
    chosen = [result for result in unedited if flags.items() <= result["args"].items()]
    return {r["args"]["seed"]: r.get("pairs", {}).get(key, r.get(key)) for r in chosen}


CIFAR = {"dataset": "cifar100-jpeg", "optimizer": "sgd", "epochs": 2}
DEMO = {"image_size": 16, "epochs": 5, "loss": "spectral"}
SSL, SUP = {"script": "train_ssl"}, {"script": "train_sup"}


@pytest.mark.parametrize(
    ("claim", "key", "tau", "flags"),
    [
        ("without labels (Table 1)", "linear", 0.5, CIFAR | SSL),
        ("with labels (Table 1)", "linear", 0.5, CIFAR | SUP),
        ("without labels (Table 12)", "class_mean", 0.5, CIFAR | SSL),
        ("with labels (Table 12)", "class_mean", 0.5, CIFAR | SUP),
        *((f"μ = {mu} (Table 5)", "linear", 0.5, DEMO | SSL | {"mu": mu}) for mu in (1, 10)),
        *((f"μ = {mu} (Table 6)", "linear", 0.5, DEMO | SUP | {"mu": mu}) for mu in (1, 10)),
        ("(Table 4)", "linear", 0.5, DEMO | {"loss": "infonce"}),
        ("(Table 9)", "linear", 20, DEMO | SSL | {"mu": 10}),
        ("(Tables 3, 11)", "last5_mean", 0.1, {"epochs": 400, "clip": 0}),
        ("USPS (Table 2)", "mnist->usps", 0.1, {"epochs": 18}),
        ("MNIST-M (Table 2)", "mnist->mnist-m", 0.1, {"epochs": 18}),
        ("adaptation on average (Table 10)", "average", 0.1, {"epochs": 20}),
    ],
)
def test_our_gain_is_the_difference_between_stored_runs_of_one_seed(claim, key, tau, flags):
    plain, with_tau = by_seed(key, tau=0, **flags), by_seed(key, tau=tau, **flags)
    gains = [with_tau[seed] - plain[seed] for seed in with_tau.keys() & plain.keys()]
    (row,) = [line for line in RESULTS.splitlines() if f"{claim} |" in line]
    quoted = re.findall(r"-?\d+\.\d+", row.split("|")[3].replace("−", "-"))
    expected = [statistics.mean(gains), statistics.stdev(gains)]
    assert list(map(float, quoted)) == pytest.approx(expected, abs=0.006)


def test_the_table_of_minutes_is_that_of_the_stored_runs():
    page = (ROOT / "docs/performance.md").read_text("utf-8")
    rows = re.findall(r"^\| `(--recipe [^`]*)` \| (\d.*) \|$", page, re.M)
    assert rows
    for options, cells in rows:
        args = train_ssl.parse_args(["--dataset", "cifar10", *options.split()])
        flags = SSL | {"dataset": "cifar10-jpeg", "recipe": args.recipe, "width": args.width}
        untrained = by_seed("linear", epochs=0, **flags)[0]
        linear, knn, seconds = (
            by_seed(key, epochs=args.epochs, **flags)[0] for key in ("linear", "knn", "seconds")
        )
        assert cells.startswith(f"{linear:.2f} | {knn:.2f} | {untrained:.2f} | {seconds / 60:.1f}")


def test_the_readmes_figures_are_rounded_from_the_results_page():
    table = (ROOT / "README.md").read_text("utf-8").split("## The four tasks")[1].split("```")[0]
    quoted = re.findall(r"\b\d\d\.\d\b", table)
    means = {f"{float(figure.split()[0]):.1f}" for figure in re.findall(FIGURE, RESULTS)}
    assert quoted and set(quoted) <= means


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
