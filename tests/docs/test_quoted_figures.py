"""The docs' figures are those of the runs in docs/results.jsonl, and their links work."""

import json
import re
import statistics

import pytest
from helpers import ROOT, log, run

import train_ssl

STORED = ROOT / "docs/results.jsonl"
RUNS = [json.loads(line) for line in STORED.read_text("utf-8").splitlines()]
PAPER = json.loads((ROOT / "experiments/paper.json").read_bytes())
RESULTS = (ROOT / "docs/results.md").read_text("utf-8")
README = (ROOT / "README.md").read_text("utf-8")
SECTIONS = [part for part in RESULTS.split("\n## ") if "python experiments/reproduce.py" in part]
FIGURE = r"\d+\.\d\d ± \d+\.\d\d"


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.split("\n")[0])
def test_a_sections_figures_are_those_that_its_commands_report(section):
    commands = re.findall(r"^python experiments/reproduce.py (.*)$", section, re.M)
    reports = [
        run("experiments/reproduce", *c.split(), "--report", "--runs", STORED) for c in commands
    ]
    reported = re.findall(FIGURE, "".join(report.stdout for report in reports))
    quoted = re.findall(rf"(?<![+−\d]){FIGURE}", section)  # a gain has a sign, and its own test
    assert quoted and set(quoted) <= set(reported)


def by_seed(key, matched=False, edited=False, **flags):
    """One figure of each run with these flags. Edited runs are those of exercise 8."""
    runs = [result for result in RUNS if result["run"].endswith("-view") == edited]
    chosen = [result for result in runs if flags.items() <= result["args"].items()]
    if matched:
        chosen = [result | result["matched"] for result in chosen if "matched" in result]
    found = [(r["args"]["seed"], r.get("pairs", {}).get(key, r.get(key))) for r in chosen]
    return {seed: figure for seed, figure in found if figure is not None}


def mean(key, digits=2, **flags):
    return f"{statistics.mean(by_seed(key, **flags).values()):.{digits}f}"


def spread(key, digits=2, **flags):
    figures = by_seed(key, **flags)
    assert figures.keys() == {0, 1, 2}, f"three stored runs must have {key}"
    return f"{mean(key, digits, **flags)} ± {statistics.stdev(figures.values()):.{digits}f}"


def cells_after(start, page=RESULTS):
    """The other cells of the one row that starts with these cells."""
    (row,) = [line for line in page.splitlines() if line.startswith(f"| {start} |")]
    return [cell.strip() for cell in row.removeprefix(f"| {start} |").split("|")[:-1]]


OUTPUT_BN = {"output_bn": True, "clip": 0}
DEFAULTS = {"output_bn": False, "clip": 1}
DEMO = {"dataset": "demo", "image_size": 32, "epochs": 10, "warmup": 0.1} | DEFAULTS
SHORT = {"image_size": 16, "epochs": 5, "loss": "spectral", "mu": 10} | DEFAULTS
NOISY = {"script": "train_noisy", "epochs": 400, "loss": "spectral"}
SSL, SUP = {"script": "train_ssl"}, {"script": "train_sup"}
GAINS = [  # the row, the paper's column in paper.json, our measure, tau, and our runs' flags
    ("1 | Demo, no labels", 0, "linear", 0.5, DEMO | SSL),
    ("1 | Demo, labels", 3, "linear", 0.5, DEMO | SUP),
    ("5 | Short demo, no labels, μ = 1", 0, "linear", 0.5, SHORT | SSL | {"mu": 1}),
    ("6 | Short demo, labels, μ = 1", 0, "linear", 0.5, SHORT | SUP | {"mu": 1}),
    ("6 | The same, by class means", None, "class_mean", 0.5, SHORT | SUP | {"mu": 1}),
    ("4 | Short demo, no labels, InfoNCE", 0, "linear", 0.5, SHORT | {"loss": "infonce"}),
    ("9 | Short demo, no labels, τ = 20", 0, "linear", 20, SHORT | SSL),
    ("3 | 60% wrong labels", 2, "last5_mean", 0.5, NOISY | DEFAULTS),
    ("2 | MNIST → USPS, τ = 0.1", 3, "mnist->usps", 0.1, DEFAULTS | {"epochs": 18}),
    ("2 | MNIST → MNIST-M, τ = 0.1", 4, "mnist->mnist-m", 0.1, DEFAULTS | {"epochs": 18}),
    ("10 | Demo's two domains, τ = 0.1", -1, "average", 0.1, DEFAULTS | {"epochs": 20}),
]


def gain(key, tau, flags):
    """The mean and the deviation of what tau gains at each seed."""
    plain, with_tau = by_seed(key, tau=0, **flags), by_seed(key, tau=tau, **flags)
    gains = [with_tau[seed] - plain[seed] for seed in (0, 1, 2)]
    return pytest.approx([statistics.mean(gains), statistics.stdev(gains)], abs=0.006)


def numbers(cell):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", cell.replace("−", "-"))]


