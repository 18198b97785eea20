"""The Tune actor that serves one trial segment after another."""

import pickle
import queue
import threading
from typing import Any

import ray
from ray import tune

from runner.cluster import worker
from runner.cluster.nodes import Need
from runner.lifecycle.placement import Placement
from runner.lifecycle.trial import Outcome, TrialSegment
from runner.records.attempts import Attempt
from runner.records.reports import Report, Verdict
from runner.sweeps import trial
from runner.sweeps.reservation import reservation
from runner.watchdog.signals import let_children_hear_sigterm


class TrialActor(tune.Trainable):
    """Training runs in a new thread for each segment, and each of Tune's steps waits for its next message."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory | None:
        return reservation(config) if "bundle" in config else None

    def setup(self, config: dict[str, Any]) -> None:
        self._messages: queue.SimpleQueue[Report | Outcome] = queue.SimpleQueue()
        self._verdicts: queue.SimpleQueue[Verdict] = queue.SimpleQueue()
        self._used = False

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def assign(self, segment: TrialSegment, on_ray: Need | None) -> None:
        """`on_ray` is what each worker needs, for a trial that runs Ray Train."""
        placement = Placement(node=ray.get_runtime_context().get_node_id(), gpu=worker.own_gpu(), reused=True)
        arguments = (segment, on_ray or placement, self._used)
        threading.Thread(target=self._work, args=arguments, name="runner-trial").start()
        self._used = True

    def answer(self, verdict: Verdict) -> None:
        self._verdicts.put(verdict)

    def step(self) -> dict[str, Any]:
        return {"message": pickle.dumps(self._messages.get())}

    def _work(self, segment: TrialSegment, where: Placement | Need, used: bool) -> None:
        let_children_hear_sigterm()
        self._messages.put(trial.run(segment, where, self._ask, used=used))

    def _ask(self, attempt: Attempt, report: Report) -> Verdict:
        self._messages.put(report)
        return self._verdicts.get()
