"""What a fork stores of its parent: who it is, and a copy of its checkpoint until the fork has its own."""

import hashlib
from dataclasses import asdict, dataclass, field
from typing import Any

from runner.storage import Store

_RECORD = "parent.json"
_COPY = "checkpoints/parent"
_FACTS = "facts.json"  # written last: a copy exists once it has one


@dataclass(frozen=True)
class Parent:
    """A run's checkpoint, or a stock Trainer's file."""

    name: str
    location: str
    checkpoint: str | None = None  # its folder's name. A file has none, and none of the rest.
    identity: dict[str, Any] = field(default_factory=dict)
    stages: list[str] = field(default_factory=list)  # where each begins
    staged: str = ""  # the params of each stage, as in run.json
    hardware: dict[str, Any] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"run '{self.name}'" if self.checkpoint else self.name


def read(run: Store) -> dict[str, Any] | None:
    """The name, location and step of a fork's parent. None for any other run."""
    return run.get_record(_RECORD)


def record(run: Store, parent: Parent, step: int) -> None:
    run.put_record(_RECORD, {"name": parent.name, "location": parent.location, "step": step})


def forget(run: Store) -> None:
    """For a run that failed as a fork before it trained, and has been started again as none."""
    if run.exists(_RECORD):
        drop_copy(run)
        run.delete_object(_RECORD)


def copy_folder(run: Store) -> Store:
    return run.child(_COPY)


def copied(run: Store, source: str) -> Parent | None:
    """The parent that the run holds a whole copy of, if that is of this source."""
    facts = copy_folder(run).get_record(_FACTS)
    return Parent(**facts["parent"]) if facts and facts["source"] == _digest(source) else None


def commit_copy(run: Store, source: str, parent: Parent) -> None:
    copy_folder(run).put_record(_FACTS, {"source": _digest(source), "parent": asdict(parent)})


def _digest(source: str) -> str:
    """It may hold a secret from the environment."""
    return hashlib.sha256(source.encode()).hexdigest()


def drop_copy(run: Store) -> None:
    if run.has_files(_COPY):
        copy_folder(run).delete_object(_FACTS)
        run.delete(_COPY)
