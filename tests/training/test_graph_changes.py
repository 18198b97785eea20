"""`train.graph` with programs that change late or have Python in their backward pass, against plain PyTorch."""

import contextlib
import functools
import itertools
import random
import types

import kit
import pytest
import pytorch_lightning as pl
import torch
from harness import assert_same_run, weights
from tape import Tape
from torch import nn
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from runner.device.base import CPU
from runner.training.cuda_graph.capture import Capture

EPOCHS, STEPS = 2, 8  # in each
HELD = types.SimpleNamespace(module=types.ModuleType("conf"))
HELD.module.__file__ = __file__  # which makes it the user's
TABLE = {}  # too large to be looked into


@pytest.fixture(params=["tape", pytest.param("cuda", marks=pytest.mark.gpu)])
def graphed(request, lab, monkeypatch, capsys):
    """Returns the run, how many steps were replayed, and its warnings."""
    replays, replay = [], Capture.replay
    monkeypatch.setattr(CPU, "graph_kind", Tape)
    monkeypatch.setattr(Capture, "replay", lambda *args: replays.append(1) or replay(*args))
    return lambda main, kind: (train(lab, main, kind, "train.graph=true"), len(replays), capsys.readouterr().err)


def train(lab, main, kind, overrides=""):
    overrides += f" train.length={EPOCHS}ep train.shuffle=false checkpoint.every={EPOCHS}ep"
    return lab.train(main, overrides, params={"kind": kind})


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, factor):
        ctx.factor = factor
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor(), None


def middle(kind, net):
    """What a step does between its first layer and its last."""
    counter, bag = itertools.count(), {"a"}
    factors = {
        "backward reads a module": lambda: HELD.module.ALPHA,
        "backward reads a set": lambda: -1.0 if "b" in bag else 1.0,
        "backward reads a table": lambda: TABLE[7],
        "backward draws": lambda: random.uniform(0, 2),
        "backward counts": lambda: 1 + next(counter),
    }
    hooks = {
        "hook reads a module": lambda gradient: gradient * HELD.module.ALPHA,
        "hook draws from torch": lambda gradient: gradient + 0.1 * torch.randn_like(gradient),
        "hook counts": lambda gradient: gradient * (1 + next(counter)),
        "hook reads back": lambda gradient: gradient / 2 if gradient.norm() > 100 else gradient,
    }
    factor, hook, inner = factors.get(kind), hooks.get(kind), net[1:-1]

    def between(hidden):
        if hook:
            hidden.register_hook(hook)
        if "checkpoint" in kind:
            return checkpoint(inner, hidden, use_reentrant="reentrant" in kind)
        return inner(Scaled.apply(hidden, factor) if factor else hidden)

    return between, bag


class Program:
    """`change` is called before the second epoch."""

    def __init__(self, kind):
        HELD.module.ALPHA = 1.0
        TABLE.update(dict.fromkeys(range(1000), 1.0))
        torch.manual_seed(0)
        self.kind = kind
        self.net = kit.network()
        if "dropout" in kind:
            self.net[1] = nn.Dropout(0.2)
        self.between, self.bag = middle(kind, self.net)

    def optimizer(self, rate=0.01):
        first, *others = self.net.parameters()
        return torch.optim.Adam([{"params": [first], "lr": rate / 4}, {"params": others}], rate, fused=True)

    def loss(self, batch):
        return F.cross_entropy(self.net[-1](self.between(self.net[0](batch[0]))), batch[1])

    def change(self):
        if "reads a module" in self.kind:
            HELD.module.ALPHA = -1.0
        if "reads a set" in self.kind:
            self.bag.symmetric_difference_update("ab")
        TABLE[7] = 2.0


def changed_optimizer(program, optimizer, cleanup):
    """The optimizer of the second epoch."""
    kind = program.kind

    def clamp(*_):
        program.net[0].weight.data.clamp_(-0.1, 0.1)

    def clamping(step):
        return functools.wraps(step)(lambda *args: (step(*args), clamp())[0])

    def halve(module, inputs, output):
        return output / 2

    registrations = {
        "pre hook": lambda: optimizer.register_step_pre_hook(clamp),
        "post hook": lambda: optimizer.register_step_post_hook(clamp),
        "global pre hook": lambda: register_optimizer_step_pre_hook(clamp),
        "global post hook": lambda: register_optimizer_step_post_hook(clamp),
        "hook on all modules": lambda: nn.modules.module.register_module_forward_hook(halve),
    }
    if kind in registrations:
        cleanup.enter_context(registrations[kind]())
    elif kind == "patched step":
        optimizer.step = clamping(optimizer.step)
    elif kind == "patched class":
        cleanup.enter_context(pytest.MonkeyPatch.context()).setattr(
            torch.optim.Adam, "step", clamping(torch.optim.Adam.step)
        )
    elif kind == "regrouped":
        optimizer.param_groups[0]["params"].append(optimizer.param_groups[1]["params"].pop(0))
    elif kind == "moved state":
        for state in optimizer.state.values():
            state["exp_avg"].data = state["exp_avg"].data / 2
    return program.optimizer(0.05) if kind == "replaced" else optimizer


