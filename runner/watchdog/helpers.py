"""Our own threads in a worker and its loader processes, which Linux lets the watchdog know by their names."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from runner.watchdog import private

_PREFIX = "runner:"


class Used(NamedTuple):
    """By some threads, so far."""

    cpu_seconds: float
    moved_bytes: int
    major_faults: int


def name_this_thread(role: str) -> None:
    """What it uses is then no sign that the user's code is at work. `role` has at most eight characters."""
    private.name_thread(_PREFIX + role)


def of(pid: int) -> Iterator[tuple[int, str]]:
    """The system's id of each, with its role."""
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):  # it has ended
                name = Path(f"/proc/{pid}/task/{thread}/comm").read_text(errors="replace").strip()
                if name.startswith(_PREFIX):
                    yield int(thread), name.removeprefix(_PREFIX)


def used(pid: int) -> Used:
    cpu_seconds = 0.0
    moved_bytes = 0
    major_faults = 0
    for thread, _ in of(pid):
        folder = Path(f"/proc/{pid}/task/{thread}")
        with contextlib.suppress(OSError):
            faults, _, user, system = (folder / "stat").read_text().rpartition(")")[2].split()[9:13]
            cpu_seconds += (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
            major_faults += int(faults)
            counters = dict(line.split(": ") for line in (folder / "io").read_text().splitlines())
            moved_bytes += sum(int(counters[name]) for name in ("rchar", "wchar", "read_bytes", "write_bytes"))
    return Used(cpu_seconds, moved_bytes, major_faults)
