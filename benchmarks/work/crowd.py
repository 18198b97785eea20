"""A tiny network on many ranks, each of which counts what its steps and its saves cost it.

Each leaves its accounts in rank-RANK.json, in the working folder.
"""

import collections
import contextlib
import functools
import json
import os
import socket
import struct
import time
from pathlib import Path

import turns
from torch import nn

from runner.training.checkpoints import Checkpoints

TURN = 20  # steps, with one row of the history
_BYTES_ACKED, _DATA_SEGMENTS_OUT = 120, 156  # places in Linux's tcp_info


class Accounts:
    """What this rank has spent on each kind of work. Its packets are counted by the kernel."""

    def __init__(self, heartbeat):
        self.heartbeat = heartbeat
        self.connections = list(_connections())
        self.spent = collections.defaultdict(list)
        self.before = self._counters()

    def charge(self, kind, times=1):
        """All since the last call, but for the counting itself."""
        ms = time.process_time() * 1e3
        now = self._counters()
        self.spent[kind].append({key: (value - self.before[key]) / times for key, value in (now | {"ms": ms}).items()})
        self.before = now

    def _counters(self):
        facts = [each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 160) for each in self.connections]
        return {
            "collectives": self.heartbeat.collectives,
            "packets": sum(struct.unpack_from("I", each, _DATA_SEGMENTS_OUT)[0] for each in facts),
            "bytes": sum(struct.unpack_from("Q", each, _BYTES_ACKED)[0] for each in facts),
            "ms": time.process_time() * 1e3,
        }


def _connections():
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                found = socket.socket(fileno=os.dup(descriptor))
                if found.family in (socket.AF_INET, socket.AF_INET6):
                    yield found


def main(run, cfg):
    """A turn of the runner's steps, a turn of a bare loop's with DDP, and a save. BatchNorm makes the ranks differ."""
    net = nn.Sequential(turns.mlp(16), nn.BatchNorm1d(10))
    tensors = turns.examples(1000 * cfg.batch)
    opt = turns.optimizer(net)
    run.keep(net=net, opt=opt)
    accounts = Accounts(run._context.heartbeat)
    bare_loop = functools.cache(lambda: turns.BareLoop(run, net, opt, tensors, cfg.batch))  # once opt has its state
    save = Checkpoints.save

    def measured_save(self, **options):
        accounts.charge("step", TURN)
        with turns.without_the_runner(run):
            bare_loop()
            accounts.charge("neither")
            bare_loop().take_turn(TURN)
        accounts.charge("bare", TURN)
        save(self, **options)
        accounts.charge("save")

    Checkpoints.save = measured_save
    for batch in run.batches(tensors):
        run.update(opt, lambda batch: turns.loss(net, batch), batch)
        run.log(rate=1e-3)
    Path(f"rank-{run.rank}.json").write_text(json.dumps(accounts.spent))
