"""When the host waits for the GPU, and when gradients are sent."""

import contextlib
import copy
import time
import warnings

import kit
import pytest
import raw
import torch
from harness import assert_same_run, column
from torch import nn
from torch.nn import functional as F

from runner.lightning import main as fit_lightning

pytestmark = pytest.mark.gpu
TEN_STEPS = "params.size=120 train.length=1ep log.every=5steps checkpoint.every=1h"


@contextlib.contextmanager
def noting_waits():
    """With the count of steps begun. Those of the test's own notes are left out, and torchmetrics' checks of values."""

    def note(message, category, file, line, *_):
        if "synchronizing" in str(message) and not file.endswith("kit.py") and "torchmetrics" not in file:
            kit.note("wait", [len(kit.notes("batch")), f"{file}:{line}"])

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def watched_raw(run, cfg):
    with noting_waits():
        raw.main(run, cfg)


def watched_lightning(run, cfg):
    with noting_waits():
        fit_lightning(run, cfg)


def steps_with_waits(lab, trainer, overrides, ranks=1):
    """After the first step, in which optimizers and Lightning make their tensors."""
    lab.train(trainer, f"main={__file__}:watched_{trainer} {TEN_STEPS} {overrides}", ranks=ranks)
    return sorted({step for step, _ in lab.notes("wait") if step > 1})


@pytest.mark.parametrize(
    "overrides",
    [
        "params.fused=true",
        "params.fused=true train.clip=1 train.micro_batch=12",
        "params.fused=true train.precision=fp16",
        "params.fused=false",
        "params.fused=null train.clip=1 train.precision=bf16",
        "params.fused=null params.optimizer=SGD",
    ],
)
def test_nothing_waits_between_log_periods(lab, trainer, overrides, capsys):
    assert steps_with_waits(lab, trainer, overrides) == [5, 10], lab.notes("wait")
    assert "waits for the GPU" not in capsys.readouterr().out


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("overrides", ["params.fused=true", "params.fused=null train.clip=1"])
def test_nothing_waits_between_log_periods_on_two_gpus(lab, trainer, overrides):
    assert steps_with_waits(lab, trainer, overrides, ranks=2) == [5, 10], lab.notes("wait")


@pytest.mark.gpu(count=2)
def test_nothing_waits_between_log_periods_of_a_sharded_run(lab):
    assert steps_with_waits(lab, "raw", "train.shard=true params.fused=null", ranks=2) == [5, 10], lab.notes("wait")


@pytest.mark.gpu(count=2)
def test_nothing_waits_between_log_periods_with_virtual_workers(lab, trainer):
    """Each rank has two slices in a step, and so notes two batches."""
    options = "train.virtual_workers=4 params.fused=true train.clip=1"
    assert set(steps_with_waits(lab, trainer, options, ranks=2)) - {2} == {10, 20}, lab.notes("wait")


def test_a_log_period_costs_the_same_few_waits_whatever_its_length(lab):
    counts = []
    for steps in (2, 8):
        steps_with_waits(each := lab.twin(f"twin{steps}"), "raw", f"log.every={steps}steps")
        counts.append(sum(step == 8 for step, _ in each.notes("wait")))
    assert counts[0] == counts[1] <= 4


def test_a_fused_optimizer_skips_a_bad_step_without_a_wait(lab, trainer):
    kit.plan(lab.folder, "nan", step=3)
    assert steps_with_waits(lab, trainer, "params.fused=true train.micro_batch=12") == [5, 10]
    assert column(lab.run, "skipped") == {3: 1} and lab.run.summary()["attempts"] == 1


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("train.precision=fp16", "fp16 skips steps"),
        ("guards.bad_batches=1", "guards.bad_batches expects"),
        ("checkpoint.every=never", "there would be no checkpoint"),
    ],
)
def test_where_each_step_has_to_wait_the_run_says_once_what_to_change(lab, trainer, overrides, reason, capsys):
    assert steps_with_waits(lab, trainer, overrides) == list(range(2, 11))
    (line,) = (each for each in capsys.readouterr().out.splitlines() if "waits for the GPU" in each)
    assert reason in line and "fused=True" in line


def test_a_bad_step_that_was_taken_on_trust_ends_with_the_bits_of_one_that_was_skipped(lab, trainer):
    """The twin waits at every step, and so skips the bad one at once."""
    options = "params.fused=null checkpoint.every=4steps log.every=4steps workers.restarts=0"
    for each in (lab, twin := lab.twin()):
        each.plan("nan", step=6)
    run = lab.train(trainer, options)
    assert [each["kind"] for each in run.summary()["failures"]] == ["nonfinite"]
    assert_same_run(run, twin.train(trainer, f"{options} guards.bad_batches=1"))
    assert column(run, "skipped") == {6: 1} and twin.run.summary()["attempts"] == 1


