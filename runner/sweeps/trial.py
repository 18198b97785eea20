"""A sweep's trial as the ordinary run that it is, launched from its actor."""

import contextlib
import dataclasses
import re
import traceback
from typing import TYPE_CHECKING, Any

from runner.cluster.nodes import Need
from runner.common import log
from runner.common.errors import ConfigError, RunnerError, StorageError
from runner.device import process_reset
from runner.driver import in_process
from runner.driver.signals import Stopper
from runner.driver.train import Launch
from runner.lifecycle import donors, node_checks
from runner.lifecycle.job import Job
from runner.lifecycle.placement import Placement
from runner.lifecycle.restarts import Restarts
from runner.lifecycle.trial import Outcome, TrialSegment
from runner.records import lease, logs, reports, sweep
from runner.records.attempts import Attempt
from runner.records.reports import Referee
from runner.records.run import RunDir
from runner.storage import open_store

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup

# How libraries refuse what may be done once in a process, such as registering a name or sizing a thread pool.
_SECOND_TIME = re.compile(r"already|twice|duplicate|more than once|multiple times|cannot set number of", re.I)


def run(
    segment: TrialSegment,
    where: Placement | Need,
    referee: Referee,
    *,
    used: bool = False,
    reserved: "PlacementGroup | None" = None,
) -> Outcome:
    """`where` is this process's placement, or what each Ray Train worker needs. `used` if it has served a trial.

    `reserved` has a bundle for each worker, where Ray Train is not to reserve its own.
    """
    try:
        segment = dataclasses.replace(segment, config=segment.config.on_this_node())
        if problem := _unfit(segment, where, used):
            return Outcome("unfit", error=problem)
        launch = _TrialLaunch(segment, where, referee, reserved)
        with log.scope(), process_reset.cleared():
            ending = launch.to_its_end()
        stored = RunDir(launch.store)
        if used and not stored.step and _needs_a_new_process(ending):
            return Outcome("again", spent=True)
        return Outcome(**ending, **sweep.account(stored), warnings=_warnings(stored), spent=not process_reset.is_fit())
    except StorageError as error:
        return Outcome("failed", cause="storage", error=str(error))
    except BaseException:  # the sweep would wait for ever
        return Outcome("failed", cause="bug", error=traceback.format_exc(), spent=True)


def _needs_a_new_process(ending: dict[str, Any]) -> bool:
    return ending.get("cause") == "bug" and bool(_SECOND_TIME.search(ending["error"].splitlines()[-1]))


def _unfit(segment: TrialSegment, where: Placement | Need, used: bool) -> str | None:
    try:
        if segment.sweep_lease and not used:
            node_checks.check_storage(open_store(segment.config.storage_location), segment.sweep_lease)
        if isinstance(where, Placement):
            node_checks.check_files(segment.config, segment.paths)
    except ConfigError as error:
        return str(error)
    return None


def _warnings(run: RunDir) -> list[str]:
    attempt = Attempt.latest(run.store)
    lines = logs.LogReader(attempt.store).new_lines() if attempt else ()
    return [line.removeprefix(log.WARNING) for _, line in lines if line.startswith(log.WARNING)]


def _cause(error: RunnerError, status: dict[str, Any]) -> str:
    if status.get("error") == str(error) and status.get("cause"):
        return status["cause"]
    return "usage" if isinstance(error, ConfigError) else "storage"


class _TrialLaunch(Launch):
    """A launch whose checks, trackers and terminal are its sweep's."""

    def __init__(
        self, segment: TrialSegment, where: Placement | Need, referee: Referee, reserved: "PlacementGroup | None"
    ) -> None:
        self.reserved = reserved
        self.segment = segment
        self.where = where
        self.referee = referee
        asks = referee if isinstance(where, Placement) else reports.ask_through_files
        super().__init__(
            segment.config,
            in_process=isinstance(where, Placement),
            referee=asks if segment.reports else None,
            saves_reports=segment.saves_reports,
            paths=segment.paths,
        )
        self.lease = lease.Lease(self.store, segment.lease)

    def to_its_end(self) -> dict[str, Any]:
        stored = RunDir(self.store)
        try:
            if donors.is_owed(stored, self.segment):
                with self.lease.held():
                    donors.inherit(stored, self.segment)
            status = self.run().status
        except RunnerError as error:
            return {"state": "failed", "error": str(error), "cause": _cause(error, stored.status)}
        return {"state": status["state"], "seconds": status.get("seconds", 0.0)}

    def _check(self) -> None:
        """The sweep has done it."""

    def _start_trackers(self, stack: contextlib.ExitStack) -> None:
        if self.segment.feeds_trackers:
            super()._start_trackers(stack)

    def _report(self, state: str, seconds: float, fresh: bool) -> None:
        """Whoever schedules the trials says how each has ended, and how to go on."""

    def _provenance(self) -> dict[str, Any]:
        return self.segment.provenance

    def _showing(self, stopper: Stopper) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _attempts(self, job: Job, stopper: Stopper) -> dict[str, Any]:
        restarts = Restarts(job.location, self.config.workers.restarts, job.lease)
        if isinstance(self.where, Placement):
            return in_process.train(job, restarts, stopper, self.where)
        from runner.cluster.train import train

        self._write_status({"state": "running"}, stopper)
        relay = reports.Relay(self.lease, self.referee if self.segment.reports else None)
        return train(job, restarts, self.where, relay.look, patient=not self.reserved, reserved=self.reserved)
