"""The one list of things that follow the loop without steering it."""

from collections.abc import Iterator

from runner.common.periods import Position


class Observer:
    """Every rank calls these at the same moments. A subclass overrides those that it needs."""

    def after_set_up(self) -> None:
        """When `main` first asks for an epoch or a batch."""

    def after_step(self) -> None:
        """As soon as the clock has moved."""

    def before_validation(self, before: Position, now: Position) -> None:
        """Between any two steps, whether or not a validation is due. The run has moved from `before` to `now`."""

    def after_validation(self, step: int, scores: dict[str, float]) -> None:
        """Before the checkpoint of that step."""


class Observers:
    """They are called in the order in which they were added."""

    def __init__(self) -> None:
        self._all: list[Observer] = []
        self.are_periodic = False  # whether any has work between steps

    def __iter__(self) -> Iterator[Observer]:
        return iter(self._all)

    def add(self, observer: Observer, *, first: bool = False) -> None:
        self._all.insert(0 if first else len(self._all), observer)
        if type(observer).before_validation is not Observer.before_validation:
            self.are_periodic = True

    def count(self, kind: type[Observer]) -> int:
        return sum(isinstance(each, kind) for each in self._all)
