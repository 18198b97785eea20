"""Unmodified Lightning code on the runner's stream, checkpoints and history."""

import collections
import copy
import re
import subprocess
import sys

import kit
import lit
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from harness import LAB, assert_close_weights, assert_same_run, column, weights
from pytorch_lightning import callbacks
from torch.nn import functional as F
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchmetrics import SumMetric

import runner
from runner.driver import actions


class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = kit.network()

    def train_dataloader(self):
        return DataLoader(kit.Points(36), batch_size=12)

    def val_dataloader(self):
        return DataLoader(kit.Points(21, seed=1), batch_size=8)

    def training_step(self, batch, batch_idx):
        return kit.loss(self.net, batch, self.current_epoch * 3 + batch_idx + 1)

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        opt = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        cycle = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=self.trainer.estimated_stepping_batches)
        return {"optimizer": opt, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


class Hooks(pl.Callback):
    def __init__(self):
        self.calls = []
        for name in dir(pl.Callback):
            if name.startswith("on_") and "checkpoint" not in name:
                setattr(
                    self,
                    name,
                    lambda trainer, *args, name=name: self.calls.append(
                        (name, trainer.current_epoch, trainer.global_step)
                    ),
                )


arguments = {}


def fits(run, cfg):
    run.fit(**arguments)


@pytest.fixture
def fit(lab):
    def fit(module, overrides="", data=None, **trainer_args):
        global arguments
        arguments = {"module": module, "data": data, **trainer_args}
        return lab.train(fits, overrides)

    return fit


@pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")
def test_the_hooks_and_the_weights_are_those_of_a_stock_trainer(fit):
    ours, theirs, module, twin = Hooks(), Hooks(), Plain(), Plain()
    twin.load_state_dict(module.state_dict())
    run = fit(module, "train.shuffle=false", callbacks=[ours])
    pl.Trainer(
        max_epochs=2,
        callbacks=[theirs],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        accelerator="cpu",
    ).fit(twin)
    assert ours.calls == theirs.calls
    torch.testing.assert_close(weights(run), dict(twin.state_dict()), rtol=0, atol=0)


@pytest.mark.any_device
def test_a_checkpoint_loads_with_load_from_checkpoint_and_without_the_runner(lab):
    lab.plan("kill", step=6)
    run = lab.train("lightning", fork=True)
    file = f"{run.best['checkpoint']}/lightning.ckpt"
    module = lit.Model.load_from_checkpoint(file, weights_only=True)
    assert module.hparams.tags == ["small", {"depth": 2}]
    best = [each.step for each in run.checkpoints].index(run.best["step"])
    torch.testing.assert_close(dict(module.state_dict()), weights(run, best), rtol=0, atol=0)
    script = f"import sys, torch; torch.load({file!r}, weights_only=True); print('runner' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True, cwd=LAB).strip() == "False"


class TakesTheConfig(Plain):
    def __init__(self, cfg, activation=None):
        super().__init__()
        self.save_hyperparameters()


def passes_cfg(run, cfg):
    run.fit(TakesTheConfig(cfg, F.relu))


def test_a_module_that_saves_the_whole_config_stores_plain_containers(lab, capsys):
    run = lab.train(passes_cfg, params={"model": {"sizes": [1, 2]}})
    stored_values = torch.load(run.dir / run.checkpoints[-1].folder / "lightning.ckpt")["hyper_parameters"]
    assert repr(stored_values) == "{'cfg': {'model': {'sizes': [1, 2]}}}"
    assert "'activation' holds a function" in capsys.readouterr().err


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = torch.nn.Linear(4, 4), kit.network()
        self.steps, self.outputs = 0, []

    def training_step(self, batch):
        self.steps += 1
        kit.fault(self.steps)
        for sign, opt in zip((-1, 1), self.optimizers(), strict=True):
            self.toggle_optimizer(opt)
            loss = F.softplus(sign * (self.critic(self.generator(batch[0])) - self.critic(batch[0]))).mean()
            opt.zero_grad()
            self.manual_backward(loss)
            opt.step()
            self.untoggle_optimizer(opt)
        self.lr_schedulers().step()
        self.outputs.append(loss.detach())
        self.log("critic", loss, on_step=True, on_epoch=True, sync_dist=True)

    def on_train_epoch_end(self):
        self.log("batches", float(len(self.outputs)))
        self.outputs.clear()

    def configure_optimizers(self):
        make, judge = (
            torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.5) for each in (self.generator, self.critic)
        )
        return [make, judge], [torch.optim.lr_scheduler.ExponentialLR(make, 0.9)]


def manual(run, cfg):
    run.fit(Gan(), DataLoader(kit.Points(33), sampler=WeightedRandomSampler(torch.arange(1.0, 34), 33)))


@pytest.mark.any_device
def test_manual_optimization_resumes_exactly_and_agrees_across_worker_counts(lab):
    options = "train.length=7steps train.batch_size=11"
    twin = lab.twin().train(manual, options, ranks=3)
    for step in (2, 4, 6):
        lab.plan("kill", step=step, rank=1)
    assert_same_run(lab.train(manual, options, ranks=3), twin)
    alone = lab.twin("twin1").train(manual, options)
    assert_close_weights(twin, alone)
    assert column(twin, "batches") == {3: 3, 6: 3, 7: 1}
    for key in ("critic_step", "critic_epoch"):
        assert column(twin, key) == pytest.approx(column(alone, key), rel=1e-5)


