"""The runner's steps and a bare loop's, taking turns in one process, so that a machine's drift hits them alike.

Rank 0 leaves what it measured in result.json, in the working folder.
"""

import collections
import contextlib
import copy
import json
import sys
import time
import warnings
from pathlib import Path

import psutil
import torch
from models import mlp
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from runner.training.buffers import Rollback

TURN = 5  # steps
ROUND = 100  # steps of each kind. It is an epoch, with five rows of the history.


def examples(count):
    return torch.randn(count, 64), torch.randint(10, (count,))


def loss(net, batch):
    return F.cross_entropy(net(batch[0]), batch[1])


def optimizer(net):
    return torch.optim.AdamW(net.parameters(), 1e-3, fused=True)


class Accounts:
    """For each round, the wall time and this process's CPU time that each kind of step has taken."""

    def __init__(self):
        self.rounds = collections.defaultdict(lambda: collections.defaultdict(lambda: [0.0, 0.0]))
        self.since = time.perf_counter(), time.process_time()

    def charge(self, kind, step):
        """All the time since the last call."""
        now = time.perf_counter(), time.process_time()
        account = self.rounds[(step - 1) // ROUND][kind]
        account[0] += now[0] - self.since[0]
        account[1] += now[1] - self.since[1]
        self.since = now

    def result(self):
        """The first round warms up."""
        return list(self.rounds.values())[1:]


class BareLoop:
    """It trains the very memory that the runner trains, since a twin's place and values would change its speed."""

    def __init__(self, run, net, opt, tensors, batch_size):
        self.net = copy.deepcopy(net)
        self.opt = optimizer(self.net)
        for ours, theirs in zip(self.net.parameters(), net.parameters(), strict=True):
            ours.data = theirs.data
            self.opt.state[ours] = opt.state[theirs]
        if run.world_size > 1:
            with warnings.catch_warnings(action="ignore"):  # torch 2.13 has a newer name for the first option
                self.net = DistributedDataParallel(self.net, broadcast_buffers=False, gradient_as_bucket_view=True)
        self.batches = self._batches(tensors, batch_size, run.rank, run.world_size)

    @staticmethod
    def _batches(tensors, size, rank, ranks):
        """One indexing for a batch, which is much faster than a DataLoader."""
        while True:
            for rows in torch.randperm(len(tensors[0]))[rank::ranks].split(size // ranks):
                yield [each.index_select(0, rows) for each in tensors]

    def take_turn(self, steps=TURN):
        for _ in range(steps):
            self.opt.zero_grad()
            loss(self.net, next(self.batches)).backward()
            self.opt.step()


@contextlib.contextmanager
def without_the_runner(run):
    """Its hooks on every optimizer and module, and its deterministic mode, would reach a bare loop too."""
    tables = [
        sys.modules[torch.optim.Optimizer.__module__]._global_optimizer_pre_hooks,
        nn.modules.module._global_module_registration_hooks,
    ]
    contents = [dict(each) for each in tables]
    for table in tables:
        table.clear()
    torch._C._set_deterministic_algorithms(False)
    began = time.monotonic()
    yield
    # The ranks confer at a period of time, and the bare loop's is no part of theirs.
    run._parts.between_steps._requests._asked += time.monotonic() - began
    torch._C._set_deterministic_algorithms(True)
    for table, hooks in zip(tables, contents, strict=True):
        table.update(hooks)


def background_seconds(root):
    """The CPU time of every thread under that process, but for those that train. They work during all turns alike."""
    nanoseconds = 0
    for process in psutil.Process(root).children(recursive=True):
        for thread in Path(f"/proc/{process.pid}/task").glob("*"):
            with contextlib.suppress(OSError):
                name = (thread / "comm").read_text()
                if "trains" not in name and "gloo" not in name:
                    nanoseconds += int((thread / "schedstat").read_text().split()[0])
    return nanoseconds / 1e9


def against_bare(run, cfg):
    """Two bare loops take part. The ratio of one to the other shows what the method can resolve."""
    Path("/proc/thread-self/comm").write_text("trains")
    net, tensors = mlp(cfg.width), examples(ROUND * cfg.batch)
    opt = optimizer(net)
    run.keep(net=net, opt=opt)
    accounts, loops = Accounts(), []
    for batch in run.batches(tensors):
        run.update(opt, lambda batch: loss(net, batch), batch)
        step = run.step + 1
        if step % TURN:
            continue
        accounts.charge("runner", step)
        with without_the_runner(run):
            loops = loops[::-1] or [(name, BareLoop(run, net, opt, tensors, cfg.batch)) for name in ("bare", "again")]
            if step == ROUND:
                began, spent = time.perf_counter(), background_seconds(cfg.root)
            accounts.charge("neither", step)
            for name, loop in loops:
                loop.take_turn()
                accounts.charge(name, step)
        accounts.charge("neither", step)
    cores = (background_seconds(cfg.root) - spent) / (time.perf_counter() - began)
    store(run, {"rounds": accounts.result(), "background": cores})


def many_keys(run, cfg):
    """Rounds with none and rounds with the keys alternate. A round is long, so that it pays for its own rows."""
    net, tensors = mlp(cfg.width), examples(ROUND * cfg.batch)
    opt = optimizer(net)
    run.keep(net=net, opt=opt)
    numbers = {f"layer{at}/norm": value for at, value in enumerate(torch.rand(cfg.count, dtype=torch.float64))}
    values = numbers if cfg.tensors else {key: value.item() for key, value in numbers.items()}
    seconds, began = [], time.process_time()
    for epoch in run.epochs():
        if epoch:
            run._context.recorder.flush_history()  # or its thread would do so during a later round
            seconds.append(time.process_time() - began)
        began = time.process_time()
        logged = values if epoch % 2 else {}
        for batch in run.batches(tensors):
            if cfg.returned:
                run.update(opt, lambda batch, logged=logged: {"loss": loss(net, batch), **logged}, batch)
            else:
                run.update(opt, lambda batch: loss(net, batch), batch)
                run.log(**logged)
    store(run, seconds)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            *normed(inputs, width, 1),
            nn.ReLU(),
            *normed(width, width, 3, stride),
            nn.ReLU(),
            *normed(width, 4 * width),
        )
        self.skip = nn.Identity() if inputs == 4 * width else nn.Sequential(*normed(inputs, 4 * width, 1, stride))

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


def normed(inputs, outputs, kernel=1, stride=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet50():
    layers, inputs = [*normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for at in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if at == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))


def buffers(run, cfg):
    """The host's time in noting ResNet-50's buffers and in putting them back, for each step."""
    seconds = collections.Counter()

    def timed(method):
        def call(*args):
            began = time.perf_counter()
            method(*args)
            seconds[run.step] += time.perf_counter() - began

        return call

    Rollback.remember = timed(Rollback.remember)
    Rollback.undo_if = timed(Rollback.undo_if)
    net = resnet50()
    assert sum(isinstance(each, nn.BatchNorm2d) for each in net.modules()) == 53
    run.keep(net=net)
    opt = torch.optim.SGD(net.parameters(), 1e-4, fused=True)
    run.keep(opt=opt)
    for batch in run.batches((torch.randn(64, 3, 32, 32), torch.randint(10, (64,)))):
        run.update(opt, lambda batch: loss(net, batch), batch)
    store(run, list(seconds.values())[3:])


def store(run, result):
    if run.is_main:
        Path("result.json").write_text(json.dumps(result))
