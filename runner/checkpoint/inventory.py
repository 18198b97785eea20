"""What a run keeps, by name, and what a checkpoint of it would hold."""

import torch
from torch import nn
from torch.optim import Optimizer

from runner.checkpoint.files import WEIGHT_KINDS
from runner.checkpoint.kept import Kept
from runner.checkpoint.module_state import Attributes
from runner.common.log import warn
from runner.device import serialization
from runner.introspection import accessors, variables


class Inventory:
    """The user's names are identifiers. Ours have a dot or a leading underscore."""

    def __init__(self, device: torch.device, cfg: object) -> None:
        """`cfg` is what `main` is given. A module may hold it, and the stages set it."""
        self.device = device
        self.kept: dict[str, Kept] = {}
        # Each step asks for these. They are replaced whenever something is kept, and never changed.
        self.modules: dict[str, nn.Module] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self._cfg = cfg

    def _enter(self, name: str, kept: Kept) -> None:
        self.kept[name] = kept
        targets = {name: each.target for name, each in self.kept.items()}
        self.modules = {name: each for name, each in targets.items() if isinstance(each, nn.Module)}
        self.optimizers = {name: each for name, each in targets.items() if isinstance(each, Optimizer)}

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        loose = {name: kept.target for name, kept in self.kept.items() if kept.kind == "parameter"}
        return loose | {f"{name}.{key}": p for name, each in self.modules.items() for key, p in each.named_parameters()}

    def holds(self, target: object) -> bool:
        return any(kept.target is target for kept in self.kept.values())

    def saves(self, target: object) -> bool:
        """Whether it is kept, or belongs to something that has the means to save it."""
        for kept in self.kept.values():
            owners = [kept.target]
            if isinstance(kept.target, Attributes):  # a data module or a callback
                owners = [each for each in kept.target.managed() if accessors.has_state(each) and each.state_dict()]
            for owner in owners:
                if any(target is each for each in (owner, *getattr(owner, "__dict__", {}).values())):
                    return True
        return False

    def outside(self) -> list[object]:
        """What a module may hold without having to save it."""
        of_cfg = variables.walk([("cfg", self._cfg)], variables.is_users_object)
        return [*(kept.target for kept in self.kept.values()), *self.parameters.values(), *(v for _, v in of_cfg)]

    def return_to_device(self) -> None:
        """Lightning moves its module to the CPU whenever a fit or an evaluation ends."""
        for kept in self.kept.values():
            if kept.kind == "lightning" and kept.target.device != self.device:
                kept.target.to(self.device)

    def _saved_tensors(self) -> list[torch.Tensor]:
        targets = [kept.target for kept in self.kept.values()]
        held = [thing for each in targets if isinstance(each, Attributes) for thing in each.held().values()]
        inner = [each for module in held if isinstance(module, nn.Module) for each in module.parameters()]
        return [*self.parameters.values(), *inner, *filter(torch.is_tensor, [*targets, *held])]

    def check_storable(self) -> None:
        """Better now than at the first save."""
        for name, kept in self.kept.items():
            if kept.kind not in WEIGHT_KINDS:
                serialization.encode(kept.get(), name)

    def warn_of_unsaved_parameters(self) -> None:
        parameters = set(self.parameters.values())
        for name, optimizer in self.optimizers.items():
            others = {each for group in optimizer.param_groups for each in group["params"]} - parameters
            # This runs in every epoch, so the modules' attributes are searched only where that is needed.
            if others and others - set(self._saved_tensors()):
                warn(f"'{name}' trains parameters that were not given to run.keep, so no checkpoint will have them.")
