"""The ranks of one attempt, and how they agree."""

import contextlib
import copy
import json
import operator
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from runner.common.errors import ConfigError
from runner.device import installed
from runner.device.base import Device
from runner.distributed import private, star
from runner.lifecycle.placement import Placement
from runner.watchdog.heartbeat import Heartbeat, Phase

T = TypeVar("T")
R = TypeVar("R")
# The watchdog ends a hang, and names the right rank. torch's own limit would blame a waiting one.
_TIMEOUT = timedelta(days=7)
_SHORT_BYTES = 504


def _meet(placement: Placement) -> dist.Store:
    # On one machine a file needs no port. TCPStore would also ask DNS for the name of 127.0.0.1.
    if isinstance(placement.rendezvous, str):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        store = dist.FileStore(placement.rendezvous, placement.world_size)
        store.set_timeout(_TIMEOUT)
        return store
    host, port = placement.rendezvous
    return dist.TCPStore(
        host, port, placement.world_size, placement.rank == 0, _TIMEOUT, master_listen_fd=placement.listener
    )


class Card(NamedTuple):
    """The GPU of one rank."""

    uuid: str
    name: str  # as in CUDA_VISIBLE_DEVICES


def _cards(store: dist.Store | None, placement: Placement, device: Device) -> list[Card]:
    """Each rank's. The backend depends on them, so they go through the store."""
    if not device.is_gpu:
        return []
    mine = Card(device.uuid, installed.names(device.torch.index + 1)[-1])
    if store is None:
        return [mine]
    store.set(f"card of rank {placement.rank}", json.dumps(mine))
    return [Card(*json.loads(store.get(f"card of rank {rank}"))) for rank in range(placement.world_size)]


def _parting(purposes: Sequence[str]) -> str | None:
    if len(set(purposes)) == 1:
        return None
    doing = "; ".join(f"rank {rank} is {each}" for rank, each in enumerate(purposes))
    return f"The ranks have parted ways: {doing}. Every rank must make the same calls on `run`."


def _all_or_the_longest(parts: list[bytes | int]) -> list[bytes] | int:
    """A rank whose value is long has given only its length."""
    short = [each for each in parts if isinstance(each, bytes)]
    return short if len(short) == len(parts) else max(each for each in parts if isinstance(each, int))