@pytest.mark.parametrize(("row", "column", "key", "tau", "flags"), GAINS, ids=[g[0] for g in GAINS])
def test_a_gain_is_the_difference_between_stored_runs_of_one_seed(row, column, key, tau, flags):
    papers_gain, our_gain, accuracies, r2 = cells_after(row)
    assert numbers(our_gain) == gain(key, tau, flags)
    assert r2 == mean("r2", digits=3, tau=0, **flags)
    if not accuracies.startswith("[below]"):
        assert accuracies == f"{mean(key, tau=0, **flags)} → {mean(key, tau=tau, **flags)}"

    table = PAPER[row.split()[0]]
    printed = [] if column is None else [table[f"τ = {tau}"][column] - table["τ = 0"][column]]
    assert numbers(papers_gain) == pytest.approx(printed)


@pytest.mark.parametrize(("column", "name"), [(0, "CIFAR-10"), (1, "CIFAR-100")])
def test_our_full_runs_are_quoted_from_their_results_and_from_the_paper(column, name):
    linear = []
    for tau in 0, 0.5:
        run_name = f"ssl-{name.lower().replace('-', '')}-output_bn=False"
        folder = ROOT / "docs/runs" / (run_name if tau else f"{run_name}-tau=0.0")
        ours = json.loads((folder / "result.json").read_bytes())
        assert [entry["epoch"] for entry in log(folder)] == list(range(1, 201))
        papers = {table: PAPER[table][f"τ = {tau}"][column] for table in ("1", "12")}
        row = ours["linear"], papers["1"], ours["class_mean"], papers["12"], ours["knn"]
        cells = [f"{figure:.2f}" for figure in row]
        assert cells_after(f"{name}, τ = {tau}") == [*cells, f"{ours['rank']:.0f}"]
        if tau == 0:
            assert f"is only {ours['r2']:.3f}," in RESULTS
        linear.append(cells[:2])
    for whose, cells in zip(["ours", "the paper's"], zip(*linear, strict=True), strict=True):
        assert cells_after(f"{name}, {whose}", README) == list(cells)


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ("Untrained", {"epochs": 0}),
        *((f"No BatchNorm, τ = {tau}", {"output_bn": False, "tau": tau}) for tau in (0, 0.5, 5)),
        *((f"BatchNorm, τ = {tau}", {"output_bn": True, "tau": tau}) for tau in (0, 0.5, 5)),
    ],
)
def test_a_row_of_the_heads_is_that_of_the_stored_runs(row, flags):
    cifar, demo = {"dataset": "cifar100", "epochs": 16} | flags, DEMO | SSL | flags
    figure = mean if flags.get("tau") == 5 else spread
    columns = ("linear", cifar), ("class_mean", cifar), ("linear", demo)
    assert cells_after(row) == [figure(key, **of_runs) for key, of_runs in columns]


def test_the_time_of_a_step_on_a_gpu_is_that_of_the_stored_log():
    epochs = log(ROOT / "docs/runs/ssl-cifar10-output_bn=False")
    milliseconds = 1000 * 2 * 512 / statistics.median(entry["views_per_s"] for entry in epochs)
    assert f"{milliseconds:.1f} ms" in (ROOT / "docs/performance.md").read_text("utf-8")


def test_every_row_of_gains_is_checked():
    assert re.findall(r"^\| (\d+ \| .*?) \|", RESULTS, re.M) == [gain[0] for gain in GAINS]


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ("untrained", {"epochs": 0}),
        *((loss, {"loss": loss.lower()}) for loss in ("CE", "Focal", "GCE")),
        *((f"τ = {tau}", DEFAULTS | {"tau": tau}) for tau in (0, 0.5)),
    ],
)
def test_a_row_of_noisy_labels_is_that_of_the_stored_runs(row, flags):
    section = RESULTS.split("## Noisy labels")[1].split("## ")[0]
    expected = [spread(key, **NOISY | flags) for key in ("last5_mean", "knn")]
    assert cells_after(row, section) == expected


def test_the_papers_lead_over_gce_is_that_of_its_table_3():
    lead = PAPER["3"]["τ = 0"][2] - PAPER["3"]["GCE"][2]  # CIFAR-10, 60% wrong labels
    assert f"GCE by {lead:.2f} points" in RESULTS


@pytest.mark.parametrize(
    ("row", "pair", "baseline_epochs", "epochs"),
    [
        ("demo, grey → recoloured", "demo-original->demo-synthetic", 42, 20),
        ("demo, recoloured → grey", "demo-synthetic->demo-original", 42, 20),
        ("MNIST → USPS", "mnist->usps", 55, 18),
        ("MNIST → MNIST-M (rebuilt)", "mnist->mnist-m", 55, 18),
    ],
)
def test_a_row_of_adaptation_is_that_of_the_stored_runs(row, pair, baseline_epochs, epochs):
    untrained, baseline = {"epochs": 0}, {"epochs": baseline_epochs, "loss": "ce"}
    methods = untrained, baseline, {"epochs": epochs, "tau": 0}, {"epochs": epochs, "tau": 0.1}
    assert cells_after(row) == [spread(pair, recipe="fast", **flags) for flags in methods]
    next_row = RESULTS.split(f"\n| {row} |")[1].splitlines()[1]
    matched = [spread(pair, matched=True, recipe="fast", **flags) for flags in methods]
    assert cells_after("matched", next_row) == matched


