"""A trial's run in a thread of its actor, going on to its next validation whenever Tune asks for a result."""

import queue
import threading
from collections.abc import Callable

from runner.common.log import warn
from runner.lifecycle.trial import Outcome
from runner.records import lease
from runner.records.attempts import Attempt
from runner.records.reports import Referee, Report, Verdict
from runner.storage import Store
from runner.sweeps.tuner import checkpoints
from runner.watchdog.signals import let_children_hear_sigterm

_LOOK_SECONDS = 1.0


class Segment:
    """From a start or a restore until the run ends or Tune stops it. The run saves before each report."""

    def __init__(self, run: Store, lease_id: str, heard: int, work: Callable[[Referee], Outcome]) -> None:
        """`heard` is the last step that Tune has a result of."""
        self._run = run
        self._lease = lease_id
        self._heard = heard
        self._messages: queue.SimpleQueue[Report | Outcome] = queue.SimpleQueue()
        self._verdicts: queue.SimpleQueue[Verdict] = queue.SimpleQueue()
        self._waits = False  # for the verdict on a report that Tune has
        self.is_ending = False
        self._thread = threading.Thread(target=self._work, args=(work,), name="runner-trial")
        self._thread.start()

    def next(self) -> Report | Outcome:
        if self._waits:
            checkpoints.note_passed(self._run, self._heard)
            self._verdicts.put("continue")
        message = self._messages.get()
        self._waits = isinstance(message, Report)
        return message

    def end(self) -> None:
        """Returns when the run has saved and stopped."""
        self.is_ending = True
        self._verdicts.put("pause")
        while self._thread.is_alive():
            lease.request_stop(self._run, self._lease)  # again, since the run may not have had its lease yet
            self._thread.join(_LOOK_SECONDS)
        self._run.delete(f"claims/{self._lease}.stop")

    def _work(self, work: Callable[[Referee], Outcome]) -> None:
        let_children_hear_sigterm()
        outcome = work(self._ask)
        try:
            for text in outcome.warnings:  # Ray passes an actor's output on to the script
                warn(f"{self._run.name}: {text}")
        finally:
            self._messages.put(outcome)

    def _ask(self, attempt: Attempt, report: Report) -> Verdict:
        if self.is_ending:
            return "pause"
        # A restart goes through steps that Tune has judged. The last result waits for the tests' scores.
        if report.step <= self._heard or report.final:
            return "continue"
        self._heard = report.step
        self._messages.put(report)
        while True:
            try:
                return self._verdicts.get(timeout=_LOOK_SECONDS)
            except queue.Empty:
                # Tune may keep this actor for later without a word, and continue the trial in another.
                if lease.stop_requested(self._run, self._lease):
                    return "pause"
