"""What the page offers to download: a history as CSV, a config, a log and a checkpoint."""

import contextlib
import os
import tarfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from runner.records import manifests
from runner.records.run import RunDir
from runner.records.sweep import SweepDir, kind_of, open_any
from runner.service.errors import Refused, missing
from runner.service.page import log
from runner.service.page.subjects import Subject
from runner.tracking.terminal import tables

_CHUNK_BYTES = 1 << 20


class Download(NamedTuple):
    """A file that is made as it is sent."""

    name: str
    kind: str
    chunks: Iterator[bytes]
    size: int | None = None


def of(subject: Subject, what: str) -> Download:
    """`what` is metrics, trials, config, log/NAME or checkpoint/NAME."""
    stem = subject.path.replace("/", "-")
    kind, _, name = what.partition("/")
    if kind == "log":
        chunks = log.whole(log.opened(subject, name))
        return Download(f"{stem}-{name.replace('/', '-')}.log", "text/plain", chunks)
    if not kind_of(subject.store):
        raise missing("run")
    stored = open_any(subject.store.location)
    if what == "metrics":
        return Download(f"{stem}.csv", "text/csv", _csv(stored))
    if what == "trials" and isinstance(stored, SweepDir):
        return Download(f"{stem}-trials.csv", "text/csv", _trials(stored))
    if what == "config" and (config := stored.store.get("config.yaml")):
        return Download(f"{stem}.yaml", "text/plain", iter([config]))
    if kind == "checkpoint" and isinstance(stored, RunDir):
        return _checkpoint(stored, name, stem)
    raise missing("download")


def _csv(stored: RunDir | SweepDir) -> Iterator[bytes]:
    yield tables.as_csv(stored.metrics()).encode(errors="replace")


def _trials(sweep: SweepDir) -> Iterator[bytes]:
    frame = sweep.frame().drop(columns="checkpoint", errors="ignore").astype(object)
    rows = frame.where(frame.notna(), "").to_dict("records")
    cells = [{key: each if isinstance(each, int | float) else str(each) for key, each in row.items()} for row in rows]
    yield tables.as_csv(cells).encode(errors="replace")


def _checkpoint(run: RunDir, name: str, stem: str) -> Download:
    """A run directory with this one checkpoint, which `runner export` and `init.from` take."""
    manifest = next((each for each in run.checkpoints if each.name == name), None)
    if not manifest:
        raise Refused("There is no such checkpoint. The run may have replaced it with a later one.", 404)
    names = [f"{holder.folder}/{file}" for holder in manifest.holders for file in holder.files]
    names += [f"{manifest.folder}/{manifests.MANIFEST}", run.RECORD, "config.yaml"]
    folder = f"{stem}-step-{manifest.step}"
    # All are opened now, since a live run may delete them while they are sent.
    with contextlib.ExitStack() as stack:
        try:
            files = [(f"{folder}/{name}", stack.enter_context(run.store.reader(name))) for name in names]
        except OSError as error:
            raise Refused(f"The checkpoint cannot be read: {error.strerror}.", 404) from None
        members = [(_header(name, file), file) for name, file in files]
        size = sum(len(header) + _padded(os.fstat(file.fileno()).st_size) for header, file in members)
        chunks = _archive(members, stack.pop_all())
    return Download(f"{folder}.tar", "application/x-tar", chunks, size + 2 * tarfile.BLOCKSIZE)


def _header(name: str, file: IO[bytes]) -> bytes:
    found = os.fstat(file.fileno())
    member = tarfile.TarInfo(name)
    member.size, member.mtime = found.st_size, int(found.st_mtime)
    return member.tobuf()


def _padded(size: int) -> int:
    return size + -size % tarfile.BLOCKSIZE


def _archive(members: list[tuple[bytes, IO[bytes]]], opened: contextlib.ExitStack) -> Iterator[bytes]:
    """tarfile can only write to a file, and a checkpoint may be larger than the room for a copy."""
    with opened:
        for header, file in members:
            yield header
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
            yield bytes(_padded(file.tell()) - file.tell())
        yield bytes(2 * tarfile.BLOCKSIZE)
