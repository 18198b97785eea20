"""A job's order for where the storage is now. The stored one has the paths of the day when the job was posted."""

import os
from pathlib import Path
from typing import Any

from runner.service.store.database import JobRecord
from runner.service.store.paths import Folders


def order_of(job: JobRecord, folders: Folders) -> dict[str, Any]:
    """Or a job in a moved storage would fail, and one in a copy would work on the original."""
    before = _storage_when_posted(job, folders)
    if before is None or before.resolve() == folders.storage.resolve():
        return job.order
    order = _rebased(job.order, before, folders.storage)
    for key in ("config", "script"):
        if key in order:
            beside = Path(os.path.normpath(folders.storage / os.path.relpath(job.order[key], before)))
            # The experiments have moved too if the whole project has.
            order[key] = str(beside) if beside.is_file() else job.order[key]
    return order


def _storage_when_posted(job: JobRecord, folders: Folders) -> Path | None:
    if job.action == "resume":
        return Path(job.order["run"]).parent
    # Only the service writes these two, whereas a client's text may be anywhere else in the order.
    place = job.order.get("run") or job.order.get("overrides", {}).get("storage", "")
    storage, found, _ = place.rpartition(f"/{folders.root.name}/{job.user}/")
    return Path(storage or os.sep) if found else None


def _rebased(value: Any, before: Path, now: Path) -> Any:
    if isinstance(value, dict):
        return {key: _rebased(inner, before, now) for key, inner in value.items()}
    if isinstance(value, str) and Path(value).is_relative_to(before):
        return str(now / Path(value).relative_to(before))
    return value
