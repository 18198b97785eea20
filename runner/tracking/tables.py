"""Stored runs as text, for `ls`, `show`, `metrics` and `eval`."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from runner.core.rundir import RunDir
from runner.tracking.text import describe_values, number


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Plain columns that are never cut to a terminal's width, so that they survive a pipe."""
    lines = [list(map(str, row)) for row in ([header] if header else []) + list(rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda name: None), indent=indent)


def best_text(best: dict[str, Any] | None) -> str:
    return f"{best['metric']} {number(best['value'])} at step {best['step']}" if best else ""


def runs(summaries: list[dict[str, Any]]) -> str:
    rows = [
        (
            each["name"],
            each["state"],
            f"{len(each['trials'])} trials" if "trials" in each else each["step"],
            f"{each['progress']:.0%}",
            best_text(each["best"]["best"] if "trials" in each and each["best"] else each["best"]),
            each["created"][:16].replace("T", " "),
        )
        for each in summaries
    ]
    return table(("name", "state", "step", "done", "best", "created"), rows)


def run(stored: RunDir) -> str:
    summary = stored.summary()
    facts = {
        "name": summary["name"],
        "state": summary["state"] + (f": {summary['reason']}" if summary["reason"] else ""),
        "step": f"{summary['step']} ({summary['progress']:.0%} of {summary['config']['train']['length']})",
        "attempts": summary["attempts"],
        "best": best_text(summary["best"]),
        "latest": describe_values(summary["values"], 20),
        "checkpoints": ", ".join(f"@{step}" for step in dict.fromkeys(summary["checkpoints"])),
        "lineage": ", ".join(f"{each['donor']} at step {each['step']}" for each in summary["lineage"]),
        "commit": summary["commit"],
        "config": f"{stored.store.label}/config.yaml",
    }
    parts = [table((), [(key, value) for key, value in facts.items() if value not in (None, "")])]
    if summary["ranks"]:
        rows = [
            (each["rank"], each["host"], each["pid"], each["step"], each["phase"], f"{each['age']:.0f} s")
            for each in summary["ranks"]
        ]
        parts.append(table(("rank", "host", "pid", "step", "phase", "for"), rows))
    if summary["failures"]:
        rows = [(each["attempt"], each["kind"], each["message"].splitlines()[0]) for each in summary["failures"][-10:]]
        parts.append(table(("attempt", "ended by", "message"), rows))
    return "\n\n".join([*parts, *filter(None, [summary["error"]])])


def history(rows: list[dict[str, Any]]) -> str:
    keys = list(dict.fromkeys(key for row in rows for key in row))
    return table(keys, [[_cell(row.get(key, "")) for key in keys] for row in rows])


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return f"{value['text'][:40]!r}" if "text" in value else str(value.get("path", value["type"]))
    return number(value)
