"""`train.graph` with a Trainer: on a GPU where there is one, and always with a tape in the graph's place."""

import dataclasses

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

    def train(kind, overrides="", **stock):
        """With options for a `stock` Trainer, that gives the right weights in place of the run without a graph."""
        overrides = f"train.length=24steps checkpoint.every=1ep workers.gpus={int(request.param == 'cuda')} {overrides}"
        params = {"kind": kind, "dropout": not stock}
        run = lab.train(experiment, f"train.graph=true {overrides}", params=params)
        warnings = capsys.readouterr().err
        if stock:
            torch.testing.assert_close(weights(run), stock_weights(kind, **stock), rtol=0, atol=0)
        else:
            assert_same_run(run, lab.twin().train(experiment, overrides, params=params))
        return run, len(replays), warnings

    return train


class Model(pl.LightningModule):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.net = kit.network(noisy=True)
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


class ZeroingInPlace(torch.optim.SGD):
    def zero_grad(self, set_to_none=False):
        super().zero_grad(set_to_none)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


LATE = Slotted()


class Habits(Model):
    """Each changes something from the second epoch on, or handles gradients in a way of its own."""

    def __init__(self, kind):
        super().__init__(kind)
        self.outside = torch.nn.Parameter(torch.ones(2))
        self.net[0].requires_grad_(kind != "unfreezing")
        LATE.value = 1.0

    @property
    def late(self):
        return LATE.value

    def factor(self):
        if self.kind == "unfreezing" and self.current_epoch == 1:
            self.net[0].requires_grad_(True)
        if self.kind == "handed on":
            self.seen.append(2.0)
        return self.late * self.outside.mean()

    def on_train_epoch_start(self):
        if self.current_epoch != 1:
            return
        LATE.value = 2.0 if self.kind == "slot" else 1.0
        if self.kind == "tensor hook":
            self.net[0].weight.register_hook(torch.neg)
        if self.kind == "module hook":
            self.net[-1].register_full_backward_hook(lambda module, inputs, outputs: (-inputs[0],))

    def on_after_backward(self):
        pass

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.kind == "outside":
            self.outside.data -= 0.1 * self.outside.grad
            self.outside.grad = None
        while self.seen:
            self.net[0].bias.data *= self.seen.pop()

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        if self.kind != "two passes":
            return super().optimizer_step(epoch, batch_idx, optimizer, closure)
        closure()
        first = self.net[0].weight.grad
        self.net[0].weight.data += 0.1 * first
        optimizer.step(closure)
        self.net[0].weight.data -= 0.1 * first

    def configure_optimizers(self):
        return (ZeroingInPlace if self.kind == "in place" else torch.optim.SGD)(self.net.parameters(), 0.1)


HABITS = ["in place", "tensor hook", "module hook", "outside", "unfreezing", "slot", "two passes"]


def loader():
    points = kit.Points(96)
    return DataLoader(TensorDataset(points.features, points.labels), 12)


def build(kind, *, dropout):
    kinds = {"batch_idx": ByIndex, "backward": OwnBackward} | dict.fromkeys([*HABITS, "handed on"], Habits)
    module = kinds.get(kind, Model)(kind)
    if not dropout:  # the runner seeds each step, and a stock Trainer does not
        module.net[3].p = 0.0
    return module


def experiment(run, cfg):
    run.fit(build(cfg.kind, dropout=cfg.dropout), loader(), val_dataloaders=loader())


def stock_weights(kind, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    module = build(kind, dropout=False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as a worker has. BatchNorm's bits depend on it.
    try:
        pl.Trainer(devices=1, max_steps=24, **quiet, **options).fit(module, loader(), loader())
    finally:
        torch.set_num_threads(threads)
    return dict(module.state_dict())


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


@pytest.mark.slow
@pytest.mark.parametrize("kind", HABITS)
def test_late_changes_and_gradients_that_the_module_handles_are_followed(both, kind):
    _, replays, warnings = both(kind)
    assert replays >= 15 and not warnings


@pytest.mark.parametrize(
    ("kind", "overrides", "options", "least"),
    [
        ("plain", "", {}, 20),
        ("plain", "train.precision=bf16", {"precision": "bf16-mixed"}, 20),
        ("unfused", "train.clip=0.1", {"gradient_clip_val": 0.1}, 20),
        *(pytest.param(kind, "", {}, 15, marks=pytest.mark.slow) for kind in ("attribute", "current_epoch", *HABITS)),
    ],
)
def test_the_weights_are_those_of_a_stock_trainer(both, device, kind, overrides, options, least):
    _, replays, warnings = both(kind, f"train.shuffle=false {overrides}", accelerator=device, **options)
    assert replays >= least and not warnings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "overrides", "reason"),
    [
        ("global_step", "", "trainer.global_step keeps changing"),
        ("optimizer", "", "trainer.optimizers keeps changing"),
        ("outputs", "", "'self.seen' keeps changing"),
        ("handed on", "", "'self.seen' keeps changing"),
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
