"""What a process that serves many trials and its one watchdog say to each other, between the attempts.

The watchdog's stdin is a socket. It carries each attempt's orders with their descriptors, and later a dismissal.
"""

import os
import select
import socket
import struct

from runner.watchdog.orders import Orders

AT_EASE = b"="  # on the watchdog's stdout, once it has let go of an attempt
_DISMISSAL = b"-"
_LENGTH = struct.Struct("I")
_MOST_DESCRIPTORS = 32
_LOOK_SECONDS = 1.0


def give(line: socket.socket, orders: Orders) -> None:
    text = orders.to_json().encode()
    socket.send_fds(line, [_LENGTH.pack(len(text))], orders.descriptors())
    line.sendall(text)


def take(line: socket.socket, worker: int) -> Orders | None:
    """Waits for the next attempt. None if the worker has ended."""
    while not select.select([line], [], [], _LOOK_SECONDS)[0]:
        if os.getppid() != worker:  # a fork of it may still hold the other end
            return None
    header, descriptors, _, _ = socket.recv_fds(line, _LENGTH.size, _MOST_DESCRIPTORS)
    if not header:
        return None
    (length,) = _LENGTH.unpack(header)
    text = line.recv(length, socket.MSG_WAITALL)
    if len(text) < length:
        return None
    return Orders.from_json(text.decode()).with_descriptors(descriptors)


def dismiss(line: socket.socket) -> None:
    line.sendall(_DISMISSAL)


def is_dismissed(line: socket.socket) -> bool:
    """For a watchdog whose watch has ended. Otherwise its worker has died."""
    return bool(select.select([line], [], [], 0)[0]) and line.recv(1) == _DISMISSAL
