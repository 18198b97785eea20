"""Adding up the slices' gradients for some of the parameters: first on each rank, and then among the ranks."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from runner.device.private import add_all, copy_all
from runner.distributed import tree
from runner.distributed.group import Group
from runner.distributed.tree import Subtree
from runner.watchdog.heartbeat import Phase

BUCKET_BYTES = 25 << 20  # as in DDP

_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed after torch 2.11

Ranks = Sequence[Sequence[Subtree]]  # what each rank has to send


class _Sum(NamedTuple):
    """The memory of one subtree's sum."""

    flat: torch.Tensor
    gradients: list[torch.Tensor]  # views, one for each parameter
    uses: torch.Tensor  # a view: for each parameter, zero if no slice has reached it


class Bucket:
    """Parameters of one type and device. For each step: `add` each slice, then `send`, `join` and `receive`."""

    def __init__(self, parameters: list[nn.Parameter], group: Group) -> None:
        self.parameters = parameters
        self._group = group
        sizes = [each.numel() for each in parameters]
        self._starts = list(itertools.accumulate(sizes, initial=0))
        self._part_size = -(-(sum(sizes) + len(sizes)) // group.world_size)  # that each rank finishes the tree for
        self._sums: list[_Sum] = []  # one for each subtree on the stack, and kept from step to step
        self._parts = parameters[0].new_empty(0, self._part_size)  # this rank's part of every rank's subtrees
        self._stack: list[Subtree] = []
        self._unused: set[int] = set()  # the parameters that none of this rank's slices has reached
        self._transfers: list[dist.Work] = []

    def begin(self) -> None:
        self._stack.clear()
        self._unused = set(range(len(self.parameters)))

    def add(self, number: int) -> None:
        """Take in the gradients that the parameters have, as those of this slice."""
        present = {at: each.grad for at, each in enumerate(self.parameters) if each.grad is not None}
        self._unused -= present.keys()
        place = len(self._stack)
        joins = tree.push(self._stack, Subtree(number, 1))
        views = self._sum(place - 1 if joins else place).gradients
        if present:
            combine = add_all if joins else copy_all
            combine([views[at] for at in present], list(present.values()))
        for at in set(range(len(views))) - present.keys():
            if joins:
                views[at].add_(0)  # which turns -0 into 0, as it would if the two slices were on two ranks
            else:
                views[at].zero_()
        for later in range(place - 1, place - joins, -1):
            self._sums[later - 1].flat.add_(self._sums[later].flat)

    def send(self, ranks: Ranks) -> None:
        """Start to give each rank its part of each of this rank's subtrees."""
        if self._group.world_size == 1:
            return
        for at in range(len(self._stack)):
            uses = self._sums[at].uses.fill_(1)
            for unused in self._unused:
                uses[unused].zero_()
        if _is_one_pair(ranks):  # two numbers have one sum, so the backend's own way is exact, and it is faster
            self._transfers = [dist.all_reduce(self._sums[0].flat, async_op=True)]
            return
        count = sum(map(len, ranks))
        if len(self._parts) < count:
            self._parts = self._parts.new_empty(count, self._part_size)
        filled = 0
        for turn in range(max(map(len, ranks))):
            senders = [int(turn < len(each)) for each in ranks]
            sends = senders[self._group.rank]
            own = self._sum(turn if sends else 0).flat.view(len(ranks), -1)[: len(ranks) * sends]
            received = _as_bytes(self._parts[filled : filled + sum(senders)])
            splits = [sends] * len(ranks)
            self._transfers.append(dist.all_to_all_single(received, _as_bytes(own), senders, splits, async_op=True))
            filled += sum(senders)

    def join(self, ranks: Ranks) -> None:
        """Finish the tree for this rank's part, and start to give that to all."""
        if self._group.world_size == 1:
            _finish([each.flat for each in self._sums], self._stack)
            return
        if _is_one_pair(ranks):
            return
        self._wait()
        arrived = [each[turn] for turn in range(max(map(len, ranks))) for each in ranks if turn < len(each)]
        in_order = sorted(range(len(arrived)), key=arrived.__getitem__)
        own = _finish([self._parts[at] for at in in_order], sorted(arrived))
        whole = self._sum(0).flat
        self._transfers = [_all_gather(_as_bytes(whole), _as_bytes(own), async_op=True)]

    def receive(self) -> None:
        """Give each parameter the whole batch's gradient, or none if no slice has reached it."""
        self._wait()
        whole = self._sum(0)
        unused = self._unused
        if unused and self._group.world_size > 1:  # only then does the host wait for the device, as with DDP
            uses = whole.uses.tolist()
            unused = {at for at in unused if not uses[at]}
        for at, parameter in enumerate(self.parameters):
            parameter.grad = None if at in unused else whole.gradients[at].detach()

    def _wait(self) -> None:
        if self._transfers:
            with self._group.heartbeat.during(Phase.COLLECTIVE):
                while self._transfers:
                    self._transfers.pop(0).wait()

    def _sum(self, place: int) -> _Sum:
        while len(self._sums) <= place:
            flat = self.parameters[0].new_zeros(self._part_size * self._group.world_size)
            # With each parameter's own strides, which a fused optimizer needs.
            strides = (torch.empty_like(each, device="meta").stride() for each in self.parameters)
            forms = zip(self.parameters, strides, self._starts, strict=False)
            views = [flat.as_strided(each.shape, stride, start) for each, stride, start in forms]
            self._sums.append(_Sum(flat, views, flat[self._starts[-1] :][: len(views)]))
        return self._sums[place]


def fill(parameters: Iterable[nn.Parameter], group: Group) -> list[Bucket]:
    """Buckets in the order in which they will be complete, given the parameters in the order of their gradients."""
    groups: list[list[nn.Parameter]] = []
    unfilled: dict[tuple[torch.dtype, torch.device], tuple[list[nn.Parameter], int]] = {}
    for parameter in parameters:
        kind = parameter.dtype, parameter.device
        members, size = unfilled.pop(kind, ([], 0))
        members.append(parameter)
        if size + parameter.nbytes < BUCKET_BYTES:
            unfilled[kind] = members, size + parameter.nbytes
        else:
            groups.append(members)
    groups += [members for members, _ in unfilled.values()]
    return [Bucket(members, group) for members in groups]


def _is_one_pair(ranks: Ranks) -> bool:
    return len(ranks) == 2 and len(ranks[0]) == len(ranks[1]) == 1


def _finish(sums: list[torch.Tensor], subtrees: Sequence[Subtree]) -> torch.Tensor:
    for left, right in tree.additions(subtrees):
        sums[left].add_(sums[right])
    return sums[0]


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """No backend carries every type."""
    return tensor.view(torch.uint8)
