"""The chaos benchmark's experiment: either trainer on any kind of data, with everything that makes a resume hard.

It talks with the benchmark through files in the working folder, which are outside the config:

- `steps` gets a line for each step that a rank begins.
- `go` is touched while the benchmark waits for steps. Without that they are slow, so that the run cannot end before
  its faults do, however busy the machine is. A twin has no such file.
- `sleep-RANK` makes that rank hang. The process that obeys renames it to `asleep-PID`.
"""

import itertools
import os
import random
import time
from pathlib import Path

import kit
import pytorch_lightning as pl
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchmetrics import MeanMetric

import runner
from runner.records.attempts import Attempt
from runner.storage import open_store

SIZE = 150
SHARD_LENGTHS = [17, 0, 30, 3, 1, 24, 12, 0, 28, 2, 14, 19]
GO_SECONDS = 0.03  # for which one touch lasts
SLOW_STEP_SECONDS = 0.25


class Witness:
    """Called as each step begins."""

    def __init__(self, run):
        self.run = run
        self.attempt = Attempt.latest(open_store(run.dir)).number
        self.is_first_step = True

    def __call__(self):
        run = self.run
        with open("steps", "a") as file:
            file.write(f"{Path(run.dir).name} {self.attempt} {run.rank} {os.getpid()} {run.step + 1}\n")
        # Until its first step is over, an attempt has the longer limit of guards.startup.
        if not self.is_first_step and _takes_the_order_to_sleep(run.rank):
            time.sleep(3600)
        self.is_first_step = False
        deadline = time.monotonic() + SLOW_STEP_SECONDS
        while _is_held_back() and time.monotonic() < deadline:
            time.sleep(GO_SECONDS)


def _takes_the_order_to_sleep(rank):
    try:
        os.rename(f"sleep-{rank}", f"asleep-{os.getpid()}")
    except FileNotFoundError:
        return False
    return True


def _is_held_back():
    try:
        return time.time() - os.path.getmtime("go") > GO_SECONDS
    except FileNotFoundError:
        return False


class StreamWithState(IterableDataset):
    def __init__(self, points):
        self.points = points
        self.given = 0

    def __iter__(self):
        process = get_worker_info()
        indices = range(process.id, SIZE, process.num_workers) if process else range(SIZE)
        for index in indices[self.given :]:
            self.given += 1
            yield self.points[index]
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class PlainStream(IterableDataset):
    """It has no state, so a resume reads its lap again."""

    def __init__(self, points):
        self.points = points
        self.lap = 0

    def set_epoch(self, lap):
        self.lap = lap

    def __iter__(self):
        process = get_worker_info()
        indices = random.Random(self.lap).sample(range(SIZE), SIZE)
        if process:
            indices = indices[process.id :: process.num_workers]
        for index in indices:
            yield self.points[index]


def shards(points):
    items = list(itertools.pairwise(itertools.accumulate(SHARD_LENGTHS, initial=0)))
    return runner.Shards(items, lambda item: range(*item), points.__getitem__, shuffle=32)


DATA = {"indexed": lambda points: points, "stream": StreamWithState, "replay": PlainStream, "shards": shards}


def raw(run, cfg, training, validation):
    net = kit.network(noisy=True)
    opt = torch.optim.AdamW(net.parameters(), lr=cfg.lr)
    decay = torch.optim.lr_scheduler.ExponentialLR(opt, 0.95)
    run.keep(net=net, opt=opt, decay=decay)

    def loss(batch):
        return F.cross_entropy(net(batch[0]), batch[1])

    run.validate("val", validation, lambda batch: {"loss": loss(batch), "index": batch[2].double().mean()})
    witness = Witness(run)
    for _ in run.epochs():
        for batch in run.batches(training):
            witness()
            run.update(opt, loss, batch)
            run.log(lr=opt.param_groups[0]["lr"])
        decay.step()


class Module(pl.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr = lr
        self.net = kit.network(noisy=True)
        self.train_index = MeanMetric()
        self.val_index = MeanMetric().set_dtype(torch.float64)
        self.epochs_begun = 0

    def on_train_epoch_start(self):
        self.epochs_begun += 1

    def training_step(self, batch):
        features, labels, indices = batch
        loss = F.cross_entropy(self.net(features), labels)
        self.train_index.update(indices.float())
        self.log("loss", loss, prog_bar=True)
        self.log("mean_loss", loss, on_step=False, on_epoch=True)
        self.log("train_index", self.train_index, on_step=False, on_epoch=True)
        self.log("lr", self.optimizers().param_groups[0]["lr"])
        self.log("epochs_begun", float(self.epochs_begun))
        return loss

    def validation_step(self, batch):
        features, labels, indices = batch
        self.val_index.update(indices.double())
        self.log("val/loss", F.cross_entropy(self.net(features), labels), sync_dist=True)
        self.log("val/index", self.val_index)

    def configure_optimizers(self):
        opt = torch.optim.AdamW(self.parameters(), lr=self.lr)
        # The threshold is never met, so the rate falls at every epoch, but never so far that a step changes no weight.
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, factor=0.95, patience=0, threshold=0.9)
        return {"optimizer": opt, "lr_scheduler": {"scheduler": plateau, "monitor": "val/loss", "strict": False}}


def lightning(run, cfg, training, validation):
    witness = Witness(run)
    callback = pl.callbacks.LambdaCallback(on_train_batch_start=lambda *_: witness())
    run.fit(Module(cfg.lr), training, val_dataloaders=validation, callbacks=[callback])


def main(run, cfg):
    data = DATA[cfg.data](kit.Points(SIZE, noisy=True))
    training = DataLoader(data, batch_size=11, shuffle=cfg.data == "indexed", num_workers=1)
    validation = DataLoader(kit.Points(13, noisy=True, seed=1), batch_size=8)
    {"raw": raw, "lightning": lightning}[cfg.trainer](run, cfg, training, validation)
