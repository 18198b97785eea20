"""The watchdog of a process that serves many trials. It stays, since its start costs more than a small trial."""

import contextlib
import gc
import os
import signal
import socket
import sys

from runner.common import collector
from runner.watchdog import handover, signals
from runner.watchdog.monitor import Monitor
from runner.watchdog.orders import Orders


def main(worker: str) -> None:
    signal.signal(signals.DUMP, signal.SIG_IGN)  # some schedulers send it to every process
    collector.freeze()
    with socket.socket(fileno=os.dup(sys.stdin.fileno())) as line, contextlib.suppress(BrokenPipeError):
        while orders := handover.take(line, int(worker)):
            if not _watch(orders, line):
                return
            for descriptor in orders.descriptors():
                os.close(descriptor)
            gc.collect()  # the heartbeat's mapping holds a descriptor too
            os.write(sys.stdout.fileno(), handover.AT_EASE)


def _watch(orders: Orders, line: socket.socket) -> bool:
    """Returns whether this process can serve another attempt."""
    monitor = Monitor(orders)
    monitor.watch()
    if not handover.is_dismissed(line):
        monitor.after_death()
        return False
    monitor.standby.dismiss()
    return not monitor.reports.is_waiting  # a write that hangs must not reach the run later
