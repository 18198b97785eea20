"""The program that habits change: a small classifier, as a raw loop and as a LightningModule.

A habit is a class that overrides some of these methods. A trial's program inherits from its habits, in order, and
then from `RawLoop` or `Module`.
"""

import pickle
from pathlib import Path

import kit
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from oracle.trial import BATCH, SAMPLES

FEATURES, WIDTH, CLASSES = 6, 8, 3


def points(split):
    size, seed = (SAMPLES, 1) if split == "train" else (13, 2)
    x = torch.randn(size, FEATURES, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, :CLASSES] + x[:, CLASSES:]).argmax(1)


class Recipe:
    """What both trainers share."""

    run = trial = recording = None  # set on the program's class, so that a copy of a module shares them
    interval = "epoch"  # of the schedule: "step", "epoch", or "validation" for a plateau

    def network(self):
        return nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Tanh(), self.middle(), nn.Linear(WIDTH, CLASSES))

    def middle(self):
        return nn.Linear(WIDTH, WIDTH)

    def set_up(self):
        """Once `self.net` is there."""

    def trained(self):
        return [each for each in self.net.parameters() if each.requires_grad]

    def optimizer(self):
        return torch.optim.SGD(self.trained(), lr=0.1, momentum=0.9)

    def schedule(self, opt):
        return None

    def dataset(self, split):
        return TensorDataset(*points(split))

    def loader(self, split):
        return DataLoader(self.dataset(split), BATCH, **self.loader_options(split))

    def loader_options(self, split):
        return {
            "shuffle": split == "train" and self.trial.shuffle,
            "drop_last": split == "train" and self.trial.drop_last,
        }

    def unpack(self, batch):
        return batch

    def predict(self, x):
        return self.through(self.net, x)

    def through(self, net, x):
        """The logits of the network, or of a copy of it."""
        return net(x)

    def objective(self, x, y):
        logits = self.predict(x)
        self.observe(logits.detach().float(), y)
        return F.cross_entropy(logits, y)

    def observe(self, logits, y):
        """Of each training pass."""

    def scores(self, x, y):
        logits = self.predict(x)
        return {"loss": F.cross_entropy(logits, y), "acc": (logits.argmax(1) == y).float().mean()}

    def before_epoch(self, epoch):
        pass

    def after_step(self, step):
        """`step` counts from 1."""

    def after_epoch(self, epoch):
        pass

    def reach(self, where):
        """The trial may have a kill waiting here."""
        kit.fault(self.steps_done, where, as_rank=self.run.rank)

    def note_batch(self, batch):
        """For habits whose batches cannot be worked out, so that the plain run is handed the same."""
        if self.recording:
            Path(f"batch-{self.run.rank}-{self.steps_done:03}").write_bytes(pickle.dumps(batch))


class RawLoop(Recipe):
    @property
    def steps_done(self):
        return self.run.step

    @property
    def the_optimizer(self):
        return self.opt

    def total_steps(self):
        return self.run.total_steps(self.data)

    def keep(self, **named):
        vars(self).update(named)
        self.run.keep(**named)

    def record(self, key, value):
        self.run.log(**{key: value})

    def main(self):
        self.keep(net=self.network())
        self.set_up()
        self.data = self.loader("train")
        self.keep(opt=self.optimizer())
        self.scheduler = self.schedule(self.opt)
        if self.scheduler:
            self.keep(scheduler=self.scheduler)
        if self.interval == "validation":
            self.run.after_validation(lambda scores: self.scheduler.step(scores["val/loss"]))
        self.declare_scoring()
        self.loop()

    def declare_scoring(self):
        self.run.validate("val", self.loader("val"), self.score_batch)
        self.run.test("test", self.loader("val"), self.score_batch)

    def score_batch(self, batch):
        self.reach("validation")
        return self.scores(*self.unpack(batch))

    def loss(self, batch):
        return self.objective(*self.unpack(batch))

    def loop(self):
        for epoch in self.run.epochs():
            self.before_epoch(epoch)
            for batch in self.run.batches(self.data):
                self.note_batch(batch)
                self.step(batch)
                self.reach("step")
                self.step_schedule("step")
                self.after_step(self.run.step + 1)
            self.after_epoch(epoch)
            self.step_schedule("epoch")
            self.reach("epoch")

    def step(self, batch):
        self.run.update(self.opt, self.loss, batch)

    def step_schedule(self, interval):
        if self.scheduler and self.interval == interval:
            self.scheduler.step()
            self.run.log(lr=self.opt.param_groups[0]["lr"])


class Module(Recipe, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.build()

    @property
    def steps_done(self):
        # global_step counts each optimizer. This counter moves on only after the step's validation.
        return self.trainer.fit_loop.epoch_loop._batches_that_stepped + self.trainer.validating

    @property
    def the_optimizer(self):
        return self.trainer.optimizers[0]

    def total_steps(self):
        return self.trainer.estimated_stepping_batches

    def keep(self, **named):
        for name, each in named.items():
            setattr(self, name, each)

    def record(self, key, value):
        self.log(key, value, sync_dist=True)

    def build(self):
        self.net = self.network()
        self.set_up()

    def main(self):
        self.run.fit(self, **self.trainer_arguments())

    def trainer_arguments(self):
        return {"callbacks": self.callbacks()}

    def callbacks(self):
        return []

    def configure_optimizers(self):
        opt = self.optimizer()
        scheduler = self.schedule(opt)
        if scheduler is None:
            return opt
        when = {"monitor": "val/loss"} if self.interval == "validation" else {"interval": self.interval}
        return {"optimizer": opt, "lr_scheduler": {"scheduler": scheduler, **when}}

    def train_dataloader(self):
        return self.loader("train")

    def val_dataloader(self):
        return self.loader("val")

    def test_dataloader(self):
        return self.loader("val")

    def on_train_epoch_start(self):
        self.before_epoch(self.current_epoch)

    def on_train_batch_start(self, batch, batch_idx):
        self.note_batch(batch)

    def training_step(self, batch, batch_idx):
        x, y = self.unpack(batch)
        loss = self.objective(x, y)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=len(y))
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.reach("step")
        if (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0:
            self.after_step(self.steps_done + 1)

    def on_train_epoch_end(self):
        self.after_epoch(self.current_epoch)
        self.reach("epoch")

    def validation_step(self, batch, batch_idx):
        self.score_batch("val", batch)

    def test_step(self, batch, batch_idx):
        self.score_batch("test", batch)

    def score_batch(self, name, batch):
        self.reach("validation")
        x, y = self.unpack(batch)
        self.log_dict({f"{name}/{key}": each for key, each in self.scores(x, y).items()}, batch_size=len(y))
