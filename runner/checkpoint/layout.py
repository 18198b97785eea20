"""A checkpoint's note of each optimizer's class and parameter groups, and of how the run treats its modules."""

from typing import Any

from runner.checkpoint import structure
from runner.checkpoint.files import WEIGHT_KINDS, Item
from runner.checkpoint.inventory import Inventory
from runner.checkpoint.misfit import Forked
from runner.checkpoint.pbt import Built

NAME = "_layout"  # among a checkpoint's items
_MODULES = "_modules"


def of_no_run() -> dict[str, Item]:
    """For state that another program has saved."""
    return {NAME: Item("other", {_MODULES: {"narrow": True}})}


class Layout:
    """As it was saved. A new run's is empty."""

    def __init__(self, item: Item | None) -> None:
        self._saved: dict[str, Any] = item.state if item else {}

    @property
    def modules(self) -> dict[str, Any]:
        return self._saved.get(_MODULES, {})

    def class_of(self, name: str) -> str:
        return self._saved[name]["class"]

    def groups_of(self, name: str) -> list[list[str | None]] | None:
        """The names of each group's parameters, if an optimizer was saved under this name."""
        return self._saved[name]["groups"] if name in self._saved else None

    def is_other(self, name: str, target: object) -> bool:
        """Whether an optimizer of another class was saved under this name."""
        return name in self._saved and self.class_of(name) != type(target).__name__

    def updated(self, inventory: Inventory, modules: dict[str, Any]) -> Item:
        """For the next checkpoint. What has not been kept yet stays as it was saved."""
        parameters = inventory.parameters
        optimizers = {
            name: {"class": type(each).__name__, "groups": structure.group_names(each, parameters)}
            for name, each in inventory.optimizers.items()
        }
        return Item("other", self._saved | optimizers | {_MODULES: modules})

    def check_fork(self, forked: Forked, inventory: Inventory, saved: dict[str, Item], built: Built) -> None:
        """When set-up ends. An optimizer of another class may yet be replaced, as the parent's may have been."""
        ours = [name for name, kept in inventory.kept.items() if kept.kind in WEIGHT_KINDS]
        theirs = [name for name, item in saved.items() if item.kind in WEIGHT_KINDS]
        if theirs and not set(ours) & set(theirs):
            names = [", ".join(map(_label, each)) or "no module" for each in (ours, theirs)]
            raise forked.refusal("The model", f"this run keeps {names[0]}, and that one kept {names[1]}.")
        for name, optimizer in inventory.optimizers.items():
            groups = self.groups_of(name)
            if groups is not None and not self.is_other(name, optimizer):
                what = f"The optimizer '{name}'"
                forked.check_groups(what, optimizer, inventory.parameters, groups, built.get(name, {}))


def _label(name: str) -> str:
    return "a LightningModule" if name == "lightning" else f"'{name}'"
