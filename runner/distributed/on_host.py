"""Averaging DDP's buckets on CPUs, where each message and each thread that wakes takes time from the step."""

import math

import torch
import torch.distributed as dist
from torch import nn

from runner.distributed import private
from runner.distributed.group import Group
from runner.distributed.parallelism import StepHealth
from runner.watchdog.heartbeat import Phase

_AS_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PROBES = 16  # elements of each gradient
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples fall in no one row or column


def fits(parameters: list[nn.Parameter]) -> bool:
    return all(each.is_cpu and each.is_floating_point() and each.numel() for each in parameters)


class HostAveraging:
    """DDP's hook. It also tells DDP which parameters any rank has used, mostly without a message.

    A parameter that no rank has used has a sum of zeros, or of NaN in a bad step. Every rank has the same sums, so
    if a few elements of each show otherwise, all know that all were used. Only in doubt do they add up their uses.
    """

    def __init__(self, ddp: private.ReentrantDDP, group: Group, health: StepHealth) -> None:
        """It must not hold `ddp`, whose hooks leave the parameters only when it is freed."""
        self._group = group
        self._health = health
        self._ranks = ddp.process_group
        self._uses = ddp.keep_uses_here()
        self._probes: dict[int, _Probes] = {}  # by bucket
        self._transfers: list[dist.Work] = []
        self._was_in_doubt = False

    def send(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """The future is done at once. `_finish` waits for the sums, before DDP looks at them."""
        memory = bucket.buffer()
        memory.mul_(math.nan if self._health.spoiled else self._group.weight)
        self._transfers.append(self._ranks.allreduce([memory]))
        if bucket.index() not in self._probes:
            self._probes[bucket.index()] = _Probes(bucket)
        if bucket.is_last():
            private.after_backward(self._finish)
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        done.set_result(memory)
        return done

    def _finish(self) -> None:
        self._group.heartbeat.enter_collective()
        is_asked = self._was_in_doubt  # which is likely to last, so the uses travel beside the gradients
        if is_asked:
            self._transfers.append(self._ranks.allreduce([self._uses]))
        while self._transfers:
            self._transfers.pop(0).wait()
        self._was_in_doubt = self._probes[0].is_nan() or not all(map(_Probes.show_use, self._probes.values()))
        if self._was_in_doubt and not is_asked:
            self._ranks.allreduce([self._uses]).wait()
        elif not is_asked:
            self._uses.fill_(1)
        self._group.heartbeat.enter(Phase.STEP)


class _Probes:
    """A few places in each of a bucket's gradients."""

    def __init__(self, bucket: dist.GradBucket) -> None:
        memory = bucket.buffer()
        self._first = memory[0]
        self._bits = memory.view(_AS_INTEGERS[memory.element_size()]).numpy().data
        self._places = [
            [each.storage_offset() + int(at * _GOLDEN % 1 * each.numel()) for at in range(_PROBES)]
            for each in bucket.gradients()
        ]

    def is_nan(self) -> bool:
        """A rank whose batch has failed makes every element so."""
        return math.isnan(self._first.item())

    def show_use(self) -> bool:
        read = self._bits.__getitem__
        return all(any(map(read, places)) for places in self._places)
