"""Which results may be averaged, and how a table of them is written in Markdown."""

import re
import statistics
from pathlib import Path
from typing import Any

from plumbing import display, resuming

Result = dict[str, Any]  # what result.json holds
MEASURES = display.ACCURACIES | {"last5_mean": "last five epochs"}  # a key, and its heading
MARKS = {
    " ± ": "Mean ± standard deviation over seeds.",
    "] ": "[n]: the figure is from only n of the seeds.",
    "| – ": "–: no result.",
    "(stale)": "(stale): from before you edited the code; --overwrite trains again.",
    "(mixed)": "(mixed): the runs are from different code; --overwrite trains them again.",
}


def is_stale(code: dict[str, str]) -> bool:
    """Whether the code has been edited since this record. For another release, we cannot tell."""
    # The record's one other key is the script's name. A record of 0.1.0 has none.
    scripts = code.keys() - {"specl", *resuming.TRAINING, *resuming.EVALUATION}
    script = Path(__file__).parents[1] / min(scripts, default="train_ssl.py")
    return bool(resuming.edited(code, resuming.code(script)))


def same_code(runs: list[Result]) -> bool:
    """Whether these runs are from one release, with no edit between them."""
    if len({(run["code"]["specl"], run["stale"]) for run in runs}) > 1:
        return False
    return not any(resuming.edited(a["code"], b["code"]) for a in runs for b in runs)


def spread(scores: list[Any]) -> str:
    """A cell of a table. A seed that has no result is None."""
    known = [value for value in scores if value is not None]
    if not known:
        return "–"
    text = f"{statistics.mean(known):.2f}"
    text += f" ± {statistics.stdev(known):.2f}" if len(known) > 1 else ""
    return text + (f" [{len(known)}]" if len(known) < len(scores) else "")


def escaped(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*|<$~]|\b_|_\b|\](?=\()", r"\\\g<0>", text)


def markdown(rows: list[list[str]]) -> str:
    """A table of accuracies, with an explanation of its marks. The first row has the headings."""
    head, *body = ["| " + " | ".join(map(escaped, row)) + " |" for row in rows]
    table = "\n".join([head, "|---" * len(rows[0]) + "|", *body])
    used = [text for mark, text in MARKS.items() if mark in table]
    return f"{table}\n\n" + " ".join(["Test accuracy in percent.", *used])
