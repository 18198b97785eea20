"""One LightningModule, fitted by the runner and by a stock Trainer, in turns."""

import itertools
from types import SimpleNamespace

import baton
import models

import runner

STEPS_IN_A_TURN = 5
WORK = {"model": "mlp", "width": 384, "batch": 256, "samples": 25_600, "device": "cpu", "lr": 1e-3, "loaders": 0}


def _parts():
    steps = itertools.count(1)

    def after_step():
        if next(steps) % STEPS_IN_A_TURN == 0:
            baton.hand_over()

    return models.lightning_parts(SimpleNamespace(**WORK), after_step)


def main(run, cfg):
    run.fit(*_parts())


def through_runner(turns):
    runner.train(main, {"train.length": f"{turns * STEPS_IN_A_TURN}steps", "train.batch_size": WORK["batch"]})


def stock(turns):
    """With no logger, bar or checkpoint."""
    import pytorch_lightning as pl

    trainer = pl.Trainer(
        accelerator="cpu",
        devices=1,
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        max_steps=turns * STEPS_IN_A_TURN,
    )
    trainer.fit(*_parts())