def loader():
    points = kit.Points(12 * STEPS)
    return DataLoader(TensorDataset(points.features, points.labels), 12)


def raw(run, cfg):
    program = Program(cfg.kind)
    run.keep(net=program.net)
    run.keep(opt=(optimizer := program.optimizer()))
    with contextlib.ExitStack() as cleanup:
        for epoch in run.epochs():
            if epoch == 1:
                program.change()
                run.keep(opt=(optimizer := changed_optimizer(program, optimizer, cleanup)))
            for batch in run.batches(loader()):
                run.update(optimizer, program.loss, batch)


def plain_loop(kind, device):
    program = Program(kind)
    program.net.to(device)
    optimizer = program.optimizer()
    with contextlib.ExitStack() as cleanup:
        for epoch in range(EPOCHS):
            if epoch == 1:
                program.change()
                optimizer = changed_optimizer(program, optimizer, cleanup)
            for batch in loader():
                optimizer.zero_grad()
                program.loss([each.to(device) for each in batch]).backward()
                optimizer.step()
    return program.net


class Module(pl.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.program = Program(kind)
        self.net = self.program.net

    def training_step(self, batch):
        loss = self.program.loss(batch)
        self.log("loss", loss)
        return loss

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.program.change()

    def configure_optimizers(self):
        return self.program.optimizer()


def lightning(run, cfg):
    run.fit(Module(cfg.kind), loader())


def stock_trainer(kind, device):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(accelerator=device, devices=1, max_epochs=EPOCHS, **quiet).fit(module := Module(kind), loader())
    return module


def assert_plain_weights(run, main, kind, device):
    plain = (plain_loop if main is raw else stock_trainer)(kind, device)
    ours, theirs = list(weights(run).values()), list(plain.cpu().state_dict().values())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


OF_THE_LOOP = ["replaced", "pre hook", "post hook", "global pre hook", "global post hook", "patched step"]
OF_THE_LOOP += ["patched class", "regrouped", "moved state", "hook on all modules"]
OF_THE_STEP = ["backward reads a module", "backward reads a set", "hook reads a module", "checkpoint"]


@pytest.mark.parametrize(
    ("main", "kind"),
    [
        *((raw, kind) for kind in (*OF_THE_LOOP, *OF_THE_STEP, "reentrant checkpoint")),
        *((lightning, kind) for kind in OF_THE_STEP),
    ],
)
def test_a_late_change_is_followed_and_the_steps_are_still_replayed(graphed, device, main, kind):
    run, replays, warnings = graphed(main, kind)
    assert_plain_weights(run, main, kind, device)
    assert replays > STEPS and "train.graph" not in warnings


@pytest.mark.parametrize("main", [raw, lightning])
@pytest.mark.parametrize(
    ("kind", "reason"),
    [("backward counts", "mul got"), ("hook counts", "mul got"), ("hook reads back", "reads a tensor back")],
)
def test_a_backward_pass_that_a_graph_would_freeze_stays_eager_and_says_why(graphed, device, main, kind, reason):
    run, replays, warnings = graphed(main, kind)
    assert_plain_weights(run, main, kind, device)
    assert replays == 0 and reason in warnings and "in its backward pass" in warnings


@pytest.mark.parametrize(
    ("main", "kind", "reason"),
    [
        (raw, "backward draws", "random numbers from Python"),
        (lightning, "backward draws", "random numbers from Python"),
        (raw, "checkpoint of dropout", "random numbers again"),
        (raw, "reentrant checkpoint of dropout", "random numbers again"),
        (raw, "hook draws from torch", None),
    ],
)
def test_a_backward_pass_draws_the_numbers_of_an_eager_run(graphed, lab, main, kind, reason):
    """Not those of a plain loop, since the runner seeds each step."""
    run, replays, warnings = graphed(main, kind)
    assert_same_run(run, train(lab.twin(), main, kind))
    assert (replays == 0 and reason in warnings) if reason else (replays > STEPS and not warnings)


def test_a_change_in_the_backward_pass_that_only_a_check_can_see_is_reported(graphed, monkeypatch):
    monkeypatch.setattr("runner.training.cuda_graph.replay.CHECK_EVERY", 4)
    _, _, warnings = graphed(raw, "backward reads a table")
    assert "mul got 2.0 where it had got 1.0, in its backward pass. Steps 8 to 11 may have used" in warnings
