"""A plain LightningModule with everything that makes a resume hard."""

import time

import kit
import pytorch_lightning as pl
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric


class Data(pl.LightningDataModule):
    def __init__(self, size, val_size, noisy, loaders):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        points = kit.Points(self.hparams.size, self.hparams.noisy)
        return DataLoader(points, batch_size=12, shuffle=True, num_workers=self.hparams.loaders)

    def val_dataloader(self):
        return DataLoader(kit.Points(self.hparams.val_size, self.hparams.noisy, seed=1), batch_size=8)


class Model(pl.LightningModule):
    def __init__(self, noisy, optimizer, lr, fused, delay, memory, tags):
        super().__init__()
        self.save_hyperparameters()
        self.net = kit.network(noisy)
        self.train_index, self.val_index = MeanMetric(), MeanMetric().set_dtype(torch.float64)
        self.epochs_begun = 0

    def on_train_epoch_start(self):
        self.epochs_begun += 1

    def training_step(self, batch):
        loss = kit.loss(self.net, batch, self.global_step + 1, self.hparams.memory)
        if loss is not None:
            self.log("loss", loss, prog_bar=True)
            self.log("mean_loss", loss, on_step=False, on_epoch=True)
        self.log("lr", self.optimizers().param_groups[0]["lr"])
        self.log("epochs_begun", float(self.epochs_begun))
        if not self.hparams.fused:  # torchmetrics reads values back to check them
            self.train_index.update(batch[2].float())
            self.log("train_index", self.train_index, on_step=False, on_epoch=True)
        time.sleep(self.hparams.delay)
        return loss

    def validation_step(self, batch):
        features, labels, indices = batch
        kit.fault(self.global_step, "validation")
        self.val_index.update(indices.double())
        self.log("val/loss", F.cross_entropy(self.net(features), labels), sync_dist=True)
        self.log("val/index", self.val_index)

    def configure_optimizers(self):
        kind = getattr(torch.optim, self.hparams.optimizer)
        opt = kind(self.parameters(), lr=self.hparams.lr, fused=self.hparams.fused)
        # A threshold that is never met, so the rate falls at every epoch after the first.
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, factor=0.8, patience=0, threshold=0.9)
        return {
            "optimizer": opt,
            "lr_scheduler": {"scheduler": plateau, "monitor": "val/loss", "strict": False},
        }
