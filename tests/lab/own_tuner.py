"""A user's own Tune script: `own_tuner.py KIND CONFIG [KEY=VALUE]...`. It continues, and writes results.json."""

import json
import os
import sys
import time
from pathlib import Path

from ray import tune
from ray.tune import schedulers
from ray.tune.search import ConcurrencyLimiter

import runner

FOLDER = Path(os.environ.get("LAB_FOLDER", "")).absolute()
RATES = {"params.lr": tune.grid_search([1e-2, 3.0])}


class Notes(tune.Callback):
    def on_trial_start(self, trial, **info):
        with (FOLDER / "starts.txt").open("a") as file:
            print(trial.trial_id, file=file)


class WhenPaused(tune.Stopper):
    """Ends the experiment while a trial is between two validations."""

    def __call__(self, trial_id, result):
        return False

    def stop_all(self):
        return (FOLDER / "paused").exists()


class Patience(tune.Callback):
    """Tune gives a trial five seconds to save when the experiment ends, which a loaded machine may exceed."""

    def on_step_end(self, trials, **info):
        for trial in trials:
            while trial.is_finished() and runner.RunDir.open(trial.last_result["run"]).state == "running":
                time.sleep(0.1)


def choices(kind):
    """The space, more of the TuneConfig, and the stopper."""
    if kind == "asha":
        return RATES, {"scheduler": schedulers.ASHAScheduler("epoch", max_t=9, reduction_factor=2)}, None
    if kind == "hyperband":
        rates = {"params.lr": tune.grid_search([4.0, 5.0, 1e-2, 3.0, 6.0])}  # the first bracket, of two, never pauses
        return rates, {"scheduler": schedulers.HyperBandScheduler("epoch", max_t=3)}, None
    if kind == "pbt":
        scheduler = schedulers.PopulationBasedTraining(
            "epoch",
            perturbation_interval=2,
            quantile_fraction=0.5,
            custom_explore_fn=lambda config: {"params": {"lr": config["params"]["lr"] * 2}},
            synch=True,
        )
        return {"params": {"lr": RATES["params.lr"]}}, {"scheduler": scheduler}, None
    if kind == "optuna":
        from ray.tune.search.optuna import OptunaSearch

        searcher = ConcurrencyLimiter(OptunaSearch(seed=0), 1)
        return {"params.lr": tune.loguniform(1e-4, 1e-2)}, {"search_alg": searcher, "num_samples": 2}, {"epoch": 2}
    return {"params.lr": 1e-2}, {}, WhenPaused() if kind == "stopper" else None


def main(kind, config, *overrides):
    trainable = runner.trainable(config, overrides)
    if tune.Tuner.can_restore(str(FOLDER / "tune/search")):
        tuner = tune.Tuner.restore(str(FOLDER / "tune/search"), trainable)
    else:
        space, more, stop = choices(kind)
        callbacks = [Notes(), Patience()] if kind == "stopper" else [Notes()]
        reuse = kind not in ("optuna", "stopper")  # an actor that is kept for later is not told to stop
        tuner = tune.Tuner(
            trainable,
            param_space=space,
            tune_config=tune.TuneConfig(metric="val/loss", mode="min", reuse_actors=reuse, **more),
            run_config=tune.RunConfig("search", str(FOLDER / "tune"), callbacks=callbacks, stop=stop),
        )
    grid = tuner.fit()
    results = [
        {
            "config": each.config,
            "error": each.error and str(each.error),
            "last": each.metrics,
            "checkpoint": each.checkpoint and each.checkpoint.path,
            "steps": sorted({metrics["step"] for _, metrics in each.best_checkpoints}),
        }
        for each in grid
    ]
    best = grid.get_best_result().get_best_checkpoint("val/loss", "min").path if not grid.errors else None
    (FOLDER / "results.json").write_text(json.dumps({"results": results, "best": best}))


if __name__ == "__main__":
    main(*sys.argv[1:])
