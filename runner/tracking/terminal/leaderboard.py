"""A sweep's trials as text."""

from collections import Counter
from typing import Any

from runner.common.format import duration, mean_and_std, number
from runner.records import ranking, sweep
from runner.records.ranking import Row
from runner.storage import Store
from runner.tracking.terminal.tables import best_text, state_with_reason, table

_FINAL_ROWS = 10
_CAUSES = {"oom": "out of memory", "hang": "hung", "usage": "bad config", "unscored": "bad config", "lost": "died"}


def state_text(trial: Row) -> str:
    cause = trial["cause"]
    return f"{trial['state']} ({_CAUSES.get(cause, cause)})" if cause else trial["state"]


def params_text(params: dict[str, Any]) -> str:
    return " ".join(f"{key.removeprefix('params.')}={number(value)}" for key, value in params.items())


def tally(states: list[str]) -> str:
    return ", ".join(f"{count} {state}" for state, count in Counter(states).most_common()) or "none has begun"


def trials_table(points: list[list[Row]], metric: str) -> str:
    """Where points are repeated, a point's first row also has its means."""
    trials = [trial for point in points for trial in point]
    keys = list(dict.fromkeys(key for trial in trials for key in _settings(trial)))
    further = list(dict.fromkeys(key for trial in trials for key in trial.get("metrics", {})))
    has_repeats = any(len(point) > 1 for point in points)
    header = ["trial", "state"]
    if has_repeats:
        header.append("mean")
    header += [metric, "at", "steps"]
    for key in further:
        header += [f"mean {key}", key] if has_repeats else [key]
    header += [key.removeprefix("params.") for key in keys]
    rows = []
    for point in points:
        for trial in point:
            best = trial["best"]
            is_first = trial is point[0]
            row = [trial["name"], state_text(trial)]
            if has_repeats:
                row.append(ranking.score_text(point) if is_first else "")
            row += [number(best["value"]), best["step"]] if best else ["", ""]
            row.append(trial["step"])
            for key in further:
                found = trial["metrics"][key]
                if has_repeats:
                    row.append(_spread_text(found) if is_first else "")
                row.append("" if found["value"] is None else number(found["value"]))
            row += [number(_settings(trial).get(key, "")) for key in keys]
            rows.append(row)
    return table(header, rows)


def best_point(summary: dict[str, Any]) -> str:
    """The winner of a sweep that has one. A repeated point's score is its mean, and never its luckiest trial's."""
    best = summary["best"]
    point = [each for each in summary["trials"] if each["point"] == best["point"]]
    if len(point) == 1:
        return f"{best['name']}, {best_text(best['best'])}"
    scored = [each for each in point if each["best"]]
    count = str(len(point)) if scored == point else f"{len(scored)} of its {len(point)}"
    cut_short = [each["state"] for each in scored if each["state"] != "finished"]
    caveat = f" ({tally(cut_short)})" if cut_short else ""
    name = params_text(best["params"]) or best["name"].rpartition("-")[0]
    return f"{name}, {summary['metric']} {_spread_text(best)}, the mean of {count} repeats{caveat}"


def describe(summary: dict[str, Any]) -> str:
    """For `runner show`."""
    best = summary["best"]
    facts = {
        "name": summary["name"],
        "state": state_with_reason(summary),
        "trials": tally([each["state"] for each in summary["trials"]]),
        "time": f"{duration(summary['seconds'])}. {_overhead(summary)}".rstrip(". "),
        "best": best_point(summary) if best else None,
        "importance": _importance(summary),
        "config": None if best and best["lineage"] else summary["best_config"],
    }
    points = sweep.leaderboard(summary["trials"], summary["mode"])
    parts = [table((), [(key, value) for key, value in facts.items() if value])]
    if points:
        parts.append(trials_table(points, summary["metric"]))
    return "\n\n".join(filter(None, [*parts, summary["error"]]))


def final(summary: dict[str, Any], store: Store, command: str) -> str:
    """`command` is the one that would continue the sweep, in words."""
    points = sweep.leaderboard(summary["trials"], summary["mode"])
    states = [each["state"] for each in summary["trials"]]
    lines = ["", trials_table(points[:_FINAL_ROWS], summary["metric"])] if points else []
    if len(points) > _FINAL_ROWS:
        lines.append(f"and {len(points) - _FINAL_ROWS} more: runner show {store.quoted}")
    reason = f", because {summary['reason']}" if summary["reason"] else ""
    lines += ["", f"{summary['state'].capitalize()} after {duration(summary['seconds'])}{reason}: {tally(states)}."]
    if overhead := _overhead(summary):
        lines.append(overhead)
    if importance := _importance(summary):
        lines.append(f"Importance: {importance}.")
    lines += [f"No trial has logged '{key}', which 'metrics' names." for key in _never_logged(summary)]
    if "failed" in states:
        lines.append(
            f"For the cause of a failure: runner show {store.child('TRIAL').quoted}. "
            "To run them again, add --retry-failed."
        )
    if summary["state"] == "stopped":
        lines.append(f"{command[0].upper()}{command[1:]} continues.")
    elif summary["best"]:
        lines.append(f"Best: {best_point(summary)}. {_how_to_use(summary, store)}")
    return "\n".join(lines)


def failure(trials: list[Row], metric: str, *, early: bool, late: bool) -> str:
    """Why a sweep has no result."""
    states = tally([state_text(each) for each in trials])
    failed = [each for each in trials if each["error"]]
    if late:
        start = f"The time_budget was spent before any trial finished ({states}). Raise it to go on."
    elif early:
        start = f"The first trials all failed, so the sweep has stopped ({states})."
    elif any(each["state"] == "finished" and each["best"] for each in trials):
        start = f"No point has a finite '{metric}' in all its repeats ({states})."
    else:
        start = f"No trial finished with a finite '{metric}' ({states})."
    if failed:
        return f"{start} Once that is mended, add --retry-failed.\n\n{failed[-1]['name']}: {failed[-1]['error']}"
    if early and not late:
        return f"{start} '{metric}' was never finite."
    return start


def _how_to_use(summary: dict[str, Any], store: Store) -> str:
    best = summary["best"]
    if best["lineage"]:
        return (
            "It took other trials' weights and values on its way, so no one config repeats it. "
            f"For its weights: runner export {store.quoted} -o best.pt"
        )
    is_repeated = any(each["repeat"] for each in summary["trials"])
    which = f"its best repeat, {best['name']}," if is_repeated else "it"
    return f"To train {which} again: runner train {store.child(sweep.BEST_CONFIG).quoted}"


def _settings(trial: Row) -> dict[str, Any]:
    return trial["params"] | trial.get("repeated", {})


def _spread_text(spread: dict[str, Any]) -> str:
    return "" if spread["mean"] is None else mean_and_std(spread["mean"], spread["std"])


def _importance(summary: dict[str, Any]) -> str:
    shares = summary["importance"] or {}
    return ", ".join(f"{key.removeprefix('params.')} {share:.0%}" for key, share in shares.items())


def _never_logged(summary: dict[str, Any]) -> list[str]:
    if not summary["best"]:
        return []
    trials = summary["trials"]
    return [key for key in summary["best"]["metrics"] if all(each["metrics"][key]["value"] is None for each in trials)]


def _overhead(summary: dict[str, Any]) -> str:
    seconds = summary["overhead"]
    return "" if seconds is None else f"The median trial spent {seconds:.2f} s outside its training loop."
