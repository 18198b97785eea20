"""A LightningModule that mostly validates. It leaves each validation's seconds in seconds.json."""

import json
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
import torchmetrics
from models import mlp
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.net = mlp(width)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)
        self.seconds = []

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        logits = self.net(batch[0])
        self.accuracy.update(logits, batch[1])
        self.log_dict({"val/loss": F.cross_entropy(logits, batch[1]), "val/acc": self.accuracy})

    def on_validation_start(self):
        self.began = time.perf_counter()

    def on_validation_end(self):
        self.seconds.append(time.perf_counter() - self.began)
        if self.global_rank == 0:
            Path("seconds.json").write_text(json.dumps(self.seconds))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def main(run, cfg):
    data = TensorDataset(torch.randn(cfg.samples, 64), torch.randint(10, (cfg.samples,)))
    loader = DataLoader(data, cfg.batch)
    run.fit(Classifier(cfg.width), loader, val_dataloaders=loader, num_sanity_val_steps=0)
