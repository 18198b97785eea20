"""An AutoML job's sweep in TAO's terms: its experiments, its statistics and what it is doing."""

import math
import re
import time
from collections.abc import Callable
from datetime import timedelta
from fractions import Fraction
from typing import Any

from runner.common.nested import dotted, leaves
from runner.records.journal import Journal
from runner.records.ranking import Row
from runner.records.run import RunDir
from runner.records.sweep import SweepDir
from runner.service.jobs import activity, results
from runner.service.tao import ssd_space
from runner.service.tao.specs import nested
from runner.storage import Store
from runner.tracking.report.followed import FollowedRun

_STATUSES = {"running": "running", "finished": "success", "pruned": "success", "failed": "failure"}
_UNKNOWN = "Not known before the first epoch"
Search = dict[str, Any]  # the `automl` of a job's order


def doing(sweep: SweepDir, search: Search, log: str) -> str:
    """`log` is the end of the job's own output."""
    for trial in Journal(sweep.store).unended.values():
        run = RunDir(sweep.store.child(trial.name))
        if trial.started and trial.order == "continue" and run.exists and run.state == "running":
            return f"Running experiment_{trial.point}, one of {count(search)}. {activity.doing(run, '')}"
    return "Starting the next experiment. " + log.rpartition("\n")[2]


def saved(sweep: SweepDir, search: Search) -> str:
    ended = sum(_has_ended(trial) for trial in sweep.trials)
    return f"{ended} of {count(search)} experiments had ended."


def count(search: Search) -> int:
    return sum(rungs[0][0] for rungs in search["brackets"])


def result(sweep: SweepDir, search: Search, followed: Callable[[Store], FollowedRun] = FollowedRun) -> dict[str, Any]:
    """The curves are those of the best experiment so far. The sweep need not exist yet."""
    trials = sweep.trials if sweep.exists else []
    epochs = [_epoch_at(sweep, trial, trial["step"]) for trial in trials]
    done = sum(epochs)
    left = epochs_left(search["brackets"], [trial["state"] for trial in trials], epochs)
    pace = _seconds(sweep) / done if done else None
    running = [trial["point"] for trial in trials if trial["state"] == "running"]
    begun = [trial["point"] for trial in trials if trial["state"] != "pending" or trial["step"]]
    stats = {
        "Estimated time for automl completion": _UNKNOWN if pace is None else f"{left * pace / 60:.2f} minutes",
        "Current experiment number": max(running or begun, default=-1) + 1,
        "Number of epochs yet to start": math.floor(left),
        "Time per epoch in seconds": _UNKNOWN if pace is None else f"{pace:.2f}",
    }
    found: dict[str, Any] = {"automl_result": []}
    best = winner(sweep) if trials else None
    if best:
        found |= results.of_run(followed(sweep.store.child(best["name"])))
        found["automl_result"] = [{"metric": f"best_{search['metric']}", "value": best["best"]["value"]}]
    return found | {
        "stats": [{"metric": name, "value": str(value)} for name, value in stats.items()],
        "epoch": math.floor(done),
        "max_epoch": max(1, math.floor(done + left)),
        "eta": None if pace is None else results.eta(left * pace),
        "time_per_epoch": None if pace is None else str(timedelta(seconds=pace)),
    }


def winner(sweep: SweepDir) -> Row | None:
    """Until the search has finished, the best score so far. A sweep itself ranks all that have ended first."""
    if sweep.state == "finished":
        return sweep.best
    saved = [trial for trial in sweep.trials if trial["best"] and trial["best"]["checkpoint"]]
    sign = 1 if sweep.record["mode"] == "min" else -1
    return min(saved, key=lambda trial: sign * trial["best"]["value"], default=None)


def in_taos_words(message: str) -> str:
    """For what a sweep says of its failure."""
    message = re.sub(r"^trial-(\d+):", lambda match: f"experiment_{int(match[1])}:", message, flags=re.MULTILINE)
    return message.replace("add --retry-failed", "resume the job")


def epochs_left(brackets: list[list[list[int]]], states: list[str], epochs: list[Fraction]) -> Fraction:
    """For trials in these states, at these epochs. The sum is the same whichever of them will survive."""
    left = Fraction(0)
    first = 0
    for rungs in brackets:
        size = rungs[0][0]
        members = list(zip(states, epochs, strict=True))[first : first + size]
        first += size
        unended = [epoch for state, epoch in members if state not in ("finished", "pruned", "failed")]
        unended += [Fraction(0)] * (size - len(members))
        finished = sum(state == "finished" for state, _ in members)
        for place, epoch in enumerate(sorted(unended, reverse=True), finished):
            goal = max(last for survivors, last in rungs if place < survivors)
            left += max(Fraction(0), goal - epoch)
    return left


def experiments(sweep: SweepDir, search: Search, job_id: str) -> list[dict[str, Any]]:
    """What controller.json holds."""
    listed = []
    for trial in sweep.trials:
        best = trial["best"]
        listed.append(
            {
                "id": trial["point"],
                "specs": ssd_space.fields_of(trial["params"], search["spec"]["gpus"]),
                "job_id": job_id,
                "status": _STATUSES.get(trial["state"], "pending"),
                "result": best["value"] if best else None,
                "best_epoch_number": math.ceil(_epoch_at(sweep, trial, best["step"])) if best else None,
            }
        )
    return listed


def recommendation(search: Search, fields: dict[str, Any]) -> dict[str, Any]:
    """The whole train spec of the experiment that has these fields."""
    return nested({dotted(key): value for key, value in leaves(search["spec"])} | fields)


def _has_ended(trial: Row) -> bool:
    return _STATUSES.get(trial["state"]) in ("success", "failure")


def _epoch_at(sweep: SweepDir, trial: Row, step: int) -> Fraction:
    progress = RunDir(sweep.store.child(trial["name"])).progress if step else {}
    return step * Fraction(progress["epochs"]) / progress["step"] if progress.get("step") else Fraction(0)


def _seconds(sweep: SweepDir) -> float:
    """A live sweep notes its time only now and then."""
    status = sweep.status
    since = time.time() - status.get("time", time.time()) if status["state"] == "running" else 0
    return status.get("seconds", 0.0) + max(0, since)