class Group:
    """This process among the others: its rank, its device, and the collectives that the watchdog knows of."""

    def __init__(
        self, placement: Placement, device: Device, heartbeat: Heartbeat, *, shard: bool = False, predicts: bool = False
    ) -> None:
        self.placement = placement
        self.device = device
        self.heartbeat = heartbeat
        self.rank = placement.rank
        self.world_size = placement.world_size
        # Of the training data, from which ranks that only predict take none.
        self.smallest_batch = 1 if predicts else self.world_size
        self.weight = 1 / self.world_size  # this rank's fraction of the current global batch
        self.mesh: DeviceMesh | None = None  # what modules are split over, under train.shard
        self.is_alone = False  # inside `alone`
        self.control: dist.ProcessGroup | None = None
        self._spare_control: dist.ProcessGroup | None = None
        self.backend = "none"
        if self.world_size == 1:
            self.cards = _cards(None, placement, device)
            return
        store = _meet(placement)
        with heartbeat.during(Phase.COLLECTIVE):
            self.cards = _cards(store, placement, device)
            self.backend = device.backend(shared=len({card.uuid for card in self.cards}) < len(self.cards))
            dist.init_process_group(
                self.backend, store=store, rank=self.rank, world_size=self.world_size, timeout=_TIMEOUT
            )
            # Agreement has a group of its own on the CPU, so it never waits for the device.
            self.control = dist.new_group(backend="gloo", timeout=_TIMEOUT)
            self._spare_control = dist.new_group(backend="gloo", timeout=_TIMEOUT)
            self._solo, _ = dist.new_subgroups(1, timeout=_TIMEOUT)
        if shard:
            self.mesh = DeviceMesh.from_group(dist.group.WORLD, device.torch.type)  # type: ignore[arg-type]
        # For libraries that look there. They take LOCAL_RANK for the number of the card.
        local_rank = device.torch.index if device.is_gpu else placement.local_rank
        os.environ.update(RANK=str(self.rank), WORLD_SIZE=str(self.world_size), LOCAL_RANK=str(local_rank))
        private.tell_imported_libraries(self.rank, local_rank)

    @property
    def ranks_on_this_card(self) -> int:
        return sum(card.uuid == self.device.uuid for card in self.cards)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def weigh(self, own: int, total: int) -> None:
        """This rank has `own` of the `total` samples of the global batch that is under way."""
        self.weight = own / total

    def for_background(self) -> "Group":
        """The same ranks, with a channel and a heartbeat of their own, for a thread beside the step loop."""
        other = copy.copy(self)
        other.heartbeat = Heartbeat()
        other.control = self._spare_control
        return other

    def decide(self, purpose: str, value: T, conclude: Callable[[list[T]], R]) -> R:
        """Rank 0 concludes from every rank's value, and all get its result.

        Ranks that came here for different purposes fail rather than mix them up.
        """
        if self.world_size == 1:
            return conclude([value])
        assert self.control
        if not self.is_main:
            data = pickle.dumps((purpose, value))
            with self.heartbeat.during(Phase.COLLECTIVE):
                reply = star.ask(self.control, data)
            problem, result = pickle.loads(reply)
        else:
            with self.heartbeat.during(Phase.COLLECTIVE):
                others = star.hear(self.control)
                purposes, values = zip((purpose, value), *map(pickle.loads, others), strict=True)
                problem = _parting(purposes)
                result = None if problem else conclude(list(values))
                star.answer(self.control, pickle.dumps((problem, result)))
        if problem:
            raise ConfigError(problem)
        return result

    def exchange(self, purpose: str, value: T) -> list[T]:
        """Every rank's value. Each rank's work then grows with their number, which under `decide` it does not."""
        if self.world_size == 1:
            return [value]
        data = pickle.dumps(value)
        # Long values go around the ring, since rank 0 would have to send them all to everyone.
        parts = self.decide(purpose, data if len(data) <= _SHORT_BYTES else len(data), _all_or_the_longest)
        if isinstance(parts, int):
            with self.heartbeat.during(Phase.COLLECTIVE):
                parts = self._gather(data, parts)
        return list(map(pickle.loads, parts))

    def from_main(self, purpose: str, value: T) -> T:
        """On rank 0 too it is a copy, if there are others."""
        if self.world_size == 1:
            return value
        data = pickle.dumps(value) if self.is_main else b""
        return pickle.loads(self.decide(purpose, data, operator.itemgetter(0)))

    def to_main(self, data: bytes, sizes: Sequence[int]) -> list[bytes]:
        """Every rank's bytes, whose `sizes` have been exchanged, for rank 0 alone. The others get an empty list."""
        if self.world_size == 1:
            return [data]
        mine = torch.frombuffer(bytearray(data.ljust(max(1, *sizes), b"\0")), dtype=torch.uint8)
        parts = [torch.empty_like(mine) for _ in sizes] if self.is_main else None
        with self.heartbeat.during(Phase.COLLECTIVE):
            dist.gather(mine, parts, group=self.control, group_dst=0)
        return [part[:size].numpy().tobytes() for part, size in zip(parts or (), sizes, strict=False)]

    def share_tensors(self, tensors: list[torch.Tensor]) -> None:
        """Overwrite tensors with rank 0's."""
        if self.world_size > 1 and tensors:
            with self.heartbeat.during(Phase.COLLECTIVE):
                for tensor in tensors:
                    dense = tensor.detach().to(self.device.torch).contiguous()
                    dist.broadcast(dense.view(-1).view(torch.uint8), 0)
                    tensor.detach().copy_(dense)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Over the ranks, in place. With NCCL the host does not wait for it."""
        with self.heartbeat.during(Phase.COLLECTIVE):
            dist.all_reduce(tensor)
        return tensor

    def sum_later(self, tensor: torch.Tensor) -> torch.futures.Future[list[torch.Tensor]]:
        """The sum over the ranks. NCCL takes only dense tensors, so a sparse one goes through the host."""
        if not (tensor.is_sparse and "nccl" in self.backend):
            return dist.all_reduce(tensor, async_op=True).get_future()
        on_host = tensor.cpu()
        dist.all_reduce(on_host)
        summed: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        summed.set_result([on_host.to(tensor.device)])
        return summed

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """For code that has the whole set on every rank: to torchmetrics and any collective, the world is one rank."""
        was_alone, self.is_alone = self.is_alone, True
        try:
            with private.default_group(self._solo) if self.world_size > 1 else contextlib.nullcontext():
                yield
        finally:
            self.is_alone = was_alone

    def close(self) -> None:
        if self.world_size > 1:
            self.exchange("ending", None)
            dist.destroy_process_group()

    def _gather(self, data: bytes, size: int) -> list[bytes]:
        mine = torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8)
        parts = [torch.empty_like(mine) for _ in range(self.world_size)]
        dist.all_gather(parts, mine, self.control)
        return [part.numpy().tobytes() for part in parts]

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.world_size == 1:
            return tensor
        rows = torch.atleast_1d(tensor)
        return _Gather.apply(rows, self, self.exchange("in run.gather", len(rows)))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, group: Group, sizes: list[int]) -> torch.Tensor:
        start = sum(sizes[: group.rank])
        ctx.group = group
        ctx.mine = slice(start, start + len(rows))
        ctx.weight = group.weight
        padded = rows.new_zeros((max(sizes), *rows.shape[1:]))
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in sizes]
        with group.heartbeat.during(Phase.COLLECTIVE):
            dist.all_gather(parts, padded)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        # The objective is the weighted sum of the ranks' losses. Averaging applies our weight again later.
        total = (gradient * ctx.weight).contiguous()
        with ctx.group.heartbeat.during(Phase.COLLECTIVE):
            dist.all_reduce(total)
        return total[ctx.mine] / ctx.weight, None, None