class Stalls(Plain):
    def validation_step(self, batch):
        self.log("val_loss", [5.0, 1.0, 2.0, 3.0, 4.0, 0.0][self.current_epoch])

    def test_dataloader(self):
        return [DataLoader(kit.Points(size), batch_size=4) for size in (5, 9)]

    def test_step(self, batch, batch_idx, dataloader_idx):
        self.log_dict({"index": batch[2].double().mean(), "bias": self.net[0].bias.sum()})

    def configure_optimizers(self):
        opt = torch.optim.SGD(self.net[2:].parameters(), lr=0.1, momentum=0.9)
        return [opt], [torch.optim.lr_scheduler.MultiStepLR(opt, [4])]


class Thaw(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


def with_callbacks(run, cfg):
    stop, monitor = callbacks.EarlyStopping("val_loss", patience=3), callbacks.LearningRateMonitor("step")
    run.fit(Stalls(), callbacks=[stop, monitor, Thaw(), callbacks.ModelCheckpoint(monitor="val_loss")])


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.any_device
def test_stock_callbacks_work_and_carry_their_state_over(lab, ranks):
    options = "train.length=6ep validate.metric=val_loss"
    twin = lab.twin().train(with_callbacks, options, ranks=ranks, fork=True)
    for step in (5, 7, 11):
        lab.plan("kill", step=step)
    run = lab.train(with_callbacks, options, ranks=ranks, fork=True)
    assert_same_run(run, twin)
    assert (run.step, run.best["step"], run.status["reason"]) == (15, 6, "a callback set trainer.should_stop")
    assert column(run, "lr-SGD/pg1")[15] == pytest.approx(0.01)
    assert [file.name for file in run.dir.glob("lightning/checkpoints/*")] == ["epoch=1-step=6.ckpt"]
    assert (column(run, "index/dataloader_idx_0"), column(run, "index/dataloader_idx_1")) == ({6: 2}, {6: 4})
    assert column(run, "bias/dataloader_idx_0")[6] == pytest.approx(weights(run, 0)["net.0.bias"].sum().item())
    assert actions.evaluate("runs/run")["index/dataloader_idx_1"] == 4


class Watched(torch.optim.lr_scheduler.ReduceLROnPlateau):
    def step(self, metrics):
        kit.note("scheduler", float(metrics))


class RankAsLoss(Plain):
    def training_step(self, batch, batch_idx):
        self.log("train_loss", float(self.global_rank), on_step=True, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch):
        self.log("val_loss", float(self.global_rank))

    def configure_optimizers(self):
        opt = torch.optim.SGD(self.parameters(), lr=0.1)
        watched = [("val_loss", "epoch"), ("train_loss_epoch", "epoch"), ("train_loss_step", "step")]
        return [opt], [{"scheduler": Watched(opt), "monitor": key, "interval": when} for key, when in watched]


def rank_as_loss(run, cfg):
    run.fit(RankAsLoss())


@pytest.mark.any_device
def test_the_scheduler_the_history_and_the_ranking_see_the_mean_over_ranks(lab):
    run = lab.train(rank_as_loss, "validate.metric=val_loss", ranks=2)
    assert lab.notes("scheduler") == [0.5] * 20
    assert {value for row in run.metrics() for key, value in row.items() if key != "step"} == {0.5}
    assert run.best["value"] == 0.5


class Gathers(Plain):
    def on_validation_epoch_start(self):
        self.seen = []

    def validation_step(self, batch):
        self.seen.append(batch[2])
        self.log("count", float(len(batch[2])), reduce_fx="sum", sync_dist=True)

    def on_validation_epoch_end(self):
        self.log("gathered", float(self.all_gather(torch.cat(self.seen)).numel()))
        self.logger.log_image("pictures", [torch.zeros(2, 2)], caption=["dark"])


def gathers(run, cfg):
    run.fit(Gathers())


@pytest.mark.any_device
def test_a_modules_own_reductions_count_each_sample_once(lab, capfd):
    run = lab.train(gathers, "train.batch_size=null", ranks=3)
    assert column(run, "count") == column(run, "gathered") == {3: 21, 6: 21}
    assert [each["caption"] for each in column(run, "pictures").values()] == ["dark", "dark"]
    output = capfd.readouterr()
    assert "The global batch is 12, which is 4 per device. The loader's batch_size is 12." in output.out
    assert "Plain Lightning would use 36" in output.err


def other_package(run, cfg):
    import lightning.pytorch

    hooks = {name: vars(Plain)[name] for name in ("train_dataloader", "training_step", "configure_optimizers")}
    module = type("Other", (lightning.pytorch.LightningModule,), hooks)()
    module.net = kit.network()
    run.fit(module)
    kit.note("trainer", type(module.trainer).__module__)


def test_a_lightning_pytorch_module_gets_its_own_packages_trainer(lab):
    assert lab.train(other_package, ranks=2).step == 6
    assert lab.notes("trainer") == ["lightning.pytorch.trainer.trainer"] * 2


LOADER = DataLoader(kit.Points(24))
REFUSALS = {
    "devices": ({"devices": 2}, "workers.count"),
    "strategy": ({"strategy": "ddp"}, "workers.count"),
    "precision": ({"precision": 16}, "train.precision"),
    "max_epochs": ({"max_epochs": 1}, "train.length"),
    "accumulation": ({"accumulate_grad_batches": 2}, "train.micro_batch"),
    "a typo": ({"calbacks": []}, "Did you mean 'callbacks'"),
    "several loaders": ({"module": Gan(), "data": {"a": LOADER, "b": LOADER}}, "cannot be set with several"),
    "a callback": (
        {"callbacks": callbacks.GradientAccumulationScheduler({0: 2})},
        "GradientAccumulationScheduler",
    ),
    "manual clipping": (
        {"module": Gan(), "data": LOADER, "overrides": "train.clip=1"},
        "manual optimization",
    ),
    "not a module": ({"module": kit.network()}, "takes a LightningModule"),
}


@pytest.mark.parametrize(("given", "message"), REFUSALS.values(), ids=REFUSALS)
def test_what_cannot_work_is_refused_by_name(fit, given, message):
    with pytest.raises(runner.ConfigError, match=message):
        fit(**{"module": Plain()} | given)


class Averages(pl.Callback):
    def on_fit_start(self, trainer, module):
        self.average = copy.deepcopy(module.net)

    def on_train_batch_end(self, trainer, module, *args):
        self.average[0].bias.data.lerp_(module.net[0].bias.data, 0.5)
        module.log("average", self.average[0].bias.data.sum())


class Hoards(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.rng, self.outputs = np.random.default_rng(0), collections.defaultdict(list)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx) * self.rng.random()
        self.outputs["loss"].append(loss.item())
        self.log("outputs", float(len(self.outputs["loss"])))
        self.manual_backward(loss)
        if batch_idx == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


def hoards(run, cfg):
    run.fit(Hoards(), callbacks=Averages())


@pytest.mark.any_device
def test_state_that_lightning_would_not_save_resumes_exactly(lab):
    for step in range(2, 7):
        lab.plan("kill", step=step)
    assert_same_run(lab.train(hoards, fork=True), lab.twin().train(hoards))


class Counts(Plain):
    def training_step(self, batch, batch_idx):
        self.log("samples", float(len(batch[2])), reduce_fx="sum", sync_dist=True)
        return super().training_step(batch, batch_idx)

    def on_validation_epoch_start(self):
        self.metrics, self.count = {"seen": SumMetric()}, torch.zeros(())

    def validation_step(self, batch):
        self.metrics["seen"].update(len(batch[2]))
        self.count += len(batch[2])
        self.log("hidden_loss", 3.0, logger=False)

    def on_validation_epoch_end(self):
        gathered = self.all_gather(self.count).view(self.trainer.world_size).sum()
        torch.distributed.all_reduce(self.count)
        self.log_dict({"metric": self.metrics["seen"].compute(), "reduced": self.count, "gathered": gathered})


def counts(run, cfg):
    run.fit(Counts())


@pytest.mark.any_device
def test_code_that_was_written_for_ddp_counts_each_sample_once(lab):
    run = lab.train(counts, "train.length=1ep train.micro_batch=4 validate.metric=hidden_loss", ranks=2)
    expected = {"step": 3, "samples": 12, "metric": 21, "reduced": 21, "gathered": 21, "hidden_loss": 3}
    assert run.metrics()[-1] == expected


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.any_device
def test_a_fused_optimizer_is_clipped_under_mixed_precision(lab, precision):
    options = f"train.precision={precision} train.clip=0.01 params.optimizer=SGD params.lr=1 train.length=2steps"
    fused = lab.train("lightning", f"{options} params.fused=true")
    assert_close_weights(fused, lab.twin().train("lightning", options))


def test_a_key_that_nothing_reads_is_pointed_out(lab, capsys):
    lab.config("lightning", "+params.used=1 +params.trainer.min_epochs=${params.used} +params.callbacks=[]")
    assert re.findall(r"nothing reads '(.*)'", capsys.readouterr().err) == ["params.callbacks"]


def fit_with_a_named_datamodule(run, cfg):
    run.fit(pl.LightningModule(), datamodule=pl.LightningDataModule())


def test_a_named_datamodule_is_told_its_place(lab):
    with pytest.raises(runner.ConfigError, match=r"run\.fit\(module, data\)"):
        lab.train(fit_with_a_named_datamodule)


def test_a_machine_with_slurm_draws_no_advice_to_use_srun(lab, monkeypatch, recwarn):
    lab.write("bin/srun", "").chmod(0o755)
    monkeypatch.setenv("PATH", str(lab.folder / "bin"), prepend=":")
    monkeypatch.delattr("sys.ps1", raising=False)  # Lightning spares an interactive session
    assert lab.train("lightning").state == "finished"
    assert [str(each.message) for each in recwarn if "srun" in str(each.message)] == []
