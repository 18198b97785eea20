"""What the driver hands to the workers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from runner.common.nested import Key
from runner.config.config import Config
from runner.records.manifests import Manifest
from runner.records.reports import Referee


@dataclass(frozen=True)
class Job:
    """One command's work on one run. Every rank and every attempt gets the same."""

    config: Config
    location: str
    # `eval` and `build` run `main` up to its first batch, and write nothing.
    mode: Literal["train", "eval", "build"] = "train"
    lease: str = ""
    provenance: dict[str, Any] = field(default_factory=dict)
    checkpoint: Manifest | None = None  # what `eval` scores
    # What an `eval` does in the place of scoring, given the kept modules and the traceback of `main`.
    exporter: Callable[..., dict[str, Any]] | None = None
    debug: bool = False
    trace: str | None = None  # for `check --resume`: a file that gets each step's checksums
    die_at: int | None = None  # and the step after which the process kills itself
    referee: Referee | None = None  # a sweep's scheduler, which rank 0 asks after each validation
    saves_reports: bool = False  # since the scheduler may give the state of any reported step to another trial
    gpus: list[str] = field(default_factory=list)  # those of an embedded Ray, which serves this run alone
    paths: dict[Key, str] = field(default_factory=dict)  # of data, which a worker's node must have
    # For `predict`, which is an `eval` of this run. `location` is then its own folder for a lease and attempts.
    predicts_from: str | None = None

    @property
    def has_attempts(self) -> bool:
        """Whether it holds a lease, and its workers are watched, logged and restarted."""
        return self.mode == "train" or self.predicts_from is not None
