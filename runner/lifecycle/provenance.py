"""Where a run came from: the commit, the uncommitted changes and the installed packages."""

import functools
import importlib.metadata
import platform
import re
import subprocess
import sys
from collections.abc import Container
from pathlib import Path
from typing import Any

from runner.common import job_folder

MAX_DIFF = 1 << 20
_OPENING = re.compile(r"Metadata-Version: \S+\nName: (\S+)\nVersion: (\S+)\n")


def collect(folder: Path) -> dict[str, Any]:
    return of_the_code(folder) | {"python": platform.python_version(), "packages": packages()}


def packages() -> dict[str, str]:
    """Read again only once one has been installed or removed, since it takes longer than a small run."""
    found = (Path(each or ".").absolute() for each in sys.path)
    return dict(_packages(tuple(str(info) for folder in found for info in folder.glob("*-info"))))


@functools.lru_cache(1)
def _packages(installed: tuple[str, ...]) -> dict[str, str]:
    versions = dict(filter(None, map(_name_and_version, importlib.metadata.distributions())))
    return dict(sorted(versions.items(), key=lambda item: item[0].lower()))


def _name_and_version(package: importlib.metadata.Distribution) -> tuple[str, str] | None:
    """They usually open the metadata. Parsing all of it, with its README, takes ten times as long."""
    if usual := _OPENING.match(package.read_text("METADATA") or ""):
        return usual[1], usual[2]
    record = package.metadata
    return (record["Name"], record["Version"]) if "Name" in record else None


def of_the_code(folder: Path, only: Container[Path] | None = None) -> dict[str, Any]:
    """`only` are the files whose changes may be told, by their paths from `folder`."""
    if root := job_folder.root(folder):
        return {"commit": None, "diff": "", "upload": root.name} | job_folder.note(root)
    commit = _git(folder, "rev-parse", "--verify", "HEAD")
    if not commit:
        return {"commit": None, "diff": ""}
    paths = [":/", ":(top,exclude,glob)**/.env*"]
    if only is not None:
        changed = (_git(folder, "diff", "HEAD", "--name-only", "--relative", "-z") or "").split("\0")
        paths = [f":(literal){name}" for name in changed if Path(name) in only]
    diff = _git(folder, "diff", "HEAD", "--no-color", "--no-ext-diff", "--", *paths) if paths else None
    return {"commit": commit.strip(), "diff": (diff or "")[:MAX_DIFF]}


def _git(folder: Path, *args: str) -> str | None:
    try:
        done = subprocess.run(["git", *args], cwd=folder, capture_output=True, timeout=20, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.decode(errors="replace") if done.returncode == 0 else None
