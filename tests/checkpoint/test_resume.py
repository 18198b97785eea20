"""A resumed run has the bits and the history of an undisturbed one."""

import os
import random
import shutil

import kit
import numpy as np
import pytest
import torch
from harness import assert_same_run, column, weights
from torch.nn.utils import prune
from torch.utils.data import DataLoader, WeightedRandomSampler

import runner
from runner.driver import actions
from runner.training.loop_state import LoopState


def killed_at_every_step(lab, experiment, overrides="", *, steps, ranks=1, **settings):
    """A real SIGKILL inside each step, so the run resumes from every position in turn."""
    twin = lab.twin().train(experiment, overrides, ranks=ranks, fork=True, **settings)
    for step in range(1, steps + 1):
        lab.plan("kill", step=step, rank=step % ranks)
    run = lab.train(experiment, overrides, ranks=ranks, fork=True, **settings)
    assert run.summary()["attempts"] == steps + 1
    assert_same_run(run, twin)
    return run


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ("params.loaders=2", 12),
        (
            "train.length=10steps validate.every=3steps train.micro_batch=5 train.clip=0.1 params.size=52 "
            "train.drop_last=false",
            10,
        ),
        (
            "train.length=3ep train.epoch_steps=3 train.precision=fp16 validate.at_start=true checkpoint.at_start=true",
            9,
        ),
    ],
    ids=["loader workers", "mid-epoch validation and micro-batches", "fixed epochs and fp16"],
)
@pytest.mark.any_device(soak_on_gpu=True)  # CI resumes on a GPU from one step, in test_gpu.py
def test_resuming_from_every_step_is_exact(lab, trainer, overrides, steps):
    killed_at_every_step(lab, trainer, overrides, steps=steps)


@pytest.mark.slow
@pytest.mark.any_device(soak_on_gpu=True)
@pytest.mark.soak_with(trainer="lightning")
def test_resuming_three_ranks_from_every_step_is_exact(lab, trainer):
    killed_at_every_step(lab, trainer, "train.length=9steps train.batch_size=11", steps=9, ranks=3)


def test_no_sample_is_skipped_or_trained_twice(lab, trainer):
    """A kill at step 7 returns to the checkpoint of step 5, in the middle of the epoch."""
    options = "params.size=240 train.length=1ep checkpoint.every=5steps"
    twin = lab.twin()
    twin.train(trainer, options)
    lab.plan("kill", step=7)
    lab.train(trainer, options, fork=True)
    assert lab.notes("batch") == twin.notes("batch")[:7] + twin.notes("batch")[5:]
    assert sorted(index for batch in twin.global_batches().values() for index in batch) == list(range(240))


def test_lightning_keeps_its_step_count_through_three_kills(lab):
    """Lightning's own count and the optimizer's both end at the steps of an undisturbed run."""
    options = "params.size=240 train.length=2ep checkpoint.every=10steps"
    for step in (14, 21, 37):
        lab.plan("kill", step=step)
    run = lab.train("lightning", options, fork=True)
    assert_same_run(run, lab.twin().train("lightning", options))
    checkpoint = torch.load(run.dir / run.checkpoints[-1].folder / "lightning.ckpt")
    assert checkpoint["global_step"] == checkpoint["optimizer_states"][0]["state"][0]["step"] == 40


def test_each_rank_keeps_its_order_and_randomness_through_a_kill_after_every_epoch(lab, trainer):
    """Two ranks draw different random numbers, and each draws its own again after a resume."""
    twin = lab.twin()
    twin.train(trainer, ranks=2)
    for step in (5, 9):
        lab.plan("kill", step=step, rank=1)
    lab.train(trainer, "checkpoint.every=1ep", ranks=2)
    for rank in (0, 1):
        assert list({note[0]: note for note in lab.notes("batch", rank)}.values()) == twin.notes("batch", rank)
    assert len({draw for _, _, draw in twin.notes("batch")}) == 24
    batches = twin.global_batches()
    orders = [tuple(index for step in range(first, first + 4) for index in batches[step]) for first in (1, 5, 9)]
    assert len(set(orders)) == 3
    assert all(sorted(order) == list(range(48)) for order in orders)


def decays_and_stalls(run, cfg):
    net = kit.network()
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    decay = torch.optim.lr_scheduler.MultiStepLR(opt, [4])
    run.keep(net=net, opt=opt, decay=decay)
    run.validate("val", kit.Points(4), lambda batch: {"score": [1, 5, 4, 3, 2, 1, 9][run.epoch - 1]})
    for _ in run.epochs():
        for batch in run.batches(kit.Points(24)):
            run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)
            run.log(lr=opt.param_groups[0]["lr"])
        decay.step()
    kit.note("after", run.step)


