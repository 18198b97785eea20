"""Bad steps are skipped by all ranks together, and too many end the run."""

import kit
import pytest
import torch
from harness import assert_close_weights, assert_same_run, column, weights
from torch.utils.data import DataLoader

import runner

EVERY_STEP = "checkpoint.keep_last=99 checkpoint.at_start=true"


def unchanged_steps(run):
    """BatchNorm's count of batches is left out: only `momentum=None` reads it."""
    saved = [
        {key: value for key, value in weights(run, at).items() if "tracked" not in key}
        for at in range(len(run.checkpoints))
    ]
    return [
        step
        for step in range(1, len(saved))
        if all(torch.equal(saved[step][key], saved[step - 1][key]) for key in saved[0])
    ]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.any_device
def test_a_bad_loss_on_one_rank_is_skipped_by_all(lab, trainer, fused):
    faults = {1: "nan", 3: "infinite", 5: "detached", 6: "none"}
    for step, action in faults.items():
        lab.plan(action, step=step, rank=step % 2)
    run = lab.train(trainer, f"{EVERY_STEP} params.fused={fused} train.clip=1", ranks=2)
    assert list(column(run, "skipped")) == unchanged_steps(run) == list(faults)
    assert (run.state, run.step) == ("finished", 12)
    assert all(value < 2 for value in column(run, "val/loss").values())
    assert column(run, "lr")[12] < 0.01


def own_loop(run, cfg):
    net = kit.network()
    wrapped, opt = run.parallel(net), torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9, fused=True)
    run.keep(net=net, opt=opt)
    for batch in run.batches(kit.Points(24)):
        opt.zero_grad()
        kit.loss(wrapped, batch, run.step + 1).backward()
        opt.step()


@pytest.mark.any_device
def test_a_loop_that_steps_its_own_optimizer_is_guarded_too(lab):
    lab.plan("nan", step=1, rank=1)
    lab.plan("nan", step=3, rank=0)
    assert unchanged_steps(lab.train(own_loop, EVERY_STEP, ranks=2)) == [1, 3]


def test_too_many_nonfinite_steps_fail_the_run_even_across_a_kill(lab, trainer):
    for step in (2, 5, 6):
        lab.plan("nan", step=step)
    lab.plan("kill", step=7)
    lab.plan("nan", step=7)
    with pytest.raises(
        runner.RunFailed, match=r"diverged: at step 7.*3 steps in a row, and guards\.nonfinite allows 2"
    ):
        lab.train(trainer, "guards.nonfinite=2", fork=True)
    assert (lab.run.state, lab.run.summary()["attempts"], lab.run.checkpoints[-1].step) == ("failed", 2, 6)


@pytest.mark.any_device
def test_a_short_run_that_skipped_every_step_is_no_success(lab, trainer):
    for step in (1, 2):
        lab.plan("nan", step=step)
    with pytest.raises(runner.RunFailed, match="all 2 steps were skipped"):
        lab.train(trainer, "train.length=2steps")


@pytest.mark.any_device
def test_an_exploding_loss_stops_the_run(lab, trainer):
    with pytest.raises(runner.RunFailed, match=r"diverged: 'loss' is .* above guards\.max_loss"):
        lab.train(trainer, "params.lr=1000 guards.max_loss=50")


def spoils_its_weights(run, cfg):
    net = kit.network()
    run.keep(net=net)
    for _ in run.batches(kit.Points(24)):
        if run.step == 3:
            net[2].bias.data[0] = float("inf")


@pytest.mark.any_device
def test_nonfinite_weights_never_displace_a_good_checkpoint(lab):
    with pytest.raises(runner.RunFailed, match=r"'net\.2\.bias' is not finite at step 4"):
        lab.train(spoils_its_weights, "train.length=9ep checkpoint.keep_last=1")
    assert [each.step for each in lab.run.checkpoints] == [3]


def test_a_plateau_finishes_the_run(lab, trainer):
    run = lab.train(trainer, "validate.metric=val/index guards.patience=2 train.length=9ep")
    assert (run.state, run.step, run.best["step"]) == ("finished", 12, 4)


