"""The CPU time of a Lightning step through the runner, beside a stock Trainer's. A second Trainer shows the noise."""

import argparse
import functools
import importlib
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent / "work"))

import baton
import lightning_turns


def main(rounds, turns):
    torch.set_num_threads(1)
    for name in ("torch._dynamo", "runner.lightning.fit"):  # once, and not in every fork
        importlib.import_module(name)
    scale = 1e3 / lightning_turns.STEPS_IN_A_TURN
    for logs, title in ((True, "A Lightning step that logs its loss"), (False, "One that logs nothing")):
        stock = functools.partial(lightning_turns.stock, logs, turns)
        ours = functools.partial(lightning_turns.through_runner, logs, turns)
        contenders = {"runner": ours, "a stock Trainer": stock} | ({"its twin": stock} if logs else {})
        races = [baton.race(contenders, turns) for _ in range(rounds)]
        if logs:
            baton.report("The peer against itself", races, "its twin", "a stock Trainer", "ms", scale)
        baton.report(title, races, "runner", "a stock Trainer", "ms", scale)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--turns", type=int, default=44)
    main(**vars(parser.parse_args()))