def test_erratum_10s_figures_are_those_of_the_stored_runs():
    page = (ROOT / "docs/errata.md").read_text("utf-8")
    common = SSL | {"image_size": 12, "epochs": 5, "width": 64}
    bare = common | {"warmup": 0, "clip": 0, "output_bn": False}
    for row, flags in [
        ("`--warmup 0 --clip 0`", bare),
        ("`--warmup 0 --clip 0 --output-bn`", bare | OUTPUT_BN),
        ("`--clip 0`: the warm-up alone", bare | {"warmup": 0.1}),
        ("`--warmup 0`: the clip alone", bare | {"clip": 1}),
        ("none: our default warm-up and clip", bare | {"warmup": 0.1, "clip": 1}),
    ]:
        for tau, cell in zip([0, 0.1, 1], cells_after(row, page), strict=True):
            stored = by_seed("rank", tau=tau, **flags)
            assert cell == (spread("rank", digits=1, tau=tau, **flags) if stored else "not run")
    without_bn, with_bn = (mean("r2", digits=3, tau=0, **f) for f in (bare, bare | OUTPUT_BN))
    assert re.search(f"`r2` from {without_bn} .* to {with_bn} ", page)


def test_exercise_8s_figures_are_those_of_the_stored_runs():
    page = (ROOT / "docs/exercises.md").read_text("utf-8")
    pair = "demo-original->demo-synthetic"
    stored = [spread(pair, digits=1, edited=True, loss=loss) for loss in ("ce", "spectral")]
    assert re.findall(r"\d+\.\d ± \d+\.\d", page) == stored


def test_the_figures_of_fine_tuning_are_those_of_the_stored_runs():
    page, keys = (ROOT / "docs/your-data.md").read_text("utf-8"), ("linear", "knn")
    for size in 32, 64, 128:
        untouched = {"dataset": "cifar10-600", "epochs": 0, "image_size": size}
        assert cells_after(f"{size} | none", page) == [mean(key, 1, **untouched) for key in keys]
    expected = [spread(key, 1, dataset="cifar10-600", epochs=2) for key in keys]
    assert cells_after("128 | `train_sup.py`", page) == expected


def test_the_figures_of_few_labels_and_of_the_readmes_command_are_those_of_the_stored_runs():
    page = (ROOT / "docs/your-data.md").read_text("utf-8").split("few labels")[1].split("## ")[0]
    runs = SSL | {"epochs": 3}, SUP, SSL | {"epochs": 0}
    stored = [mean("linear", 1, dataset="cifar10-few", **flags) for flags in runs]
    assert re.findall(r"(\d+\.\d)%", page) == stored
    figure = mean("linear", dataset="cifar10.npz")
    assert f"reaches {figure}%" in (ROOT / "docs/performance.md").read_text("utf-8")


def test_the_figures_of_a_second_camera_are_those_of_the_stored_runs():
    page = (ROOT / "docs/your-data.md").read_text("utf-8").split("A new domain")[1].split("## ")[0]
    stored = [result["matched"] for result in RUNS if "office" in result["run"]]
    assert re.findall(r"(\d+)%", page) == [f"{figures['average']:.0f}" for figures in stored]
    assert all(figures["unchanged"] for figures in stored)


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


def before_and_after_matching(pair, **flags):
    return [mean(pair, 1, matched=matched, recipe="fast", **flags) for matched in (False, True)]


def test_each_row_of_the_readmes_tasks_is_that_of_the_stored_runs():
    untrained = mean("linear", 1, **DEMO | SSL | {"epochs": 0})
    expected = {
        "Without labels": [mean("linear", 1, tau=0.5, **DEMO | SSL), untrained],
        "With labels": [mean("linear", 1, tau=0.5, **DEMO | SUP), untrained],
        "With 60% of the labels wrong": [
            mean("knn", 1, tau=0.5, **NOISY),
            mean("knn", 1, **NOISY | {"loss": "focal"}),
        ],
    }
    for row, pair in [
        ("Labels on grey images, test on recoloured ones", "demo-original->demo-synthetic"),
        ("Labels on recoloured images, test on grey ones", "demo-synthetic->demo-original"),
    ]:
        expected[row] = before_and_after_matching(pair, epochs=20, tau=0.1)
        expected[row] += before_and_after_matching(pair, epochs=42, loss="ce")

    lines = README.split("| Task |")[1].split("\n\n")[0].splitlines()[2:]
    quoted = {line.split("|")[1].strip(): re.findall(r"\d+\.\d", line) for line in lines}
    assert quoted == expected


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
