"""What FSDP takes on trust in a pass: that the ranks use the same weights, and that none changes a gathered copy."""

import zlib
from collections import Counter
from typing import Any

import torch
from torch import nn

from runner.common.errors import ConfigError
from runner.distributed import private
from runner.distributed.group import Group

_CHECK_EVERY = 64  # passes of a block, after its first ones
_FIRST_PASSES = 4


class Passes:
    """Follows the sharded blocks of all kept modules through their forward and backward passes."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._names: dict[nn.Parameter, str] = {}
        self._blocks: dict[nn.Module, int] = {}
        self._counts: Counter[nn.Module] = Counter()
        self._order = 0  # a checksum of the blocks that were called
        self._followed: set[nn.Parameter] = set()
        self._used: set[str] = set()
        self._without_gradient: list[nn.Parameter] = []
        self._changed: dict[str, torch.Tensor] = {}
        self.fills_unused = True  # a rank sends zeros for a weight that it has not used

    def add(self, blocks: list[nn.Module], names: dict[nn.Parameter, str]) -> None:
        self._names |= names
        for block in blocks:
            self._blocks[block] = len(self._blocks)
            if fill := getattr(block, "set_reduce_scatter_unused_params", None):
                fill(self.fills_unused, recurse=False)
            else:  # torch 2.11
                self.fills_unused = False

    @torch.compiler.disable
    def after_forward(self, block: nn.Module, inputs: object = (), output: object = None) -> None:
        """While the block's weights are still gathered."""
        self._order = zlib.crc32(self._blocks[block].to_bytes(4, "little"), self._order)
        self._counts[block] += 1
        compares = self._counts[block] <= _FIRST_PASSES or self._counts[block] % _CHECK_EVERY == 0
        for part, gathered in private.gathered_parameters(block):
            if part not in self._names:
                continue
            if gathered.requires_grad and part not in self._followed:
                self._follow(part, gathered)
            if compares:
                self._compare(part, gathered)
        if compares and not self._group.device.is_gpu:
            self.check_unchanged()

    def _follow(self, part: nn.Parameter, gathered: nn.Parameter) -> None:
        self._followed.add(part)
        name = self._names[part]
        for each in (part, gathered):
            each.register_hook(lambda _: self._used.add(name))

    def _compare(self, part: Any, gathered: nn.Parameter) -> None:
        """By value, since a change through `.data` leaves no other trace."""
        with torch.no_grad():
            own = part.to_local().to(gathered.dtype)
            if own.numel():
                copy = gathered.chunk(self._group.world_size)[self._group.rank]
                name = self._names[part]
                self._changed[name] = ((copy != own) & (own == own)).any() | self._changed.get(name, False)

    def check_unchanged(self) -> None:
        """It waits for the device."""
        changed, self._changed = self._changed, {}
        flags = torch.stack(list(changed.values())).tolist() if changed else []
        for name, flag in zip(changed, flags, strict=True):
            if flag:
                raise ConfigError(
                    f"'{name}' was changed inside a forward pass or a step. Under train.shard that is a gathered copy, "
                    "so the change would be lost. Change it in place between steps, as in on_train_batch_end."
                )

    def before_backward(self) -> None:
        self._without_gradient = [each for each in self._followed if each.grad is None]

    def after_backward(self) -> None:
        """A weight that no rank has used gets no gradient, as in plain PyTorch."""
        # Ranks nearly always agree, so each hears only the different answers.
        answers = self._group.decide("ending a sharded pass", (self._order, self._unused()), set)
        self._used.clear()
        self._order = 0
        orders, unused = zip(*answers, strict=True)
        if len(set(orders)) > 1:
            raise ConfigError(
                "The ranks have called different layers in this step, so train.shard has gathered the wrong weights. "
                "In train.shard_layers, name layers that every rank calls, such as the one around the experts."
            )
        if len(set(unused)) > 1 and not self.fills_unused:
            raise ConfigError(
                "The ranks have used different weights in this step, which is summed wrongly in a sharded run of the "
                "first release, or before torch 2.13. Start a new run on that, with init.from for these weights."
            )
        by_all = frozenset.intersection(*unused)
        for each in self._without_gradient:
            if self._names[each] in by_all:
                each.grad = None

    def _unused(self) -> frozenset[str]:
        return frozenset(self._names[each] for each in self._followed) - self._used
