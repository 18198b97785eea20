"""Trials a minute, start-up included: `runner sweep` beside stock Ray Tune, on the same tiny trials."""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import run
import start_up
import stock

CONFIG = Path(__file__).parent / "work" / "tiny.yaml"
SLOTS = 8  # trials on one GPU
CNN = run.DEFAULTS | run.CNN | {"steps": run.CNN["samples"] // run.CNN["batch"]}  # an epoch
CORES = len(os.sched_getaffinity(0))


def train_worker(config):
    import ray.train
    import ray.train.torch
    import tiny

    with tempfile.TemporaryDirectory() as folder:
        loss = tiny.bare(config["lr"], folder, ray.train.torch.prepare_model)
        ray.train.report({"loss": loss}, checkpoint=ray.train.Checkpoint.from_directory(folder))


def tune_over_train(config):
    """The route that Ray's guide to tuning a Train run gives."""
    import ray.train
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    name = f"train-{ray.tune.get_context().get_trial_id()}"
    TorchTrainer(
        lightning_worker if config["gpu"] else train_worker,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(
            num_workers=1, use_gpu=config["gpu"], resources_per_worker={"GPU": 1 / SLOTS} if config["gpu"] else None
        ),
        run_config=ray.train.RunConfig(name=name, storage_path=config["storage"], callbacks=[TuneReportCallback()]),
    ).fit()


def reused_actors(config):
    """The floor: no resume, guards, watchdog or record."""
    import tiny
    from ray import tune

    with tempfile.TemporaryDirectory() as folder:
        tune.report({"loss": tiny.bare(config["lr"], folder)}, checkpoint=tune.Checkpoint.from_directory(folder))


def lightning_worker(config):
    import models
    from ray.train import lightning

    parts = {
        "strategy": lightning.RayDDPStrategy(),
        "plugins": [lightning.RayLightningEnvironment()],
        "devices": "auto",
        "package": "lightning.pytorch",  # which Ray's strategy is built on, where both are installed
    }
    models.plain_lightning(SimpleNamespace(**CNN | config), callbacks=[lightning.RayTrainReportCallback()], **parts)


def lightning_in_actors(config):
    """The strongest peer on a GPU."""
    import models
    from ray import tune

    models.plain_lightning(SimpleNamespace(**CNN | config))
    tune.report({"loss": 0})


def run_peer(name, trials, storage, gpu):
    import ray
    from ray import tune

    # The documented route takes a CPU for each trial's driver too. It is given those on top, to keep every core busy.
    slots, over_train = SLOTS if gpu else CORES, name == "tune_over_train"
    ray.init("local", num_cpus=slots * (1 + over_train), num_gpus=int(gpu), include_dashboard=False)
    results = tune.Tuner(
        tune.with_resources(globals()[name], {"cpu": 1, "gpu": 1 / SLOTS if gpu and not over_train else 0}),
        param_space={"lr": tune.loguniform(1e-4, 1e-1), "storage": storage, "gpu": gpu},
        tune_config=tune.TuneConfig(num_samples=trials, max_concurrent_trials=slots, reuse_actors=not over_train),
        run_config=tune.RunConfig(storage_path=storage, verbose=0),
    ).fit()
    assert len(results) == trials and not results.errors, results.errors[:1]


def time_peer(name, trials, gpu):
    with stock.environment() as env, tempfile.TemporaryDirectory() as folder:
        return stock.timed(__file__, "--peer", name, "--trials", trials, *["--gpu"] * gpu, env=env, cwd=folder)


def time_runner(trials, gpu=False):
    """The whole command's seconds, and each trial's once the actors are warm."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        file = run.config("models.py:raw", CNN, validate={"metric": "loss"}) if gpu else CONFIG
        options = [f"workers.gpus={1 / SLOTS}", "train.graph=true"] * gpu
        space = "{params.lr: {loguniform: [1e-4, 1e-1]}}"
        Path(folder, "sweep.yaml").write_text(f"config: {file}\nname: s\ntrials: {trials}\nspace: {space}\n")
        seconds = stock.timed("-m", "runner", "sweep", "sweep.yaml", *options)
        ends = sorted(file.stat().st_mtime for file in Path(folder, "runs", "s").glob("trial-*/status.json"))
        assert len(ends) == trials
        return seconds, None if gpu else (ends[-1] - ends[CORES]) / (trials - 1 - CORES)


def beside_peers(trials, slow_trials, gpu, rounds):
    """The CPU's seconds are the whole machine's."""
    direct = "lightning_in_actors" if gpu else "reused_actors"
    sides = {
        "runner": (trials, lambda: time_runner(trials, gpu)[0]),
        "Tune with reused actors": (trials, lambda: time_peer(direct, trials, gpu)),
    }
    if slow_trials:
        sides["Tune over Train"] = (slow_trials, lambda: time_peer("tune_over_train", slow_trials, gpu))
    results = run.in_rounds({name: start_up.with_cpu(timed) for name, (_, timed) in sides.items()}, rounds)
    rates = {name: [sides[name][0] / seconds * 60 for seconds, _ in results[name]] for name in sides}
    costs = {name: [cpu / sides[name][0] * 1e3 for _, cpu in results[name]] for name in sides}
    for name in list(sides)[1:]:
        peer = f"{name}, over {sides[name][0]:,}"
        run.report(f"{trials:,} trials", "a minute", rates["runner"], peer, rates[name])
        run.report("The CPU's time for each, start-up included", "ms", costs["runner"], name, costs[name])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, help="1,000, or 128 with --gpu")
    parser.add_argument(
        "--slow-trials", type=int, default=2 if run.EMULATED else 16, help="for Tune over Train, where 128 take 30 min"
    )
    parser.add_argument("--only", choices=["peers", "actors", "scale"], help="actors: the stronger peer alone")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--gpu", action="store_true", help="one-epoch CNN trials, with Lightning in the peers")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        return run_peer(options.peer, options.trials, os.getcwd(), options.gpu)
    if options.only != "scale":
        trials = options.trials or (8 if run.EMULATED else 128 if options.gpu else 1000)
        beside_peers(trials, 0 if options.only == "actors" else options.slow_trials, options.gpu, options.rounds)
    if options.only in (None, "scale"):
        (few, few_warm), (many, many_warm) = time_runner(100), time_runner(1000)
        print(f"Seconds a trial at 100 and at 1,000, start-up included: {few / 100:.3f} and {many / 1000:.3f}")
        print(f"Without start-up: {few_warm:.3f} and {many_warm:.3f}, a ratio of {many_warm / few_warm:.2f}")


if __name__ == "__main__":
    main()
