"""Bytes from every rank to rank 0, and its answer back. That is two messages a rank, however many there are."""

import torch
import torch.distributed as dist

_HEAD = 1024  # a message begins with this many bytes, since a receiver must know how many to expect
_LENGTH = 8  # the first of them
_ROOM = _HEAD - _LENGTH


def ask(group: dist.ProcessGroup, data: bytes) -> bytes:
    """On any rank but 0. Returns rank 0's answer."""
    head, rest = _pack(data)
    reply = _Incoming()
    transfers = [group.send([each], 0, 0) for each in (head, rest) if each is not None]
    transfers.append(group.recv([reply.head], 0, 0))
    _wait(transfers)
    if (more := reply.expect_rest()) is not None:
        dist.broadcast(more, group=group, group_src=0)
    return reply.data


def hear(group: dist.ProcessGroup) -> list[bytes]:
    """On rank 0. Returns what the ranks from 1 on have asked."""
    messages = {rank: _Incoming() for rank in range(1, group.size())}
    _wait([group.recv([each.head], rank, 0) for rank, each in messages.items()])
    rests = {rank: each.expect_rest() for rank, each in messages.items()}
    _wait([group.recv([rest], rank, 0) for rank, rest in rests.items() if rest is not None])
    return [each.data for each in messages.values()]


def answer(group: dist.ProcessGroup, data: bytes) -> None:
    """On rank 0. The ranks pass a long answer on among themselves."""
    head, rest = _pack(data)
    _wait([group.send([head], rank, 0) for rank in range(1, group.size())])
    if rest is not None:
        dist.broadcast(rest, group=group, group_src=0)


class _Incoming:
    """A message: first its head arrives, and then perhaps its rest."""

    def __init__(self) -> None:
        self._head = bytearray(_HEAD)
        self._rest = bytearray()
        self.head = _tensor(self._head)

    def expect_rest(self) -> torch.Tensor | None:
        if self._length <= _ROOM:
            return None
        self._rest = bytearray(self._length - _ROOM)
        return _tensor(self._rest)

    @property
    def data(self) -> bytes:
        return bytes(self._head[_LENGTH : _LENGTH + self._length] + self._rest)

    @property
    def _length(self) -> int:
        return int.from_bytes(self._head[:_LENGTH], "little")


def _pack(data: bytes) -> tuple[torch.Tensor, torch.Tensor | None]:
    head = len(data).to_bytes(_LENGTH, "little") + data[:_ROOM].ljust(_ROOM, b"\0")
    return _tensor(bytearray(head)), _tensor(bytearray(data[_ROOM:])) if len(data) > _ROOM else None


def _tensor(memory: bytearray) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)


def _wait(transfers: list[dist.Work]) -> None:
    for each in transfers:
        each.wait()
