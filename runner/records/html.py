"""A run or a sweep as HTML tables, which is how a notebook shows a cell's value. All text is escaped."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from runner.common.format import number
from runner.common.nested import dotted, leaves
from runner.records import ranking

_MOST_ROWS = 50


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    head = f"<thead>{_row('th', header)}</thead>" if header else ""
    body = "".join(_row("td", row) for row in rows)
    # The classes keep MathJax 2 and 3 from reading dollar signs as mathematics.
    return f'<table class="tex2jax_ignore mathjax_ignore">{head}<tbody>{body}</tbody></table>'


def _row(tag: str, cells: Sequence[object]) -> str:
    texts = ("" if cell is None else html.escape(number(cell)) for cell in cells)
    return "<tr>" + "".join(f'<{tag} style="text-align:left">{text}</{tag}>' for text in texts) + "</tr>"


def of(summary: dict[str, Any], folder: str) -> str:
    facts = [("name", summary["name"]), ("state", summary["state"]), ("folder", folder)]
    if summary["error"]:
        facts.append(("error", summary["error"].strip().splitlines()[-1]))
    if "trials" in summary:
        return table((), facts) + _trials(summary)
    facts += [("step", summary["step"]), ("epoch", summary["epoch"])]
    if best := summary["best"]:
        facts.append((f"best {best['metric']}", f"{number(best['value'])} at step {best['step']}"))
    facts += list(summary["values"].items())[:_MOST_ROWS]
    settings = [(dotted(key), value) for key, value in leaves(summary["config"]["params"], ("params",)) if key[1:]]
    return table((), facts + settings[:_MOST_ROWS])


def _trials(summary: dict[str, Any]) -> str:
    """A row for each point, best first. A repeated one has its mean."""
    points: dict[int, list[ranking.Row]] = {}
    for trial in summary["trials"]:
        points.setdefault(trial["point"], []).append(trial)
    ranked = ranking.ranked(points.values(), summary["mode"])
    keys = list(dict.fromkeys(key for point in ranked for key in point[0]["params"]))
    rows = [
        [
            ", ".join(trial["name"] for trial in point),
            ", ".join(dict.fromkeys(trial["state"] for trial in point)),
            ranking.score_text(point),
            max(trial["step"] for trial in point),
            *(point[0]["params"].get(key) for key in keys),
        ]
        for point in ranked[:_MOST_ROWS]
    ]
    more = f"<p>and {len(ranked) - _MOST_ROWS} more, in frame()</p>" if len(ranked) > _MOST_ROWS else ""
    return table(["trial", "state", summary["metric"], "steps", *keys], rows) + more