@pytest.mark.any_device
def test_the_rate_the_best_score_and_the_patience_carry_over(lab):
    """The rate decays and the run stops early at the same steps as if it had not been killed twice."""
    options = "train.length=7ep validate.metric=val/score guards.patience=3"
    lab.plan("kill", step=5)
    lab.plan("kill", step=7)
    run = lab.train(decays_and_stalls, options, fork=True)
    assert column(run, "lr") == pytest.approx({step: 0.1 if step <= 8 else 0.01 for step in range(1, 11)})
    assert (run.state, run.step, run.best["step"], run.best["value"]) == ("finished", 10, 4, 5)
    assert "did not improve in 3" in run.status["reason"]
    assert lab.notes("after") == [10]


class Noted(kit.Points):
    def __getitem__(self, index):
        kit.note("loaded", index)
        return super().__getitem__(index)


def notes_what_it_loads(run, cfg):
    net = kit.network()
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(net=net, opt=opt)
    for batch in run.batches(Noted(120)):
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)


def test_a_resume_loads_no_sample_that_it_skips(lab):
    """Only the batch of the step that was killed is loaded twice."""
    lab.plan("kill", step=10)
    lab.train(notes_what_it_loads, "train.length=1ep", fork=True)
    loaded = lab.notes("loaded")
    assert len(loaded) == 120 + 12
    assert loaded[120:] == loaded[108:120]


class Errors(kit.Points):
    """Weighs each sample by how often it has been read."""

    def __init__(self):
        super().__init__(36)
        self.reads = np.zeros(36)

    def __getitem__(self, index):
        self.reads[index] += 1
        features, label, index = super().__getitem__(index)
        return features * float(self.reads.sum() % 5), label, index

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


def awkward(run, cfg):
    net, data = kit.network(noisy=True), Errors()
    opt = torch.optim.SGD(net.parameters(), lr=cfg.lr, momentum=0.9)
    average = torch.optim.swa_utils.AveragedModel(net)
    generators = {
        "a": torch.Generator().manual_seed(run.rank),
        "b": np.random.default_rng(0),
        "c": random.Random(0),
        "d": np.random.RandomState(0),
    }
    run.keep(net=net, opt=opt, average=average, data=data, **generators)
    torch.nn.init.normal_(net[0].weight)  # after keep
    net[0].requires_grad_(False)
    warm_up = torch.optim.lr_scheduler.LinearLR(opt, 0.1, total_iters=6)
    run.keep(warm_up=warm_up)
    run.on_change(lambda: opt.param_groups[0].update(lr=cfg.lr))
    run.every("2steps", lambda: net[-1].bias.data.add_(torch.rand(())))
    run.log(set_up=1)
    loader = DataLoader(data, batch_size=12, sampler=WeightedRandomSampler(torch.arange(1.0, 37), 36), num_workers=1)
    for epoch in run.epochs():
        if epoch == 1:
            net[0].requires_grad_(True)
        net[-1].weight.data.mul_(0.9)  # runs again on a mid-epoch resume
        factor = torch.rand(()) + run.progress + cfg.weight
        run.log(top=factor)
        for batch in run.batches(loader):
            draws = torch.rand((), generator=generators["a"]) + sum(generators[key].random() for key in "bcd")
            run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1) * factor * draws * cfg.weight, batch)
            average.update_parameters(net)
            warm_up.step()
        net[-1].weight.data.add_(0.01 * torch.randn(2, 16, device=run.device))
        run.log(bottom=epoch)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.any_device
def test_state_of_every_kind_resumes_exactly(lab, ranks):
    stages = [{"at": "1ep", "params": {"lr": 0.02}}, {"at": "5steps", "params": {"weight": 0.5}}]
    run = killed_at_every_step(
        lab,
        awkward,
        "train.length=8steps",
        steps=8,
        ranks=ranks,
        params={"lr": 0.05, "weight": 1},
        stages=stages,
    )
    assert list(column(run, "top")) == [0, 3, 6]
    assert column(run, "bottom") == {3: 0, 6: 1, 8: 2}


def own_loop(run, cfg):
    net = run.parallel(kit.network(noisy=True))
    opt = torch.optim.Adam(net.parameters())
    run.keep(net=net, opt=opt)
    run.validate("val", kit.Points(30), lambda batch: {"out": net(batch[0]).mean()})
    for batch in run.batches(kit.Points(36, noisy=True)):
        opt.zero_grad()
        kit.loss(net, batch, run.step + 1).backward()
        opt.step()


