"""The answers of `run` and `run/NAME`, which have all of a run at once. Programs use them; the page does not."""

import json
import math
from typing import Any

from runner.records import logs
from runner.records.attempts import Attempt
from runner.service.page.subjects import Subject
from runner.service.store.paths import Folders
from runner.tracking.report import page
from runner.tracking.report.facts import Facts
from runner.tracking.report.followed import FollowedRun, FollowedSweep

_LOG_LINES = 200
_MEDIA_BYTES = 2 << 20


def entries(rows: dict[str, Facts]) -> list[Facts]:
    found = [
        {key: row[key] for key in ("name", "progress", "created")}
        | {"state": state(row["state"], is_job=row["name"] != row["title"])}
        | {"title": f"{row['title']} (sweep)" if row["kind"] == "sweep" else row["title"]}
        for row in rows.values()
        if row["state"] != "unreadable"
    ]
    return sorted(found, key=lambda each: each["created"], reverse=True)


def state(shown: str, *, is_job: bool) -> str:
    """These routes have no state `stopping`."""
    if shown != "stopping":
        return shown
    return "stopped" if is_job else "running"


def detail(subject: Subject, stored: FollowedRun | FollowedSweep | None, folders: Folders) -> Facts:
    found = {"name": subject.path, "report": _report(stored) if stored else None}
    job = subject.job
    if not job:
        attempt = Attempt.latest(subject.store)
        lines = [logs.with_rank(*each) for each in logs.LogReader(attempt.store).new_lines()] if attempt else []
        return found | {"log": "\n".join(lines[-_LOG_LINES:])}
    progress = 1.0 if job.status == "Done" else (job.result.get("epoch") or 0) / (job.result.get("max_epoch") or 1)
    return found | {"log": folders.log_tail(job, 1 << 14), "progress": progress, "created": job.created_on}


def _report(stored: FollowedRun | FollowedSweep) -> Facts:
    """A curve is its finite steps, their values, and the other steps. A setting is its JSON."""
    data = page.data([stored], _MEDIA_BYTES)
    runs = {run["name"]: run for run in data["runs"]}
    for run in runs.values():
        scores = {each.name: each.scores for each in stored.checkpoints} if isinstance(stored, FollowedRun) else {}
        run["checkpoints"] = [
            each | {"scores": scores.get(each["name"], each["scores"])} for each in run["checkpoints"]
        ]
        run["curves"] = {key: _split(curve) for key, curve in run["curves"].items()}
        run["config"] = {key: json.dumps(value) for key, value in run["config"].items()}
    sweep = data.get("sweep")
    if not sweep:
        return data
    for trial in sweep["trials"]:
        trial["curves"] = runs.get(f"{sweep['name']}/{trial['name']}", {}).get("curves", {})
    return {"title": data["title"], "sweep": sweep | {"has_best": sweep["best_text"] is not None}}


def _split(curve: Facts) -> tuple[list[Any], ...]:
    points = list(zip(curve["step"], curve["value"], strict=True))
    finite = [point for point in points if math.isfinite(point[1])]
    broken = [step for step, value in points if not math.isfinite(value)]
    return [step for step, _ in finite], [value for _, value in finite], broken
