"""Averaging gradients through torch's DDP, weighted by each rank's share of the batch."""

import contextlib
import math
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from runner.watchdog.pulse import Phase
from runner.worker.group import Group
from runner.worker.guards import Guards


class Parallel(DistributedDataParallel):
    """DDP whose result does not depend on when it was built."""

    def __init__(self, module: nn.Module, group: Group, guards: Guards) -> None:
        with group.pulse.during(Phase.COLLECTIVE):
            # Searching for unused parameters also stops DDP from regrouping its buckets after a first
            # step. That changes the order of the sums, so three ranks would not resume exactly.
            super().__init__(module, find_unused_parameters=True, gradient_as_bucket_view=isinstance(module, _Holder))
        self.register_comm_hook((group, guards), _weighted_sum)


def _weighted_sum(state: tuple[Group, Guards], bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    group, guards = state
    work = dist.all_reduce(bucket.buffer().mul_(math.nan if guards.spoiled else group.weight), async_op=True)
    if not bucket.is_last():
        return work.get_future().then(lambda done: done.value()[0])
    group.pulse.enter_collective()

    def leave(done: torch.futures.Future[Any]) -> torch.Tensor:
        group.pulse.enter(Phase.STEP)
        return done.value()[0]

    return work.get_future().then(leave)


class _Holder(nn.Module):
    """Lets DDP manage an optimizer's parameters while the user's networks stay unwrapped."""

    def __init__(self, parameters: list[nn.Parameter], sparse: Iterable[nn.Module]) -> None:
        super().__init__()
        # DDP expects a sparse gradient only from a parameter that it finds inside an embedding.
        self.sparse = nn.ModuleList(sparse)
        inside = set(self.sparse.parameters())
        self.dense = nn.ParameterList(p for p in parameters if p not in inside)

    def forward(self, loss: torch.Tensor) -> torch.Tensor:
        return loss


class Averager:
    """Makes the backward pass of a loss average the gradients of a list of parameters."""

    def __init__(
        self, parameters: list[nn.Parameter], modules: Iterable[nn.Module], group: Group, guards: Guards
    ) -> None:
        self.parameters, self.guards = parameters, guards
        ours = set(parameters)
        layers = (layer for module in modules for layer in module.modules() if getattr(layer, "sparse", None) is True)
        sparse = [
            layer for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.weight in ours
        ]
        self._dense = [p for p in parameters if all(p is not layer.weight for layer in sparse)] or parameters
        self._ddp = Parallel(_Holder(parameters, sparse), group, guards) if group.world_size > 1 else None

    def prepare(self, loss: torch.Tensor | None, weight: float = 1.0, *, last: bool = True) -> torch.Tensor:
        """The tensor to call backward on. Only the `last` micro-batch of a step sends gradients.

        A loss that is missing, has no gradient or is not finite yields NaN gradients, which all ranks then see.
        """
        if loss is None or not loss.requires_grad or self.guards.spoiled:
            loss = self._dense[0].sum().real * math.nan
        if loss.dtype in (torch.float16, torch.bfloat16):
            loss = loss.float()
        if weight != 1 or not (self.guards.reads_freely and math.isfinite(loss.item())):
            loss = loss * (loss.detach() * 0 + weight)
        return self._ddp(loss) if self._ddp is not None and last else loss


class Averagers:
    """One Averager for each use, rebuilt when its parameters change, and the wrappers that users asked for."""

    def __init__(self, group: Group, guards: Guards) -> None:
        self.group, self.guards = group, guards
        self.current: dict[Hashable, Averager] = {}
        self.wrappers: weakref.WeakSet[Parallel] = weakref.WeakSet()

    def get(self, use: Hashable, parameters: list[nn.Parameter], modules: Iterable[nn.Module]) -> Averager:
        known = self.current[use].parameters if use in self.current else []
        if len(known) != len(parameters) or any(a is not b for a, b in zip(known, parameters, strict=True)):
            self.current.pop(use, None)  # first, so that its hooks leave the parameters
            self.current[use] = Averager(parameters, modules, self.group, self.guards)
        return self.current[use]

    def unwrapped(self) -> contextlib.AbstractContextManager[Any]:
        if not self.wrappers:
            return contextlib.nullcontext()
        stack = contextlib.ExitStack()
        for wrapper in self.wrappers:
            stack.enter_context(wrapper.no_sync())
        return stack

    def wrap(self, module: nn.Module) -> nn.Module:
        module.to(self.group.device)
        if self.group.world_size == 1 or not any(p.requires_grad for p in module.parameters()):
            return module
        self.wrappers.add(wrapper := Parallel(module, self.group, self.guards))
        return wrapper


def trainable(optimizers: Iterable[torch.optim.Optimizer]) -> list[nn.Parameter]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys(p for group in groups for p in group["params"] if p.requires_grad))
