"""Checkpoints in the background, warm data and compiled modules. How fast they are is for benchmarks/ to say."""

import copy
import os
import threading

import kit
import pytest
import torch
from harness import assert_same_run, weights
from lit import Model
from torch.utils.data import DataLoader, Subset

import runner
from runner.checkpoint import saver
from runner.common.errors import StorageError
from runner.records import manifests


def heavy(run, cfg):
    """Its state is large enough to be saved in the background, and says which step it is from."""
    net = kit.network(noisy=True)
    opt = torch.optim.AdamW(net.parameters(), lr=0.01)
    run.keep(net=net, opt=opt, stamp=(stamp := torch.zeros(saver.BACKGROUND_BYTES // 4)))
    for batch in run.batches(kit.Points(48)):
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)
        stamp.add_(1)
        if run.step == 5:
            PASSED.set()


PASSED = threading.Event()


@pytest.mark.any_device
def test_training_goes_on_during_a_save_which_still_has_its_own_steps_state(lab, monkeypatch):
    write, threads = saver.files.write, []

    def slowly(*args):
        threads.append(threading.current_thread().name)
        assert PASSED.wait(60)
        write(*args)

    PASSED.clear()
    monkeypatch.setattr(saver.files, "write", slowly)
    config = lab.config(heavy, "checkpoint.every=3steps checkpoint.keep_last=9")
    monkeypatch.setattr("runner.config.imports.import_main", lambda _: heavy)
    run = runner.train(config)
    assert threads == ["runner-background", "runner-background", "MainThread"]
    for each in run.checkpoints:
        assert set(runner.read_checkpoint(f"{run.dir}@{each.step}", "stamp")[1].unique().tolist()) == {each.step}
    assert [each.step for each in run.checkpoints] == [3, 6, 8]


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.any_device
def test_kills_while_checkpoints_are_in_flight_change_no_bit(lab, ranks):
    twin = lab.twin().train(heavy, ranks=ranks)
    for step in (3, 4, 7):  # each just after a save has begun
        lab.plan("kill at once", step=step, rank=step % ranks)
    assert_same_run(run := lab.train(heavy, ranks=ranks, fork=True), twin)
    assert run.summary()["attempts"] == 4


def test_an_error_in_the_background_fails_the_run_and_names_the_intact_checkpoint(lab, monkeypatch):
    commit = manifests.commit

    def full(store, manifest):
        if manifest.step == 4:
            raise StorageError("The disk is full.")
        commit(store, manifest)

    with monkeypatch.context() as patch, pytest.raises(runner.RunFailed, match=r"disk is full.*step 3 is intact"):
        patch.setattr(manifests, "commit", full)
        lab.train(heavy)
    assert [each.step for each in lab.run.checkpoints] == [2, 3]
    assert_same_run(lab.train(heavy), lab.twin().train(heavy))


def test_a_bug_does_not_cost_the_checkpoint_in_flight(lab):
    lab.plan("bug at once", step=5)
    with pytest.raises(runner.RunFailed):
        lab.train(heavy)
    assert lab.run.checkpoints[-1].step == 4


class Shifted(kit.Points):
    shift = 0

    def __getitem__(self, index):
        features, label, _ = super().__getitem__(index)
        return features + self.shift, label, os.getpid()


def persistent(run, cfg):
    net, data = kit.network(), Shifted(48, noisy=True)
    run.keep(net=net, opt=(opt := torch.optim.SGD(net.parameters(), lr=0.1)))
    loader = DataLoader(data, num_workers=1, persistent_workers=cfg.stay)
    run.validate("val", loader, lambda batch: {"mean": batch[0].mean()})
    for epoch in run.epochs():
        data.shift = epoch // 2
        for batch in run.batches(loader):
            run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)


def test_persistent_loader_processes_stay_until_the_data_set_changes(lab):
    options = "train.length=4ep validate.every=3steps"
    run = lab.train(persistent, options, **{"params.stay": True})
    first, second, third, fourth = (pids[0] for _, pids, _ in lab.notes("batch")[::4])
    assert first == second != third == fourth and not any(map(os.path.exists, (f"/proc/{first}", f"/proc/{third}")))
    assert_same_run(run, lab.twin().train(persistent, options, **{"params.stay": False}))


class Batched(kit.Points):
    def __getitems__(self, indices):
        kit.note("fetch", len(indices))
        return [self[index] for index in indices]


def batched(run, cfg):
    net = kit.network()
    run.keep(net=net, opt=(opt := torch.optim.SGD(net.parameters(), lr=0.1)))
    for batch in run.batches(Subset(Batched(60), range(24))):
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)


def test_a_data_set_that_can_fetch_a_batch_at_once_is_asked_to(lab):
    lab.train(batched)
    assert lab.notes("fetch") == [12] * 4


CACHED = """
import torch, kit, runner

@runner.cached
def load(size):
    kit.note("load", size)
    return [torch.randn(size, 4), torch.arange(size) % 2]

def main(run, cfg):
    x, y = data = load(cfg.size)
    data.clear()
    if cfg.shift:
        x += cfg.shift
    net = torch.nn.Linear(4, 2)
    run.keep(net=net, opt=(opt := torch.optim.SGD(net.parameters(), lr=0.1)))
    for batch in run.batches((x, y)):
        run.update(opt, lambda batch: torch.nn.functional.cross_entropy(net(batch[0]), batch[1]), batch)
"""


@pytest.mark.any_device
def test_cached_data_is_loaded_once_and_no_run_can_tell(lab):
    lab.write("warm.py", CACHED)
    file = lab.write(
        "warm.yaml", "main: warm.py:main\nparams: {size: 8, shift: 0}\ntrain: {length: 2ep, batch_size: 4}"
    )
    first, second, _, after_change, _ = (
        runner.train(file, [f"name=run{at}", "workers.gpus=0", *extra])
        for at, extra in enumerate([[], [], ["params.shift=1"], [], ["params.size=12"]])
    )
    assert lab.notes("load") == [8, 8, 12]
    assert_same_run(first, second)
    assert_same_run(first, after_change)


def test_features_that_were_made_in_inference_mode_can_be_cached():
    load = runner.cached(features)
    assert load() is load() and load().is_inference()


def features():
    with torch.inference_mode():
        return torch.ones(3)


@pytest.mark.slow
@pytest.mark.soak_with(trainer="raw")
def test_a_compiled_run_resumes_exactly_from_its_cache_with_the_usual_names(lab, trainer):
    from torch._dynamo.utils import counters

    options = "train.compile=true train.length=2ep params.val_size=8"
    counters.clear()
    twin = lab.twin().train(trainer, options)
    assert counters["stats"]["unique_graphs"] >= 2  # for training, and for validation
    counters.clear()
    lab.plan("bug", step=6)
    with pytest.raises(runner.RunFailed):
        lab.train(trainer, options)
    assert_same_run(run := lab.train(trainer, options), twin)
    assert counters["inductor"]["fxgraph_cache_hit"] and not counters["inductor"]["fxgraph_cache_miss"]
    assert weights(run).keys() == weights(lab.twin("twin1").train(trainer, "train.length=1steps")).keys()


def test_a_copy_of_a_compiled_module_uses_its_own_weights():
    from runner.training import compile

    compile.apply(module := Model(False, "SGD", 0.1, False, 0, None, []), with_children=True)
    torch.nn.init.constant_((other := copy.deepcopy(module)).net[-1].bias, 1000)
    with torch.compiler.set_stance("force_eager"):
        assert other.net(torch.ones(1, 4)).min() > 900 > module.net(torch.ones(1, 4)).max()
