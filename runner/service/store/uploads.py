"""Unpacking a data set's archive, inside its own folder and within limits."""

import contextlib
import gzip
import os
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from runner.service.errors import Refused

NEEDED = {"kitti": ("images", "labels"), "coco": ("images", "annotations.json")}  # any other is taken as it is
_HEADER_BYTES = 1 << 20
_DEEPEST = 32


@dataclass(frozen=True)
class Limits:
    """The most bytes and files that one archive may have."""

    packed: int
    files: int = 500_000

    @property
    def unpacked(self) -> int:
        return 4 * self.packed


class _LimitedReader:
    """tarfile reads a header into memory whole, however long it says it is."""

    def __init__(self, source: gzip.GzipFile) -> None:
        self._source = source
        self._left = _HEADER_BYTES

    def allow(self, size: int) -> None:
        """Let this many bytes be read from here on, and one more header."""
        self._left = size + _HEADER_BYTES

    def read(self, size: int) -> bytes:
        data = self._source.read(size)
        self._left -= len(data)
        if self._left < 0:
            raise Refused("The archive has a header of more than 1 MiB.")
        return data


@contextlib.contextmanager
def unpacked(archive: IO[bytes], target: Path, form: str, limits: Limits) -> Iterator[tuple[int, Callable[[], None]]]:
    """Yields the number of files, and a function that puts them in the place of what `target` holds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".upload-", dir=target.parent) as scratch:
        root = Path(scratch, "new")
        root.mkdir()
        try:
            count = _extract(_LimitedReader(gzip.GzipFile(fileobj=archive, mode="rb")), root, limits)
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, RecursionError) as error:
            raise Refused(f"The file is not a whole .tar.gz: {error}.") from None
        except (OSError, ValueError) as error:
            raise Refused(f"The archive cannot be unpacked: {getattr(error, 'strerror', error)}.") from None
        inside = list(root.iterdir())
        if len(inside) == 1 and inside[0].is_dir() and inside[0].name != "images":  # packed from one level up
            root = inside[0]
        needed = NEEDED.get(form, ())
        lacking = [name for name in needed if not (root / name).exists()]
        if not count:
            lacking.append("files")
        if lacking:
            raise Refused(f"A {form} archive needs {' and '.join(needed) or 'files'}, and has no {lacking[0]}.")

        def swap() -> None:
            if target.exists():
                os.rename(target, Path(scratch, "old"))
            os.rename(root, target)

        yield count, swap


def _extract(source: _LimitedReader, root: Path, limits: Limits) -> int:
    files = 0
    with tarfile.open(fileobj=source, mode="r|") as archive:  # type: ignore[call-overload]
        for number, member in enumerate(iter(archive.next, None), 1):
            archive.members.clear()  # tarfile would keep every header
            name = PurePosixPath(member.name)
            size = member.offset_data + max(0, member.size)
            if name.is_absolute() or ".." in name.parts or len(name.parts) > _DEEPEST:
                raise Refused(f"The archive's {member.name[:200]!r} would lie outside its folder, or too deep in it.")
            if not (member.isdir() or member.isfile()) or member.issparse():
                raise Refused(f"The archive's {member.name[:200]!r} is a link, a device or sparse. Pack plain files.")
            if number > limits.files or size > limits.unpacked:
                raise Refused(f"An archive may hold {limits.files:,} files, of {limits.unpacked:,} bytes in all.", 413)
            source.allow(member.size if member.isfile() else 0)
            if member.isfile() and not name.name.startswith("._") and "__MACOSX" not in name.parts:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                with (root / name).open("wb") as file:
                    shutil.copyfileobj(archive.extractfile(member), file)
                files += 1
    while source.read(1 << 16):  # gzip's checksum comes last
        pass
    return files
