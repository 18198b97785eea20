"""What the report and the live page tell of a run or a sweep, apart from its history."""

import json
import math
from typing import Any

from runner.common.nested import dotted, leaves
from runner.records import ranking, system
from runner.records.attempts import Attempt
from runner.records.ranking import Row
from runner.records.run import RunDir
from runner.records.sweep import SweepDir, kind_of, leaderboard
from runner.tracking.report.followed import FollowedRun
from runner.tracking.terminal import comparison
from runner.tracking.terminal.leaderboard import best_point

Facts = dict[str, Any]
_DIFF_BYTES = 1 << 16
_MOST_SCORES = 8


def to_json(value: object) -> str:
    """What JavaScript cannot read as a number becomes text: NaN, the infinities, and whole numbers past 2**53."""
    plain = json.loads(json.dumps(value), parse_constant=str, parse_int=_whole)
    return json.dumps(plain, separators=(",", ":"))


def _whole(digits: str) -> int | str:
    return int(digits) if abs(int(digits)) <= 2**53 else digits


def row(stored: RunDir | SweepDir) -> Facts:
    """For a table of runs."""
    brief = stored.brief()
    best = brief["best"]
    score = {"metric": best["metric"], "value": best.get("mean", best["value"])} if best else None
    shared = {key: brief[key] for key in ("state", "progress", "created")} | {"best": score}
    if isinstance(stored, SweepDir):
        return shared | {"kind": "sweep", "trials": brief["trials"], "settings": {}}
    return shared | {"kind": "run", "step": brief["step"], "settings": comparison.of_the_experiment(brief["config"])}


def of_run(run: FollowedRun) -> Facts:
    summary = run.summary()
    attempts = Attempt.all(run.store)
    config = {dotted(key): value for key, value in leaves(summary["config"]) if key != ("name",)}
    if summary["best"]:
        del summary["best"]["checkpoint"]  # a path on this machine
    if summary["parent"]:
        del summary["parent"]["location"]
    return summary | {
        "kind": "run",
        "metric": run.goal[0],
        "config": config,
        "seconds_left": _seconds_left(summary, attempts),
        "failures": [each | {"detail": _detail(run, each["attempt"])} for each in summary["failures"]],
        "restarts": _restarts(run, summary),
        "provenance": _provenance(attempts[-1]) if attempts else {"commit": None, "python": None},
    }


def checkpoints(run: RunDir) -> list[Facts]:
    """Each with a few of its scores, the run's own metric first."""
    found = []
    for each in run.checkpoints:
        keys = sorted(each.scores, key=lambda key: key != run.goal[0])[:_MOST_SCORES]
        size = sum(file["bytes"] for holder in each.holders for file in holder.files.values())
        scores = {key: each.scores[key] for key in keys}
        found.append({"name": each.name, "step": each.step, "scores": scores, "bytes": size})
    return found


def diff(run: RunDir) -> str:
    """The code's uncommitted changes, as the latest attempt found them."""
    attempt = Attempt.latest(run.store)
    data = attempt.store.get("changes.diff") if attempt else None
    return (data or b"")[:_DIFF_BYTES].decode(errors="replace")


def usage(run: RunDir) -> dict[str, Facts]:
    """Each rank's use of its GPU, the processor and memory in each attempt, by the wall time."""
    found: dict[str, Facts] = {}
    for sample in system.read(run.store):
        entry = found.setdefault(f"{sample.attempt}/{sample.rank}", {"rank": sample.rank, "values": {}})
        for key, value in sample.values.items():
            entry["values"].setdefault(key, []).append((sample.time, value))
    return found


def of_sweep(sweep: SweepDir) -> tuple[Facts, list[Row]]:
    """With its trials, the best first."""
    summary = sweep.summary()
    points = leaderboard(summary["trials"], summary["mode"])
    for point in points:
        for trial in point:
            trial["mean_text"] = ranking.score_text(point)
            if trial["best"]:
                del trial["best"]["checkpoint"]  # a path on this machine
    keys = ("name", "state", "reason", "error", "metric", "mode", "seconds", "importance", "progress", "created")
    shown = {key: summary[key] for key in keys} | {
        "kind": "sweep",
        "space": sweep.record["space"],
        "best_text": best_point(summary) if summary["best"] else None,
    }
    return shown, [trial for point in points for trial in point]


def _seconds_left(summary: Facts, attempts: list[Attempt]) -> float | None:
    """At the pace of the latest attempt, since an earlier one may have had other workers."""
    times = attempts[-1].times() if attempts and summary["state"] == "running" else []
    if not times or not 0 < summary["progress"] < 1:
        return None
    steps = times[0]["last_step"] - times[0]["first_step"]
    seconds = sum(each for phase, each in times[0]["seconds"].items() if phase != "start-up")
    steps_left = summary["step"] * (1 / summary["progress"] - 1)
    return math.ceil(steps_left * seconds / steps) if steps > 0 else None


def _detail(run: RunDir, attempt: int) -> str:
    failure = Attempt(run.store, attempt).failure
    return failure.detail if failure else ""


def _restarts(run: FollowedRun, summary: Facts) -> list[Facts]:
    """A trial is paused and goes on many times under its scheduler, which is no restart."""
    causes = {each["attempt"] + 1: each["message"].splitlines()[0] for each in summary["failures"]}
    usual = None if kind_of(run.store.parent) is SweepDir else "The command was run again."
    restarts = [
        {"step": max(0, start), "cause": causes.get(attempt, usual)} for attempt, start in list(run.starts.items())[1:]
    ]
    taken = [{"step": each["step"], "cause": f"It took the state of {each['donor']}."} for each in summary["lineage"]]
    return sorted((each for each in restarts + taken if each["cause"]), key=lambda each: each["step"])


def _provenance(attempt: Attempt) -> Facts:
    record = attempt.record
    hardware = attempt.store.get_record("hardware.json") or {}
    return {"commit": record.get("commit"), "python": record.get("python"), **hardware}
