"""Letting a trial's own optimizer settings win over those in a checkpoint that it took from another trial.

A fork does the same with its parent's.

Every checkpoint notes the settings that `main` built. Where this trial has built another value than the donor did,
a mutation is the cause. A value that a schedule has moved since keeps its decay, and is scaled.
"""

import copy
from typing import Any

import torch

from runner.checkpoint.misfit import Forked
from runner.checkpoint.private import objects
from runner.common.log import warn
from runner.common.nested import Key, dotted, fetch, leaves

Built = dict[str, dict[str, Any]]
_CLASS = "__class__"  # among the settings of a scheduler. Earlier releases did not note it.
_MILESTONES = "milestones"  # MultiStepLR's, which are the keys of a Counter


class Inheritance:
    """The settings that each optimizer and scheduler was built with. `inherited` if the checkpoint is a donor's."""

    def __init__(
        self, built: Built | None, *, inherited: bool, forked: Forked | None = None, reschedules: bool = False
    ) -> None:
        """`reschedules` where the length has changed too. `Schedules` then sees to the shape of each schedule."""
        self.inherited = inherited
        self.forked = forked
        self.rescaled = False  # a rate that the checkpoint had has been changed
        self._reschedules = reschedules
        # Of each optimizer that had a scheduler in the parent too: its groups as built here, and as saved.
        self._scheduled_groups: dict[int, list[tuple[dict[str, Any], dict[str, Any]]]] = {}
        self.built: Built = built or {}
        # An ordinary resume has restored its optimizers before set-up ends, so it goes by the note.
        self._as_built = inherited or built is None

    def settle(self, name: str, built: dict[str, Any], saved: dict[str, Any] | None, thing: Any = None) -> None:
        """`built` is the state_dict of `thing`, an optimizer or a scheduler that is not yet restored.

        `saved` is changed. An optimizer must come before its schedulers.
        """
        if not self._as_built:
            return
        theirs = self.built.get(name, {})
        self.built[name] = flat_settings(built)
        if "param_groups" in built:
            self._settle_optimizer(name, theirs, built, saved, thing)
            return
        kind = self.built[name][_CLASS] = type(thing).__name__
        if self.forked and saved is not None and _is_of_another_class(kind, theirs, built, saved):
            warn(f"The scheduler {kind} is not that of {self.forked.title}, so it begins at its own first step.")
            saved.clear()
            saved.update(copy.deepcopy(built))
            self._begin_schedule(thing)
        elif saved is None:
            self._begin_schedule(thing)
        else:
            self._settle_shape(name, theirs, built, saved)
            self._take_changes(theirs, self.built[name], saved)

    def _settle_optimizer(
        self, name: str, theirs: dict[str, Any], built: dict[str, Any], saved: dict[str, Any] | None, optimizer: Any
    ) -> None:
        if saved is None:
            return
        self._take_changes(theirs, self.built[name], saved)
        if not self.forked:
            return
        for own, group in zip(built["param_groups"], saved["param_groups"], strict=False):
            if "initial_lr" in own and "initial_lr" in group:
                self._scheduled_groups.setdefault(id(optimizer), []).append((own, group))
            for key in own.keys() - group.keys() - {"param_names"}:  # as a new scheduler has put there
                group[key] = own[key]

    def _begin_schedule(self, scheduler: Any) -> None:
        """A new scheduler's first step may lower the rate, as a warm-up's does. The later ones count on that."""
        for own, group in self._scheduled_groups.pop(id(getattr(scheduler, "optimizer", None)), []):
            if own["initial_lr"]:
                _replace(group, ("lr",), float(group["lr"]) * float(own["lr"] / own["initial_lr"]))

    def _settle_shape(self, name: str, theirs: dict[str, Any], built: dict[str, Any], saved: dict[str, Any]) -> None:
        ours = self.built[name]
        if self._reschedules and "patience" not in built:  # a plateau has no length
            # Only the rates change here. `Schedules` finds the rest by comparing with this note.
            self.built[name] = theirs | {label: value for label, value in ours.items() if _is_a_rate(label)}
        elif theirs and _MILESTONES in built and _milestones(theirs) != _milestones(ours):
            saved[_MILESTONES] = copy.copy(built[_MILESTONES])

    def _take_changes(self, theirs: dict[str, Any], ours: dict[str, Any], saved: dict[str, Any]) -> None:
        for key, current in settings_in(saved).items():
            label = dotted(key)
            if key[-1] == "lr" and theirs.get(label) == 0:  # a warm-up
                label = _before_scheduling(key)
            elif self.forked and _before_scheduling(key) in theirs.keys() & ours.keys():
                label = _before_scheduling(key)  # a schedule that reads run.step has been built at another step
            if label in theirs and label in ours and theirs[label] != ours[label]:
                _replace(saved, key, _mutated(current, theirs[label], ours[label]))
                self.rescaled = self.rescaled or _is_a_rate(label)


def _before_scheduling(key: Key) -> str:
    """The label of the rate that this one was computed from. Any other setting's is its own."""
    if key[-1] == "lr":
        return dotted((*key[:-1], "initial_lr"))
    return dotted(key).replace(objects.LAST_RATES, "base_lrs")


def _is_a_rate(label: str) -> bool:
    return "lr" in label or label == "eta_min"


def _milestones(settings: dict[str, Any]) -> set[str]:
    return {label for label in settings if label.startswith(f"{_MILESTONES}.")}


def _is_of_another_class(kind: str, noted: dict[str, Any], built: dict[str, Any], saved: dict[str, Any]) -> bool:
    if _CLASS in noted:
        return noted[_CLASS] != kind
    # Each has a key that the other lacks. Most of those with an underscore come and go with torch's versions.
    ours, theirs = ({key for key in each if key[0] != "_" or key == "_schedulers"} for each in (built, saved))
    return bool(ours - theirs and theirs - ours - {"verbose"})


def _replace(state: object, key: Key, value: object) -> None:
    holder = fetch(state, key[:-1])
    old = holder[key[-1]]
    holder[key[-1]] = old.new_tensor(value) if torch.is_tensor(old) else value


def _mutated(current: Any, theirs: Any, ours: Any) -> Any:
    are_numbers = all(isinstance(each, int | float) for each in (current, theirs, ours))
    if are_numbers and theirs != 0 and current != theirs:  # a schedule has moved it
        return current * ours / theirs
    return ours


def flat_settings(state: dict[str, Any]) -> dict[str, Any]:
    return {dotted(key): value for key, value in settings_in(state).items()}


def settings_in(state: dict[str, Any]) -> dict[Key, Any]:
    """The numbers and texts in an optimizer's parameter groups, or in a scheduler's state."""
    if "param_groups" in state:
        groups = [
            {key: group[key] for key in group.keys() - {"params", "param_names"}} for group in state["param_groups"]
        ]
        state = {"param_groups": groups}
    found = {key: _number(value) for key, value in leaves(state, lists=True) if key}
    return {key: value for key, value in sorted(found.items(), key=repr) if _is_setting(value)}


def _number(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def _is_setting(value: object) -> bool:
    return all(map(_is_setting, value)) if type(value) is tuple else type(value) in (bool, int, float, str)