@pytest.mark.any_device
def test_a_loop_with_its_own_backward_resumes_exactly_on_three_ranks(lab):
    run = killed_at_every_step(lab, own_loop, "train.length=5steps", steps=5, ranks=3)
    assert "net.0.weight" in weights(run)


@pytest.mark.parametrize("first", ["2ep", "6steps"])
def test_a_longer_length_continues_the_run_and_is_recorded(lab, trainer, first):
    step = lab.train(trainer, f"train.length={first}").step
    run = lab.train(trainer)
    torch.testing.assert_close(weights(run), weights(lab.undisturbed(trainer)), rtol=0, atol=0)
    assert run.summary()["lengths"] == [{"step": 0, "length": first}, {"step": step, "length": "3ep"}]
    assert len(lab.notes("batch")) == 12


@pytest.mark.parametrize("length", ["2ep", "6steps"])
def test_a_run_that_dies_after_its_last_save_only_finishes(lab, trainer, length):
    twin = lab.twin().train(trainer, f"train.length={length}")
    (lab.train(trainer, f"train.length={length}").dir / "status.json").unlink()
    assert_same_run(lab.train(trainer, f"train.length={length}"), twin)
    assert len(lab.notes("batch")) == twin.step


def test_a_moved_run_continues_and_names_no_path_of_its_own(lab, trainer):
    lab.plan("bug", step=6)
    with pytest.raises(runner.RunFailed):
        lab.train(trainer, f"storage={lab.folder}/runs")
    assert [
        file for file in lab.run.dir.rglob("*") if file.is_file() and f"{lab.folder}/runs".encode() in file.read_bytes()
    ] == []
    shutil.move(lab.folder / "runs", lab.folder / "elsewhere")
    assert_same_run(lab.train(trainer, "storage=elsewhere"), lab.undisturbed(trainer))


@pytest.mark.any_device
def test_another_worker_count_keeps_the_global_batches_and_says_so(lab, trainer, capfd):
    twin = lab.twin()
    twin.train(trainer)
    lab.train(trainer, "train.length=6steps", ranks=2)
    lab.train(trainer, ranks=3)
    assert lab.global_batches() == twin.global_batches()
    assert capfd.readouterr().err.count("workers: 2 -> 3") == 1


def test_storage_that_can_neither_rename_nor_append_holds_a_run(lab, trainer):
    lab.plan("kill", step=6)
    run = lab.train(trainer, f"storage=file://{lab.folder}/bucket", fork=True)
    assert type(run.store).__name__ == "RemoteStore"
    assert_same_run(run, lab.undisturbed(trainer))


def changes_shape(run, cfg):
    net, head, scale = kit.network(), torch.nn.Linear(2, 2), torch.nn.Parameter(torch.ones(()))
    opt = torch.optim.SGD([*net[2:].parameters(), scale], lr=0.1, momentum=0.9)
    other = torch.optim.Adam(head.parameters())
    run.keep(net=net, head=head, scale=scale, opt=opt, other=other)
    run.every("4steps", lambda: prune.l1_unstructured(net[2], "weight", 0.2))
    for epoch in run.epochs():
        if epoch == 1:
            opt.add_param_group({"params": net[0].parameters(), "lr": 0.5})
        if (epoch == 1 or (epoch > 1 and cfg.careful)) and type(other) is torch.optim.Adam:
            run.keep(other=(other := torch.optim.RAdam(head.parameters())))
        for batch in run.batches(kit.Points(36)):
            run.update([opt, other], lambda batch: kit.loss(lambda x: head(net(x)) * scale, batch, run.step + 1), batch)


@pytest.mark.any_device
def test_new_parameter_groups_pruning_and_a_replaced_optimizer_resume_exactly(lab):
    run = killed_at_every_step(lab, changes_shape, "train.length=3ep", steps=9, params={"careful": True})
    assert weights(run)["scale"] != 1 and (weights(run)["net.2.weight_mask"] == 0).sum() == 92


def test_an_optimizer_that_a_resume_does_not_replace_again_is_refused(lab, capsys):
    lab.train(changes_shape, params={"careful": False})
    assert "`if epoch >= N`" in capsys.readouterr().err
    with pytest.raises(runner.ConfigError, match="'other' was a RAdam when it was saved, and is a Adam now"):
        lab.train(changes_shape, "train.length=3ep", params={"careful": False})


def accumulates_by_hand(run, cfg):
    net = run.parallel(kit.network())
    opt = torch.optim.Adam(net.parameters())
    run.keep(net=net, opt=opt)
    for batch in run.batches(kit.Points(48)):
        kit.loss(net, batch, run.step + 1).backward()
        run.log(at=run.step_in_epoch)
        if run.step_in_epoch % 2:
            opt.step()
            opt.zero_grad()


