"""`runner report`: runs, or a sweep, as one HTML page that needs nothing else."""

import base64
import hashlib
import json
import mimetypes
from pathlib import Path
from typing import Any

from runner.common.errors import ConfigError
from runner.common.nested import dotted, leaves
from runner.records import history, media, ranking
from runner.records.attempts import Attempt
from runner.records.run import RunDir
from runner.records.sweep import SweepDir, leaderboard
from runner.storage import Store
from runner.tracking import curves
from runner.tracking.terminal import tables
from runner.tracking.terminal.leaderboard import best_point

_PAGE = Path(__file__).with_name("static")
_POINTS = 1200  # of one curve
_ALL_POINTS = 24_000  # of one chart
_FEWEST_POINTS = 40  # of a curve, however many share its chart
_MEDIA_STEPS = 24
_MEDIA_BYTES = 40 << 20
_DIFF_BYTES = 1 << 16


class _Room:
    """The bytes that a page has left for pictures and video."""

    def __init__(self, size: int) -> None:
        self._left = size

    def take(self, size: int) -> bool:
        if size >= self._left:
            return False
        self._left -= size
        return True


def page(stored: list[RunDir | SweepDir]) -> str:
    return html([_PAGE / "stored.js"], [], data(stored, _MEDIA_BYTES), connects=False)


def data(stored: list[RunDir | SweepDir], media_bytes: int) -> dict[str, Any]:
    if isinstance(stored[0], SweepDir) and not stored[1:]:
        return _sweep(stored[0])
    runs = [each for each in stored if isinstance(each, RunDir)]
    if len(runs) < len(stored):
        raise ConfigError("A report shows one sweep, or any number of runs. To compare trials, name their folders.")
    return _runs(runs, _Room(media_bytes))


def html(scripts: list[Path], styles: list[Path], content: object, *, connects: bool) -> str:
    """The drawing code with more of its own. `connects` lets it ask the server that it came from."""
    script = _joined([_PAGE / "charts.js", _PAGE / "report.js", *scripts])
    style = _joined([_PAGE / "report.css", *styles])
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    parts = {"CONNECT": "'self'" if connects else "'none'", "STYLE": style, "DIGEST": digest, "SCRIPT": script}
    before, after = (_PAGE / "report.html").read_text("utf-8").split("DATA")
    for name, text in parts.items():
        before = before.replace(name, text)
        after = after.replace(name, text)
    # With no "<" in it, the data cannot end its element. The script puts all of it on the page as text.
    return before + tables.to_json(content).replace("<", "\\u003c") + after


def _joined(files: list[Path]) -> str:
    return "\n".join(file.read_text("utf-8") for file in files)


def _runs(runs: list[RunDir], room: _Room) -> dict[str, Any]:
    names = [run.name for run in runs]
    entries = []
    for run in runs:
        name = run.name if names.count(run.name) == 1 else run.store.label
        entries.append(_run(run, name, len(runs), room))
    title = ", ".join(names[:3])
    if len(names) > 3:
        title += f" and {len(names) - 3} more"
    return {"title": title, "runs": entries}


def _run(run: RunDir, name: str, run_count: int, room: _Room) -> dict[str, Any]:
    summary = run.summary()
    numbers, pictures = curves.by_key(run.store)
    config = {dotted(key): json.dumps(value) for key, value in leaves(summary.pop("config")) if key != ("name",)}
    if summary["best"]:
        del summary["best"]["checkpoint"]  # a path on this machine
    return summary | {
        "name": name,
        "config": config,
        "curves": _curves(numbers, run_count),
        "restarts": _restarts(run.store, summary["failures"]),
        "media": {key: _media(run.store, values, room) for key, values in pictures.items()},
        "checkpoints": [
            {"step": each.step, "scores": each.scores, "bytes": sum(file["bytes"] for file in each.files.values())}
            for each in run.checkpoints
        ],
        **_origin(Attempt.latest(run.store)),
    }


def _origin(attempt: Attempt | None) -> dict[str, Any]:
    if attempt is None:
        return {"provenance": {"commit": None, "python": None}, "diff": ""}
    record = attempt.record
    hardware = attempt.store.get_record("hardware.json") or {}
    diff = attempt.store.get("changes.diff") or b""
    return {
        "provenance": {"commit": record.get("commit"), "python": record.get("python"), **hardware},
        "diff": diff[:_DIFF_BYTES].decode(errors="replace"),
    }


def _sweep(sweep: SweepDir) -> dict[str, Any]:
    summary = sweep.summary()
    points = leaderboard(summary["trials"], summary["mode"])
    for point in points:
        for trial in point:
            trial["mean_text"] = ranking.score_text(point)
    ranked = [trial for point in points for trial in point]
    for trial in ranked:
        trial["curves"] = _curves(curves.by_key(sweep.store.child(trial["name"]))[0], len(ranked))
        if trial["best"]:
            del trial["best"]["checkpoint"]  # a path on this machine
    shown = {key: summary[key] for key in ("state", "reason", "error", "metric", "mode", "seconds", "importance")}
    shown["best_text"] = best_point(summary) if summary["best"] else None
    return {
        "title": sweep.name,
        "sweep": shown | {"trials": ranked, "space": sweep.record["space"], "has_best": bool(summary["best"])},
    }


def _curves(numbers: curves.Series, count: int) -> dict[str, Any]:
    most = max(_FEWEST_POINTS, min(_POINTS, _ALL_POINTS // count))
    return {
        key: (*curves.thinned(values, most), curves.nonfinite(values, _FEWEST_POINTS))
        for key, values in numbers.items()
    }


def _restarts(store: Store, failures: list[dict[str, Any]]) -> list[dict[str, Any]]:
    starts = {attempt: max(0, start) for attempt, start, _, _ in history.segments(store)}
    causes = {each["attempt"] + 1: each["message"].splitlines()[0] for each in failures}
    return [
        {"step": start, "cause": causes.get(attempt, "The command was run again.")}
        for attempt, start in list(starts.items())[1:]
    ]


def _media(store: Store, values: dict[int, dict[str, Any]], room: _Room) -> list[dict[str, Any]]:
    """Evenly spaced steps with the first and the last, and the latest first where `room` runs out."""
    steps = sorted(values)
    chosen = {steps[round(at * (len(steps) - 1) / (_MEDIA_STEPS - 1))] for at in range(_MEDIA_STEPS)}
    shown = []
    for step in sorted(chosen, reverse=True):
        entry: dict[str, Any] = values[step] | {"step": step}
        data = media.read(store, entry) if "path" in entry else None
        if data and room.take(len(data)):
            entry["source"] = f"data:{mimetypes.guess_type(entry['path'])[0]};base64,{base64.b64encode(data).decode()}"
        shown.append(entry)
    return shown[::-1]
