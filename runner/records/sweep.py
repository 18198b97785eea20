"""A sweep's directory as its readers see it."""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from propcache.api import cached_property

from runner.common.errors import ConfigError, StorageError, nearest
from runner.records import importance, lease, manifests, ranking, removal
from runner.records.journal import Journal, Trial
from runner.records.ranking import Row
from runner.records.run import RunDir
from runner.records.stored import Stored
from runner.storage import Store, open_store

if TYPE_CHECKING:
    import pandas

COMMAND = "command.json"  # how to run it again, where a file describes it
BEST_CONFIG = "best.yaml"


class SweepDir(Stored):
    """A stored sweep, as `runner.sweep` returns it. It reads the directory, so it can follow a sweep that is live."""

    RECORD = removal.SWEEP_RECORD

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> "SweepDir":
        """Open the sweep in a folder or at a URI. Raises ConfigError if there is none."""
        sweep = cls(open_store(location))
        if not sweep.exists:
            raise ConfigError(f"{sweep.store.label} is not a sweep's directory.")
        return sweep

    def __repr__(self) -> str:
        return f"<sweep {self.store.label}: {self.state}>"

    @cached_property
    def record(self) -> dict[str, Any]:
        record = self.store.get_record(self.RECORD) or self.store.get_record("journal/sweep.json")
        if not record:
            raise StorageError(f"{self.store.label}/{self.RECORD} is damaged, and so is its spare copy.")
        return record

    @property
    def trials(self) -> list[Row]:
        """A dict for each trial, with its `name`, `state`, `params` and `best`, in the order they were suggested."""
        record = self.record
        rows = [row(self.store, trial, record["metric"]) for trial in self._journal().trials.values()]
        repeated = record.get("repeated")  # which earlier releases did not store
        for point in leaderboard(rows, record["mode"]):
            spread = ranking.spread(ranking.scores(point))
            for each in point:
                each.update(spread, repeated=repeated[each["repeat"]] if repeated else {})
        return rows

    @property
    def best(self) -> Row | None:
        """The best trial's dict, or None. With `repeats`, it is the best trial of the point with the best mean."""
        return _best(leaderboard(self.trials, self.record["mode"]))

    @property
    def best_run(self) -> RunDir:
        """The best trial as a run. Raises ConfigError if no trial has a finite score."""
        best = self.best
        if not best:
            raise ConfigError(f"Sweep '{self.name}' has no trial with a finite '{self.record['metric']}'.")
        return self.run(best["name"])

    def first_run(self) -> RunDir | None:
        first = next(iter(Journal(self.store).trials), None)
        if first is None:
            return None
        run = RunDir(self.store.child(first))
        return run if run.exists else None

    def run(self, trial: str) -> RunDir:
        """Open a trial by its name, such as "trial-0003"."""
        run = RunDir(self.store.child(trial))
        if not run.exists:
            raise ConfigError(f"Sweep '{self.name}' has no run '{trial}'.{nearest(trial, self.store.names())}")
        return run

    def metrics(self) -> list[dict[str, Any]]:
        """Read every trial's history. Each row has its trial's name under `trial`."""
        names = Journal(self.store).trials
        return [{"trial": name} | each for name in names for each in RunDir(self.store.child(name)).metrics()]

    def frame(self, metrics: Sequence[str] = ()) -> "pandas.DataFrame":
        """Return a pandas table of the trials, best first, with a column for each swept key and each of `metrics`."""
        import pandas

        record = self.record
        rows = []
        points = leaderboard(self.trials, record["mode"])
        self._add_metrics(points, metrics)
        for point in points:
            for each in point:
                best = each["best"] or {}
                rows.append(
                    {key: each[key] for key in ("name", "state", "cause", "point", "repeat", "step")}
                    | {record["metric"]: best.get("value"), "mean": each["mean"], "std": each["std"]}
                    | {key: further["value"] for key, further in each["metrics"].items()}
                    | {"best_step": best.get("step"), "checkpoint": best.get("checkpoint"), **each["params"]}
                    | each["repeated"]
                )
        return pandas.DataFrame(rows)

    def brief(self) -> dict[str, Any]:
        """What `runner ls` needs. Where the points are repeated, `best` has the best one's `mean` and `std` too."""
        state = self.state
        trials = self.trials
        winner = _best(leaderboard(trials, self.record["mode"]))
        best = winner["best"] if winner else None
        if winner and self.record["repeats"] > 1:
            best = winner["best"] | {"mean": winner["mean"], "std": winner["std"]}
        return {
            "name": self.name,
            "state": state,
            "progress": self._progress(state, trials),
            "created": self.record["created"],
            "trials": len(trials),
            "best": best,
        }

    def summary(self, metrics: Sequence[str] = ()) -> dict[str, Any]:
        """Return what `runner show --json` prints. `metrics` are logged keys to add to the sweep's own `metrics`."""
        status = self.status
        record = self.record
        trials = self.trials
        points = leaderboard(trials, record["mode"])
        self._add_metrics(points, metrics)
        overheads = [each["overhead"] for each in trials if each["overhead"] is not None]
        return {
            "name": self.name,
            "state": status["state"],
            "reason": status.get("reason"),
            "error": status.get("error"),
            "metric": record["metric"],
            "mode": record["mode"],
            "progress": self._progress(status["state"], trials),
            "trials": trials,
            "best": _best(points),
            "importance": self._importance(points),
            "best_config": self.store.child(BEST_CONFIG).location if BEST_CONFIG in self.store.names() else None,
            "seconds": status.get("seconds", 0.0),
            "overhead": statistics.median(overheads) if overheads else None,
            "created": record["created"],
        }

    def _journal(self) -> Journal:
        return Journal(self.store)

    def _importance(self, points: list[list[Row]]) -> dict[str, float] | None:
        return importance.of(points, self.record["space"], self.record["mode"])

    def _logged_at_best(self, trial: Row) -> dict[str, float]:
        """Each logged number as it stood at the trial's best step, where a test's scores are too."""
        values: dict[str, float] = {}
        if trial["best"]:
            for logged in RunDir(self.store.child(trial["name"])).metrics():
                if logged.pop("step") <= trial["best"]["step"]:
                    values |= {key: value for key, value in logged.items() if not isinstance(value, dict)}
        return values

    def _progress(self, state: str, trials: list[Row]) -> float:
        planned = max(len(trials), (self.record["trials"] or 0) * self.record["repeats"])
        ended = sum(each["state"] in (*ranking.SCORED, "failed") for each in trials)
        return 1.0 if state == "finished" else ended / max(planned, 1)

    def _add_metrics(self, points: list[list[Row]], asked: Sequence[str]) -> None:
        """Give each trial its `metrics`: for each key, its own value and its point's mean and deviation."""
        asked = [asked] if isinstance(asked, str) else asked
        keys = [key for key in dict.fromkeys([*self.record.get("metrics", []), *asked]) if key != self.record["metric"]]
        logged = {each["name"]: self._logged_at_best(each) if keys else {} for point in points for each in point}
        known = {key for values in logged.values() for key in values}
        for key in asked:
            if known and key in keys and key not in known:
                hint = nearest(key, sorted(known))
                raise ConfigError(f"No trial of '{self.name}' has logged '{key}' by its best step.{hint}")
        for point in points:
            scored = [logged[each["name"]] for each in point if each["best"]]
            spreads = {key: _spread_of(key, scored) for key in keys}
            for each in point:
                each["metrics"] = {key: {"value": logged[each["name"]].get(key)} | spreads[key] for key in keys}


