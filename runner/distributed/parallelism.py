"""The seam between training and the way in which a model is spread over the ranks."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from runner.distributed.group import Group


class StepHealth(Protocol):
    """What the guard against bad steps knows. A rank with a bad step sends NaN, so that all ranks skip it."""

    spoiled: bool  # this rank's current batch has failed
    reads_freely: bool  # reading a tensor's value makes nobody wait


class Averager(Protocol):
    """Makes a backward pass average the gradients of one update's parameters over the ranks."""

    def prepare(self, loss: torch.Tensor | None, weight: float, *, last: bool) -> torch.Tensor:
        """The tensor to differentiate. `weight` is a micro-batch's part of this rank's batch."""

    def backward(self, loss: torch.Tensor) -> None:
        """Differentiate a prepared loss."""


class Parallelism(ABC):
    """How kept modules are placed, how their gradients are averaged, and how their saved state fits them."""

    is_sharded = False  # every forward and backward pass is a collective, so all ranks must make as many
    has_wrappers = False  # whether `without_wrappers` may have anything to do

    def __init__(self, group: Group, health: StepHealth) -> None:
        self.group = group
        self.health = health

    @property
    def data_group(self) -> Group:
        """The ranks that divide a global batch. Its rank, and not the process's, chooses samples and seeds."""
        return self.group

    def split(self, name: str, module: nn.Module, *, has_steps: bool, as_released: bool) -> None:  # noqa: B027
        """Leave each rank its part of a kept module, which may still be on the meta device.

        `has_steps` for a LightningModule. `as_released` for a run of the first release, which keeps its bits.
        """

    @abstractmethod
    def prepare(self, name: str, module: nn.Module) -> None:
        """Put a kept module on the device."""

    @abstractmethod
    def wrap(self, module: nn.Module) -> nn.Module:
        """A module that averages its own gradients, for a loop that calls backward itself."""

    @abstractmethod
    def averager(self, name: str, parameters: list[nn.Parameter], modules: Iterable[nn.Module]) -> Averager:
        """For the update of this name, which trains these parameters of these modules."""

    @property
    def averaged_updates(self) -> int:
        """How many updates have hooks on their parameters."""
        return 0

    def end_set_up(self) -> None:  # noqa: B027
        """Every module that set-up builds has been kept."""

    def gathered(self, module: nn.Module, step: Callable[[], Any]) -> Any:
        """Call one of the steps of a module that has them, with its weights at hand."""
        return step()

    def after_backward(self) -> None:  # noqa: B027
        """For a trainer that differentiates a prepared loss itself."""

    def before_saving(self) -> None:  # noqa: B027
        """Refuse weights that have been trained wrongly. It may wait for the device."""

    def adopt(self, optimizer: Optimizer) -> None:  # noqa: B027
        """Point an optimizer at the parameters that `split` has put in place of its own."""

    def fit_state(self, target: object, state: Any) -> Any:
        """A module's or an optimizer's saved state, ready to load into it."""
        return state

    def check_own_step(self) -> None:  # noqa: B027
        """Refuse a loop that steps an optimizer itself, where that would be wrong."""

    def before_evaluation(self) -> None:  # noqa: B027
        """The forward passes that follow may differ in number between the ranks."""

    def noticing_wrappers(self) -> contextlib.AbstractContextManager[object]:
        """Around the user's code, which may make a DDP of its own, as Accelerate's `prepare` does."""
        return contextlib.nullcontext()

    def without_wrappers(self) -> contextlib.AbstractContextManager[object]:
        """For a forward pass whose gradients an `Averager` sends, so that a module from `wrap` must not."""
        return contextlib.nullcontext()


def trainable(optimizers: Iterable[Optimizer]) -> list[nn.Parameter]:
    listed = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
    return list({id(p): p for p in listed if p.requires_grad}.values())  # a tensor's own hash is slow
