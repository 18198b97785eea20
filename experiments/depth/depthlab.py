"""Monocular depth up to scale: an ordinary LightningModule, which knows nothing of the runner."""

import pytorch_lightning as pl
import torch
from resnet import WIDTHS, ResNet18
from torch import nn
from torch.nn import functional as F


def scores(predicted, true):
    """The nine usual measures of one image's known pixels, once the prediction has the truth's mean."""
    predicted = predicted * true.mean() / predicted.mean()
    error, log_error, ratio = (
        predicted - true,
        (predicted / true).log(),
        torch.maximum(predicted / true, true / predicted),
    )
    return {f"delta{power}": (ratio < 1.25**power).float().mean() for power in (1, 2, 3)} | {
        "abs_rel": (error.abs() / true).mean(),
        "sq_rel": (error.square() / true).mean(),
        "rmse": error.square().mean().sqrt(),
        "rmse_log": log_error.square().mean().sqrt(),
        "log10": log_error.abs().mean() / 2.302585,
        "silog": log_error.std(correction=0),
    }


class DepthModel(pl.LightningModule):
    def __init__(self, lr, width, frozen, spread):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = ResNet18(frozen)
        self.narrow = nn.ModuleList(
            nn.Sequential(nn.Dropout2d(0.2), nn.Conv2d(each, width, 1), nn.GroupNorm(4, width)) for each in WIDTHS
        )
        self.head = nn.Sequential(nn.Conv2d(width + 1, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 1, 1))
        self.slope = nn.Parameter(torch.zeros(()))  # what is lower in a picture tends to be nearer
        nn.init.zeros_(self.head[-1].weight)

    def forward(self, images):
        """The logarithm of depth."""
        levels = self.encoder(images)
        merged = sum(
            F.interpolate(narrow(each), levels[0].shape[2:]) for narrow, each in zip(self.narrow, levels, strict=True)
        )
        height = torch.linspace(1, -1, merged.shape[2], device=self.device)[:, None].expand_as(merged[:, :1])
        coarse = self.head(torch.cat([merged.relu(), height], 1)) + self.slope * height
        smooth = F.avg_pool2d(F.interpolate(coarse, images.shape[2:]), 9, 1, 4, count_include_pad=False)
        return smooth[:, 0].float()

    def training_step(self, batch):
        images, depths, is_metric = batch
        losses = []
        for predicted, true, metric in zip(self(images), depths, is_metric, strict=True):
            ours, theirs = (each[true > 0] - each[true > 0].mean() for each in (predicted, true.clamp(min=1e-6).log()))
            # A disparity with an unknown offset gives depth's order but not its range, so it is given one.
            losses.append(
                F.l1_loss(ours, theirs if metric else self.hparams.spread * theirs / (theirs.std(correction=0) + 1e-6))
            )
        self.log("loss", loss := torch.stack(losses).mean())
        return loss

    def validation_step(self, batch):
        self._score("val", *batch[:2])

    def test_step(self, batch):
        self._score("test", *batch[:2])

    def _score(self, split, images, depths):
        for predicted, true in zip(self(images).exp(), depths, strict=True):
            known = true > 0
            values = scores(predicted[known], true[known])
            # Neither baseline sees the image: the mean depth, and depth that grows towards the top.
            for name, slope in (("baseline", 0), ("ramp", 0.1)):
                guess = torch.linspace(slope, -slope, len(true), device=self.device).exp()[:, None].expand_as(true)
                values |= {f"{name}_{key}": scores(guess[known], true[known])[key] for key in ("delta1", "abs_rel")}
            self.log_dict({f"{split}/{key}": value for key, value in values.items()}, batch_size=1)

    def configure_optimizers(self):
        opt = torch.optim.AdamW(
            [each for each in self.parameters() if each.requires_grad], self.hparams.lr, weight_decay=0.05, fused=True
        )
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(opt, self.trainer.estimated_stepping_batches)
        return [opt], [{"scheduler": decay, "interval": "step"}]


class Preview(pl.Callback):
    """The same validation samples each time: the image, the prediction and the truth, with near as bright."""

    def __init__(self, count):
        self.count = count

    def on_validation_epoch_end(self, trainer, module):
        data, rows = trainer.datamodule.val_dataloader().dataset, []
        for image, true, _ in map(data.__getitem__, range(min(self.count, len(data)))):
            predicted, known = module(image[None].to(module.device))[0].cpu(), true > 0
            true = true.clamp(min=1e-6).log()
            shades = [0.5 - (each - each[known].mean()) for each in (predicted, true)]
            rows.append(torch.cat([image, shades[0].expand(3, -1, -1), (shades[1] * known).expand(3, -1, -1)], 2))
        trainer.logger.experiment.add_image("preview", torch.cat(rows, 1), trainer.global_step)
