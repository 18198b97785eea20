"""What depends on the time or on the outside: requests to stop, save or log. Rank 0 decides, and tells all."""

import math
import time
from typing import NamedTuple

from runner.common.periods import Period
from runner.config.schema import Settings
from runner.distributed.group import Group
from runner.watchdog.recorder import Recorder

# Asking costs a collective, so very short steps share one.
_ASK_SECONDS = 0.2
_MOST_STEPS_BETWEEN = 20


class Asked(NamedTuple):
    """What is to be done after this step."""

    stop: bool = False
    save: bool = False
    log: bool = False


NOTHING = Asked()


class Requests:
    """Every rank polls it after every step."""

    def __init__(self, settings: Settings, group: Group, recorder: Recorder) -> None:
        self._save_seconds = _seconds(settings.checkpoint.every)
        self._log_seconds = _seconds(settings.log.every)
        self._group = group
        self._recorder = recorder
        self._asked = self._saved = self._logged = time.monotonic()
        self._stride = self._countdown = 1
        self._served: str | None = None

    def poll(self) -> Asked:
        self._countdown -= 1
        if self._countdown:
            return NOTHING
        now = time.monotonic()
        request = self._recorder.save_request
        stop = self._recorder.stop_requested
        save = request != self._served or now - self._saved >= self._save_seconds
        log = now - self._logged >= self._log_seconds
        if self._group.world_size > 1:
            decided = stop, save, log, self._next_stride(now)
            stop, save, log, self._stride = self._group.from_main("between steps", decided)
        self._asked = now
        self._countdown = self._stride
        self._served = request
        if log:
            self._logged = now
        return Asked(stop, save, log) if stop or save or log else NOTHING

    def note_save(self) -> None:
        self._saved = time.monotonic()

    def _next_stride(self, now: float) -> int:
        stride = int(_ASK_SECONDS * self._stride / max(now - self._asked, 1e-9))
        return min(max(stride, 1), _MOST_STEPS_BETWEEN)


def _seconds(period: Period | None) -> float:
    return period.seconds if period and period.is_time else math.inf
