"""Letting the optimizer settings and the schedulers that a fork builds win over those in its parent's checkpoint."""

import copy
import inspect
import math
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from runner.checkpoint import pbt, schedules, structure
from runner.checkpoint.misfit import Forked
from runner.checkpoint.pbt import Built, Inheritance
from runner.checkpoint.private import objects
from runner.common.log import say, warn
from runner.common.nested import dotted

Note = dict[str, Any]  # the settings that one optimizer or scheduler was built with, by label

_MILESTONES = "milestones"  # MultiStepLR's, which are the keys of a Counter
_COUNTERS = ("last_epoch", "T_cur")  # which set-up may have moved on to run.step
_CYCLE_OPTIONS = ("max_lr", "max_momentum")  # in the groups of OneCycleLR and CyclicLR, which set a rate of their own
_SCHEDULERS_OPTIONS = {"initial_lr", "min_lr", "base_momentum", *_CYCLE_OPTIONS}
# Each of their steps multiplies the rate that it finds.
_RELATIVE = (
    lr_scheduler.CosineAnnealingLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.MultiplicativeLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.PolynomialLR,
    lr_scheduler.ReduceLROnPlateau,
    lr_scheduler.StepLR,
)


class ForkedSettings(Inheritance):
    """Unlike a trial's donor, a parent may have had other schedulers, or none."""

    def __init__(self, built: Built | None, forked: Forked, *, reschedules: bool) -> None:
        """`reschedules` where the length has changed too. `Schedules` then sees to the shape of each schedule."""
        super().__init__(built, inherited=True)
        self._forked = forked
        self._reschedules = reschedules
        self._saved_groups: dict[int, list[dict[str, Any]]] = {}  # by the optimizer's id

    def settle(self, name: str, thing: Any, built: dict[str, Any], saved: dict[str, Any] | None) -> None:
        theirs = self.built.get(name, {})
        ours = self.built[name] = pbt.note_of(thing, built)
        inner = structure.inner_key(built)
        if inner and isinstance(thing, Optimizer):
            theirs, ours = _under(inner, theirs), _under(inner, ours)
            built, saved = built[inner], saved.get(inner) if saved else None
        if "param_groups" in built:
            if saved is not None:
                self._settle_optimizer(theirs, ours, built, saved)
                self._saved_groups[id(thing)] = saved["param_groups"]
        elif saved is None:
            self._begin(thing)
        elif _is_of_another_class(ours[pbt.CLASS], theirs, built, saved):
            kind = ours[pbt.CLASS]
            warn(f"The scheduler {kind} is not that of {self._forked.title}, so it begins at its own first step.")
            self._begin(thing)
            _overwrite(saved, thing.state_dict())
        elif self._has_other_parts(theirs or pbt.flat_settings(saved), ours):
            self._step_to_here(thing, saved)
            _overwrite(saved, thing.state_dict())
        elif self._forked.is_stock:
            self._warn_of_unused(thing, built, saved)
        else:
            self._settle_scheduler(name, theirs, built, saved)

    def _settle_optimizer(self, theirs: Note, ours: Note, built: dict[str, Any], saved: dict[str, Any]) -> None:
        self._take_changes(theirs, ours, saved)
        for at, (own, group) in enumerate(zip(built["param_groups"], saved["param_groups"], strict=False)):
            for key in own.keys() - group.keys() - {"param_names"}:  # as a new scheduler has put there
                group[key] = own[key]
            there, here = (_under(f"param_groups.{at}", note) for note in (theirs, ours))
            rates = _given_rate(there), _given_rate(here)
            if _is_cyclic(there) != _is_cyclic(here):
                rates = there.get(pbt.GIVEN_RATE), here.get(pbt.GIVEN_RATE)
                if there and "momentum" in own:  # which a cycle moves too
                    group["momentum"] = own["momentum"]
            if rates[0] != rates[1] and None not in rates:
                pbt.put(group, ("lr",), pbt.mutated(float(group["lr"]), *rates))
                self.rescaled = True

    def _settle_scheduler(self, name: str, theirs: Note, built: dict[str, Any], saved: dict[str, Any]) -> None:
        ours = self.built[name]
        if self._reschedules and "patience" not in built:  # a plateau has no length
            # Only the rates change here. `Schedules` finds the rest by comparing with this note.
            ours = self.built[name] = theirs | {label: value for label, value in ours.items() if _is_a_rate(label)}
        elif theirs and _MILESTONES in built and _under(_MILESTONES, theirs) != _under(_MILESTONES, ours):
            saved[_MILESTONES] = copy.copy(built[_MILESTONES])
        self._take_changes(theirs, ours, saved)

    def _take_changes(self, theirs: Note, ours: Note, saved: dict[str, Any]) -> None:
        for key, current in pbt.settings_in(saved).items():
            if key[-1] in _COUNTERS or (key[0] == "param_groups" and key[-1] == "lr"):
                continue
            # A schedule that reads run.step has been built at another step, so its first rate tells nothing.
            label = dotted(key).replace(objects.LAST_RATES, "base_lrs")
            if label not in theirs:
                label = dotted(key)
            if label in theirs and label in ours and theirs[label] != ours[label]:
                pbt.put(saved, key, pbt.mutated(current, theirs[label], ours[label]))
                self.rescaled = self.rescaled or _is_a_rate(label)

    def _groups_of(self, scheduler: Any) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Each group of its optimizer, as it is now and as saved."""
        optimizer = getattr(scheduler, "optimizer", None)
        saved = self._saved_groups.get(id(optimizer), [])
        return list(zip(getattr(optimizer, "param_groups", []), saved, strict=False))

    def _begin(self, scheduler: Any) -> None:
        """A new scheduler's first step may lower the rate, as a warm-up's does. The later ones count on that."""
        factor = _first_factor(scheduler)
        groups = self._groups_of(scheduler)
        for own, group in groups:
            pbt.put(group, ("lr",), float(own["lr"]) if factor is None else float(group["lr"]) * factor)
            group.update({key: own[key] for key in own.keys() & _SCHEDULERS_OPTIONS})  # not an earlier scheduler's
        state = scheduler.state_dict()
        if groups and objects.LAST_RATES in state:
            scheduler.load_state_dict(state | {objects.LAST_RATES: [copy.copy(group["lr"]) for _, group in groups]})

    def _has_other_parts(self, theirs: Note, ours: Note) -> bool:
        """A SequentialLR or a ChainedScheduler loads the state of each part by its place, into whatever is there."""
        if _options_of_parts(theirs) != _options_of_parts(ours):
            return True
        has_moved = _under(objects.SWITCHES, theirs) != _under(objects.SWITCHES, ours)
        return has_moved and not self._reschedules and not self._forked.is_stock

    def _step_to_here(self, scheduler: Any, saved: dict[str, Any]) -> None:
        label = f"The scheduler {type(scheduler).__name__} has other parts than that of {self._forked.title}"
        steps = schedules.steps_of(saved) - schedules.steps_of(scheduler.state_dict())
        if not schedules.advance(scheduler, steps, lambda: None):
            raise self._forked.refusal("The scheduler", f"its parts differ, and it cannot take {steps} steps.")
        for own, group in self._groups_of(scheduler):
            pbt.put(group, ("lr",), float(own["lr"]))
        say(f"{label}, so it gives the rate that it would have reached by now.")

    def _warn_of_unused(self, scheduler: Any, built: dict[str, Any], saved: dict[str, Any]) -> None:
        """A stock Trainer's file does not say what it began with, but a scheduler's arguments do not move."""
        arguments = inspect.signature(type(scheduler)).parameters.keys() - {"last_epoch", "optimizer", "verbose"}
        for name in sorted(arguments & built.keys() & saved.keys()):
            ours, theirs = built[name], saved[name]
            if name == _MILESTONES:
                ours, theirs = sorted(ours), sorted(theirs)
            elif not isinstance(ours, int | float) or not isinstance(theirs, int | float):
                continue
            if ours != theirs:
                self._forked.warn_of_unused(f"scheduler's {name}", theirs, ours)
        parts = objects.inner_schedulers(scheduler), built.get(objects.PARTS, []), saved.get(objects.PARTS, [])
        for part in zip(*parts, strict=False):
            self._warn_of_unused(*part)


def _given_rate(group: Note) -> Any:
    """The one that `main` gave, before any scheduler's first step."""
    return group.get("max_lr", group.get("initial_lr", group.get("lr")))


