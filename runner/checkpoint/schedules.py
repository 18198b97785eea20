"""Making a changed `train.length` reach the schedulers, whose saved state has the old one."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from runner.checkpoint.pbt import Inheritance, flat_settings, settings_in
from runner.checkpoint.private import objects
from runner.common.log import say, warn
from runner.common.nested import dotted, fetch
from runner.common.periods import Period, Position


class Schedules:
    """For a resume or a fork at another length."""

    def __init__(self, inheritance: Inheritance, old: Period, new: Period) -> None:
        self.inheritance = inheritance
        self.built = inheritance.built  # each scheduler's settings, as the first attempt built them
        self.old = old
        self.new = new
        self._fresh: dict[str, tuple[Any, dict[str, Any]]] = {}

    def note(self, name: str, scheduler: Any) -> None:
        """Before it is restored."""
        if name not in self._fresh:
            self._fresh[name] = scheduler, copy.deepcopy(scheduler.state_dict())

    def follow(self, position: Position, tick: Callable[[], None]) -> None:
        """Once all is restored."""
        for name, (scheduler, fresh) in self._fresh.items():
            label = f"scheduler {type(scheduler).__name__}"
            changed = self._changed_settings(name, scheduler, fresh)
            before = _rates(scheduler)
            if changed and self._rebuild(name, scheduler, fresh, changed, tick):
                self.built[name] |= changed
                after = _rates(scheduler)
                say(f"The {label} follows the new length, so its rate goes from {before[0]:.4g} to {after[0]:.4g}.")
            elif changed or self._ends_early(scheduler, position):
                warn(
                    f"train.length has changed from {self.old} to {self.new}, but the {label} keeps the old schedule. "
                    "For a schedule of the new length, start a run with a new name, which builds it from that length."
                )

    def _changed_settings(self, name: str, scheduler: Any, fresh: dict[str, Any]) -> dict[str, Any]:
        """Those that set-up has built otherwise this time, and that do not move as the scheduler steps."""
        first = self.built.get(name)
        if first is None:
            return {}
        saved = flat_settings(scheduler.state_dict())
        changed = {}
        for key, value in flat_settings(fresh).items():
            is_constant = first.get(key) == saved.get(key) and objects.LAST_RATES not in key
            if is_constant and value != saved.get(key):
                changed[key] = value
        return changed

    def _rebuild(
        self, name: str, scheduler: Any, fresh: dict[str, Any], changed: dict[str, Any], tick: Callable[[], None]
    ) -> bool:
        """Step a new schedule up to here, if stepping the old one gives the saved rate: then nothing else sets it."""
        first = self.built[name]
        saved = copy.deepcopy(scheduler.state_dict())
        groups = scheduler.optimizer.param_groups
        starts = [first.get(f"{objects.LAST_RATES}.{at}") for at in range(len(groups))]
        needs_a_score = hasattr(scheduler, "patience")
        if not isinstance(scheduler, LRScheduler) or needs_a_score or None in starts or "last_epoch" not in first:
            return False
        rates = _rates(scheduler)
        options = [_options(group) for group in groups]
        steps = saved["last_epoch"] - first["last_epoch"]
        old = _as_first_built(fresh, changed, first, saved)
        if self.inheritance.rescaled:  # a fork's rate is no longer the saved one, so there is nothing to compare
            steers_alone = sum(other.optimizer is scheduler.optimizer for other, _ in self._fresh.values()) == 1
        else:
            steers_alone = _replay(scheduler, old, starts, steps, tick) and _rates(scheduler) == rates
        if steers_alone and _replay(scheduler, copy.deepcopy(fresh), starts, steps, tick):
            return True
        scheduler.load_state_dict(saved)
        for group, own in zip(groups, options, strict=True):
            _set(group, own)
        return False

    def _ends_early(self, scheduler: Any, position: Position) -> bool:
        """For a schedule whose length is written into the code."""
        end = _end(scheduler)
        done = getattr(scheduler, "last_epoch", 0)
        old = self.old.count(position)
        new = self.new.count(position)
        if not (end and old and new):
            return False
        return done / old <= end < done / new


def _as_first_built(
    fresh: dict[str, Any], changed: dict[str, Any], first: dict[str, Any], saved: dict[str, Any]
) -> dict[str, Any]:
    """A scheduler's state before its first step, at the old length."""
    old = copy.deepcopy(fresh)
    for key in settings_in(old):
        if dotted(key) not in changed:
            continue
        if dotted(key) in first:
            fetch(old, key[:-1])[key[-1]] = first[dotted(key)]
        elif key[-2:-1] == ("milestones",):  # which are the keys of a Counter
            fetch(old, key[:-2])["milestones"] = fetch(saved, key[:-1])
    return old


def _end(scheduler: object) -> int:
    """The step after which it would rise again or fail, or zero."""
    parts = objects.inner_schedulers(scheduler)
    milestones = objects.switching_steps(scheduler)
    if parts and milestones:
        last = _end(parts[-1])
        return milestones[-1] + last if last else 0
    own = getattr(scheduler, "T_max", 0) or getattr(scheduler, "total_steps", 0)
    return max([own, *map(_end, parts)])


def _replay(
    scheduler: LRScheduler, state: dict[str, Any], rates: list[Any], steps: int, tick: Callable[[], None]
) -> bool:
    scheduler.load_state_dict(state)
    for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
        _set(group, {"lr": rate})
    return advance(scheduler, steps, tick)


def steps_of(state: dict[str, Any]) -> int:
    """How many a scheduler has taken. A ChainedScheduler leaves the count to its parts."""
    return state["last_epoch"] if "last_epoch" in state else steps_of(state[objects.PARTS][0])


def advance(scheduler: LRScheduler, steps: int, tick: Callable[[], None]) -> bool:
    """Returns whether it could take them all."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer has not stepped
        try:
            for _ in range(steps):
                scheduler.step()
                tick()
        except (TypeError, ValueError):  # it takes an argument, or is already past its new end
            return False
    return True


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}


def _set(group: dict[str, Any], options: dict[str, Any]) -> None:
    for key, value in options.items():
        if hasattr(group[key], "fill_"):
            group[key].fill_(value)
        else:
            group[key] = value


def _rates(scheduler: Any) -> list[float]:
    return [float(group["lr"]) for group in scheduler.optimizer.param_groups]
