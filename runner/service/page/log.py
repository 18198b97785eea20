"""A run's or a job's output, a part at a time, so that the page can follow its end and go back through all of it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from runner.records import logs
from runner.records.attempts import Attempt
from runner.service.errors import missing
from runner.service.page.subjects import Subject
from runner.service.store.paths import LOG
from runner.storage import Store

_JOB = "job"
_NAME = re.compile(r"(\d{1,9})/((?:rank|watchdog)-\d{1,9})")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LONGEST_LINE = 8  # parts


class Parts(Protocol):
    """One log. Only its last part grows."""

    def count(self) -> int: ...

    def read(self, part: int, offset: int = 0) -> bytes: ...


class _OfARank:
    def __init__(self, attempt: Store, stem: str) -> None:
        self._attempt = attempt
        self._stem = stem

    def count(self) -> int:
        return logs.part_count(self._attempt, self._stem)

    def read(self, part: int, offset: int = 0) -> bytes:
        return (self._attempt.get(logs.part_name(self._stem, part)) or b"")[offset:]


class _OfAJob:
    def __init__(self, file: Path) -> None:
        self._file = file

    def count(self) -> int:
        return self._file.stat().st_size // logs.PART_BYTES + 1

    def read(self, part: int, offset: int = 0) -> bytes:
        with self._file.open("rb") as file:
            file.seek(part * logs.PART_BYTES + offset)
            return file.read(max(0, logs.PART_BYTES - offset))


def choices(subject: Subject) -> list[str]:
    """ATTEMPT/rank-N and ATTEMPT/watchdog-N, and `job` for what a job's own process wrote."""
    found = [f"{each.number}/{stem}" for each in Attempt.all(subject.store) for stem in logs.stems(each.store)]
    return [_JOB, *found] if subject.job and _job_file(subject).exists() else found


def opened(subject: Subject, name: str) -> Parts:
    if name == _JOB and subject.job and _job_file(subject).exists():
        return _OfAJob(_job_file(subject))
    match = _NAME.fullmatch(name)
    if not match:
        raise missing("log")
    return _OfARank(Attempt(subject.store, int(match[1])).store, match[2])


def window(parts: Parts, part: int | None, offset: int) -> dict[str, Any]:
    """The whole lines that end in a part, after `offset`. With no part, those of the last."""
    count = parts.count()  # first, so that a part that has a successor is read in its final form
    part = max(0, count - 1) if part is None else part
    data = parts.read(part, offset)
    end = data.rfind(b"\n") + 1
    start = _unfinished(parts, part) if end and not offset else b""
    return {"part": part, "offset": offset + end, "is_full": part < count - 1, "text": _plain(start + data[:end])}


def whole(parts: Parts) -> Iterator[bytes]:
    for part in range(parts.count()):
        yield window(parts, part, 0)["text"].encode()


def last_line(run: Store) -> str:
    """Of a run that is starting."""
    attempt = Attempt.latest(run)
    if not attempt or attempt.progress:
        return ""
    return window(_OfARank(attempt.store, "rank-0"), None, 0)["text"].rstrip().rpartition("\n")[2]


def _unfinished(parts: Parts, part: int) -> bytes:
    """The start of the line that runs on into this part."""
    start = b""
    for earlier in reversed(range(max(0, part - _LONGEST_LINE), part)):
        _, has_end, rest = parts.read(earlier).rpartition(b"\n")
        start = rest + start
        if has_end:
            break
    return start


def _plain(lines: bytes) -> str:
    text = _COLOUR.sub("", lines.decode(errors="replace"))
    return "".join(f"{logs.as_shown(line)}\n" for line in text.split("\n")[:-1])


def _job_file(subject: Subject) -> Path:
    return Path(os.path.dirname(subject.store.location), LOG)