def _is_cyclic(group: Note) -> bool:
    return any(option in group for option in _CYCLE_OPTIONS)


def _first_factor(scheduler: Any) -> float | None:
    """By which its first step multiplies the rate that it finds. None if it computes a rate of its own."""
    if isinstance(scheduler, lr_scheduler.ChainedScheduler):
        factors = list(map(_first_factor, objects.inner_schedulers(scheduler)))
        known = [each for each in factors if each is not None]
        return math.prod(known) if known == factors else None
    if isinstance(scheduler, lr_scheduler.LinearLR):
        return scheduler.start_factor
    if isinstance(scheduler, lr_scheduler.ConstantLR):
        return scheduler.factor
    return 1.0 if isinstance(scheduler, _RELATIVE) else None


def _overwrite(saved: dict[str, Any], state: dict[str, Any]) -> None:
    saved.clear()
    saved.update(copy.deepcopy(state))


def _is_a_rate(label: str) -> bool:
    return "lr" in label or label == "eta_min"


def _under(key: str, note: Note) -> Note:
    prefix = f"{key}."
    return {label.removeprefix(prefix): value for label, value in note.items() if label.startswith(prefix)}


def _options_of_parts(note: Note) -> set[str]:
    return {label for label in _under(objects.PARTS, note) if all(map(_is_lasting, label.split(".")))}


def _is_of_another_class(kind: str, noted: Note, built: dict[str, Any], saved: dict[str, Any]) -> bool:
    if pbt.CLASS in noted:
        return noted[pbt.CLASS] != kind
    ours, theirs = (set(filter(_is_lasting, each)) for each in (built, saved))
    return bool(ours - theirs and theirs - ours)  # each has a key that the other lacks


def _is_lasting(key: str) -> bool:
    """The other keys of a scheduler's state come and go with torch's versions."""
    return key == objects.PARTS or not (key.startswith("_") or key == "verbose")
