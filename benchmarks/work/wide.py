"""A model of 2 GB for both trainers. Each rank notes how far its memory has grown before its first step."""

import os
import re
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WIDTH = 2048


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def begin_measuring():
    Path("/proc/self/clear_refs").write_text("5")  # the kernel's peak of resident memory starts anew
    return memory("VmRSS")


# A worker imports this file before it reads anything of a checkpoint.
BASELINE = begin_measuring()


def note_growth():
    Path(f"grown-{os.environ.get('RANK', 0)}").write_text(str(memory("VmHWM") - BASELINE))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def network(depth):
    return nn.Sequential(*(Block() for _ in range(depth)))


def data(size):
    return TensorDataset(torch.randn(size, WIDTH, generator=torch.Generator().manual_seed(size)))


def loss(net, batch):
    return net(batch[0]).square().mean()


def raw(run, cfg):
    with torch.device("meta"):
        net = network(cfg.depth)
    opt = getattr(torch.optim, cfg.optimizer)(net.parameters(), lr=1e-4)
    run.keep(net=net, opt=opt)

    def score(batch):
        value = loss(net, batch)
        if cfg.scoring:
            note_growth()
        return {"loss": value}

    run.validate("val", data(4), score)
    for at, batch in enumerate(run.batches(data(48))):
        if at == 0:
            note_growth()
        run.update(opt, lambda batch: loss(net, batch), batch)


class Model(pl.LightningModule):
    def __init__(self, depth, optimizer, scoring):
        super().__init__()
        self.save_hyperparameters()
        self.net = None

    def configure_model(self):
        if self.net is None:
            self.net = network(self.hparams.depth)

    def training_step(self, batch):
        return loss(self.net, batch)

    def validation_step(self, batch):
        self.log("val/loss", loss(self.net, batch))
        if self.hparams.scoring:
            note_growth()

    def configure_optimizers(self):
        return getattr(torch.optim, self.hparams.optimizer)(self.parameters(), lr=1e-4)


def lightning(run, cfg):
    first = []

    def before_step(*_):
        if not first:
            first.append(note_growth())

    with torch.device("meta"):
        module = Model(cfg.depth, cfg.optimizer, cfg.scoring)
    watcher = pl.callbacks.LambdaCallback(on_train_batch_start=before_step)
    run.fit(module, DataLoader(data(48)), val_dataloaders=DataLoader(data(4), batch_size=4), callbacks=[watcher])
