"""Changing `cfg` as the run reaches each stage."""

from collections.abc import Callable
from typing import Any

from runner.common.errors import ConfigError
from runner.common.log import say, warn
from runner.common.nested import Key, dotted, leaves, within
from runner.common.periods import Position
from runner.config import params
from runner.config.load import Config
from runner.storage import Store


class Stages:
    """Owns `cfg`, and notes which of its keys are read, so that a stage that would do nothing is refused."""

    def __init__(self, config: Config, kind: type | None, run: Store) -> None:
        self.config = config
        self._staged = config.staged_for(run)
        self.kind = kind
        self.has_any = bool(config.stages)
        self._listeners: list[Callable[[], object]] = []
        # Set-up always sees the first values, so that a resumed run builds what the first attempt built.
        self.index = self.reached(Position())
        places = {key: origin.place for key, origin in config.document.origins.items() if origin.is_foreign}
        self.live = params.Live(self._staged[self.index], foreign=config.foreign, places=places)
        self._set_up_reads: set[Key] = set()
        self.cfg: Any = params.Params(self.live)
        if kind:
            for values in self._staged:  # a bad late stage fails now
                params.build(kind, values, config.document.place)
            self.cfg = params.build(kind, self.live.values, config.document.place)
            if config.stages:
                params.note_reads(self.cfg, self.live)

    def reached(self, at: Position) -> int:
        """How many stages have begun."""
        begun = [stage.at.reached(at) for stage in self.config.stages]
        if begun != sorted(begun, reverse=True):
            early = self.config.stages[begun.index(True, sum(begun))]
            late = self.config.stages[begun.index(False)]
            raise ConfigError(f"Stages must be in order, but {early.at} comes before {late.at} in this run.")
        return sum(begun)

    def end_set_up(self) -> None:
        self._set_up_reads = set(self.live.reads)
        self.live.reads.clear()

    def on_change(self, listener: Callable[[], object]) -> None:
        self._listeners.append(listener)

    def saved_reads(self) -> list[Key]:
        return sorted(self.live.reads, key=repr) if self.config.stages else []

    def restore_reads(self, reads: list[Key]) -> None:
        self.live.reads.update(reads)

    def return_to(self, index: int) -> None:
        if index != self.index:
            self.enter(index)

    def enter(self, index: int) -> None:
        self.index = index
        self.live.values = self._staged[index]
        if self.kind:
            params.refresh(self.cfg, params.build(self.kind, self.live.values, self.config.document.place))
        for listener in self._listeners:
            listener()

    def advance(self, at: Position) -> bool:
        index = self.reached(at)
        if index == self.index:
            return False
        if problem := self._futile(index):
            raise ConfigError(problem)
        shown = dict(leaves(self.config.to_record()[1][index]))
        changes = {key: shown.get(key, "...") for key in self._changes(self.index, index)}
        say(f"Stage at step {at.step}: {', '.join(f'{dotted(key)}={value}' for key, value in changes.items())}")
        self.enter(index)
        return True

    def forewarn(self) -> None:
        """Long before a late stage is refused, say that it will be."""
        if problem := self._futile(len(self.config.stages)):
            warn(f"{problem} Otherwise the run will fail at that stage.")

    def _changes(self, before: int, after: int) -> dict[Key, Any]:
        old = dict(leaves(self.config.staged[before]))
        return {key: value for key, value in leaves(self.config.staged[after]) if key not in old or old[key] != value}

    def _futile(self, index: int) -> str | None:
        def was_read(key: Key, reads: set[Key]) -> bool:
            return any(within(key, read) for read in reads)

        changes = {} if self._listeners else self._changes(self.index, index)
        # A key that only feeds others through ${...} is never read at all, and is not at fault.
        for key in changes:
            if was_read(key, self._set_up_reads) and not was_read(key, self.live.reads):
                return (
                    f"A stage changes 'params.{dotted(key)}', which was read only during set-up, so it would do "
                    "nothing. Read it inside the loop, or apply it in a function given to run.on_change."
                )
        return None
