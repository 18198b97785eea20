"""`validate.divide` against a stock Trainer in one process, and scores that do not depend on the worker count."""

import collections
import time

import kit
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics as tm
from click.testing import CliRunner
from harness import assert_same_run
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

import runner
from runner.cli import commands

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|has `__len__`|srun|samples in targets)")
DIVIDED = "validate.divide=true train.length=2steps train.epoch_steps=1 checkpoint.every=never"


class Flow(IterableDataset):
    def __iter__(self):
        points = kit.Points(26, seed=3)
        return (points[index] for index in range(len(points)))


class Still(pl.LightningModule):
    """Its weights stay as they are made, so that a stock Trainer has the same."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = kit.network()

    def train_dataloader(self):
        return DataLoader(kit.Points(12), batch_size=12)

    def val_dataloader(self):
        return DataLoader(kit.Points(37, seed=1), batch_size=5)

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def chances(self, batch):
        return self.net(batch[0]).softmax(1)[:, 1]


class Logs(Still):
    """Every way to log. The second loader has fewer batches than there are ranks, and the third has no length."""

    def __init__(self):
        super().__init__()
        self.errors = torch.nn.ModuleList(tm.MeanSquaredError() for _ in range(3))
        self.shared = tm.MeanMetric()
        self.never_reset = tm.SumMetric()
        self.area = tm.AUROC("binary")
        self.order = tm.CatMetric()
        self.pearson = tm.PearsonCorrCoef()
        self.recent = tm.wrappers.Running(tm.SumMetric(), window=3)
        self.noise = tm.image.PeakSignalNoiseRatio(data_range=0.7)
        self.group = tm.MetricCollection([tm.Precision("binary"), tm.Recall("binary"), tm.CohenKappa("binary")])
        self.by_class = tm.ClasswiseWrapper(tm.Accuracy("multiclass", num_classes=2, average=None))

    def val_dataloader(self):
        few = DataLoader(kit.Points(7, seed=2), batch_size=5)
        return [super().val_dataloader(), few, DataLoader(Flow(), batch_size=4)]

    def test_dataloader(self):
        return super().val_dataloader()

    def validation_step(self, batch, batch_idx, dataloader_idx):
        if not self.trainer.sanity_checking:
            kit.note("scored", [dataloader_idx, batch[2].tolist()])
        chances, labels = self.chances(batch), batch[1]
        loss = F.binary_cross_entropy(chances, labels.float())
        self.log("loss", loss)
        self.log("synced", loss, sync_dist=True, on_step=True, on_epoch=True)
        self.log("weighed", loss, batch_size=batch_idx + 1)
        for reduction in ("sum", "min", "max"):
            self.log(reduction, loss * batch_idx, reduce_fx=reduction, sync_dist=reduction == "sum")
        if batch_idx % 3 == 1:
            self.log(f"rare {batch_idx}", loss)
        self.errors[dataloader_idx](chances, labels)
        self.shared.update(chances)
        self.log_dict({"error": self.errors[dataloader_idx], "shared": self.shared})
        self.log("batch area", self.area(chances, labels))
        self.never_reset.update(loss)
        self.order.update(chances)
        self.pearson.update(chances, batch[0][:, 0])
        self.recent.update(loss)
        self.noise.update(chances, labels.float())
        self.group.update(chances, labels)
        self.by_class.update(self.net(batch[0]), labels)

    def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx):
        self.log("index", float(batch_idx))

    def on_validation_epoch_end(self):
        order = self.order.compute()
        self.log("order", order @ torch.arange(len(order), device=self.device).float())
        self.log_dict({name: getattr(self, name).compute() for name in ("area", "pearson", "recent", "noise")})
        self.log_dict(self.group.compute() | self.by_class.compute() | {"so far": self.never_reset.compute()})
        for each in (self.area, self.order, self.pearson, self.recent, self.noise, self.group, self.by_class):
            each.reset()

    def test_step(self, batch):
        kit.note("tested", batch[2].tolist())
        self.log("test", self.chances(batch).mean())

    def configure_optimizers(self):
        opt = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt)
        return {"optimizer": opt, "lr_scheduler": {"scheduler": plateau, "monitor": "rare 1/dataloader_idx_1"}}

    def on_train_end(self):
        kit.note("plateau", self.lr_schedulers().best)


class Watcher(pl.Callback):
    def on_validation_end(self, trainer, module):
        kit.note("seen", {key: float(value) for key, value in trainer.callback_metrics.items()})


class Lists(Still):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def validation_step(self, batch):
        self.outputs.append(self.chances(batch))
        self.log("mean", self.outputs[-1].mean())

    def on_validation_epoch_end(self):
        self.log("median", torch.cat(self.outputs).median())
        self.outputs.clear()


class Returns(Still):
    def validation_step(self, batch):
        return self.chances(batch)


class Counter(pl.Callback):
    def on_validation_epoch_start(self, trainer, module):
        self.total = torch.zeros((), device=module.device)

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.total += outputs.sum()

    def on_validation_epoch_end(self, trainer, module):
        self.log("total", self.total)


class Running(Still):
    def __init__(self):
        super().__init__()
        self.mean = tm.MeanMetric()

    def validation_step(self, batch):
        self.mean.update(self.chances(batch))
        self.log("running", self.mean.compute())


class OwnLoader(Still):
    def val_dataloader(self):
        return collections.UserList(super().val_dataloader())

    def validation_step(self, batch):
        self.log("mean", self.chances(batch).mean())


def made(case):
    return globals()[case](), [Watcher(), *([Counter()] if case == "Returns" else [])]


def fits(run, cfg):
    module, callbacks = made(cfg.case)
    run.fit(module, callbacks=callbacks, **cfg.trainer)


def stock(lab, device, case, **arguments):
    """The folder with the notes of a stock Trainer, and the Trainer."""
    twin = lab.twin()
    module, callbacks = made(case)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(twin.folder)
        trainer = pl.Trainer(max_epochs=2, callbacks=callbacks, accelerator=device, devices=1, **quiet, **arguments)
        trainer.fit(module)
        tested = trainer.test(module, verbose=False)[0] if case == "Logs" else {}
    return twin, tested


def last_scores(run):
    return {key: value for row in run.metrics() if row["step"] == 2 for key, value in row.items()}


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("ranks", "arguments"),
    [
        (3, {}),
        pytest.param(2, {"limit_val_batches": 5, "num_sanity_val_steps": 0}, marks=pytest.mark.soak),
    ],
)
def test_every_rank_sees_the_bits_of_a_stock_trainer_and_each_sample_is_scored_once(lab, device, ranks, arguments):
    run = lab.train(fits, DIVIDED, ranks=ranks, params={"case": "Logs", "trainer": arguments})
    assert "warning:" not in "".join(logs(run))
    twin, tested = stock(lab, device, "Logs", **arguments)
    for rank in range(ranks):
        assert lab.notes("seen", rank) == twin.notes("seen")
        assert lab.notes("plateau", rank) == twin.notes("plateau")
    for topic in ("scored", "tested"):
        assert sorted(lab.notes(topic)) == sorted(twin.notes(topic))
        assert all(lab.notes(topic, rank) for rank in range(ranks))
    expected = {key: value for key, value in twin.notes("seen")[-1].items() if not key.startswith("synced/")}
    assert last_scores(run).items() >= (expected | tested).items()


def logs(run):
    return [file.read_text() for file in run.dir.rglob("*.log")]


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("Lists", "the batches change Lists.outputs"),
        ("Returns", "the batches change Counter.total"),
        pytest.param("Running", "a batch calls Running.mean.compute()", marks=pytest.mark.soak),
        pytest.param("OwnLoader", "loaders that the runner reads itself", marks=pytest.mark.soak),
    ],
)
def test_what_cannot_be_divided_is_named_once_and_scored_whole(lab, case, cause):
    run = lab.train(fits, DIVIDED, ranks=2, params={"case": case, "trainer": {}})
    twin, _ = stock(lab, "cpu", case)
    assert lab.notes("seen", 0) == lab.notes("seen", 1) == twin.notes("seen")
    assert last_scores(run).items() >= twin.notes("seen")[-1].items()
    assert "".join(logs(run)).count(cause) == 1


class Shares(OwnLoader):
    """Rank 0 has the even batches of the set and rank 1 the odd ones, as a stream or with a length."""

    def val_dataloader(self):
        batches = list(Still.val_dataloader(self))[:7]
        if not torch.distributed.is_initialized():  # the stock Trainer
            return [DataLoader(batches, batch_size=None)] * 2
        own = batches[self.global_rank :: 2]
        return [runner.Stream(each, per_rank=True, batched=True) for each in (own, Ready(own))]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("mean", self.chances(batch).mean() * batch_idx)


class Ready(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.soak
@pytest.mark.parametrize("arguments", [{}, {"limit_val_batches": 3}])
def test_ranks_with_shares_of_their_own_give_the_whole_sets_scores(lab, arguments):
    run = lab.train(fits, DIVIDED, ranks=2, params={"case": "Shares", "trainer": arguments})
    twin, _ = stock(lab, "cpu", "Shares", **arguments)
    assert lab.notes("seen", 0) == lab.notes("seen", 1) == twin.notes("seen")
    assert "warning:" not in "".join(logs(run))


@pytest.mark.soak
def test_a_divided_run_resumes_exactly_and_trains_as_an_undivided_one(lab):
    lab.plan("kill", step=5, rank=1)
    run = lab.train("lightning", "validate.divide=true", ranks=2)
    assert run.summary()["attempts"] == 2
    assert_same_run(run, lab.undisturbed("lightning", 2))


class Drawn(kit.Points):
    """It augments with a generator of its own, which goes on from sample to sample."""

    def __init__(self):
        super().__init__(203, noisy=True, seed=1)
        self.generator = torch.Generator().manual_seed(1)

    def __getitem__(self, index):
        features, label, index = super().__getitem__(index)
        return features + torch.rand(4, generator=self.generator), label, index


def float_metrics():
    return {"error": tm.MeanSquaredError(), "r2": tm.R2Score(), "pearson": tm.PearsonCorrCoef()}


def randomly_scored(net, metrics, batch):
    outputs = net(F.dropout(batch[0], 0.3))[:, 0] * 100
    for each in metrics.values():
        each.update(outputs, batch[0][:, 1])
    return {"mean": outputs.mean()} | {f"from {int(batch[2][0])}": outputs[0]}


class Random(Still):
    def __init__(self):
        super().__init__()
        self.metrics = torch.nn.ModuleDict(float_metrics())

    def val_dataloader(self):
        return DataLoader(Drawn(), batch_size=7)

    def validation_step(self, batch):
        self.log_dict(randomly_scored(self.net, self.metrics, batch) | dict(self.metrics))

    def on_validation_epoch_end(self):
        self.log("drawn", torch.rand(()))


def random_loop(run, cfg):
    net, metrics = Still().net, float_metrics()
    opt = torch.optim.SGD(net.parameters(), lr=0)
    run.keep(net=net, opt=opt)
    data = DataLoader(Drawn(), batch_size=7)
    run.validate("val", data, lambda batch: randomly_scored(net, metrics, batch), metrics=metrics)
    run.validate("plain", data, lambda batch: randomly_scored(net, {}, batch))
    for batch in run.batches(kit.Points(12)):
        run.update(opt, lambda batch: F.cross_entropy(net(batch[0]), batch[1]), batch)


@pytest.mark.any_device(soak_on_gpu=True)
@pytest.mark.parametrize("counts", [(1, 3), pytest.param((1, 2, 4), marks=pytest.mark.soak)])
@pytest.mark.parametrize("way", ["loop", "divided", pytest.param("whole", marks=pytest.mark.soak)])
def test_virtual_workers_score_with_the_same_bits_at_any_worker_count(lab, way, counts):
    main = random_loop if way == "loop" else fits
    overrides = f"{DIVIDED} train.virtual_workers=4 validate.divide={way == 'divided'}"
    scores = []
    for ranks in counts:
        run = lab.twin(f"twin{ranks}").train(main, overrides, ranks=ranks, params={"case": "Random", "trainer": {}})
        scores.append([(key, value) for key, value in last_scores(run).items() if "loss" not in key])
        assert "whole" not in "".join(logs(run))
    assert len(scores[0]) > 30 and all(each == scores[0] for each in scores)


def scored_in_a_loop(run, cfg):
    net = Still().net
    metrics = float_metrics() | ({"large": Large()} if cfg.large else {})

    def update(batch):
        for each in metrics.values():
            each.update(net(batch[0])[:, 0], batch[0][:, 1])

    opt = torch.optim.SGD(net.parameters(), lr=0)
    run.keep(net=net, opt=opt)
    data = DataLoader(kit.Points(37, seed=1), batch_size=5)
    run.validate("val", runner.Stream(data, per_rank=True) if cfg.per_rank else data, update, metrics=metrics)
    for batch in run.batches(kit.Points(12)):
        run.update(opt, lambda batch: F.cross_entropy(net(batch[0]), batch[1]), batch)


class Large(tm.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("sums", torch.zeros(5000), dist_reduce_fx="sum")

    def update(self, outputs, targets):
        self.sums += outputs.sum()

    def compute(self):
        return self.sums[0]


@pytest.mark.parametrize(("ranks", "large"), [(1, True), pytest.param(3, False, marks=pytest.mark.soak)])
def test_a_loops_metrics_under_virtual_workers_have_the_bits_of_a_plain_loop(lab, capfd, ranks, large):
    params = {"large": large, "per_rank": False}
    run = lab.train(scored_in_a_loop, f"{DIVIDED} train.virtual_workers=4", ranks=ranks, params=params)
    assert ("large.sums is too large" in capfd.readouterr().out) == large
    net = Still().net.requires_grad_(False)
    for key, metric in (float_metrics() | ({"large": Large()} if large else {})).items():
        for features, *_ in DataLoader(kit.Points(37, seed=1), batch_size=5):
            metric.update(net(features)[:, 0], features[:, 1])
        assert last_scores(run)[f"val/{key}"] == float(metric.compute())


def test_virtual_workers_refuse_a_per_rank_validation_set(lab):
    with pytest.raises(runner.ConfigError, match=r"train.virtual_workers' cannot score Points, a per-rank stream"):
        lab.train(scored_in_a_loop, "train.virtual_workers=4", params={"large": False, "per_rank": True})


class Slow(Returns):
    def validation_step(self, batch):
        time.sleep(0.06)


@pytest.mark.parametrize("divide", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_show_names_the_setting_when_validation_dominates(lab, divide):
    lab.train(fits, f"{DIVIDED} validate.divide={divide}", ranks=2, params={"case": "Slow", "trainer": {}})
    shown = CliRunner().invoke(commands, ["show", "runs/run"]).stdout
    assert "validating" in shown and ("Set validate.divide=true" in shown) != divide
