"""Letting a trial's own optimizer settings win over those in a checkpoint that it took from another trial.

Every checkpoint notes the settings that `main` built. Where this trial has built another value than the donor did,
a mutation is the cause. A value that a schedule has moved since keeps its decay, and is scaled.
"""

from typing import Any

import torch

from runner.common.nested import Key, dotted, fetch, leaves

Built = dict[str, dict[str, Any]]
# Noted for a fork, beside the settings. Earlier releases did not note them.
CLASS = "__class__"  # of a scheduler
SIZE = "params"  # how many a parameter group has
GIVEN_RATE = "default_lr"  # the optimizer's argument, which some schedulers overwrite in the groups


class Inheritance:
    """The settings that each optimizer and scheduler was built with. `inherited` if the checkpoint is a donor's."""

    def __init__(self, built: Built | None, *, inherited: bool) -> None:
        self.inherited = inherited
        self.rescaled = False  # a fork has changed a rate that the checkpoint had
        self.built: Built = built or {}
        # An ordinary resume has restored its optimizers before set-up ends, so it goes by the note.
        self._as_built = inherited or built is None

    def settle(self, name: str, thing: Any, built: dict[str, Any], saved: dict[str, Any] | None) -> None:
        """`built` is the state_dict of `thing`, an optimizer or a scheduler that is not yet restored.

        `saved` is changed. An optimizer must come before its schedulers.
        """
        if not self._as_built:
            return
        theirs = self.built.get(name, {})
        ours = self.built[name] = note_of(thing, built)
        for key, current in settings_in(saved or {}).items():
            label = dotted(key)
            if key[-1] == "lr" and theirs.get(label) == 0:  # a warm-up
                label = dotted((*key[:-1], "initial_lr"))
            if label in theirs and label in ours and theirs[label] != ours[label]:
                put(saved, key, mutated(current, theirs[label], ours[label]))


def note_of(thing: Any, built: dict[str, Any]) -> dict[str, Any]:
    if "param_groups" not in built:
        return flat_settings(built) | {CLASS: type(thing).__name__}
    rate = getattr(thing, "defaults", {}).get("lr")
    groups = [group | {GIVEN_RATE: rate} for group in built["param_groups"]]
    sizes = {f"param_groups.{at}.{SIZE}": len(group["params"]) for at, group in enumerate(groups)}
    return flat_settings({"param_groups": groups}) | sizes


def put(state: object, key: Key, value: object) -> None:
    holder = fetch(state, key[:-1])
    old = holder[key[-1]]
    holder[key[-1]] = old.new_tensor(value) if torch.is_tensor(old) else value


def mutated(current: Any, theirs: Any, ours: Any) -> Any:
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
