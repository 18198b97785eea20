"""Handwritten digits in plain Lightning. Nothing here knows of the runner."""

import pytorch_lightning as pl
import torch
from digits import network, splits
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy


class Digits(pl.LightningDataModule):
    def setup(self, stage):
        self.train_set, self.val_set = splits()

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=64, shuffle=True, drop_last=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=64)


class Classifier(pl.LightningModule):
    def __init__(self, width, lr, decay):
        super().__init__()
        self.save_hyperparameters()
        self.net = network(width)
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch):
        images, labels = batch
        loss = F.cross_entropy(self.net(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.accuracy.update(self.net(images), labels)
        self.log("val/acc", self.accuracy)

    def configure_optimizers(self):
        opt = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr, fused=True)
        return [opt], [torch.optim.lr_scheduler.ExponentialLR(opt, self.hparams.decay)]
