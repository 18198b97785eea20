"""A DataModule that divides its batch size by the number of devices, as lightning-hydra-template's does."""

import pytorch_lightning as pl
import torch
from harness import weights
from torch.utils.data import DataLoader


class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(torch.arange(48.0)[:, None], 8 // self.trainer.world_size)


class Mean(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.mean = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return (batch - self.mean).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def main(run, cfg):
    run.fit(Mean(), Data())


def test_a_run_keeps_its_global_batch_when_the_workers_change(lab):

    lab.train(main, "train.batch_size=null train.shuffle=false train.length=2steps", ranks=2)
    lab.train(main, "train.batch_size=null train.shuffle=false train.length=3steps")
    run = lab.train(main, "train.batch_size=null train.shuffle=false train.length=4steps")
    mean = 0.0
    for batch in torch.arange(16.0).split(4):
        mean += 0.2 * (batch.mean() - mean)
    torch.testing.assert_close(weights(run)["mean"], mean)
