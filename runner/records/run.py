"""A run directory as its readers see it."""

import os
from pathlib import Path
from typing import Any

from propcache.api import cached_property

from runner.common.errors import ConfigError, StorageError, nearest
from runner.records import history, manifests, parents, removal, timing
from runner.records.attempts import Attempt, age_of
from runner.records.manifests import Manifest
from runner.records.stored import Stored
from runner.storage import is_uri, open_store


class RunDir(Stored):
    """A stored run, as `runner.train` returns it. It reads the directory, so it can follow a run that is live."""

    RECORD = removal.RUN_RECORD

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> "RunDir":
        """Open the run in a folder or at a URI. Raises ConfigError if there is none."""
        run = cls(open_store(location))
        if not run.exists:
            run.refuse_if_half_removed()
            parent = Path(location).parent if os.sep in str(location) else Path("runs")
            others = [] if is_uri(str(location)) else [str(file.parent) for file in parent.glob("*/status.json")]
            raise ConfigError(f"{run.store.label} is not a run directory.{nearest(str(location), sorted(others))}")
        return run

    def __repr__(self) -> str:
        return f"<run {self.store.label}: {self.state} at step {self.step}>"

    @cached_property
    def record(self) -> dict[str, Any]:
        """The identity, the resolved config and where the code was. Each attempt holds a spare copy."""
        if record := self.store.get_record("run.json"):
            return record
        for attempt in reversed(Attempt.all(self.store)):
            if record := attempt.record.get("run"):
                return record
        raise StorageError(f"{self.store.label}/run.json is damaged, and no attempt holds a copy.")

    def write_record(self, record: dict[str, Any]) -> None:
        self.store.put_record(self.RECORD, record)
        self.record = record

    @property
    def config(self) -> dict[str, Any]:
        """The resolved config, as nested dicts."""
        return self.record["config"]

    @property
    def progress(self) -> dict[str, Any]:
        return next(filter(None, (attempt.progress for attempt in reversed(Attempt.all(self.store)))), {})

    @property
    def step(self) -> int:
        # progress.json is written on a timer, so a killed run may have saved beyond it.
        """How many steps the run has finished."""
        return max([self.progress.get("step", 0), *(manifest.step for manifest in self.checkpoints)])

    @property
    def parent(self) -> dict[str, Any] | None:
        """For a fork, the name and location of the run or file that it began from, and that step."""
        return parents.read(self.store)

    @property
    def has_stepped(self) -> bool:
        """A fork begins at its parent's step."""
        return self.step > (self.parent or {}).get("step", 0)

    @property
    def checkpoints(self) -> list[Manifest]:
        return manifests.catalogue(self.store)

    @property
    def best(self) -> dict[str, Any] | None:
        """The best score, as a dict of `metric`, `step`, `value` and `checkpoint`, or None if there is none yet.

        `checkpoint` is that checkpoint's folder, or None if it was not kept.
        """
        metric, mode = self.goal
        damaged = self.progress.get("damaged", [])
        ranked = manifests.ranked([each for each in self.checkpoints if each.name not in damaged], metric, mode)
        if ranked and self.config["checkpoint"]["keep_best"]:
            best = {"step": ranked[0].step, "value": ranked[0].scores[metric or ""]}
        else:
            best = self.progress.get("best") or {}
        if not best:
            return None
        folders = (self.store.child(each.folder).location for each in ranked if each.step == best["step"])
        return {"metric": metric, **best, "checkpoint": next(folders, None)}

    def metrics(self) -> list[dict[str, Any]]:
        """Read the history, as a list of rows. Each is a dict of `step` and the values that were logged there."""
        return history.read(self.store)

    def brief(self) -> dict[str, Any]:
        """What `runner ls` needs, from three files."""
        progress = self.progress
        best = progress.get("best")
        return {
            "name": self.name,
            "state": self.state,
            "step": progress.get("step", 0),
            "progress": progress.get("progress", 0.0),
            "best": {"metric": self.goal[0], **best} if best else None,
            "values": progress.get("values", {}),
            "config": self.config,
            "created": self.record["created"],
        }

    def summary(self) -> dict[str, Any]:
        """Return what `runner show --json` prints."""
        status = self.status
        progress = self.progress
        attempts = Attempt.all(self.store)
        failures = {attempt.number: attempt.failure for attempt in attempts}
        heartbeats = attempts[-1].heartbeats() if attempts and status["state"] == "running" else {}
        return {
            "name": self.name,
            "state": status["state"],
            "reason": status.get("reason"),
            "step": self.step,
            "epoch": progress.get("epoch", 0),
            "progress": progress.get("progress", 0.0),
            "attempts": len(attempts),
            "config": self.config,
            "best": self.best,
            "error": status.get("error"),
            "values": progress.get("values", {}),
            "checkpoints": [each.step for each in self.checkpoints],
            "lengths": self.record["lengths"],
            "lineage": self.record.get("lineage", []),
            "parent": self.parent,
            "failures": [
                {"attempt": number, "kind": failure.kind, "message": failure.message}
                for number, failure in failures.items()
                if failure
            ],
            "ranks": [
                {key: heartbeat[key] for key in ("rank", "host", "pid", "step", "phase")} | {"age": age_of(heartbeat)}
                for heartbeat in heartbeats.values()
            ],
            "time": timing.account(attempts),
            "commit": attempts[-1].record.get("commit") if attempts else None,
            "created": self.record["created"],
        }

    @property
    def goal(self) -> tuple[str | None, str | None]:
        return self.config["validate"]["metric"], self.config["validate"]["mode"]
