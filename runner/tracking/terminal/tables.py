"""Stored runs as text, for `ls`, `show`, `metrics` and `eval`."""

import csv
import io
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from runner.common.format import describe_values, duration, mean_and_std, number, three_digits
from runner.records.run import RunDir
from runner.tracking.terminal import listing

_CURVES = 8
_CELL = 32


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Plain columns that are never cut to a terminal's width, so that they survive a pipe."""
    lines = [list(map(str, row)) for row in rows]
    if header:
        lines.insert(0, list(header))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def text(value: object) -> str:
    """A user's value on one line, with nothing that a terminal would obey."""
    shown = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in shown)


def to_json(value: object, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda name: None), indent=indent)


def best_text(best: dict[str, Any] | None) -> str:
    if best and "mean" in best:  # of a sweep with repeats
        return f"{best['metric']} {mean_and_std(best['mean'], best['std'])} (mean)"
    return f"{best['metric']} {number(best['value'])} at step {best['step']}" if best else ""


def runs(briefs: list[dict[str, Any]], keys: Sequence[str] = ()) -> str:
    rows = [
        (
            each["name"],
            each["state"],
            f"{each['trials']} trials" if "trials" in each else each["step"],
            f"{each['progress']:.0%}",
            best_text(each["best"]),
            each["created"][:16].replace("T", " "),
            *(_number_or_blank(listing.value(each, key)) for key in keys),
        )
        for each in briefs
    ]
    return table(("name", "state", "step", "done", "best", "created", *map(text, keys)), rows)


def _number_or_blank(value: object) -> str:
    if value is None:
        return ""
    shown = number(value) if isinstance(value, float) else text(value)
    # Paths and class names differ at their ends.
    return shown if len(shown) <= _CELL else f"...{shown[3 - _CELL :]}"


def state_with_reason(summary: dict[str, Any]) -> str:
    return f"{summary['state']}: {summary['reason']}" if summary["reason"] else summary["state"]


def run(stored: RunDir) -> str:
    summary = stored.summary()
    facts = {
        "name": summary["name"],
        "state": state_with_reason(summary),
        "step": f"{summary['step']} ({summary['progress']:.0%} of {summary['config']['train']['length']})",
        "attempts": summary["attempts"],
        "best": best_text(summary["best"]),
        "latest": describe_values(summary["values"], 20),
        "checkpoints": ", ".join(f"@{step}" for step in dict.fromkeys(summary["checkpoints"])),
        "parent": "{name} at step {step} ({location})".format_map(summary["parent"]) if summary["parent"] else None,
        "lineage": ", ".join(f"{each['donor']} at step {each['step']}" for each in summary["lineage"]),
        "commit": summary["commit"],
        "config": f"{stored.store.label}/config.yaml",
    }
    parts = [table((), [(key, value) for key, value in facts.items() if value not in (None, "")])]
    parts += [_curves(stored, summary), _time(summary["time"])]
    if summary["ranks"]:
        rows = [
            (each["rank"], each["host"], each["pid"], each["step"], each["phase"], f"{each['age']:.0f} s")
            for each in summary["ranks"]
        ]
        parts.append(table(("rank", "host", "pid", "step", "phase", "for"), rows))
    if summary["failures"]:
        rows = [(each["attempt"], each["kind"], each["message"].splitlines()[0]) for each in summary["failures"][-10:]]
        parts.append(table(("attempt", "ended by", "message"), rows))
    return "\n\n".join(filter(None, [*parts, summary["error"]]))


def _curves(stored: RunDir, summary: dict[str, Any]) -> str:
    from runner.tracking import curves

    numbers = [(key, values) for key, values in curves.by_key(stored.store).items() if len(values) > 1]
    numbers.sort(key=lambda each: (each[0] != summary["config"]["validate"]["metric"], "loss" not in each[0]))
    return table(
        (),
        [
            (key, number(values[min(values)]), curves.sparkline(values), number(values[max(values)]))
            for key, values in numbers[:_CURVES]
        ],
    )


def _time(time: dict[str, Any] | None) -> str:
    if not time:
        return ""
    shares = ", ".join(f"{part} {share:.0%}" for part, share in time["shares"].items() if share >= 0.005)
    peaks = {"memory": time["peak_memory"], "GPU memory": time["peak_gpu_memory"]}
    facts = [("time", f"{duration(time['seconds'])}: {shares}")]
    if time["steps_per_second"]:
        steps, samples = (three_digits(time[f"{each}_per_second"]) for each in ("steps", "samples"))
        facts.append(("speed", f"{steps} steps and {samples} samples a second"))
    facts += [(name, f"at most {size / 2**20:,.0f} MiB in a worker") for name, size in peaks.items() if size]
    return "\n".join([table((), facts), *time["advice"]])


def _columns(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def as_csv(rows: list[dict[str, Any]]) -> str:
    keys = _columns(rows)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, keys))
    writer.writerows([_inert(row.get(key, "")) for key in keys] for row in rows)
    return text.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet would run text that begins as a formula does."""
    if isinstance(value, int | float) and math.isfinite(value):
        return value
    if isinstance(value, dict):
        value = value.get("text", value.get("path", value["type"]))
    text = str(value).replace("\r", "\n")
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def history(rows: list[dict[str, Any]]) -> str:
    keys = _columns(rows)
    return table(keys, [[_cell(row.get(key, "")) for key in keys] for row in rows])


def _cell(value: object) -> str:
    if isinstance(value, dict):
        return f"{value['text'][:40]!r}" if "text" in value else str(value.get("path", value["type"]))
    return number(value)
