"""A Lightning validation on two workers with `validate.divide`, beside the same one without it."""

import argparse
import json
import os
import statistics
from pathlib import Path

import run
import stock

WORK = {"batch": 128, "steps": 6, "width": 1024, "samples": 12_800}


def seconds(*overrides):
    """The median of a run's validations, each from its first hook to its last. The first one warms up."""
    config = run.config("scored.py:main", WORK, validate={"every": "1steps"}, checkpoint={"every": "never"})
    # One thread each, so that a worker which is done early cannot lend its core.
    stock.timed(
        "-m", "runner", "train", config, "workers.count=2", *overrides, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    return statistics.median(json.loads(Path("seconds.json").read_text())[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    run.compare(
        "A divided validation on two workers",
        "s",
        lambda: seconds("validate.divide=true"),
        {"an undivided one": seconds},
        parser.parse_args().rounds,
    )