@pytest.mark.any_device
def test_gradients_that_a_loop_accumulates_by_hand_resume_exactly(lab):
    run = killed_at_every_step(lab, accumulates_by_hand, "train.length=6steps", steps=6, ranks=2)
    assert list(column(run, "at").values()) == [0, 1, 2, 3, 0, 1]


def in_two_groups(run, cfg):
    """While the file `old` is there, it sums and saves as runs did when gradients went in the optimizer's order."""
    net = kit.network()
    groups = [{"params": [each for each in net.parameters() if each.ndim == ndim]} for ndim in (2, 1)]
    run.keep(net=net, opt=(opt := torch.optim.SGD(groups, lr=0.5)))
    if os.path.exists("old"):
        run._parts.parallelism._module_order = False
        snapshot = LoopState.snapshot

        def without_the_order(self):
            items = snapshot(self)
            del items["_loop"].state["module_order"]
            return items

        LoopState.snapshot = without_the_order  # in this rank's own process
    for batch in run.batches(kit.Points(48)):
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)


def test_a_stored_run_keeps_the_order_in_which_its_gradients_were_summed(lab):
    for each in (lab, twin := lab.twin()):
        each.write("old", "")
    lab.train(in_two_groups, "train.length=1ep", ranks=3)
    (lab.folder / "old").unlink()
    run, new = lab.train(in_two_groups, ranks=3), lab.twin("twin1").train(in_two_groups, ranks=3)
    assert_same_run(run, twin.train(in_two_groups, ranks=3))
    assert any(not torch.equal(value, weights(new)[key]) for key, value in weights(run).items())


def prunes_on_the_way(run, cfg):
    net = kit.network()
    run.keep(net=net, opt=(opt := torch.optim.SGD(net.parameters(), lr=0.5)))
    for batch in run.batches(kit.Points(48)):
        if run.step == 2:
            for layer in net[::2]:
                prune.l1_unstructured(layer, "weight", 0.3)
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)


def test_pruning_does_not_change_the_order_in_which_three_ranks_sum(lab):
    lab.plan("kill", step=5)
    assert_same_run(lab.train(prunes_on_the_way, ranks=3), lab.twin().train(prunes_on_the_way, ranks=3))


class Flat:
    def __init__(self, device):
        self.whole = torch.zeros(4, device=device)
        self.halves, self.scale = list(self.whole.split(2)), torch.nn.Parameter(torch.ones(2, device=device))

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def keeps_views(run, cfg):
    run.keep(flat=(flat := Flat(run.device)))
    for _ in run.batches(kit.Points(48)):
        flat.whole += 1
        run.log(half=(flat.halves[1] * flat.scale).sum())


@pytest.mark.any_device
def test_kept_tensors_that_share_memory_still_do_after_a_resume(lab):
    lab.train(keeps_views, "train.length=1ep")
    assert column(lab.train(keeps_views), "half") == {step: 2 * step for step in range(1, 9)}


def clamps_as_it_loads(run, cfg):
    net = torch.nn.Sequential(*(torch.nn.Linear(800, 800, bias=False) for _ in range(2)))
    net[1].weight = net[0].weight

    def clamp(module, state, *rest):
        state["1.weight"].clamp_(-0.01, 0.01)

    net.register_load_state_dict_pre_hook(clamp)
    run.keep(net=net)
    for _ in run.batches(kit.Points(12)):
        run.log(largest=net[0].weight.max())


def test_a_load_hooks_change_to_a_tied_weight_in_a_mapped_file_holds(lab):
    lab.train(clamps_as_it_loads, "train.length=1ep")
    assert column(lab.train(clamps_as_it_loads), "largest")[2] == pytest.approx(0.01)


def scores_averaged_weights(run, cfg):
    net = kit.network()
    run.keep(net=net, opt=(opt := torch.optim.ASGD(net.parameters(), lr=0.5, t0=0)))
    for add in (run.validate, run.test):
        add(add.__name__, kit.Points(4), lambda batch: {"average": opt.state[net[0].bias]["ax"].sum()})
    for batch in run.batches(kit.Points(48)):
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)


@pytest.mark.any_device
def test_a_test_and_an_evaluation_can_read_the_optimizers_state(lab):
    run = lab.train(scores_averaged_weights)
    expected = column(run, "validate/average")[8]
    assert column(run, "test/average")[8] == actions.evaluate("runs/run")["test/average"] == expected
