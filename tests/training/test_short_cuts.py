"""The short ways through a step give what the long ones would."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from runner.common.periods import Period
from runner.training import gradients
from runner.training.buffers import Rollback
from runner.training.progress import Progress

PERIODS = [Period.parse(each) for each in ("1steps", "7steps", "1ep", "2ep", "0.3ep", "1.5ep", "0.01ep")]


def progress_at(length, step, epoch_steps):
    epoch, offset = divmod(step, epoch_steps or 100)
    clock = {"step": step, "epoch": epoch, "offset": offset, "epoch_steps": epoch_steps}
    settings = SimpleNamespace(train=SimpleNamespace(length=length))
    return Progress(settings, {"clock": clock, "length": None})


@pytest.mark.parametrize("epoch_steps", [1, 6, 10, None])
def test_counting_in_whole_numbers_agrees_with_periods_and_fractions(epoch_steps):
    for period, step in itertools.product(PERIODS, range(25)):
        progress = progress_at(period, step, epoch_steps)
        now = progress.clock.position
        assert progress.is_over == period.reached(now)
        report = progress.report()
        assert (report["epochs"], report["progress"]) == (str(now.epochs), period.progress(now))
        later = (
            more for more in range(30) if period.due(now, progress_at(period, step + more, epoch_steps).clock.position)
        )
        assert progress.steps_until(period) == next(later, math.inf)


def test_an_optimizers_own_zero_grad_is_still_called():
    class Counting(torch.optim.SGD):
        calls = 0

        def zero_grad(self, set_to_none=True):
            self.calls += 1

    weight = nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    own = Counting([weight])
    gradients.clear(own)
    assert own.calls == 1 and weight.grad is not None
    gradients.clear(torch.optim.SGD([weight]))
    assert weight.grad is None


@pytest.mark.parametrize("transposed", [False, True])
def test_buffers_of_any_type_and_layout_are_put_back_only_after_a_bad_step(transposed):
    layer = nn.Module()
    layer.register_buffer("wide", torch.rand(3, 2, dtype=torch.float64).t() if transposed else torch.rand(2, 3))
    layer.register_buffer("narrow", torch.rand((), dtype=torch.bfloat16))
    rollback = Rollback(torch.device("cpu"))
    rollback.watch([layer])
    for bad in (False, True, False, True):
        before = [each.clone() for each in layer.buffers()]
        rollback.remember()
        layer.wide.add_(1)
        layer.narrow = layer.narrow + 1
        rollback.undo_if(torch.tensor(bad))
        assert all(map(torch.equal, layer.buffers(), before if bad else [each + 1 for each in before]))


def test_an_expanded_buffer_does_not_keep_the_others_from_being_put_back():
    layer = nn.Module()
    layer.register_buffer("expanded", torch.ones(1).expand(3))
    layer.register_buffer("plain", torch.zeros(2))
    rollback = Rollback(torch.device("cpu"))
    rollback.watch([layer])
    rollback.remember()
    layer.plain.add_(1)
    rollback.undo_if(torch.tensor(True))
    assert (layer.expanded.tolist(), layer.plain.tolist()) == ([1, 1, 1], [0, 0])


@pytest.mark.parametrize("kind", ["unset", "unregistered", "lazy"])
def test_a_buffer_that_a_forward_pass_makes_is_put_back_from_the_next_step_on(kind):
    layer = nn.LazyBatchNorm1d() if kind == "lazy" else nn.Module()
    if kind == "unset":
        layer.register_buffer("running_mean", None)
    rollback = Rollback(torch.device("cpu"))
    rollback.watch([layer])
    rollback.remember()
    if kind == "lazy":
        layer(torch.rand(4, 2))
    else:
        layer.register_buffer("running_mean", torch.rand(2))
    before = layer.running_mean.clone()
    rollback.remember()
    layer.running_mean.fill_(float("nan"))
    rollback.undo_if(torch.tensor(True))
    assert torch.equal(layer.running_mean, before)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_modules_buffers_are_put_back():
    layer = torch.jit.script(nn.BatchNorm1d(1))
    rollback = Rollback(torch.device("cpu"))
    rollback.watch([layer])
    rollback.remember()
    layer(torch.full((2, 1), math.nan))
    rollback.undo_if(torch.tensor(True))
    assert (layer.running_mean, layer.running_var) == (0, 1)


def logging_many(run, cfg):
    net = nn.Linear(1, 1)
    run.keep(net=net)
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(opt=opt)
    numbers = torch.arange(6.0, device=run.device)

    def loss(batch):
        return {"loss": net(batch[0]).mean(), **{f"mean{at}": each for at, each in enumerate(numbers)}}

    for batch in run.batches((torch.ones(48, 1),)):
        run.update(opt, loss, batch)
        run.log(**{f"last{at}": each for at, each in enumerate(numbers.view(6, 1))})
        run.log(**{f"odd{at}": each % 2 == 1 for at, each in enumerate(numbers)})
        numbers += 1


@pytest.mark.any_device
def test_many_tensors_are_logged_as_they_were_before_a_change_in_place(lab):
    (row,) = lab.train(logging_many, "train.length=4steps log.every=4steps").metrics()
    for at in range(6):
        assert (row[f"mean{at}"], row[f"last{at}"], repr(row[f"odd{at}"])) == (at + 1.5, at + 3, repr((at + 3) % 2))
