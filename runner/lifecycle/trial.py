"""One stretch of a trial in one process, from its start or resume until it ends, pauses or dies."""

from dataclasses import dataclass, field
from typing import Any

from runner.common.nested import Key
from runner.config.config import Config

LEASE_PREFIX = "sweep-"


@dataclass(frozen=True)
class TrialSegment:
    """What a sweep hands to the process that runs a trial."""

    config: Config
    lease: str  # chosen by the sweep, which can then stop the trial, or fence it off
    provenance: dict[str, Any]
    reports: bool
    saves_reports: bool
    lineage: list[dict[str, Any]]
    # What a node must have: the sweep's lease, which shows that it has the same storage, and the data.
    sweep_lease: str | None = None
    paths: dict[Key, str] = field(default_factory=dict)
    feeds_trackers: bool = False  # where no sweep's command does it for all the trials

    @property
    def name(self) -> str:
        return self.config.name


@dataclass(frozen=True)
class Outcome:
    """How a trial segment ended, as the sweep is told."""

    state: str  # finished, pruned, stopped or failed; again, in a new process; or unfit, of its node
    step: int = 0
    best: dict[str, Any] | None = None
    scores: dict[str, float] = field(default_factory=dict)  # all of the best step's
    cause: str | None = None  # a Failure's kind
    error: str | None = None
    seconds: float = 0.0  # in the training loop
    warnings: list[str] = field(default_factory=list)
    spent: bool = False  # the process should not serve another trial
