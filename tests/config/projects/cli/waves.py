"""A project for LightningCLI. `python waves.py fit --print_config` wrote config.yaml."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader, TensorDataset


class Loss(enum.Enum):
    squared = 2
    absolute = 1


@dataclass
class Start:
    seed: int = 0
    scale: float = 0.5


class Regressor(LightningModule):
    def __init__(
        self,
        activation: torch.nn.Module,
        start: Start,
        widths: tuple[int, int] = (8, 8),
        layer: type[torch.nn.Module] = torch.nn.Linear,
        loss: Loss = Loss.squared,
        norm: Callable[[int], torch.nn.Module] | None = None,
    ):
        super().__init__()
        first, second = widths
        normalize = norm(first) if norm else torch.nn.Identity()
        self.net = torch.nn.Sequential(layer(2, first), normalize, activation, layer(first, second), layer(second, 1))
        self.widths = widths
        self.power = loss.value
        generator = torch.Generator().manual_seed(start.seed)
        for parameter in self.parameters():
            parameter.data = start.scale * torch.randn(parameter.shape, generator=generator)

    def error(self, batch):
        return (self.net(batch[0]) - batch[1]).abs().pow(self.power).mean()

    def training_step(self, batch, batch_idx):
        return self.error(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.error(batch))


class Waves(LightningDataModule):
    def __init__(self, batch_size: int = 4, cache: Path | None = None, **options):
        super().__init__()
        self.batch_size = batch_size
        self.cache = cache
        x = torch.randn(options["count"], 2, generator=torch.Generator().manual_seed(1))
        self.points = TensorDataset(x, x.sum(1, keepdim=True).sin())

    def train_dataloader(self):
        return DataLoader(self.points, self.batch_size, drop_last=True)

    def val_dataloader(self):
        return DataLoader(self.points, self.batch_size)


if __name__ == "__main__":
    LightningCLI()
