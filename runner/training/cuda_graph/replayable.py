"""What can be captured: an `Update` of a raw loop, or the forward and backward pass of a Lightning step."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from runner.distributed.parallelism import Parallelism
from runner.training.guards import StepGuard, StepVerdict
from runner.training.step import Step
from runner.training.update import LossFn


class Logs(Protocol):
    """Where a step's values go."""

    def diverted(self) -> contextlib.AbstractContextManager[list[Callable[[int], None]]]:
        """What is logged meanwhile is only listed. Each entry logs it again, given a step's number."""


class Replayable(Protocol):
    """One step's work. `run` does it all eagerly, and a graph takes the place of `gradients`."""

    step: Step
    guard: StepGuard
    parallelism: Parallelism
    optimizers: Sequence[Optimizer]
    parameters: list[nn.Parameter]

    @property
    def meter(self) -> Logs: ...

    def run(self, loss_fn: LossFn, batch: Any) -> Any: ...

    def gradients(self, loss_fn: LossFn, batch: Any) -> tuple[Any, StepVerdict | None]: ...

    def apply(self, verdict: StepVerdict | None) -> None: ...
