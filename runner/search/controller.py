"""What a sweep does next. Each decision is in the journal before anyone acts on it."""

import dataclasses
import json
import math
import pickle
import time
from collections.abc import Callable
from typing import Any, Literal

from ray import cloudpickle

from runner.common.errors import ConfigError
from runner.common.log import warn
from runner.lifecycle import donors, hangs
from runner.lifecycle.restarts import Restarts
from runner.lifecycle.trial import LEASE_PREFIX, Outcome, TrialSegment
from runner.records import lease, sweep
from runner.records.attempts import Failure
from runner.records.journal import Event, Journal, Trial
from runner.records.reports import Report, Verdict
from runner.records.run import RunDir
from runner.records.stored import write_status
from runner.search import schedulers, snapshot
from runner.search.algorithms import SearchAlgorithm
from runner.search.plan import Plan
from runner.search.retention import Retention

FIRST_FEW = 4
_MOST_WARNINGS = 20
Listener = Callable[[Trial], object]


class SweepController:
    """Decides which trial runs next, and whether it goes on. It starts no process, and knows no running Ray.

    Whoever runs the trials calls `next` for each free slot, then `hear` for each report, then `close` or `lose`.
    """

    def __init__(
        self, plan: Plan, journal: Journal, algorithm: SearchAlgorithm, provenance: dict[str, Any], retry: bool
    ) -> None:
        self.plan = plan
        self.journal = journal
        self.store = journal.store
        self.algorithm = algorithm
        self.provenance = provenance
        self.active: dict[str, TrialSegment] = {}
        self.halted = False  # no further segment starts
        self.hopeless: Trial | None = None  # the failure that has ended the sweep
        self._listeners: dict[str, list[Listener]] = {"start": [], "exploit": [], "end": []}
        count = plan.settings.keep_best
        self._retention = Retention(journal, count, (plan.metric, plan.mode)) if count else None
        self._first: set[int] = set()  # the points that this command began with
        self._began: dict[str, float] = {}
        self._overhead: dict[str, float] = {}
        self._restarts: dict[str, Restarts] = {}
        self._warned: set[str] = set()
        for trial in journal.trials.values():
            if retry and trial.end and trial.end["state"] == "failed":
                journal.append({"event": "retry", "trial": trial.name})
        self._retain(journal.points)

    @property
    def wants_points(self) -> bool:
        return not self.algorithm.exhausted and len(self.journal.points) < (self.plan.trials or math.inf)

    @property
    def is_unfinished(self) -> bool:
        return bool(self.journal.unended) or self.wants_points

    @property
    def is_over(self) -> bool:
        return not self.active and (self.halted or not self.is_unfinished)

    @property
    def work_left(self) -> float:
        """How many trials may yet need a slot."""
        if self.halted:
            return 0
        points = (self.plan.trials or math.inf) - len(self.journal.points) if self.wants_points else 0
        return len(self.journal.unended) + points * self.plan.repeats.count

    def listen(self, moment: Literal["start", "exploit", "end"], listener: Listener) -> None:
        self._listeners[moment].append(listener)

    def halt(self) -> None:
        self.halted = True

    def next(self) -> TrialSegment | None:
        self._catch_up()
        while not self.halted:
            with self.journal.in_one_write():
                trial = self._interrupted() or self._chosen()
            if not trial:
                break
            if len(self._first) < FIRST_FEW:
                self._first.add(trial.point)
            if segment := self._segment(trial):
                self.active[trial.name] = segment
                self._began[trial.name] = time.monotonic()
                self._tell("start", trial)
                return segment
        return None

    def hear(self, name: str, report: Report) -> Verdict:
        """The answer to a trial's score: continue, pause, prune or finish. The search algorithm decides which."""
        trial = self.journal.trials[name]
        # A trial that was restarted goes through steps that have been judged.
        if trial.order == "continue" and report.step > trial.reported:
            self._record({"event": "report", "trial": name, **dataclasses.asdict(report)})
        return trial.order if report.step >= trial.reported else "continue"

    def close(self, name: str, outcome: Outcome) -> None:
        del self.active[name]
        elapsed = time.monotonic() - self._began.pop(name)
        self._overhead[name] = self._overhead.get(name, 0) + elapsed - outcome.seconds
        for text in outcome.warnings:
            if text not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(text)
                warn(f"{name}: {text}")
        if outcome.state not in ("stopped", "again"):
            self._end(self.journal.trials[name], outcome)

    def lose(self, name: str, message: str) -> None:
        """The trial's process has died, or its watchdog has ended it."""
        run = RunDir(self.store.child(name))
        lease.revoke(run.store, LEASE_PREFIX)
        allowed = self.active[name].config.workers.restarts
        budget = self._restarts.setdefault(name, Restarts(run.store.location, allowed))
        final = budget.judge([Failure("lost", message, 0)])
        if final and final.stopped:
            write_status(run.store, {"state": "stopped", "reason": hangs.reason(final)})
            self.close(name, Outcome("stopped"))
        elif final:
            self.close(name, self._conclude(run, "failed", final.kind, str(final)))
        else:
            told = run.summary()["failures"][-1:] if run.exists else []
            warn(f"{name}: {told[0]['message'] if told else message} Restarting (time {budget.used}).")
            self.close(name, Outcome("stopped"))

    def abandon(self, name: str) -> None:
        """The segment has been called off, or its process ended on purpose."""
        del self.active[name]
        lease.revoke(self.store.child(name), LEASE_PREFIX)

    def save(self) -> bytes:
        """The search algorithm, so that a restore need not take it through the whole journal."""
        try:
            return cloudpickle.dumps((self.journal.events[: self.algorithm.heard][-1:], self.algorithm))
        except (TypeError, pickle.PicklingError):  # such as a searcher with an open database
            return b""

    def restore(self, saved: bytes) -> None:
        """Takes the saved search algorithm in place of the new one, or raises an error that says why not."""
        if not saved:
            raise ValueError("the searcher or the scheduler could not be pickled")
        last, algorithm = snapshot.loads(saved)
        if json.dumps(self.journal.events[algorithm.heard - 1 : algorithm.heard]) != json.dumps(last):
            raise ValueError("it is ahead of a journal that has lost its end")
        self.algorithm = algorithm

    def _interrupted(self) -> Trial | None:
        for trial in self.journal.unended.values():
            is_ending = trial.order in ("prune", "finish")
            is_under_way = trial.started and trial.order == "continue"
            if trial.name not in self.active and (is_ending or is_under_way):
                return trial
        return None

    def _chosen(self) -> Trial | None:
        name = self._unstarted() if schedulers.only_stops(self.algorithm.scheduler) else self._schedulers_choice()
        if not name and not self.active and self.wants_points and not self.journal.unended:
            warn("The searcher suggests no further point, although no trial is running.")
            self.algorithm.stop_suggesting()
        if not name or name in self.active:  # it may still be leaving after its pause
            return None
        self._record({"event": "run", "trial": name})
        return self.journal.trials[name]

    def _unstarted(self) -> str | None:
        if all(trial.started for trial in self.journal.unended.values()):
            self._add_point()
        return next((trial.name for trial in self.journal.unended.values() if not trial.started), None)

    def _schedulers_choice(self) -> str | None:
        # Such a scheduler plans with its whole population, and a searcher that learns is kept just one ahead.
        self._unstarted()
        while not self.algorithm.adapts and self.plan.trials and self._add_point():
            pass
        name = self.algorithm.choose()
        if not name and not self.active and self.journal.unended:
            self._record({"event": "nudge"})
            earliest = min(self.journal.unended.values(), key=lambda trial: trial.reported)
            name = self.algorithm.choose()
            if not name and earliest.order in ("pause", "continue"):
                name = earliest.name
        return name

    def _add_point(self) -> bool:
        self._catch_up()
        number = len(self.journal.points)
        params = self.algorithm.suggest(number) if self.wants_points else None
        if params is None:
            return False
        repeats = self.plan.repeats.count
        names = [f"trial-{number:04d}"]
        if repeats > 1:
            names = [f"{names[0]}-{repeat}" for repeat in range(repeats)]
        self._record({"event": "add", "point": number, "trials": names, "params": params})
        return True

    def _segment(self, trial: Trial) -> TrialSegment | None:
        """None where the trial can be ended without running it."""
        run = RunDir(self.store.child(trial.name))
        lease.revoke(run.store, LEASE_PREFIX)  # an earlier command's worker may have outlived it
        if trial.order == "prune" and max((each.step for each in run.checkpoints), default=0) >= trial.reported:
            self._end(trial, self._conclude(run, "pruned"))
            return None
        try:
            config = self.plan.config(trial.params, trial.repeat, trial.name, self.store)
        except ConfigError as error:
            self._end(trial, self._conclude(run, "failed", "usage", str(error)))
            return None
        return TrialSegment(
            config,
            lease.new_id(LEASE_PREFIX),
            self.provenance,
            reports=self.algorithm.scheduler is not None,
            saves_reports=schedulers.exploits(self.algorithm.scheduler),
            lineage=trial.lineage,
        )

    def _conclude(self, run: RunDir, state: str, cause: str | None = None, error: str | None = None) -> Outcome:
        """For a trial that has no process to do it."""
        if run.exists:
            write_status(run.store, {"state": state, "error": error})
        return Outcome(state, cause=cause, error=error, **sweep.account(run))

    def _end(self, trial: Trial, outcome: Outcome) -> None:
        end = {key: getattr(outcome, key) for key in ("state", "step", "best", "scores", "cause", "error")}
        overhead = self._overhead.pop(trial.name, None) if outcome.seconds else None
        self._record({"event": "end", "trial": trial.name, "end": end | {"overhead": overhead}})
        self._tell("end", trial)
        self._retain([self.journal.points[trial.point]])
        if outcome.cause == "unscored" or (trial.point in self._first and self._all_fail()):
            self.halted = True
            self.hopeless = trial

    def _all_fail(self) -> bool:
        if len(self._first) < FIRST_FEW or not all(each.end for at in self._first for each in self.journal.points[at]):
            return False
        ends = (trial.end for trial in self.journal.trials.values() if trial.end)
        return not any(end["best"] and end["state"] != "failed" for end in ends)

    def _retain(self, points: list[list[Trial]]) -> None:
        if self._retention:
            for trial in self._retention.consider(points):
                self.journal.append({"event": "trim", "trial": trial.name})

    def _catch_up(self) -> None:
        """Not before it is needed, since a saved search algorithm may yet take the new one's place."""
        for event in self.journal.events[self.algorithm.heard :]:
            self.algorithm.replay(event)

    def _record(self, event: Event) -> None:
        self._catch_up()
        effects = self.algorithm.hear(event)
        for effect in effects.values():
            for key in ("offer", "inherit"):
                if key in effect:
                    donors.put(self.store, effect[key])
        self.journal.append(event | {"effects": effects} if effects else event)
        for name, effect in effects.items():
            if "inherit" in effect:
                self._tell("exploit", self.journal.trials[name])
        if schedulers.exploits(self.algorithm.scheduler) and event["event"] in ("report", "end"):
            self._clear_donors()

    def _clear_donors(self) -> None:
        """Of PBT's copies of checkpoints, only those stay that a trial may yet start from."""
        alive = [trial for trial in self.journal.trials.values() if not trial.end or trial.end["state"] == "failed"]
        offers = [trial.offer for trial in self.journal.unended.values() if trial.offer]
        owed = [trial.lineage[-1] for trial in alive if trial.heir]
        donors.clear(self.store, offers + owed)

    def _tell(self, moment: str, trial: Trial) -> None:
        for listener in self._listeners[moment]:
            listener(trial)
