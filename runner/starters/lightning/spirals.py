"""Tell two spirals apart, in plain Lightning. Replace the data and the module with your own."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


def spirals(count):
    radius, label = torch.rand(count), torch.randint(2, (count,))
    angle = 6 * radius + torch.pi * label + 0.2 * torch.randn(count)
    return TensorDataset((radius + 0.2)[:, None] * torch.stack([angle.cos(), angle.sin()], 1), label)


class Spirals(pl.LightningDataModule):
    def setup(self, stage):
        self.train_set, self.val_set = spirals(2048), spirals(500)

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=64, shuffle=True, drop_last=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=64)


class Classifier(pl.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2)
        )

    def training_step(self, batch):
        points, labels = batch
        loss = F.cross_entropy(self.net(points), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        points, labels = batch
        self.log("val/acc", (self.net(points).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr, fused=True)
