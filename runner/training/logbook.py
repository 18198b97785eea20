"""From a logged value to its row in the history."""

import itertools
import time
from collections.abc import Iterable, Mapping
from typing import Any

from runner.common.clock import Clock
from runner.records.media import Media
from runner.training import gpu_notes
from runner.training.context import Context
from runner.training.guards import StepGuard
from runner.training.metrics import Meter, scalar
from runner.training.resume import Resume
from runner.training.step import Step
from runner.watchdog.heartbeat import Phase


class Logbook:
    """Values wait in the meter until they are flushed, which is when the host waits for the device."""

    def __init__(self, context: Context, clock: Clock, resume: Resume, guard: StepGuard) -> None:
        is_virtual = bool(context.settings.train.virtual_workers)
        self.meter = Meter(context.group, reads_freely=guard.reads_freely, outlasts_resizing=is_virtual)
        self.latest: dict[str, tuple[int, float]] = {}  # each key's step and value
        if resume.saved:
            self.meter.load_state_dict(resume.saved["meter"])
            self.latest = resume.saved["boundary"]["latest"]
        # The same without their steps. It is replaced and never changed, since another thread reads it.
        self.values = {key: value for key, (_, value) in self.latest.items()}
        self._context = context
        self._clock = clock
        self._resume = resume
        self._guard = guard
        self._awaited = clock.step  # the last step that the device is known to have finished
        self._logged_at: dict[int, float] = {}  # the wall time of each step whose values still wait

    def log(self, values: Mapping[str, Any], step: Step | None) -> None:
        """What the user logs, during a step or between two."""
        context = self._context
        context.heartbeat.tick()
        if self._resume.is_replaying or not context.trains:
            return
        number = step.number if step else self._clock.step
        self._logged_at[number] = time.time()
        if not step or any(issubclass(kind, Media) for kind in set(map(type, values.values()))):
            for key, value in values.items():
                if isinstance(value, Media):
                    if context.group.is_main:
                        self.meter.point(key, context.recorder.store_media(value.encode()), number)
                elif not step:
                    self.meter.point(key, scalar(key, value), number)
            values = {key: value for key, value in values.items() if not isinstance(value, Media)}
        if step:
            self.meter.latest(values, number, step.samples, part=step.part.number if step.part else 0)

    def values_now(self) -> dict[str, float]:
        """Those that have been flushed for the step that ended last."""
        return {key: value for key, (step, value) in self.latest.items() if step == self._clock.step}

    def await_steps(self) -> None:
        """A GPU works behind the host. The time that it takes to catch up belongs to the steps."""
        if self._context.device.is_gpu and self._awaited != self._clock.step:
            self._awaited = self._clock.step
            with self._context.heartbeat.during(Phase.STEP):
                self._context.device.synchronize()

    def flush(self, periods: Iterable[str] | None = None) -> None:
        """Write what was logged between steps, and close the period of these keys, or of all. Every rank must call."""
        self.await_steps()
        gpu_notes.check_benchmark(self._context.settings.train, self._context.device)
        for step in self._guard.settle():
            self.meter.point("skipped", 1, step)
        for step, values in self.meter.flush(periods).items():
            self.record(step, values)
            self._guard.check_losses(values, step)
        self._logged_at.clear()

    def record(self, step: int, values: dict[str, Any]) -> None:
        if self._context.recorder.history:
            at = self._logged_at.get(step) if step < self._clock.step else None
            self._context.recorder.history.add(step, values, at, self._clock.counted_up_to(step))
        numbers = {key: value for key, value in values.items() if not isinstance(value, dict)}
        self.latest.update(zip(numbers, zip(itertools.repeat(step), numbers.values()), strict=True))
        self.values = self.values | numbers
