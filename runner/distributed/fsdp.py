"""`train.shard`: kept modules split among the ranks with FSDP2, under the user's own optimizers."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.common.errors import ConfigError
from runner.config.schema import Train
from runner.device.dtensors import is_sharded
from runner.device.private import pytree
from runner.distributed import private
from runner.distributed.group import Group
from runner.distributed.parallelism import Averager, Parallelism, StepHealth

_OWN_STEP = "Under train.shard, step through run.update, which weights each rank by its share of the batch."


class FullySharded(Parallelism):
    """Each rank holds a part of every parameter, of its gradient and of its optimizer's state."""

    is_sharded = True

    def __init__(self, group: Group, health: StepHealth, train: Train) -> None:
        super().__init__(group, health)
        self._train = train
        # The whole parameters, emptied, for optimizers that were built on them and are kept later.
        self._successors: dict[torch.Tensor, nn.Parameter] = {}

    def prepare(self, name: str, module: nn.Module) -> None:
        """Block by block, which moves it to the device too, so that no device ever holds it whole."""
        from torch.distributed.fsdp import fully_shard

        before = {key: each for key, each in module.named_parameters() if not is_sharded(each)}
        if not before:
            module.to(self.group.device.torch)
            return
        tied = [key for key, each in before.items() if each in self._successors]
        if tied:
            raise ConfigError(
                f"'{name}.{tied[0]}' is tied to another kept module. "
                "Under train.shard, keep one module that holds both."
            )
        uses = Counter(each for _, each in module.named_parameters(remove_duplicate=False))
        try:
            for block in [*_blocks(module, uses), module]:
                block.register_forward_hook(_without_views)
                fully_shard(block, mesh=self.group.mesh, reshard_after_forward=True)
        except (ValueError, NotImplementedError, AssertionError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise ConfigError(f"train.shard cannot split '{name}': {error}") from None
        after = dict(module.named_parameters())
        for key, whole in before.items():
            self._successors[whole] = after[key]
            private.retire(whole)

    def wrap(self, module: nn.Module) -> nn.Module:
        raise ConfigError(_OWN_STEP)

    def check_own_step(self) -> None:
        raise ConfigError(_OWN_STEP)

    def averager(self, name: str, parameters: list[nn.Parameter], modules: Iterable[nn.Module]) -> Averager:
        if not all(map(is_sharded, parameters)):
            raise ConfigError(
                f"Under train.shard, '{name}' must be kept, and train only the parameters of kept modules."
            )
        return _Averager(self.group, self.health)

    def adopt(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            group["params"][:] = [self._successors.get(each, each) for each in group["params"]]
        for whole in [each for each in optimizer.state if each in self._successors]:
            part = self._successors[whole]
            state = optimizer.state.pop(whole)
            optimizer.state[part] = {key: _split_like(part, value) for key, value in state.items()}

    def fit_state(self, target: object, state: Any) -> Any:
        if isinstance(target, Optimizer):
            return _fit_optimizer_state(target, state)
        if isinstance(target, nn.Module):
            own = target.state_dict()
            state = state.copy()
            state.update({key: _split_like(own.get(key), each) for key, each in state.items()})
        return state


class _Averager:
    """Gradients are averaged by FSDP itself. It takes the ranks' plain mean, so their shares weight the loss."""

    def __init__(self, group: Group, health: StepHealth) -> None:
        self._group = group
        self._health = health

    def prepare(self, loss: torch.Tensor | None, weight: float, *, last: bool) -> torch.Tensor:
        if loss is None or not loss.requires_grad:
            raise ConfigError("Under train.shard, loss_fn must always return a loss that has a gradient.")
        weight *= math.nan if self._health.spoiled else self._group.weight * self._group.world_size
        return loss.float() * (loss.detach() * 0 + 1).float() * weight

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()


def _without_views(module: nn.Module, inputs: object, output: Any) -> Any:
    """A change in place to a view would drop the hook that gathers the weights for the backward pass."""

    def own(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if tensor.requires_grad and private.is_view(tensor) else tensor

    return pytree.tree_map_only(torch.Tensor, own, output)


def _split_like(target: Any, value: Any) -> Any:
    """A whole tensor, from a checkpoint of one worker, split as its target is."""
    if not is_sharded(target) or is_sharded(value) or getattr(value, "shape", None) != target.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    # The part may be a view of the whole.
    return distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None).clone()


def _fit_optimizer_state(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    by_number = dict(zip(numbers, parameters, strict=False))
    parts = {}
    for number, part in state["state"].items():
        parts[number] = {key: _split_like(by_number.get(number), each) for key, each in part.items()}
    return state | {"state": parts}


def _blocks(module: nn.Module, uses: Counter[nn.Parameter]) -> Iterator[nn.Module]:
    """The members of each outermost list of layers. One that shares a weight stays with its parent."""
    for child in module.children():
        own = Counter(each for _, each in child.named_parameters(remove_duplicate=False))
        is_member = isinstance(module, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward
        if is_member and own and all(uses[each] == count and not is_sharded(each) for each, count in own.items()):
            yield child
        else:
            yield from _blocks(child, uses)
