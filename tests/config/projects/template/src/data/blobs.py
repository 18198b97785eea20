import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset


class Blobs(LightningDataModule):
    def __init__(self, data_dir, batch_size, sizes):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def setup(self, stage):
        points = torch.randn(sum(self.hparams.sizes), 4, generator=torch.Generator().manual_seed(0))
        self.parts = [TensorDataset(x, (x[:, 0] > 0).long()) for x in points.split(list(self.hparams.sizes))]

    def train_dataloader(self):
        return DataLoader(self.parts[0], self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], self.hparams.batch_size)

    def test_dataloader(self):
        return DataLoader(self.parts[2], self.hparams.batch_size)
