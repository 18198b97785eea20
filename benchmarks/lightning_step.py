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
    for name in ("pytorch_lightning", "torch._dynamo", "runner.lightning.fit"):  # once, and not in every fork
        importlib.import_module(name)
    stock = functools.partial(lightning_turns.stock, turns)
    ours = functools.partial(lightning_turns.through_runner, turns)
    races = [baton.race({"runner": ours, "a stock Trainer": stock, "its twin": stock}, turns) for _ in range(rounds)]
    scale = 1e3 / lightning_turns.STEPS_IN_A_TURN
    baton.report("A Lightning step", races, "runner", "a stock Trainer", "ms", scale)
    baton.report("The peer against itself", races, "its twin", "a stock Trainer", "ms", scale)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--turns", type=int, default=44)
    main(**vars(parser.parse_args()))