@pytest.mark.any_device
def test_errors_in_the_loss_are_charged_to_an_epochs_budget(lab, trainer):
    for step in (2, 3, 5, 9, 10):
        lab.plan("bug", step=step, rank=step % 2)
    lab.plan("kill", step=11)
    lab.plan("bug", step=11, rank=0)
    with pytest.raises(
        runner.RunFailed,
        match=r"3 batches failed in epoch 2.*allows 2.*step 11 on rank 0: ValueError: a planted bug",
    ):
        lab.train(trainer, f"{EVERY_STEP} guards.bad_batches=2 guards.nonfinite=0 params.noisy=false", ranks=2)
    assert unchanged_steps(lab.run) == [2, 3, 5, 9, 10]


class Corrupt(kit.Points):
    def __getitem__(self, index):
        if index == 15:
            raise OSError("image 15 is truncated")
        return super().__getitem__(index)


def reads_a_corrupt_file(run, cfg):
    net = kit.network(noisy=True)
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    decay = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
    run.keep(net=net, opt=opt, decay=decay)
    for batch in run.batches(DataLoader(Corrupt(36), num_workers=cfg.loaders)):
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)
        decay.step()
    kit.note("scheduler steps", decay.last_epoch)


@pytest.mark.parametrize(("ranks", "loaders"), [(1, 0), (2, 1)])
@pytest.mark.any_device
def test_a_batch_that_cannot_be_loaded_is_skipped_and_schedulers_advance(lab, ranks, loaders, capfd):
    options = f"{EVERY_STEP} guards.bad_batches=1 train.shuffle=false"
    run = lab.train(reads_a_corrupt_file, options, ranks=ranks, params={"loaders": loaders})
    assert unchanged_steps(run) == list(column(run, "skipped")) == [2, 5]
    assert lab.notes("scheduler steps") == [6] * ranks
    assert "Skipped step 2: its batch failed on rank 0: OSError: image 15 is truncated" in capfd.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.soak_with(trainer="raw", ranks=1)
@pytest.mark.soak_with(trainer="lightning", ranks=2)
def test_auto_micro_batches_halve_until_they_fit_and_are_remembered(lab, trainer, ranks):
    """The out-of-memory error is simulated."""
    options = "params.noisy=false params.optimizer=SGD params.memory=4 train.micro_batch=auto workers.restarts=0"
    lab.train(trainer, f"{options} train.length=1ep", ranks=ranks)
    run = lab.train(trainer, options, ranks=ranks)
    assert [each["kind"] for each in run.summary()["failures"]] == ["memory"] * (3 - ranks)
    assert {len(indices) for step, indices, _ in lab.notes("batch") if step > 1} == {3}
    lab.twin().train(trainer, f"{options} train.micro_batch=3 train.length=1ep", ranks=ranks)
    assert_same_run(run, lab.twin().train(trainer, f"{options} train.micro_batch=3", ranks=ranks))
    assert_close_weights(run, lab.twin("twin1").train(trainer, f"{options} params.memory=null"))


@pytest.mark.any_device
def test_running_out_of_memory_without_auto_is_explained_and_not_retried(lab, trainer):
    with pytest.raises(runner.RunFailed, match=r"Out of memory on rank 0 at step 1\. Set train\.micro_batch=auto"):
        lab.train(trainer, "params.memory=4")
    assert lab.run.summary()["attempts"] == 1


class Normalises(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.mask = torch.nn.Parameter(torch.tensor([0, -float("inf")]), requires_grad=False)
        self.register_buffer("mean", torch.zeros(size))

    def forward(self, features):
        self.mean = 0.9 * self.mean + 0.1 * features.mean()
        return features - self.mean[0]


def has_a_running_buffer(run, cfg):
    net = torch.nn.Sequential(Normalises(cfg.size), kit.network())
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(net=net, opt=opt)
    for batch in run.batches(kit.Points(48)):
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)


@pytest.mark.any_device
def test_a_skipped_step_leaves_no_nan_in_a_buffer_and_an_infinite_mask_is_no_fault(lab):
    lab.plan("nan", step=3)
    assert unchanged_steps(lab.train(has_a_running_buffer, EVERY_STEP, params={"size": 4})) == [3]


def test_a_buffer_too_large_to_roll_back_is_never_saved_with_a_nan(lab):
    lab.plan("nan", step=3)
    with pytest.raises(runner.RunFailed, match=r"'net\.0\.mean' is not finite at step 3"):
        lab.train(has_a_running_buffer, params={"size": 100_000})
    assert lab.run.checkpoints[-1].step == 2
