"""Naming how what a fork has built differs from what its parent saved."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.checkpoint import pbt, structure
from runner.common.errors import ConfigError
from runner.common.format import plural
from runner.common.log import warn

# torch has added these over the years, and fills them in as it loads an older state.
_LATER_OPTIONS = {"maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay"}
# Options of torch's optimizers that no scheduler puts into a group.
_OWN_OPTIONS = {"amsgrad", "momentum_decay", "nesterov", "centered", "rho", "lr_decay"}
_DECOUPLED = "decoupled_weight_decay"
_MOST_NAMES = 3
_GROUP = re.compile(r"param_groups\.(\d+)")
_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.original\d*$")


@dataclass(frozen=True)
class Forked:
    """The parent of a fork that has no checkpoint of its own yet."""

    title: str
    has_other_params: bool
    is_stock: bool  # a stock Trainer's file

    def refusal(self, what: str, difference: str) -> ConfigError:
        return ConfigError(
            f"{what} does not fit {self.title}: {difference}\n"
            "Build it as the parent did, or leave out init.state=all to take only the weights that match."
        )

    def check_class(self, what: str, optimizer: Optimizer, saved_class: str) -> None:
        kind = type(optimizer).__name__
        if kind != saved_class:
            raise self.refusal(what, f"it is {kind} here, and was {saved_class} there.")

    def check_options(self, what: str, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """For a checkpoint that does not name the class, which then shows only in the names of its options."""
        if "param_groups" not in state:  # one around another, whose own load compares them
            return
        ours, groups = optimizer.defaults, state["param_groups"]
        missing = ours.keys() - groups[0].keys() - _LATER_OPTIONS
        others = groups[0].keys() - ours.keys() - _LATER_OPTIONS - {"params", "initial_lr", "param_names"}
        there = f"it is {type(optimizer).__name__} here, and the one there had"
        if missing:
            instead = f" It had {', '.join(sorted(others))}." if others else ""
            raise self.refusal(what, f"{there} no {', '.join(sorted(missing))}.{instead}")
        if not _is_torchs(optimizer):
            return
        if others & _OWN_OPTIONS:
            raise self.refusal(what, f"{there} {', '.join(sorted(others & _OWN_OPTIONS))}, which this one has not.")
        for group in groups:  # all that tells Adam from AdamW
            is_known = _DECOUPLED in ours and _DECOUPLED in group
            if is_known and group.get("weight_decay") and ours[_DECOUPLED] != group[_DECOUPLED]:
                raise self.refusal(what, f"{there} {_DECOUPLED}={group[_DECOUPLED]}.")

    def check_groups(
        self,
        what: str,
        optimizer: Optimizer,
        parameters: Mapping[str, nn.Parameter],
        saved: list[list[str | None]],
        built: Mapping[str, Any],
    ) -> None:
        """`saved` names each group's parameters, and `built` has the settings that the parent's began with.

        The parent's training may have added groups, which a restore adds too. It must not undo a change that is meant.
        """
        ours = structure.group_names(optimizer, parameters)
        began_with = len({found[1] for found in map(_GROUP.search, built) if found}) or len(ours)
        if len(ours) not in (began_with, len(saved)) or len(ours) > len(saved):
            raise self.refusal(what, f"it has {plural(len(ours), 'parameter group')} here, and had {began_with} there.")
        for at, (own, theirs) in enumerate(zip(ours, saved, strict=False)):
            added = _only_in(own, theirs)
            dropped = _only_in(theirs, own)
            size_at_first = built.get(f"param_groups.{at}.{pbt.SIZE}")
            is_meant = self.has_other_params if size_at_first is None else len(own) < size_at_first
            if not added and not is_meant:
                continue
            if added or dropped:
                parts = [
                    f"{_listed(names)} only {side}" for names, side in ((added, "here"), (dropped, "there")) if names
                ]
                raise self.refusal(what, f"its group {at} trains {', and '.join(parts)}.")

    def check_sizes(self, what: str, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """For a stock Trainer's, whose parameters have no names. torch itself compares no shapes."""
        if "param_groups" not in state:
            return
        ours = [len(group["params"]) for group in optimizer.param_groups]
        theirs = [len(group["params"]) for group in state["param_groups"]]
        if ours != theirs:
            raise self.refusal(what, f"its groups have {ours} parameters here, and had {theirs} there.")
        for at, (group, saved) in enumerate(zip(optimizer.param_groups, state["param_groups"], strict=True)):
            for place, (parameter, number) in enumerate(zip(group["params"], saved["params"], strict=True)):
                moments = state["state"].get(number, {})
                moment = moments.get("exp_avg", moments.get("momentum_buffer"))
                is_comparable = torch.is_tensor(moment) and _is_torchs(optimizer)
                if is_comparable and moment.shape != parameter.shape:
                    shapes = f"{tuple(parameter.shape)} here, and had {tuple(moment.shape)} there"
                    raise self.refusal(what, f"parameter {place} of its group {at} has the shape {shapes}.")

    def warn_of_unused_options(self, optimizer: Optimizer, state: dict[str, Any], *, is_scheduled: bool) -> None:
        """A stock Trainer does not note what it began with, so a change cannot be told from training's own work."""
        names = ("initial_lr" if is_scheduled else "lr", "weight_decay")
        saved = state.get(structure.inner_key(state) or "", state)
        for ours, theirs in zip(optimizer.param_groups, saved.get("param_groups", []), strict=False):
            for name in names:
                if name in ours and name in theirs and not math.isclose(ours[name], theirs[name]):
                    self.warn_of_unused(f"optimizer's {name}", f"{float(theirs[name]):g}", f"{float(ours[name]):g}")

    def warn_of_unused(self, what: str, theirs: object, ours: object) -> None:
        warn(
            f"The {what} is {theirs} in {self.title}. That counts, as under a stock Trainer, and not the {ours} that "
            "it is built with here. To change it, continue the file with its own value, and fork that run."
        )


def _is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def _only_in(names: list[str | None], others: list[str | None]) -> list[str | None]:
    """Pruning or a parametrization renames a parameter, and the parent's training may have done either."""

    def original(name: str | None) -> str | None:
        return name and _PARAMETRIZED.sub(r"\1", name).removesuffix("_orig")

    known = set(map(original, others))
    return [name for name in names if original(name) not in known]


def _listed(names: list[str | None]) -> str:
    shown = ", ".join(name or "a parameter that is not kept" for name in names[:_MOST_NAMES])
    return f"{shown} and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else shown
