"""HyperBand with budgets that the caller states. Tune's own derives them from `max_t`, and takes no others."""

import math
from collections.abc import Sequence
from typing import Any

from ray.tune.schedulers import TrialScheduler

Rungs = Sequence[Sequence[int]]  # of one bracket: how many trials train, and up to which epoch


class HyperBand(TrialScheduler):
    """Successive halving in one bracket after another. Trials fill the brackets in the order of their points.

    A trial pauses at each rung until the rest of its bracket is there, so the result does not depend on concurrency.
    The sweep has to validate at every rung, and the last rung of each bracket is its train.length.
    """

    _time_attr = "epoch"

    def __init__(self, brackets: Sequence[Rungs]) -> None:
        super().__init__()
        self.brackets = brackets
        self._mode: str | None = None
        self._homes: dict[str, int] = {}  # each trial's bracket
        self._rungs = [0] * len(brackets)  # the one that each bracket is training up to
        # For each bracket, the trials that are still in it, with their loss at that rung once they are there.
        self._losses: list[dict[str, float | None]] = [{} for _ in brackets]

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: object) -> bool:
        self._mode = mode or self._mode
        return super().set_search_properties(metric, mode, **spec)

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        if trial.trial_id not in self._homes:  # a trial that is tried again keeps its bracket
            places = [at for at, rungs in enumerate(self.brackets) for _ in range(rungs[0][0])]
            self._homes[trial.trial_id] = places[len(self._homes)]
        self._losses[self._homes[trial.trial_id]][trial.trial_id] = None

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        bracket = self._homes[trial.trial_id]
        if result["epoch"] < self._pause_at(bracket):
            return self.CONTINUE
        losses = self._losses[bracket]
        losses[trial.trial_id] = result[self.metric] * (1 if self._mode == "min" else -1)
        self._halve_if_due(tune_controller, bracket)
        if trial.trial_id not in losses:
            return self.STOP
        return self.CONTINUE if losses[trial.trial_id] is None else self.PAUSE

    def on_trial_remove(self, tune_controller: Any, trial: Any) -> None:
        bracket = self._homes[trial.trial_id]
        if trial.trial_id in self._losses[bracket]:
            del self._losses[bracket][trial.trial_id]
            self._halve_if_due(tune_controller, bracket)

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        self.on_trial_remove(tune_controller, trial)

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        self.on_trial_remove(tune_controller, trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        owing = (name for losses in self._losses for name, loss in losses.items() if loss is None)
        trials = map(tune_controller.get_trial, owing)
        return next((trial for trial in trials if trial.status in ("PENDING", "PAUSED")), None)

    def _pause_at(self, bracket: int) -> float:
        rungs = self.brackets[bracket]
        rung = self._rungs[bracket]
        return rungs[rung][1] if rung < len(rungs) - 1 else math.inf

    def _halve_if_due(self, tune_controller: Any, bracket: int) -> None:
        losses = self._losses[bracket]
        known = {name: loss for name, loss in losses.items() if loss is not None}
        if not losses or len(known) < len(losses):
            return
        self._rungs[bracket] += 1
        survivors = self.brackets[bracket][self._rungs[bracket]][0]
        ranked = sorted(known, key=known.__getitem__)
        losses.clear()
        losses.update(dict.fromkeys(sorted(ranked[:survivors])))
        for name in ranked[survivors:]:
            tune_controller.stop_trial(tune_controller.get_trial(name))
