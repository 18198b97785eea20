"""The Strategy that puts a Trainer on the runner's device, ranks and gradient averaging."""

import contextlib
import functools
import math
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch.optim import Optimizer

from runner.common.errors import ConfigError
from runner.distributed.group import Group
from runner.distributed.parallelism import Parallelism
from runner.lightning.bridge import Bridge
from runner.lightning.graphed import GraphedSteps
from runner.lightning.loaders import Loaders
from runner.lightning.private import api
from runner.lightning.private.mixins import Mixin
from runner.lightning.scoring import Scoring
from runner.lightning.sharded import Sharded
from runner.lightning.trainer_state import TrainerState
from runner.lightning.update import Backward
from runner.training.guards import StepGuard

_UNSUPPORTED = {
    "GradientAccumulationScheduler": "the global batch is fixed; use train.micro_batch",
    "StochasticWeightAveraging": "it adds an epoch of its own; use WeightAveraging",
    "ModelPruning": "it keeps state that no checkpoint has, so a resume would train other weights",
    "BatchSizeFinder": "use train.micro_batch=auto",
    "LearningRateFinder": "it runs the training loop a second time; sweep the rate instead",
    "OnExceptionCheckpoint": "the runner saves on a stop, and a failed step is not safe to save",
}


@dataclass(frozen=True)
class Delegates:
    """Who does the work of the strategy's hooks. Some need the Trainer, which needs the strategy first."""

    bridge: Bridge
    state: TrainerState
    scoring: Scoring
    loaders: Loaders
    backward: Backward
    guard: StepGuard
    parallelism: Parallelism
    graphed: GraphedSteps | None


def make_strategy(pl: ModuleType, group: Group) -> Any:
    """The classes are made here because their bases come from the module's own Lightning package."""
    api.set_global_rank(pl, group.rank)
    if group.world_size == 1:
        return type("RunnerStrategy", (_OnRunner, pl.strategies.SingleDeviceStrategy), {})(group.device.torch)
    bases: tuple[type, ...] = (_AmongRanks, api.WithoutLauncher, pl.strategies.DDPStrategy)
    bases = (_OnRunner, *bases) if group.mesh is None else (_OnRunner, Sharded, *bases)
    return type("RunnerStrategy", bases, {"ranks": group})()


class _OnRunner(Mixin):
    def delegate_to(self, delegates: Delegates) -> None:
        self._to = delegates
        self._is_on_meta = delegates.bridge.module.device.type == "meta"  # Lightning overwrites that before `setup`

    def setup(self, trainer: Any) -> None:
        if not self._to.bridge.is_fitting:
            super().setup(trainer)
            return
        _check_callbacks(self._to.bridge.pl, trainer.callbacks)  # the module may have added its own
        self._to.state.keep()
        self._to.scoring.declare()
        super().setup(trainer)
        self._to.state.settle_optimizers()

    def tensor_init_context(self, empty_init: bool | None = None) -> contextlib.AbstractContextManager[object]:
        """Where `configure_model` builds. A module that was made on the meta device makes its layers there too."""
        if self._is_on_meta and self._to.bridge.is_fitting:
            return torch.device("meta")
        return super().tensor_init_context(empty_init)

    def teardown(self) -> None:
        """It copies everything to the host. After an error that can hang on a collective, or raise another error."""
        if sys.exception() is None:
            super().teardown()

    def load_checkpoint(self, checkpoint_path: object, weights_only: bool | None = None) -> dict[str, Any]:
        return self._to.state.saved_checkpoint()

    def load_model_state_dict(self, checkpoint: dict[str, Any], strict: bool = True) -> None:
        self._to.state.load_weights(checkpoint, functools.partial(super().load_model_state_dict, checkpoint, strict))

    def load_optimizer_state_dict(self, checkpoint: dict[str, Any]) -> None:
        self._to.state.load_optimizers(checkpoint)

    def process_dataloader(self, dataloader: Any) -> Any:
        return self._to.loaders.replace(dataloader)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._to.backward.before_forward(self.lightning_module, self.optimizers)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if not self.lightning_module.automatic_optimization:
            return super().training_step(*args, **kwargs)
        if graphed := self._to.graphed:
            output = graphed.training_step(lambda batch: self._tolerantly(batch, *args[1:]), *args)
        else:
            output = self._tolerantly(*args, **kwargs)
        # A rank with no loss must still join the backward pass, to tell the others to skip.
        return torch.tensor(math.nan, device=self.root_device) if output is None else output

    def _tolerantly(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().training_step(*args, **kwargs)
        except Exception as error:
            if not self._to.guard.tolerates(error):
                raise
        return None

    def backward(self, closure_loss: torch.Tensor, optimizer: Optimizer, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self._to.graphed and self._to.graphed.restore_gradients():
            return self.precision_plugin.post_backward(closure_loss, self.lightning_module)
        return super().backward(self._to.backward.prepare(closure_loss), optimizer, *args, **kwargs)


class _AmongRanks(Mixin):
    """The processes and their group already exist, and the module stays unwrapped."""

    ranks: Group

    root_device = property(lambda self: self.ranks.device.torch)
    global_rank = property(lambda self: self.ranks.rank)
    world_size = property(lambda self: 1 if self.ranks.is_alone else self.ranks.world_size)
    local_rank = property(lambda self: self.ranks.placement.local_rank)
    node_rank = property(lambda self: self.ranks.placement.node_rank)

    def setup_distributed(self) -> None:
        self.set_world_ranks()

    def configure_ddp(self) -> None:
        pass

    def barrier(self, name: str | None = None) -> None:
        self.ranks.exchange(f"at Lightning's barrier '{name or ''}'", None)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = self.ranks.exchange("deciding with the others", bool(decision))
        return False not in votes if all else True in votes

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self.ranks.exchange("in a broadcast", obj if self.ranks.rank == src else None)[src]


def _check_callbacks(pl: ModuleType, callbacks: list[object]) -> None:
    for callback in callbacks:
        for name, reason in _UNSUPPORTED.items():
            if isinstance(callback, getattr(pl.callbacks, name)):
                raise ConfigError(f"The callback {type(callback).__name__} is not supported: {reason}.")
