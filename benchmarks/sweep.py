"""Trials a minute, start-up included: `runner sweep` beside stock Ray Tune, on the same tiny trials."""

import argparse
import os
import tempfile
from pathlib import Path

import stock

CONFIG = Path(__file__).parent / "tiny" / "config.yaml"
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
        train_worker,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=1),
        run_config=ray.train.RunConfig(name=name, storage_path=config["storage"], callbacks=[TuneReportCallback()]),
    ).fit()


def reused_actors(config):
    """The floor: no resume, guards, watchdog or record."""
    import tiny
    from ray import tune

    with tempfile.TemporaryDirectory() as folder:
        tune.report({"loss": tiny.bare(config["lr"], folder)}, checkpoint=tune.Checkpoint.from_directory(folder))


def run_peer(name, trials, storage):
    import ray
    from ray import tune

    # The documented route takes a CPU for each trial's driver too. It is given those on top, to keep every core busy.
    ray.init("local", num_cpus=CORES * (2 if name == "tune_over_train" else 1), num_gpus=0)
    results = tune.Tuner(
        globals()[name],
        param_space={"lr": tune.loguniform(1e-4, 1e-1), "storage": storage},
        tune_config=tune.TuneConfig(
            num_samples=trials, max_concurrent_trials=CORES, reuse_actors=name == "reused_actors"
        ),
        run_config=tune.RunConfig(storage_path=storage, verbose=0),
    ).fit()
    assert len(results) == trials and not results.errors


def time_peer(name, trials):
    with stock.environment() as env, tempfile.TemporaryDirectory() as folder:
        return stock.timed(__file__, "--peer", name, "--trials", trials, env=env, cwd=folder)


def time_runner(trials):
    """The whole command's seconds, and each trial's once the actors are warm."""
    with tempfile.TemporaryDirectory() as folder:
        space = "{params.lr: {loguniform: [1e-4, 1e-1]}}"
        Path(folder, "sweep.yaml").write_text(f"config: {CONFIG}\nname: s\ntrials: {trials}\nspace: {space}\n")
        seconds = stock.timed("-m", "runner", "sweep", "sweep.yaml", cwd=folder)
        ends = sorted(file.stat().st_mtime for file in Path(folder, "runs", "s").glob("trial-*/status.json"))
        assert len(ends) == trials
        return seconds, (ends[-1] - ends[CORES]) / (trials - 1 - CORES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=128)
    parser.add_argument("--slow-trials", type=int, default=16, help="for the documented route, where 128 take 30 min")
    parser.add_argument("--only", choices=["peers", "scale"])
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        return run_peer(options.peer, options.trials, os.getcwd())
    if options.only != "scale":
        slow = options.slow_trials
        rates = {
            "runner": (options.trials, time_runner(options.trials)[0]),
            "Tune with reused actors, bare": (options.trials, time_peer("reused_actors", options.trials)),
            "Tune over Train": (slow, time_peer("tune_over_train", slow)),
        }
        for name, (trials, seconds) in rates.items():
            ratio = trials / seconds / (slow / rates["Tune over Train"][1])
            print(
                f"{name:32}{trials:5} trials {seconds:7.1f} s {trials / seconds * 60:7.1f} a minute {ratio:6.1f} x",
                flush=True,
            )
    if options.only != "peers":
        (few, few_warm), (many, many_warm) = time_runner(100), time_runner(1000)
        print(f"Seconds a trial at 100 and at 1,000, start-up included: {few / 100:.3f} and {many / 1000:.3f}")
        print(f"Without start-up: {few_warm:.3f} and {many_warm:.3f}, a ratio of {many_warm / few_warm:.2f}")


if __name__ == "__main__":
    main()
