"""The rates of a fork whose schedulers are not its parent's. Each is worked out by hand."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler as lr

from runner.checkpoint.forked_settings import ForkedSettings
from runner.checkpoint.misfit import Forked
from runner.checkpoint.pbt import Inheritance


def warm_up(opt):
    return lr.LinearLR(opt, 0.25, total_iters=3)


def cool_down(opt):
    return lr.LinearLR(opt, 1.0, 0.0, total_iters=4)


def halving(opt):
    return lr.ExponentialLR(opt, 0.5)


def slow(opt):
    return lr.ExponentialLR(opt, 0.9)


def stable(opt):
    return lr.ConstantLR(opt, 1.0)


def from_zero(opt):
    return lr.LambdaLR(opt, lambda at: min(1, at / 2))


def falling(opt):
    return lr.LambdaLR(opt, lambda at: 1 - at / 4)


def one_cycle(steps):
    return lambda opt: lr.OneCycleLR(opt, 0.1, steps, pct_start=0.5, anneal_strategy="linear")


def drop_at(step):
    return lambda opt: lr.MultiStepLR(opt, [step])


def sequence(switches, *parts):
    return lambda opt: lr.SequentialLR(opt, [part(opt) for part in parts], switches)


def chain(*parts):
    return lambda opt: lr.ChainedScheduler([part(opt) for part in parts])


def build(schedulers, rate):
    opt = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=rate, momentum=0.9)
    return {"opt": opt} | {f"scheduler_{at}": make(opt) for at, make in enumerate(schedulers)}


def four_steps(parts):
    rates = []
    for _ in range(4):
        rates.append(parts["opt"].param_groups[0]["lr"])
        for part in parts.values():
            part.step()
    return rates


def forked(before, after, rate=0.1, *, is_stock=False):
    """The parent has a rate of 0.1, and is forked at step 4."""
    parent, fork, note = build(before, 0.1), build(after, rate), Inheritance(None, inherited=False)
    for name, part in parent.items():
        note.settle(name, part, part.state_dict(), None)
    four_steps(parent)
    saved = {name: copy.deepcopy(part.state_dict()) for name, part in parent.items()}
    settings = ForkedSettings({} if is_stock else note.built, Forked("it", True, is_stock), reschedules=False)
    for name, part in fork.items():
        settings.settle(name, part, part.state_dict(), saved.get(name))
    for name in fork.keys() & saved.keys():
        fork[name].load_state_dict(saved[name])
    return fork


HALVED = 0.1 * 0.5**4
COOLING = (1, 0.75, 0.5, 0.25)
DECAY = sequence([3, 5], warm_up, stable, cool_down)


@pytest.mark.parametrize(
    ("before", "after", "rate", "present", "shares"),
    [
        ([halving], [slow], 0.1, HALVED, (1, 0.9, 0.81, 0.729)),
        ([halving], [chain(slow)], 0.1, HALVED, (1, 0.9, 0.81, 0.729)),
        ([halving], [cool_down], 0.2, 2 * HALVED, COOLING),
        ([halving], [falling], 0.1, 0.1, COOLING),
        ([halving], [one_cycle(4)], 0.1, 0.1, (0.04, 1, 0.500002, 4e-6)),
        ([halving], [sequence([3], warm_up, stable)], 0.1, 0.1, (0.25, 0.5, 0.75, 1)),
        ([], [one_cycle(4)], 0.1, 0.1, (0.04, 1, 0.500002, 4e-6)),
        ([], [cool_down], 0.1, 0.1, COOLING),
        ([], [warm_up], 0.2, 0.2, (0.25, 0.5, 0.75, 1)),
        ([warm_up], [], 0.1, 0.1, (1, 1, 1, 1)),
        ([from_zero], [], 0.01, 0.01, (1, 1, 1, 1)),
        ([from_zero], [from_zero], 0.2, 0.2, (1, 1, 1, 1)),
        ([warm_up], [warm_up, cool_down], 0.1, 0.1, COOLING),
        ([one_cycle(10)], [cool_down], 0.1, 0.1, COOLING),
        ([drop_at(5)], [drop_at(7)], 0.1, 0.1, (1, 1, 1, 0.1)),
        ([sequence([3], warm_up, stable)], [DECAY], 0.1, 0.1, (1, 1, 0.75, 0.5)),
        ([DECAY], [sequence([3], warm_up, stable)], 0.1, 0.1, (1, 1, 1, 1)),
        ([DECAY], [sequence([3, 6], warm_up, stable, cool_down)], 0.2, 0.2, (1, 1, 1, 0.75)),
        ([sequence([3], warm_up, halving)], [sequence([3], warm_up, cool_down)], 0.1, 0.1, (0.75, 0.5, 0.25, 0)),
        ([chain(warm_up)], [chain(warm_up, halving)], 0.1, HALVED, (1, 0.5, 0.25, 0.125)),
    ],
)
def test_the_rates_after_a_fork(before, after, rate, present, shares):
    assert four_steps(forked(before, after, rate)) == pytest.approx([present * share for share in shares])


def test_a_cycles_momentum_ends_with_it():
    assert forked([one_cycle(10)], [cool_down])["opt"].param_groups[0]["momentum"] == 0.9


def test_a_new_scheduler_reports_the_present_rate():
    assert forked([halving], [halving, cool_down])["scheduler_1"].get_last_lr() == [HALVED]


def test_a_stock_files_schedule_counts_and_what_differs_is_named(capsys):
    fork = forked([sequence([3], warm_up, halving)], [sequence([3], warm_up, slow)], is_stock=True)
    assert four_steps(fork) == pytest.approx([0.05, 0.025, 0.0125, 0.00625])
    assert "The scheduler's gamma is 0.5 in it. That counts" in capsys.readouterr().err