def two_groups(run, cfg):
    """A layer's weight fills a bucket. Biases are in a group of their own, with no decay."""
    import emulated_cuda

    net, events = nn.Sequential(*(nn.Linear(2600, 2600) for _ in range(4))), []
    weights, biases = ([getattr(layer, name) for layer in net] for name in ("weight", "bias"))
    groups = [{"params": weights}, {"params": biases, "weight_decay": 0}] if cfg.decay else net.parameters()
    run.keep(net=net, opt=(opt := torch.optim.SGD(groups, lr=0.1, weight_decay=0.1)))
    for each in weights:
        each.register_post_accumulate_grad_hook(lambda _: events.append("g"))
    for batch in run.batches((torch.ones(12, 2600),)):
        events.clear()
        with emulated_cuda.listening(lambda kind, what: events.append({"nccl": "R"}.get(kind, f"<{what}>"))):
            run.update(opt, lambda batch: net(batch[0]).mean(), batch)
    kit.note("order", "".join(events))


@pytest.mark.emulated
@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("decay", [False, True])
def test_each_layers_gradient_is_sent_before_the_next_is_computed(lab, decay):
    """g is a weight's gradient, and R an all-reduce. The first is of a bias, and the last of DDP's list of uses."""
    lab.train(two_groups, "checkpoint.every=1h", ranks=2, params={"decay": decay})
    assert lab.notes("order") == ["RgRgRgRgRR"] * 2


@pytest.mark.emulated
@pytest.mark.gpu(count=2)
def test_virtual_workers_send_their_buckets_during_the_last_slices_backward_pass(lab):
    """The first R is the losses' sum. Each layer then fills a bucket."""
    options = "train.virtual_workers=4 checkpoint.every=1h train.epoch_steps=2"  # an epoch's first step is checked
    lab.train(two_groups, options, ranks=2, params={"decay": False})
    assert [each[each.index("g") :] for each in lab.notes("order")] == ["ggggRgRgRgRgR"] * 2


def on_a_slow_device(run, cfg):
    """It needs 50 ms for a step, which the host notices only when it waits."""
    import emulated_cuda

    net, done = kit.network(), [0.0]
    run.keep(net=net, opt=(opt := torch.optim.SGD(net.parameters(), lr=0.1, fused=True)))
    with emulated_cuda.listening(lambda *_: time.sleep(max(0, done[0] - time.monotonic()))):
        for batch in run.batches(kit.Points(240)):
            run.update(opt, lambda batch: F.cross_entropy(net(batch[0]), batch[1]), batch)
            done[0] = max(done[0], time.monotonic()) + 0.05


@pytest.mark.emulated
def test_the_reported_speed_is_no_more_than_the_device_can_do(lab):
    spent = lab.train(on_a_slow_device, "log.every=10steps checkpoint.every=1h").summary()["time"]
    seconds = {part: share * spent["seconds"] for part, share in spent["shares"].items()}
    assert spent["steps_per_second"] <= 20 and seconds["steps"] > seconds["other"]


OUTSIDE = []


def trains_an_older_model(run, cfg):
    net = OUTSIDE[0]
    run.keep(net=net, opt=(opt := torch.optim.Adam(net.parameters())))
    for batch in run.batches(kit.Points(48)):
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)


def test_a_model_that_a_restart_would_not_build_anew_takes_no_step_on_trust(lab, capsys):
    net = kit.network()
    for each, overrides in ((lab, ""), (twin := lab.twin(), "guards.bad_batches=1")):
        OUTSIDE[:] = [copy.deepcopy(net)]
        each.plan("nan", step=3)
        each.train(trains_an_older_model, f"checkpoint.every=1h {overrides}")
    assert_same_run(lab.run, twin.run)
    assert lab.run.summary()["attempts"] == 1 and "the model was built outside main" in capsys.readouterr().out


def has_a_reason_to_wait(run, cfg):
    net, scale = kit.network(), torch.zeros((), requires_grad=True, device="cpu" if cfg.on_host else run.device)
    run.keep(net=net, scale=scale)
    run.keep(opt=(opt := getattr(torch.optim, cfg.optimizer)([*net.parameters(), scale])))
    for batch in run.batches(kit.Points(48)):
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1) * scale.exp(), batch)


@pytest.mark.parametrize(
    ("optimizer", "on_host", "cause"), [("Adam", True, "a tensor that is on the host"), ("ASGD", False, "ASGD reads")]
)
def test_a_wait_that_no_setting_can_remove_is_explained(lab, capsys, optimizer, on_host, cause):
    lab.plan("nan", step=3)
    run = lab.train(has_a_reason_to_wait, params={"optimizer": optimizer, "on_host": on_host})
    assert capsys.readouterr().out.count(cause) == 1 and column(run, "skipped") == {3: 1}
