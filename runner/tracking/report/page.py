"""`runner report`: runs, or a sweep, as one HTML page that needs nothing else."""

import base64
import itertools
import mimetypes
from typing import Any

from runner.common.errors import ConfigError
from runner.records import media
from runner.records.run import RunDir
from runner.records.sweep import SweepDir
from runner.tracking.report import document, facts
from runner.tracking.report.facts import Facts
from runner.tracking.report.followed import FollowedRun

_POINTS = 4000  # of one curve, which leaves some to zoom into
_ALL_POINTS = 40_000  # of one chart
_FEWEST_POINTS = 80  # of a curve, however many share its chart
_MEDIA_STEPS = 24
_MEDIA_BYTES = 40 << 20
_TRIALS_WITH_MEDIA = 10


def page(stored: list[RunDir | SweepDir]) -> str:
    return document.html([document.STATIC / "stored.js"], data(stored, _MEDIA_BYTES))


def data(stored: list[RunDir | SweepDir], media_bytes: int) -> dict[str, Any]:
    if isinstance(stored[0], SweepDir) and not stored[1:]:
        return _sweep(stored[0], media_bytes)
    if any(isinstance(each, SweepDir) for each in stored):
        raise ConfigError("A report shows one sweep, or any number of runs. To compare trials, name their folders.")
    runs = {each.store.location: FollowedRun(each.store) for each in stored}.values()
    names = [run.name for run in runs]
    named = {run.name if names.count(run.name) == 1 else run.store.label: run for run in runs}
    title = ", ".join(names[:3])
    if len(names) > 3:
        title += f" and {len(names) - 3} more"
    return {"title": title, "runs": _runs(named, media_bytes, len(named))}


def _sweep(sweep: SweepDir, media_bytes: int) -> dict[str, Any]:
    shown, trials = facts.of_sweep(sweep)
    runs = {f"{sweep.name}/{trial['name']}": FollowedRun(sweep.store.child(trial["name"])) for trial in trials}
    entries = _runs({name: run for name, run in runs.items() if run.exists}, media_bytes, _TRIALS_WITH_MEDIA)
    first_with: dict[str, str] = {}
    for entry in entries:  # hundreds of trials may have the same changes to their code
        entry["diff_of"] = first_with.setdefault(entry["diff"], entry["name"])
        if entry["diff_of"] != entry["name"]:
            del entry["diff"]
    return {"title": sweep.name, "sweep": shown | {"trials": trials}, "runs": entries}


def _runs(runs: dict[str, FollowedRun], media_bytes: int, with_media: int) -> list[Facts]:
    """Only the first `with_media` have their pictures in the page."""
    most = max(_FEWEST_POINTS, min(_POINTS, _ALL_POINTS // max(1, len(runs))))
    entries: list[Facts] = []
    files: list[list[tuple[FollowedRun, Facts]]] = []
    for name, run in runs.items():
        series = run.series
        index = series.index()
        shown = {key: _media(run, key, count) for key, count in index["media"].items()}
        if len(entries) < with_media:
            files += [[(run, each) for each in _spread_out(values) if "path" in each] for values in shown.values()]
        entries.append(
            facts.of_run(run)
            | {
                "name": name,
                "checkpoints": facts.checkpoints(run),
                "row": facts.row(run),
                "index": index | {"media": {key: len(values) for key, values in shown.items()}},
                "curves": {key: series.curve(key, most) for key in series.numbers},
                "media": shown,
                "usage": facts.usage(run),
                "diff": facts.diff(run),
            }
        )
    _embed(files, media_bytes)
    return entries


def _media(run: FollowedRun, key: str, count: int) -> list[Facts]:
    """Evenly spaced steps, with the first and the last."""
    places = sorted({round(at * (count - 1) / (_MEDIA_STEPS - 1)) for at in range(_MEDIA_STEPS)})
    series = run.series
    return [entry for at in places if (entry := series.medium(key, at))]


def _spread_out(entries: list[Facts]) -> list[Facts]:
    """The last, the first, and then ever finer between them, so that any start of this list covers the run."""
    last = len(entries) - 1
    order = sorted(range(len(entries)), key=lambda at: (at != last, at != 0, -(at & -at)))
    return [entries[at] for at in order]


def _embed(files: list[list[tuple[FollowedRun, Facts]]], room: int) -> None:
    """The keys take turns, so that the first cannot use up the room."""
    for turn in itertools.zip_longest(*files):
        for run, entry in filter(None, turn):
            content = media.read(run.store, entry) if room > 0 else None
            if content and len(content) <= room:
                room -= len(content)
                kind = mimetypes.guess_type(entry["path"])[0]
                entry["source"] = f"data:{kind};base64,{base64.b64encode(content).decode()}"
