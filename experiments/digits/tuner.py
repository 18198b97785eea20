"""A script for Ray Tune's own Tuner, with ASHA. Run it again to continue. Its argument is the folder for results."""

import sys
from pathlib import Path

from ray import tune
from ray.tune.schedulers import ASHAScheduler

import runner

storage = Path(sys.argv[1] if len(sys.argv) > 1 else "runs").absolute()
trainable = runner.trainable(
    Path(__file__).with_name("config.yaml"), {"workers.count": 1, "train.length": "9ep", "storage": storage}
)

experiment = str(storage / "tune" / "digits-tuner")
if tune.Tuner.can_restore(experiment):
    tuner = tune.Tuner.restore(experiment, trainable)
else:
    tuner = tune.Tuner(
        trainable,
        param_space={"params.lr": tune.loguniform(1e-4, 1e-1), "params.width": tune.choice([8, 16, 32])},
        tune_config=tune.TuneConfig(
            metric="val/acc",
            mode="max",
            scheduler=ASHAScheduler(time_attr="epoch", grace_period=1, max_t=9, reduction_factor=3),
            num_samples=8,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(name="digits-tuner", storage_path=str(storage / "tune")),
    )
best = tuner.fit().get_best_result(scope="all")
checkpoint = best.get_best_checkpoint("val/acc", "max")
print(f"Best: {best.config}, in {best.metrics['run']}")
print(f"For its weights: runner export {checkpoint.path} -o digits.pt")
