"""Population-based training: every second epoch, the worst trial takes the best one's state and a mutated rate."""

from pathlib import Path

from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

import runner

space = {"params.lr": tune.loguniform(1e-5, 1e-2)}
sweep = runner.sweep(
    Path(__file__).with_name("config.yaml"),
    {"workers.count": 1, "train.length": "10ep"},
    name="digits-pbt",
    space=space,
    trials=4,
    scheduler=PopulationBasedTraining(
        time_attr="epoch", perturbation_interval=2, hyperparam_mutations=space, synch=True
    ),
)
for trial in sweep.trials:
    for taken in trial["lineage"]:
        print(
            f"{trial['name']} took {taken['donor']} at step {taken['step']}, with lr {taken['params']['params.lr']:.2g}"
        )
