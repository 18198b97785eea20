"""Optuna and ASHA from Python, as Ray Tune's own objects, on the LightningModule."""

from pathlib import Path

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

import runner

sweep = runner.sweep(
    Path(__file__).with_name("lightning.yaml"),
    {"workers.count": 1, "train.length": "9ep"},
    name="digits-search",
    space={"params.model.lr": tune.loguniform(1e-4, 1e-1), "params.model.width": tune.choice([8, 16, 32])},
    trials=16,
    search=OptunaSearch(seed=0),
    scheduler=ASHAScheduler(time_attr="epoch", grace_period=1, max_t=9, reduction_factor=3),
)
print(sweep.frame().groupby("params.model.width")["val/acc"].max())
