"""A worker's time, throughput and peak memory, as its attempt stores them."""

import contextlib
import re
import resource
import socket
import time
from pathlib import Path
from typing import Any, Protocol

from runner.watchdog.heartbeat import Heartbeat


class MemoryGauge(Protocol):
    """What `Usage` needs of a device."""

    def reset_peak_memory(self) -> None: ...

    def peak_memory(self) -> int: ...


class Usage:
    """What one rank has used in one attempt."""

    def __init__(self, heartbeat: Heartbeat, rank: int) -> None:
        self.heartbeat = heartbeat
        self.rank = rank
        self.began = time.time()
        self.first_step = 0
        self.samples = 0
        self.restored = False  # until then, the first step is not known
        self.device: MemoryGauge | None = None
        self._could_divide = False
        with contextlib.suppress(OSError):  # this process may have served an earlier trial
            Path("/proc/self/clear_refs").write_text("5")

    def watch(self, device: MemoryGauge, first_step: int) -> None:
        self.first_step = first_step
        self.restored = True
        device.reset_peak_memory()
        self.device = device

    def count_samples(self, count: int) -> None:
        self.samples += count

    def note_undivided_validation(self) -> None:
        """Every rank scores the whole set, and `validate.divide` would change that."""
        self._could_divide = True

    def record(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "host": socket.gethostname(),
            "began": self.began,
            "time": time.time(),
            "seconds": self.heartbeat.seconds(),
            "first_step": self.first_step,
            "restored": self.restored,
            "last_step": max(self.first_step, self.heartbeat.step),
            "samples": self.samples,
            "could_divide": self._could_divide,
            "peak_memory": _peak_memory(),
            "peak_gpu_memory": self.device.peak_memory() if self.device else 0,
        }


def _peak_memory() -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(found[1]) << 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes, where there is no /proc
