"""One LightningModule, fitted by the runner and by a stock Trainer, in turns."""

import baton
import models
import pytorch_lightning as pl
from torch.utils.data import DataLoader

import runner

STEPS_IN_A_TURN = 5
BATCH = 256


class Module(pl.LightningModule):
    def __init__(self, logs):
        super().__init__()
        self.net = models.mlp(384)
        self.logs = logs

    def training_step(self, batch):
        loss = models.loss(self.net, batch)
        if self.logs:
            self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *args):
        if self.global_step % STEPS_IN_A_TURN == 0:
            baton.hand_over()

    def configure_optimizers(self):
        return models.optimizer(self, 1e-3)

    def train_dataloader(self):
        """A batch is one indexing, in this process, which is the fastest for a stock Trainer."""
        return DataLoader(models.Rows(models.data("mlp", 100 * BATCH)), BATCH, shuffle=True, collate_fn=list)


def main(run, cfg):
    run.fit(Module(cfg.logs))


def through_runner(logs, turns):
    length = f"{turns * STEPS_IN_A_TURN}steps"
    runner.train(main, {"train.length": length, "train.batch_size": BATCH, "params.logs": logs})


def stock(logs, turns):
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=1,
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        max_steps=turns * STEPS_IN_A_TURN,
    )
    trainer.fit(Module(logs))
