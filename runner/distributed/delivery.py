"""Sending each rank a value of its own."""

import itertools
import pickle
from typing import TypeVar

import torch
import torch.distributed as dist

from runner.distributed.group import Group
from runner.watchdog.heartbeat import Phase

T = TypeVar("T")


def deliver(group: Group, purpose: str, values: list[T]) -> list[T]:
    """`values` has one for each rank. Returns what each rank had for this one."""
    if group.world_size == 1:
        return values
    outgoing = [b"" if rank == group.rank else pickle.dumps(value) for rank, value in enumerate(values)]
    sent_sizes = [len(each) for each in outgoing]
    sizes = [each[group.rank] for each in group.exchange(purpose, sent_sizes)]
    sent = torch.frombuffer(bytearray().join(outgoing), dtype=torch.uint8)
    received = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    with group.heartbeat.during(Phase.COLLECTIVE):
        dist.all_to_all_single(received, sent, sizes, sent_sizes, group.control)
    data = received.numpy().data
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [
        values[rank] if rank == group.rank else pickle.loads(data[start:stop])
        for rank, (start, stop) in enumerate(bounds)
    ]
