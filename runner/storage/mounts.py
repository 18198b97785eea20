"""Network mounts: telling one, and seeing past what its client remembers."""

import errno
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
_NETWORK = (
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "afpfs", "webdav", "davfs", "gfs2", "ocfs2"),
    *("lustre", "gpfs", "beegfs", "ceph", "glusterfs", "panfs", "pvfs2", "wekafs", "fuse", "macfuse"),
)
# Any other FUSE file system is taken for a network's: sshfs, s3fs, gcsfuse, rclone, JuiceFS and so on.
_LOCAL_FUSE = ("fuse.fuse-overlayfs", "fuse.gocryptfs", "fuse.encfs", "fuse.mergerfs")
_STALE_PAUSES = (0, 0.05, 0.2, 1)


def network_kind(path: str | os.PathLike[str]) -> str | None:
    """The type of the network file system that a path lies on, or will once it is made."""
    folder = os.path.realpath(path)
    table = _table(int(time.monotonic() // 60))
    while folder not in table and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    kind = table.get(folder, "")
    return kind if is_network(kind) else None


def is_network(kind: str) -> bool:
    return kind.partition(".")[0] in _NETWORK and kind not in _LOCAL_FUSE


@functools.lru_cache(maxsize=1)
def _table(minute: int) -> dict[str, str]:
    """Read anew each minute. Of two mounts in one place, such as an automounter's and its share, the later counts."""
    import psutil  # a mistake in a config is reported without it

    try:
        return {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}
    except OSError:
        return {}


def fresh(work: Callable[[], T]) -> T:
    """An NFS handle goes stale when another node replaces its file. Opening the name again finds the new one."""
    for pause in _STALE_PAUSES:
        try:
            return work()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(pause)
    return work()


def revalidate(folder: Path) -> None:
    """NFS remembers for up to a minute that a name is missing. Opening its folder asks the server whether that changed.

    The folder may itself be remembered as missing.
    """
    if not _open(folder) and folder != folder.parent:
        revalidate(folder.parent)
        _open(folder)


def _open(folder: Path) -> bool:
    try:
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    except OSError:
        return False
    return True


def listing(folder: Path) -> list[str]:
    try:
        return fresh(lambda: os.listdir(folder))
    except FileNotFoundError:
        revalidate(folder.parent)
    return fresh(lambda: os.listdir(folder))
