"""What processes move through sockets, which Linux leaves out of the bytes that they have read and written."""

import contextlib
import os
import re
import socket
import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from runner.watchdog import private

# From linux/netlink.h, linux/inet_diag.h and linux/tcp.h. `ss --info` asks in the same way.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST = 0x301
_ERROR, _DONE = 2, 3
_TCP_INFO = 2
_CONNECTED = sum(1 << state for state in (1, 4, 5, 8))  # established, or closed from one end
_HEADER = struct.Struct("=IHH8x")  # length, type, flags
_REQUEST = struct.Struct("=BBBxI48x")  # family, protocol, attributes, states
_CONNECTION = struct.Struct("=68xI")  # inode
_ATTRIBUTE = struct.Struct("=HH")  # length, type
_COUNTERS = struct.Struct("=120xQQ")  # bytes sent, bytes received


class Traffic(NamedTuple):
    """Counts so far, of some processes."""

    connections: dict[int, int] | None  # the bytes of each of TCP, by its inode. None where the system does not say.
    machine_bytes: int
    wake_ups: dict[int, int]  # of each thread that waits to receive from a socket of another kind

    def bytes_since(self, before: "Traffic") -> int:
        """Connections that have come and gone leave no count, so where some do, all of the machine's traffic counts."""
        if self.connections is None or before.connections is None or self.connections.keys() - before.connections:
            return self.machine_bytes - before.machine_bytes
        return sum(count - before.connections[inode] for inode, count in self.connections.items())

    def arrivals_since(self, before: "Traffic") -> int:
        return sum(count - before.wake_ups.get(thread, count) for thread, count in self.wake_ups.items())


def traffic(pids: list[int]) -> Traffic:
    wake_ups = {thread: count for pid in pids for thread, count in _receivers(pid)}
    return Traffic(_connections(pids), _machine_bytes(), wake_ups)


def _machine_bytes() -> int:
    with contextlib.suppress(OSError):
        return sum(each.bytes_sent + each.bytes_recv for each in psutil.net_io_counters(pernic=True).values())
    return 0


def _receivers(pid: int) -> Iterator[tuple[int, int]]:
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):  # it has ended
                if (thread / "wchan").read_text().startswith(private.RECEIVING):
                    status = (thread / "status").read_text(errors="replace")
                    for count in re.findall(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.MULTILINE):
                        yield int(thread.name), int(count)


def _connections(pids: Iterable[int]) -> dict[int, int] | None:
    if sys.platform != "linux":
        return None
    theirs = {inode for pid in pids for inode in _inodes(pid)}
    families = (socket.AF_INET, socket.AF_INET6)
    try:
        return {inode: count for family in families for inode, count in _all_connections(family) if inode in theirs}
    except (OSError, struct.error):  # a sandbox, or a kernel without these counts
        return None


def _inodes(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):  # it has been closed
                if found := re.fullmatch(r"socket:\[(\d+)\]", os.readlink(descriptor)):
                    yield int(found[1])


def _all_connections(family: int) -> Iterator[tuple[int, int]]:
    """The inode and the bytes of each."""
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_TCP_INFO - 1), _CONNECTED)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST) + request)
        while True:
            for kind, message in _parts(kernel.recv(1 << 16), _HEADER):
                if kind == _ERROR or (kind == _DONE and any(message[:4])):
                    raise OSError("The kernel does not list its connections.")
                if kind == _DONE:
                    return
                (inode,) = _CONNECTION.unpack_from(message)
                if inode:  # one that its process has closed has neither an inode nor counts
                    attributes = dict(_parts(message[_CONNECTION.size :], _ATTRIBUTE))
                    yield inode, sum(_COUNTERS.unpack_from(attributes.get(_TCP_INFO, b"")))


def _parts(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """The type and the body of each. Messages and their attributes are both laid out so."""
    start = 0
    while start < len(data):
        length, kind, *_ = header.unpack_from(data, start)
        yield kind, data[start + header.size : start + length]
        start += max(header.size, (length + 3) // 4 * 4)
