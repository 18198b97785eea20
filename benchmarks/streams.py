"""`runner.Shards` on tar files of JPEGs: its speed beside webdataset, what it reads, its resume and its memory."""

import argparse
import functools
import json
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import run
import stock
from work import pictures

import runner

# Of unequal length, but the even and the odd ones add up alike, so that the peer's two ranks can use every sample.
LENGTHS = [96, 96, 160, 160, 112, 112, 144, 144] * 5
BATCH = 64
STEPS = sum(LENGTHS) // BATCH
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def work(files, steps=STEPS, side=None):
    """Pictures are cropped to `side` pixels. Without it they are not decoded."""
    return {"files": files, "batch": BATCH, "steps": steps, "shuffle": 512, "side": side}


def result(rank=0):
    return json.loads(Path(f"result-{rank}.json").read_text())


def samples_a_second():
    """Over a whole lap, with the wait for its first batch. Start-up is left out."""
    found = result()
    return len(found["times"]) * BATCH / (found["times"][-1] - found["began"])


def cpu_seconds():
    """Unlike the speed, this hardly depends on what else the machine is doing."""
    return result(0)["cpu"] + result(1)["cpu"]


def command(job, *overrides):
    config = run.config("pictures.py:main", job, checkpoint={"every": "never"})
    stock.timed("-m", "runner", "train", config, *overrides, env=os.environ | ONE_THREAD)


def speed(files, rounds, side):
    job = work(files, side=side)
    megabytes, our_cpu, their_cpu = [], [], []

    def ours():
        command(job, "workers.count=2")
        megabytes.append(sum(map(int, Path("bytes-read").read_text().split())) / 1e6)
        our_cpu.append(cpu_seconds())
        return samples_a_second()

    def by_hand():
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        with stock.environment() as env:
            stock.timed(*launcher, run.WORK / "pictures.py", json.dumps(job), env=env | ONE_THREAD)
        their_cpu.append(cpu_seconds())
        return samples_a_second()

    run.compare("A lap of Shards on two workers", "samples/s", ours, {"hand-sharded webdataset": by_hand}, rounds)
    run.compare("The workers' CPU time in that lap", "s", our_cpu.pop, {"webdataset": their_cpu.pop}, rounds)
    whole = sum(map(os.path.getsize, files)) / 1e6
    run.compare("Read by the two workers in that lap", "MB", megabytes.pop, {"the files": lambda: whole}, rounds)


def resume(files, rounds):
    """In this process, so that the seconds of Python's imports do not hide a difference."""

    def train(steps):
        runner.train(run.config("pictures.py:main", work(files)), [f"train.length={steps}steps"], quiet=True)

    def seconds(percent):
        step = STEPS * percent // 100
        train(step)
        shutil.move("runs", "saved")
        taken = []
        for _ in range(5):
            shutil.copytree("saved", "runs")
            began = time.perf_counter()
            train(step + 1)
            (first,) = result()["times"]
            taken.append(first - began)
            shutil.rmtree("runs")
        return statistics.median(taken)

    title = "From runner.train to the first step of a resume at 90% of a lap"
    run.compare(title, "s", lambda: seconds(90), {"one at 10%": lambda: seconds(10)}, rounds)


def memory(files, rounds):
    """On one worker, which has all the lanes."""

    def peak(copies):
        command(work(files * copies, STEPS * copies))
        return result()["peak"]

    title = f"Peak memory in a lap of {10 * len(files)} shards"
    run.compare(title, "MiB", lambda: peak(10), {f"{len(files)} shards": lambda: peak(1)}, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "resume", "memory"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument(
        "--side", type=int, default=224, help="of the crops, from 32. Smaller ones cost less to decode."
    )
    arguments = parser.parse_args()
    rows = {"speed": functools.partial(speed, side=arguments.side), "resume": resume, "memory": memory}
    with tempfile.TemporaryDirectory() as folder:
        written = pictures.write(folder, LENGTHS)
        for name, row in rows.items():
            if arguments.only in (None, name):
                row(written, arguments.rounds)