def _best(points: list[list[Row]]) -> Row | None:
    return points[0][0] if points and ranking.tier(points[0]) <= ranking.PARTIAL else None


def _spread_of(key: str, repeats: list[dict[str, float]]) -> dict[str, float | None]:
    """Over all these repeats or none. A pruned one has no test score, and the mean would be that of the lucky ones."""
    if not all(key in each for each in repeats):
        return {"mean": None, "std": None}
    values = [each[key] for each in repeats]
    return ranking.spread(values) if all(map(math.isfinite, values)) else {"mean": math.nan, "std": None}


def kind_of(store: Store) -> type[RunDir] | type[SweepDir] | None:
    """It asks by name, since a listing grows with a sweep's trials or a storage's runs."""
    return next((kind for kind in (RunDir, SweepDir) if store.modified(kind.RECORD) is not None), None)


def open_any(location: str | os.PathLike[str]) -> RunDir | SweepDir:
    sweep = SweepDir(open_store(location))
    return sweep if sweep.exists else RunDir.open(location)


def leaderboard(rows: list[Row], mode: str) -> list[list[Row]]:
    points = defaultdict(list)
    for each in rows:
        points[each["point"]].append(each)
    return ranking.ranked(points.values(), mode)


def account(run: RunDir) -> dict[str, Any]:
    """How far a trial has come. It names its checkpoint without a path, since the sweep may be moved."""
    best = run.best if run.exists else None
    if not best:
        return {"step": run.step, "best": None}
    name = (best["checkpoint"] or "").rpartition("/")[2]
    manifest = manifests.read(run.store, name) if name else None
    scores = (manifest.scores if manifest else {}) | {best["metric"]: best["value"]}
    return {
        "step": run.step,
        "best": {"step": best["step"], "value": best["value"], "checkpoint": name},
        "scores": scores,
    }


def _is_pending(trial: Trial) -> bool:
    return not trial.started or trial.order == "pause"


def _unended_state(store: Store, trial: Trial) -> str:
    if _is_pending(trial):
        return "pending"
    return "running" if lease.holder(store) else "stopped"


def row(sweep: Store, trial: Trial, metric: str) -> Row:
    """An ended trial needs only the journal. Any other is asked."""
    store = sweep.child(trial.name)
    facts = trial.end
    if facts is None:
        facts = {"state": _unended_state(store, trial)} | account(RunDir(store))
    if best := facts["best"]:
        kept = best["checkpoint"] and not trial.trimmed
        folder = store.child(f"checkpoints/{best['checkpoint']}").location if kept else None
        best = best | {"metric": metric, "checkpoint": folder}
    return _row(trial, facts, best)


def live_row(trial: Trial, metric: str, progress: dict[str, Any]) -> Row:
    """For the command that is running the trial, from its progress alone."""
    facts = {"state": "pending" if _is_pending(trial) else "running", "step": progress.get("step", 0)}
    best = progress.get("best")
    return _row(trial, facts, best | {"metric": metric, "checkpoint": None} if best else None)


def _row(trial: Trial, facts: dict[str, Any], best: dict[str, Any] | None) -> Row:
    return {
        "name": trial.name,
        "state": facts["state"],
        "params": trial.params,
        "best": best,
        "step": facts["step"],
        "point": trial.point,
        "repeat": trial.repeat,
        "lineage": [{key: each[key] for key in ("step", "donor", "params")} for each in trial.lineage],
        **{key: facts.get(key) for key in ("cause", "error", "overhead")},
    }
