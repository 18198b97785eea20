"""`runner sweep`: start or continue a sweep."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from runner.cluster import connection
from runner.common import arguments, log
from runner.common.errors import ConfigError, RunFailed, RunnerError, Stopped, StorageError
from runner.common.log import say
from runner.config import identity, sources, yaml_file
from runner.config.merge import Overrides
from runner.device import torch_version
from runner.driver import preflight
from runner.driver.signals import Stopper, ask_to_save
from runner.driver.trackers import TrackerProcess
from runner.driver.train import set_aside, take
from runner.lifecycle import admission, functions, hangs, predecessors, provenance
from runner.records import cadence, lease
from runner.records.journal import Journal
from runner.records.stored import write_status
from runner.records.sweep import BEST_CONFIG, COMMAND, SweepDir
from runner.search import load
from runner.search.plan import Plan
from runner.sweeps import subject
from runner.tracking.terminal import leaderboard
from runner.tracking.terminal.sweep import SweepConsole

if TYPE_CHECKING:
    from runner.search.algorithms import SearchAlgorithm
    from runner.search.controller import SweepController

_STATUS_SECONDS = 5.0
_ONLY_LAST_VALUES = "# The best trial's last values. It took other trials' weights, so this does not repeat it.\n"


def sweep(
    config: sources.Source,
    overrides: Overrides = (),
    *,
    space: Mapping[str, Any] | None = None,
    trials: int | None = None,
    search: Any = None,
    scheduler: Any = None,
    name: str | None = None,
    seed: int | None = None,
    repeats: int | Mapping[str, Sequence[Any]] | None = None,
    metrics: Sequence[str] | None = None,
    concurrency: int | str | None = None,
    time_budget: str | None = None,
    start: Sequence[Mapping[str, Any]] | None = None,
    keep_best: int | None = None,
    retry_failed: bool = False,
    fresh: bool = False,
    quiet: bool = False,
) -> SweepDir:
    """Start or continue a sweep, as `runner sweep` does, and return it.

    `config` is a sweep's file, or with `space` anything that `train` takes. The keywords from `space` to `keep_best`
    are the keys of a sweep's file. `space`, `search` and `scheduler` also take Ray Tune's own objects. `retry_failed`
    continues the trials that have failed. `fresh` and `quiet` are as for `train`.

    Raises ConfigError or RunFailed. After Ctrl-C or SIGTERM it saves, and then raises KeyboardInterrupt or SystemExit.
    """
    arguments.check("'space'", space, Mapping | None, "a mapping such as {'params.lr': {'loguniform': [1e-4, 1e-1]}}")
    arguments.check("'start'", start, Iterable | None, "a list of points, such as [{'params.lr': 0.01}]")
    arguments.check_flags(retry_failed=retry_failed, fresh=fresh, quiet=quiet)
    keywords = {
        "space": dict(space) if space else space, "start": list(start) if start else start, "trials": trials,
        "search": search, "scheduler": scheduler, "name": name, "seed": seed, "repeats": repeats,
        "concurrency": concurrency, "time_budget": time_budget, "keep_best": keep_best, "metrics": metrics,
    }  # fmt: skip
    with log.scope(), log.unbreakable(), log.quiet(quiet):
        given = {key: value for key, value in keywords.items() if value is not None}
        overrides = sources.checked(overrides)
        is_typed = arguments.is_path(config) and isinstance(overrides, list) and given.keys() <= {"name"}
        command = {"file": str(config), "overrides": overrides, "launch": os.getcwd()} if is_typed else None
        plan = Plan(load.read(*subject.split(config, overrides), given))
        torch_version.warn_if_untested()
        return SweepLaunch(plan, retry_failed, command).run(fresh)


class SweepLaunch:
    """One command's work on a sweep: it takes the directory, runs the trials, and records how the sweep ended."""

    def __init__(self, plan: Plan, retry: bool, command: dict[str, Any] | None = None) -> None:
        self.plan = plan
        self.retry = retry
        self.command = command
        self.store = plan.store
        self._started = self._noted = time.monotonic()
        self._earlier_seconds = 0.0
        self._active: Collection[str] = ()  # the trials that are running
        self._halted: dict[str, str] = {}  # the lease of each that was running when the sweep was to stop

    def run(self, fresh: bool = False) -> SweepDir:
        algorithm = self._algorithm()
        preflight.check(self.plan.example, typed=True, resuming=False)
        if not fresh and not self.plan.settings.name:
            earlier = predecessors.of_sweep(self.store, self.plan.identity, self.plan.example)
            self.store = earlier.store if earlier else self.store
        self._check_function()
        if SweepDir(self.store).exists and (fresh or self._only_failed_with_other_settings()):
            set_aside(self.store, "sweep")
        self._admit()
        with contextlib.ExitStack() as stack:
            stopper = Stopper(take(lease.Lease(self.store), stack), polled=True)
            stack.enter_context(stopper.telling(stop=lambda: True, save=self._ask_to_save))  # `_tick` sees a stop
            stack.enter_context(stopper.listening())
            self._admit()
            self._register()
            if self.command:
                self.store.put_record(COMMAND, self.command)
            else:
                self.store.delete(COMMAND)
            self._sweep(algorithm, stopper, fresh)
        stored = SweepDir(self.store)
        if stored.state == "stopped":
            stopper.pass_on()
        return stored

    @property
    def _seconds(self) -> float:
        """Over all the commands that have run this sweep."""
        return self._earlier_seconds + time.monotonic() - self._started

    @property
    def _is_out_of_time(self) -> bool:
        budget = self.plan.settings.time_budget
        return budget is not None and self._seconds >= budget.seconds

    def _check_function(self) -> None:
        code = self.plan.example.captured
        if code and not self.plan.settings.name:
            self.store = functions.choose(SweepDir(self.store), code, lambda each: each.state == "finished").store
        functions.check(self.plan.example, travels=True, resuming=SweepDir(self.store).exists)

    def _algorithm(self) -> "SearchAlgorithm":
        from runner.search import schedulers, searchers
        from runner.search.algorithms import SearchAlgorithm

        plan = self.plan
        return SearchAlgorithm(
            searchers.build(plan), schedulers.build(plan), plan.space, plan.settings.seed, (plan.metric, plan.mode)
        )

    def _changes(self, exempt: list[str]) -> list[str]:
        return identity.difference(SweepDir(self.store).record["identity"], self.plan.identity, exempt)

    def _only_failed_with_other_settings(self) -> bool:
        """Correcting what made every trial fail should not cost the name."""
        stored = SweepDir(self.store)
        if stored.state != "failed" or any(each["best"] for each in stored.trials):
            return False
        example = self.plan.example
        return bool(self._changes(admission.exempt(example) if self.retry else example.per_machine))

    def _admit(self) -> None:
        if not SweepDir(self.store).exists:
            if SweepDir(self.store).is_taken:
                raise ConfigError(
                    f"{self.store.label} holds files that are not a sweep. Choose another name or storage."
                )
        elif changes := self._changes(admission.exempt(self.plan.example)):
            lines = "".join(f"  {line}\n" for line in changes)
            raise ConfigError(
                f"Sweep '{self.store.name}' was started with other settings:\n"
                f"{lines}Give it a new name, or use --fresh."
            )
        elif first := SweepDir(self.store).first_run():
            admission.refuse_other_code(self.plan.example, first, f"Sweep '{self.store.name}'")

    def _register(self) -> None:
        plan = self.plan
        stored = SweepDir(self.store)
        if stored.exists:
            plan.fix_time(datetime.fromisoformat(stored.record["created"]))
            self._earlier_seconds = stored.status.get("seconds", 0.0)
            self._report_changes(stored)
            functions.report_changes(plan.example.captured, self.store, "sweep")
        adds_trials = not stored.exists or stored.state != "finished" or self.retry
        adds_trials = adds_trials or plan.trials != stored.record["trials"]
        record = {
            "created": plan.draft.now.isoformat(),
            "identity": plan.identity,
            **plan.description,
            "both_ends": True,  # of a whole-number range with a step of 1
        }
        for name in (SweepDir.RECORD, f"journal/{SweepDir.RECORD}"):
            self.store.put_record(name, record)
        if plan.example.captured and adds_trials:  # or else the stored one is what made every result
            plan.example.captured.write(self.store)

    def _report_changes(self, stored: SweepDir) -> None:
        for line in self._changes(self.plan.example.per_machine):
            say(f"For the trials that are still to run or to end, {line}.")
        widened = [each.key for each in self.plan.space if each.has_unit_step]
        if widened and not stored.record.get("both_ends") and self.plan.settings.search != "optuna":
            say(
                f"This sweep's points so far never had the upper end of {', '.join(widened)}. "
                "They stay, and new ones are drawn from the whole range."
            )

    def _sweep(self, algorithm: "SearchAlgorithm", stopper: Stopper, fresh: bool) -> None:
        from runner.search.controller import SweepController

        status: dict[str, Any] = {"state": "failed", "error": "The driver ended in an error."}
        try:
            self._note({"state": "running"}, stopper)
            say(f"Sweep '{self.store.name}' is in {self.store.label}.")
            facts = provenance.collect(self.plan.draft.file.parent)
            controller = SweepController(self.plan, Journal(self.store), algorithm, facts, self.retry)
            self._supervise(controller, stopper)
            interrupted = stopper.requested and controller.is_unfinished
            stopper.note(None)  # a signal from here on has nothing left to stop
            self._write_best()
            status = self._conclude(controller, interrupted)
        except RunnerError as error:
            status = {"state": "failed", "error": str(error)}
            raise
        finally:
            if status["state"] == "failed":
                with contextlib.suppress(StorageError):  # or it would hide the first error
                    self._note(status, stopper)
            else:
                self._note(status, stopper)
                written_name = self.plan.spec.document.value.get("name")
                command = admission.command_to_continue(self.store.name, written_name, fresh)
                say(leaderboard.final(SweepDir(self.store).summary(), self.store, command))

    def _supervise(self, controller: "SweepController", stopper: Stopper) -> None:
        """Runs the trials, with the terminal, the trackers and the signals attached."""
        plan = self.plan
        self._active = controller.active
        console = SweepConsole(controller.journal, (plan.metric, plan.mode), plan.trials, plan.repeats.count)
        trackers = TrackerProcess(plan.example.log, self.store)
        controller.listen("start", lambda trial: trackers.follow(self.store.child(trial.name)))
        controller.listen("exploit", console.exploited)
        controller.listen("end", console.ended)
        controller.listen("end", lambda trial: trackers.end(self.store.child(trial.name)))
        if self._is_out_of_time:
            controller.halt()
        with SweepDir(self.store).guarded(), contextlib.suppress(Stopped), trackers.running(), console.showing():
            if not controller.is_over:
                self._run_trials(controller, lambda: self._tick(controller, console, stopper))

    def _ask_to_save(self) -> None:
        for name in list(self._active):
            ask_to_save(self.store.child(name))

    def _run_trials(self, controller: "SweepController", tick: Callable[[], bool]) -> None:
        config = self.plan.example
        wanted = self.plan.settings.concurrency
        fit = max(1, connection.local_room(config.workers) // config.workers.most) if wanted == "auto" else wanted
        runs = min(fit, (self.plan.trials or math.inf) * self.plan.repeats.count)
        with connection.connected(config, int(runs)) as embedded:
            from runner.sweeps.tune import run_trials

            run_trials(controller, embedded, tick)

    def _tick(self, controller: "SweepController", console: SweepConsole, stopper: Stopper) -> bool:
        if stopper.requested or self._is_out_of_time:
            controller.halt()
            self._halted |= {name: segment.lease for name, segment in controller.active.items()}
        if console.refresh(list(controller.active)):
            with contextlib.suppress(StorageError):
                if stopper.lease.lost:
                    raise RunFailed("Another command has taken this sweep over.")
                stopper.poll()
                if time.monotonic() - self._noted > max(_STATUS_SECONDS, cadence.of(self.store).usage):
                    self._note({"state": "running"}, stopper)
        return stopper.urgent

    def _note(self, status: dict[str, Any], stopper: Stopper) -> None:
        self._noted = time.monotonic()
        if not stopper.lease.lost:
            write_status(self.store, status | {"seconds": self._seconds})

    def _write_best(self) -> None:
        if best := SweepDir(self.store).best:
            values = self.plan.best_config(
                best["params"], best["repeat"], f"{self.store.name}-{best['name']}", self.store
            )
            note = _ONLY_LAST_VALUES if best["lineage"] else ""
            self.store.put(BEST_CONFIG, (note + yaml_file.dump(values)).encode())

    def _conclude(self, controller: "SweepController", interrupted: bool) -> dict[str, Any]:
        if controller.hopeless and controller.hopeless.end and controller.hopeless.end["cause"] == "unscored":
            raise ConfigError(controller.hopeless.end["error"])
        if interrupted and not controller.hopeless:
            return {"state": "stopped", "reason": hangs.among_trials(self.store, self._halted)}
        summary = SweepDir(self.store).summary()
        trials = summary["trials"]
        if not summary["best"] or not any(each["state"] == "finished" and each["best"] for each in trials):
            raise RunFailed(
                leaderboard.failure(trials, self.plan.metric, early=controller.is_unfinished, late=self._is_out_of_time)
            )
        return {"state": "finished", "reason": "its time_budget is spent" if controller.is_unfinished else None}
