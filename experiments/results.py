"""Reading results, telling which of them may be averaged, and writing their table in Markdown."""

import json
import re
import statistics
from typing import Any

from plumbing import checkpoints, display, edits

Result = dict[str, Any]  # what result.json holds
MEASURES = display.ACCURACIES | {"last5_mean": "last five epochs"}  # a key, and its heading
MARKS = {
    " ± ": "Mean ± standard deviation over seeds.",
    "] ": "[n]: the figure is from only n of the seeds.",
    "| – ": "–: no result.",
    "(stale)": "(stale): from before you edited the code; --overwrite trains again.",
    "(mixed)": "(mixed): the runs differ in code, data or --init; --overwrite trains them again.",
}
DAMAGE = (ValueError, LookupError, TypeError, AttributeError)  # what read raises for other text


def read(text: bytes) -> Result:
    """A result.json of any release. Its "stale" says whether the code has been edited since."""
    result = checkpoints.upgraded(json.loads(text))
    return result | {"stale": edits.is_stale(result["code"])}


def same_code(runs: list[Result]) -> bool:
    """Whether these runs are from one release, with no edit between them."""
    if len({run["code"]["specl"] for run in runs}) > 1:
        return False
    return not any(edits.edited(a["code"], b["code"]) for a in runs for b in runs)


def can_average(runs: list[Result]) -> bool:
    """Whether these runs had the same code, the same data, and the same weights from --init."""
    return same_code(runs) and len({(run["data_checksum"], run["init_digest"]) for run in runs}) < 2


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
