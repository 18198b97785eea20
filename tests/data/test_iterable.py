"""Data sets that can only be read from their start."""

import kit
import pytest
import pytorch_lightning as pl
import torch
from harness import assert_same_run, column
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import runner


class Stateless(IterableDataset):
    def __init__(self, size):
        self.points = kit.Points(size, noisy=True)

    def __iter__(self):
        worker = get_worker_info()
        for index in range(len(self.points))[slice(worker.id, None, worker.num_workers) if worker else slice(None)]:
            kit.note("read", index)
            yield self.points[index]


class Stateful(Stateless):
    position = laps = epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        while self.position < len(self.points):
            self.position += 1
            kit.note("read", self.position - 1)
            yield self.points[(self.position - 1 + 5 * self.laps + self.epoch) % len(self.points)]
        self.position, self.laps = 0, self.laps + 1

    def state_dict(self):
        return {"position": self.position, "laps": self.laps}

    def load_state_dict(self, state):
        vars(self).update(state)


class Uneven(Stateless):
    """Shards itself: ten batches of six for rank 0, and nine for rank 1."""

    def __iter__(self):
        return (self.points[index] for index in (range(60), range(60, 114))[kit.rank()])


def loader(cfg):
    return DataLoader(globals()[cfg.kind](cfg.size), batch_size=12, num_workers=cfg.loaders)


def raw(run, cfg):
    net = kit.network()
    opt = torch.optim.Adam(net.parameters())
    run.keep(net=net, opt=opt)
    run.validate(
        "val",
        Stateless(29) if cfg.kind != "Uneven" else Uneven(114),
        lambda batch: {"index": batch[2].double().mean()},
    )
    for batch in run.batches(loader(cfg)):
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = kit.network()

    def training_step(self, batch):
        self.log("loss", loss := kit.loss(self.net, batch, self.global_step + 1))
        return loss

    def validation_step(self, batch):
        self.log("val/index", batch[2].double().mean())

    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters())
        return [opt], [torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)]


def lightning(run, cfg):
    run.fit(Module(), loader(cfg), val_dataloaders=DataLoader(Stateless(29), batch_size=12))


@pytest.fixture
def main(trainer):
    return globals()[trainer]


def params(kind, size=40, loaders=0):
    return {"kind": kind, "size": size, "loaders": loaders}


def test_any_worker_count_gets_the_same_batches_and_the_same_score(lab, main):
    twin = lab.twin()
    twin.train(main, "train.drop_last=false", params=params("Stateless"))
    run = lab.train(main, "train.drop_last=false", ranks=3, params=params("Stateless"))
    assert lab.global_batches() == twin.global_batches()
    assert [len(batch) for batch in lab.global_batches().values()] == [12, 12, 12, 4] * 2
    assert column(run, "val/index") == {4: 14, 8: 14}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "loaders", "overrides"),
    [
        ("Stateful", 0, ""),
        ("Stateful", 0, "train.epoch_steps=2 train.length=3ep"),
        ("Stateless", 0, ""),
        ("Stateless", 2, ""),
    ],
)
@pytest.mark.soak_with(kind="Stateless", loaders=0)
def test_resuming_from_every_step_is_exact(lab, main, kind, loaders, overrides, capfd):
    twin = lab.twin().train(main, overrides, ranks=2, params=params(kind, loaders=loaders))
    for step in range(2, 7):
        lab.plan("kill", step=step)
    assert_same_run(lab.train(main, overrides, ranks=2, params=params(kind, loaders=loaders)), twin)
    output = capfd.readouterr()
    assert ("Replaying the data" in output.out) == ("again from the start" in output.out) == (kind == "Stateless")
    assert f"warning: {kind}" not in output.err


def test_a_stateful_set_is_not_read_again(lab):
    lab.plan("kill", step=9)
    lab.train(raw, "train.length=1ep validate.every=never", fork=True, params=params("Stateful", 120))
    assert lab.notes("read") == [*range(120), *range(96, 120)]


def test_ranks_with_unequal_streams_end_each_epoch_together(lab, main, capfd):
    run = lab.train(main, ranks=2, params=params("Uneven", 114))
    assert run.step == 18
    assert lab.global_batches()[10] == [*range(6), *range(60, 66)]
    assert "The ranks end each epoch together" in capfd.readouterr().err
    assert column(run, "val/index")[18] == (56.5 if main is raw else 14)


def test_a_stream_too_short_for_one_batch_is_refused(lab, main):
    with pytest.raises(runner.ConfigError, match="ended before batch 1"):
        lab.train(main, params=params("Stateless", 5))
