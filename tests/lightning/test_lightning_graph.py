"""`train.graph` with a Trainer: on a GPU where there is one, and always with a tape in the graph's place."""

import kit
import pytest
import pytorch_lightning as pl
import torch
from harness import assert_same_run, column, weights
from tape import Tape
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import runner
from runner.device.base import CPU
from runner.training.cuda_graph.capture import Capture


@pytest.fixture(params=["tape", pytest.param("cuda", marks=pytest.mark.gpu)])
def both(request, lab, monkeypatch, capsys):
    """Trains with and without a graph. Returns the first run, how many steps were replayed, and its warnings."""
    replays, replay = [], Capture.replay
    monkeypatch.setattr(CPU, "graph_kind", Tape)
    monkeypatch.setattr(Capture, "replay", lambda *args: replays.append(1) or replay(*args))

    def train(kind, overrides=""):
        overrides = f"train.length=24steps checkpoint.every=1ep workers.gpus={int(request.param == 'cuda')} {overrides}"
        run = lab.train(experiment, f"train.graph=true {overrides}", params={"kind": kind})
        warnings = capsys.readouterr().err
        assert_same_run(run, lab.twin().train(experiment, overrides, params={"kind": kind}))
        return run, len(replays), warnings

    return train


class Model(pl.LightningModule):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.net = kit.network(noisy=kind != "stock")
        self.kind = kind
        self.weight = 1.0
        self.seen = []

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1]) * self.weight * self.factor()
        spread = logits.detach().std()
        self.log_dict({"loss": loss, "spread": spread, "weight": self.weight}, on_step=True, on_epoch=True)
        spread += 1
        if self.kind == "outputs":
            self.seen.append(loss.detach())
        return {"loss": loss, "spread": spread}

    def factor(self):
        if self.kind == "current_epoch":
            return 1 + self.current_epoch
        if self.kind == "global_step":
            return 1 + (self.global_step > 15)
        if self.kind == "optimizer":
            return 100 * self.trainer.optimizers[0].param_groups[0]["lr"]
        if self.kind == "gradient" and self.net[0].weight.grad is not None:
            return 1 + self.net[0].weight.grad.norm()
        return 1

    def on_train_batch_start(self, batch, batch_idx):
        self.weight = 2.0 if self.kind == "attribute" and self.global_step >= 12 else 1.0
        if self.kind == "nan" and self.global_step == 9:
            batch[0].mul_(float("nan"))

    def on_after_backward(self):
        self.log("gradient", self.net[0].weight.grad.norm())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("returned", outputs["loss"] + outputs["spread"])
        kit.fault(self.global_step)

    def validation_step(self, batch):
        self.log("val/loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, fused=self.kind != "unfused")
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


class ByIndex(Model):
    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, 0)
        return output | {"loss": output["loss"] * (1 + (batch_idx == 7))}


class OwnBackward(Model):
    def backward(self, loss):
        (2 * loss).backward()


def loader():
    points = kit.Points(96)
    return DataLoader(TensorDataset(points.features, points.labels), 12)


def experiment(run, cfg):
    module = {"batch_idx": ByIndex, "backward": OwnBackward}.get(cfg.kind, Model)(cfg.kind)
    run.fit(module, loader(), val_dataloaders=loader())


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("plain", "train.precision=bf16"),
        ("unfused", "train.clip=0.1"),
        pytest.param("plain", "train.precision=fp16", marks=pytest.mark.slow),
        *(pytest.param(kind, "", marks=pytest.mark.slow) for kind in ("nan", "attribute", "current_epoch")),
    ],
)
def test_replayed_steps_have_the_bits_and_the_history_of_eager_ones(both, kind, overrides):
    run, replays, warnings = both(kind, overrides)
    assert replays >= 15 and not warnings
    assert len(column(run, "gradient")) == len(column(run, "spread_step")) >= 23
    assert kind != "nan" or list(column(run, "skipped")) == [10]


def test_the_weights_are_those_of_a_stock_trainer(both, device):
    run, replays, _ = both("stock", "train.shuffle=false")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(accelerator=device, devices=1, max_steps=24, **quiet).fit(module := Model("stock"), loader())
    assert replays >= 20
    for ours, theirs in zip(weights(run).values(), module.state_dict().values(), strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "overrides", "reason"),
    [
        ("global_step", "", "trainer.global_step keeps changing"),
        ("optimizer", "", "trainer.optimizers keeps changing"),
        ("outputs", "", "'self.seen' keeps changing"),
        ("gradient", "", "reads a gradient of an earlier step"),
        ("batch_idx", "", "uses batch_idx"),
        ("backward", "", "OwnBackward.backward would have to run inside"),
        ("plain", "train.micro_batch=5", "train.micro_batch splits"),
    ],
)
def test_a_step_that_a_graph_would_freeze_stays_eager_and_says_why(both, kind, overrides, reason):
    _, replays, warnings = both(kind, overrides)
    assert replays == 0 and reason in warnings and warnings.count("train.graph is off") == 1


@pytest.mark.slow
def test_a_graphed_run_resumes_exactly(both, lab):
    lab.plan("bug", step=13)
    with pytest.raises(runner.RunFailed):
        both("plain")
    assert both("plain")[1] >= 20
