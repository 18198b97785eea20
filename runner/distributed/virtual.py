"""`train.virtual_workers`: data parallelism whose sums do not depend on the number of ranks."""

import functools
from collections.abc import Iterable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from runner.common.errors import ConfigError
from runner.distributed import buckets, ddp, tree
from runner.distributed.group import Group
from runner.distributed.parallelism import StepHealth

_OWN_BACKWARD = (
    "train.virtual_workers cannot be used with a loop's own backward pass, since it makes one for each slice of the "
    "batch. Step through run.update."
)


class VirtualWorkers(ddp.DataParallel):
    """Every rank has the whole model, and computes some of the batch's fixed slices."""

    def __init__(self, group: Group, health: StepHealth, slices: int, *, reentrant: bool | None) -> None:
        super().__init__(group, health, module_order=True, reentrant=reentrant)
        self._slices = slices

    def wrap(self, module: nn.Module) -> nn.Module:
        raise ConfigError(_OWN_BACKWARD)

    def check_own_step(self) -> None:
        raise ConfigError(_OWN_BACKWARD)

    def _make_averager(self, parameters: list[nn.Parameter], modules: list[nn.Module]) -> "TreeAverager":
        _refuse_layers(parameters, modules)
        self.group.share_tensors(list(parameters))
        return TreeAverager(ddp.in_module_order(parameters, modules), parameters, self._slices, self._reentrant, self)


class TreeAverager(ddp.Averager):
    """For each step: `begin`, then each slice's passes and `end_slice`, and then `finish`.

    Every rank starts the same transfers in the same order, however its own backward pass goes.
    """

    def __init__(
        self,
        ordered: list[nn.Parameter],
        parameters: list[nn.Parameter],
        slices: int,
        reentrant: bool | None,
        owner: VirtualWorkers,
    ) -> None:
        super().__init__(parameters, [], None, owner.health, reentrant, owner)
        self._group = owner.group
        self._slices = slices
        self._buckets = buckets.fill(reversed(ordered), owner.group)
        self._own = range(0)  # this rank's slices that are still to end
        self._ranks: buckets.Ranks = []
        self._earlier: dict[nn.Parameter, torch.Tensor] = {}  # gradients that nobody cleared before this step
        self._awaited: list[set[nn.Parameter]] = []  # by each bucket, in the last backward pass
        self._sent = 0  # buckets
        self._hooks: list[RemovableHandle] = []

    def begin(self, samples: int) -> None:
        """`samples` are those of the global batch."""
        group = self._group
        self._own = tree.own_slices(self._slices, samples, group.rank, group.world_size)
        self._ranks = _subtrees_of_all(self._slices, samples, group.world_size)
        self._earlier = {each: each.grad.clone() for each in self.parameters if each.grad is not None}
        self._sent = 0
        self._remove_hooks()
        self._clear_gradients()
        for bucket in self._buckets:
            bucket.begin()

    def prepare(self, loss: torch.Tensor | None, weight: float, *, last: bool) -> torch.Tensor:
        """`weight` is the pass's part of the global batch. Buckets leave during this rank's `last` backward pass."""
        prepared = super().prepare(loss, weight, last=last)
        has_overlap = last and self._group.world_size > 1 and len(self._buckets) > 1
        if has_overlap and not self._is_reentrant(prepared):  # or a gradient might come in several parts
            self._add_hooks()
        return prepared

    def end_slice(self) -> None:
        """The last slice's gradients are left to `finish`, since some may have been sent already."""
        if len(self._own) > 1:
            for bucket in self._buckets:
                bucket.add(self._own[0])
            self._own = self._own[1:]
            self._clear_gradients()

    def finish(self) -> None:
        """Afterwards each parameter has the global batch's gradient."""
        self._remove_hooks()
        while self._sent < len(self._buckets):
            self._send_next()
        self._buckets[-1].join(self._ranks)
        for bucket in self._buckets:
            bucket.receive()
        for parameter, earlier in self._earlier.items():
            parameter.grad = earlier if parameter.grad is None else parameter.grad.add_(earlier)
        self._earlier = {}

    def _add_hooks(self) -> None:
        """Only now, so that they run after any of the user's."""
        self._awaited = [set(bucket.parameters) for bucket in self._buckets]
        for at, bucket in enumerate(self._buckets):
            hook = functools.partial(self._note_gradient, at)
            self._hooks += [each.register_post_accumulate_grad_hook(hook) for each in bucket.parameters]

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _note_gradient(self, bucket: int, parameter: nn.Parameter) -> None:
        if bucket < self._sent:
            # In DDP's words, on which the run restarts and sends its gradients after the backward pass.
            raise RuntimeError("A backward pass may mark a variable ready only once.")
        self._awaited[bucket].discard(parameter)
        while self._sent < len(self._buckets) and not self._awaited[self._sent]:
            self._send_next()

    def _send_next(self) -> None:
        """The bucket before it has had the time of this one's backward pass to arrive."""
        bucket = self._buckets[self._sent]
        if self._own:
            bucket.add(self._own[0])
        bucket.send(self._ranks)
        if self._sent:
            self._buckets[self._sent - 1].join(self._ranks)
        self._sent += 1

    def _clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


@functools.lru_cache(4)
def _subtrees_of_all(slices: int, samples: int, ranks: int) -> buckets.Ranks:
    return [tree.subtrees(tree.own_slices(slices, samples, rank, ranks)) for rank in range(ranks)]


def _refuse_layers(parameters: list[nn.Parameter], modules: Iterable[nn.Module]) -> None:
    modules = list(modules)
    if ddp.sparse_layers(parameters, modules):
        raise ConfigError("train.virtual_workers cannot add sparse gradients. Build the embedding with sparse=False.")
    if any(isinstance(layer, nn.SyncBatchNorm) for module in modules for layer in module.modules()):
        raise ConfigError(
            "train.virtual_workers cannot be used with SyncBatchNorm, since the slices of a batch are not computed at "
            "the same time. Use BatchNorm, which sees one slice, or GroupNorm."
        )
