"""One step and a checkpoint on two workers, the whole process: `runner train` beside torchrun.

CPU seconds are the whole machine's, since a process's own count misses those of its descendants that nobody waits for.
"""

import argparse
import json
from pathlib import Path

import psutil
import run
import stock


def with_runner():
    train = {"length": "1steps", "batch_size": 32}
    settings = {"main": f"{run.WORK}/one_step.py:main", "train": train, "workers": {"count": 2, "gpus": 0}}
    Path("config.yaml").write_text(json.dumps(settings))
    with stock.environment() as env:
        return stock.timed("-m", "runner", "train", "config.yaml", env=env)


def with_torchrun():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with stock.environment() as env:
        return stock.timed(*launcher, run.WORK / "one_step.py", env=env)


def with_ray_train():
    with stock.environment() as env:
        return stock.timed(run.WORK / "fragile.py", 1, -1, env=env)


def cpu_seconds():
    """That the machine has worked so far."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def with_cpu(timed):
    def measure():
        before = cpu_seconds()
        seconds = timed()
        return seconds, cpu_seconds() - before

    return measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--ray-train", action="store_true", help="stock Ray Train too, which is slow")
    options = parser.parse_args()
    peers = {"torchrun": with_torchrun}
    if options.ray_train:
        peers["stock Ray Train"] = with_ray_train
    measures = {name: with_cpu(timed) for name, timed in ({"runner": with_runner} | peers).items()}
    run.in_rounds(measures, 1)  # which fills the caches of bytecode and of the disk
    results = run.in_rounds(measures, options.rounds)
    for name in peers:
        for index, unit in enumerate(("s", "CPU s")):
            ours, theirs = ([each[index] for each in results[side]] for side in ("runner", name))
            run.report("One step on two workers, the whole process", unit, ours, name, theirs)


if __name__ == "__main__":
    main()
