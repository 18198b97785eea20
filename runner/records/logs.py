"""Each rank's output, stored in parts that are rewritten whole until they are full, and its watchdog's warnings."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from runner.common.log import WARNING
from runner.records import cadence
from runner.storage import Store

PART_BYTES = 1 << 18
_GENTLE_PART_BYTES = 1 << 15  # on distant storage, where each rewrite and each read crosses a network
_NOTE = "!! "
_FIRST_PART = re.compile(r"(rank|watchdog)-(\d+)\.log")


def part_name(stem: str, part: int) -> str:
    return f"{stem}.log" if part == 0 else f"{stem}.{part}.log"


def part_count(attempt: Store, stem: str) -> int:
    parts = re.compile(rf"{re.escape(stem)}(\.\d+)?\.log")
    return sum(bool(parts.fullmatch(name)) for name in attempt.names())


def stems(attempt: Store) -> list[str]:
    """rank-N and watchdog-N, for each that has written anything."""
    return [f"{writer}-{rank}" for writer, rank in _writers(attempt.names())]


def _writers(names: list[str]) -> list[tuple[str, int]]:
    return sorted((match[1], int(match[2])) for match in map(_FIRST_PART.fullmatch, names) if match)


def as_shown(line: str) -> str:
    """Of a progress bar, its last state."""
    return line.removeprefix(_NOTE).rstrip("\r").rpartition("\r")[2]


def as_note(text: str) -> str:
    """Lines for the record only: a live terminal leaves them out, because the driver reports failures itself."""
    return "".join(f"{_NOTE}{line}\n" for line in text.splitlines())


def with_rank(rank: int, line: str) -> str:
    return f"[rank {rank}] {line}" if rank else line


def add_watchdog_warning(store: Store, rank: int, text: str) -> None:
    """In a file of the watchdog's own, since a worker that is stuck may be unable to write its log."""
    name = part_name(f"watchdog-{rank}", 0)
    earlier = store.get(name) or b""
    store.put(name, earlier + f"{WARNING}{text}\n".encode(errors="replace"), durable=False)


class LogWriter:
    """Appends to one rank's log. `part` and `size` say where it ends, so that another process can go on with it."""

    def __init__(self, store: Store, rank: int, part: int = 0, size: int = 0) -> None:
        self.part = part
        self.size = size
        self._store = store
        self._stem = f"rank-{rank}"
        self._stored = b""
        self._full = _GENTLE_PART_BYTES if cadence.of(store).is_gentle else PART_BYTES

    def append(self, data: bytes, *, final: bool = False) -> None:
        """`final` ends an unfinished line, which no reader would show."""
        name = part_name(self._stem, self.part)
        if len(self._stored) != self.size:
            self._stored = (self._store.get(name) or b"")[: self.size]
        whole = self._stored + data
        if final and whole and not whole.endswith(b"\n"):
            whole += b"\n"
        if len(whole) == len(self._stored):
            return
        self._store.put(name, whole, durable=False)
        if len(whole) >= self._full:
            self.part += 1
            whole = b""
        self._stored = whole
        self.size = len(whole)


@dataclass
class _Position:
    part: int = 0
    seen: int = 0  # bytes of that part
    unfinished: bytes = b""  # a line whose end has not been stored yet


class LogReader:
    """Yields each whole line of an attempt's logs once."""

    def __init__(self, store: Store, *, notes: bool = False, rank: int | None = None) -> None:
        """`notes` adds the lines that are for the record only. `rank` leaves the others out of `new_lines`."""
        self._store = store
        self._notes = notes
        self._rank = rank
        self._positions: dict[str, _Position] = {}

    def new_lines(self) -> Iterator[tuple[int, str]]:
        """Each with its rank. A watchdog's lines name the rank themselves, and count as rank 0's."""
        names = self._store.names()
        listed = set(names)
        for writer, rank in _writers(names):
            if self._rank in (None, rank):
                yield from self._lines(writer, rank, listed)

    def new_lines_of(self, writer: str, ranks: Iterable[int]) -> Iterator[tuple[int, str]]:
        """`writer` is rank or watchdog. It spares a listing of the folder, which grows with the logs."""
        for rank in ranks:
            yield from self._lines(writer, rank, None)

    def _lines(self, writer: str, rank: int, listed: set[str] | None) -> Iterator[tuple[int, str]]:
        for line in self._read(f"{writer}-{rank}", listed):
            if self._notes or not line.startswith(_NOTE):
                yield (rank if writer == "rank" else 0), as_shown(line)

    def _read(self, stem: str, listed: set[str] | None) -> list[str]:
        position = self._positions.setdefault(stem, _Position())
        while True:
            data, is_full = self._part(stem, position.part, listed)
            position.unfinished += data[position.seen :]
            position.seen = max(position.seen, len(data))
            if not is_full:
                break
            position.part += 1
            position.seen = 0
        *lines, position.unfinished = position.unfinished.split(b"\n")
        return [line.decode(errors="replace") for line in lines]

    def _part(self, stem: str, part: int, listed: set[str] | None) -> tuple[bytes, bool]:
        """Its bytes, and whether they are all that it will ever have. Writers differ in the size of a full part."""
        name, following = part_name(stem, part), part_name(stem, part + 1)
        data = self._store.get(name) or b""
        if len(data) >= PART_BYTES:
            return data, True
        if listed is not None:
            return data, following in listed
        if len(data) < _GENTLE_PART_BYTES or self._store.get(following) is None:
            return data, False
        return self._store.get(name) or data, True  # it may have grown before the next one began
