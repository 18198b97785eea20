"""Our own threads in a worker and its loader processes, which Linux lets the watchdog know by their names."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from runner.watchdog import private

_PREFIX = "runner:"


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


def used(pid: int) -> tuple[float, int]:
    """Their seconds of the processor so far, and the bytes that they have read and written."""
    cpu_seconds = 0.0
    moved_bytes = 0
    for thread, _ in of(pid):
        folder = Path(f"/proc/{pid}/task/{thread}")
        with contextlib.suppress(OSError):
            user, system = (folder / "stat").read_text().rpartition(")")[2].split()[11:13]
            cpu_seconds += (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
            counters = dict(line.split(": ") for line in (folder / "io").read_text().splitlines())
            moved_bytes += int(counters["rchar"]) + int(counters["wchar"])
    return cpu_seconds, moved_bytes
