"""`train.shard`: kept modules split among the ranks with FSDP2, under the user's own optimizers."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.common.errors import ConfigError
from runner.config.schema import Train
from runner.device.dtensors import is_sharded, split_like
from runner.distributed import narrowing, private
from runner.distributed.gathering import Root, without_views
from runner.distributed.group import Group
from runner.distributed.layers import Layers
from runner.distributed.parallelism import Averager, Parallelism, StepHealth
from runner.distributed.passes import Passes

_OWN_STEP = "Under train.shard, step through run.update, which weights each rank by its share of the batch."


class FullySharded(Parallelism):
    """Each rank holds a part of every parameter, of its gradient and of its optimizer's state."""

    is_sharded = True

    def __init__(self, group: Group, health: StepHealth, train: Train) -> None:
        super().__init__(group, health)
        self._dtype = narrowing.DTYPES.get(train.precision)
        self._layers = Layers(train.shard_layers)
        self._passes = Passes(group)
        private.guard_sharded_tensors()
        self._roots: dict[nn.Module, Root] = {}
        self._trained: set[nn.Parameter] = set()
        # The whole parameters, emptied, for optimizers that were built on them and are kept later.
        self._successors: dict[torch.Tensor, nn.Parameter] = {}

    def split(self, name: str, module: nn.Module, *, has_steps: bool, as_released: bool) -> None:
        """Block by block, which moves it to the device too, so that no device ever holds it whole."""
        before = {key: each for key, each in module.named_parameters() if not is_sharded(each)}
        tied = [key for key, each in before.items() if each in self._successors]
        if tied:
            raise ConfigError(
                f"'{name}.{tied[0]}' is tied to another kept module. "
                "Under train.shard, keep one module that holds both."
            )
        blocks = self._layers.of(module, "" if has_steps else name)
        if not before and not has_steps:
            return
        self._passes.fills_unused = not as_released
        dtype = self._dtype if self._dtype and not as_released and narrowing.can_narrow(module, self._dtype) else None
        if dtype:
            narrowing.widen_where_needed(module, self.group.device.torch.type)
        root = Root(module, self._passes.after_forward) if has_steps else module
        self._shard(name, [*blocks, root], dtype)
        if isinstance(root, Root):
            self._roots[module] = root
            root.follow_calls()
        after = dict(module.named_parameters())
        self._passes.add([*blocks, root], {after[key]: key if has_steps else f"{name}.{key}" for key in before})
        for key, whole in before.items():
            self._successors[whole] = after[key]
            private.retire(whole)

    def _shard(self, name: str, blocks: list[nn.Module], dtype: torch.dtype | None) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy = MixedPrecisionPolicy()
        if dtype:  # Inputs such as times and targets need their precision, so autocast alone casts them.
            policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        try:
            for block in blocks:
                block.register_forward_hook(without_views)
                block.register_forward_hook(self._passes.after_forward)
                fully_shard(block, mesh=self.group.mesh, reshard_after_forward=True, mp_policy=policy)
        except (ValueError, NotImplementedError, AssertionError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise ConfigError(f"train.shard cannot split '{name}': {error}") from None

    def prepare(self, name: str, module: nn.Module) -> None:
        module.to(self.group.device.torch)

    def end_set_up(self) -> None:
        self._layers.check_all_matched()

    def after_backward(self) -> None:
        self._passes.after_backward()

    def before_saving(self) -> None:
        self._passes.check_unchanged()

    def gathered(self, module: nn.Module, step: Callable[[], Any]) -> Any:
        return self._roots[module].call(step)

    def wrap(self, module: nn.Module) -> nn.Module:
        raise ConfigError(_OWN_STEP)

    def check_own_step(self) -> None:
        raise ConfigError(_OWN_STEP)

    def averager(self, name: str, parameters: list[nn.Parameter], modules: Iterable[nn.Module]) -> Averager:
        if not all(map(is_sharded, parameters)):
            raise ConfigError(
                f"Under train.shard, '{name}' must be kept, and train only the parameters of kept modules."
            )
        if not self._trained.issuperset(parameters):
            self._trained.update(parameters)
            for module in modules:
                private.note_what_trains(self._roots.get(module, module))
        return _Averager(self.group, self.health, self._passes)

    def adopt(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            group["params"][:] = [self._successors.get(each, each) for each in group["params"]]
        for whole in [each for each in optimizer.state if each in self._successors]:
            part = self._successors[whole]
            state = optimizer.state.pop(whole)
            optimizer.state[part] = {key: split_like(part, value) for key, value in state.items()}

    def fit_state(self, target: object, state: Any) -> Any:
        if isinstance(target, Optimizer):
            return _fit_optimizer_state(target, state)
        if isinstance(target, nn.Module):
            own = target.state_dict()
            state = state.copy()
            for key, each in state.items():
                part = split_like(own.get(key), each)
                if part is not each:  # at once, so that no second set of parts builds up
                    state[key] = own[key].copy_(part)
        return state


class _Averager:
    """Gradients are averaged by FSDP itself. It takes the ranks' plain mean, so their shares weight the loss."""

    def __init__(self, group: Group, health: StepHealth, passes: Passes) -> None:
        self._group = group
        self._passes = passes
        self._health = health

    def prepare(self, loss: torch.Tensor | None, weight: float, *, last: bool) -> torch.Tensor:
        if loss is None or not loss.requires_grad:
            raise ConfigError(
                "Under train.shard, every batch must give a loss that has a gradient, since all ranks take part in "
                "each backward pass. To skip a step, multiply its loss by NaN."
            )
        self._passes.before_backward()
        weight *= math.nan if self._health.spoiled else self._group.weight * self._group.world_size
        return loss.float() * (loss.detach() * 0 + 1).float() * weight

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()
        self._passes.after_backward()


def _fit_optimizer_state(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    by_number = dict(zip(numbers, parameters, strict=False))
    parts = {}
    for number, part in state["state"].items():
        parts[number] = {key: split_like(by_number.get(number), each) for key, each in part.items()}
    return state | {"state": parts}
