"""The CPU time of a cheap sample through `run.batches`, beside a DataLoader's. A second DataLoader shows the noise."""

import argparse
import functools
import importlib
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent / "work"))

import baton
import cheap


def main(rounds, turns, batch):
    torch.set_num_threads(1)
    for name in ("torch._dynamo", "runner.training.main"):  # once, and not in every fork
        importlib.import_module(name)
    scale = 1e6 / cheap.SAMPLES_IN_A_TURN
    for number, name in enumerate(cheap.SETS):
        stock = functools.partial(cheap.stock, name, batch, turns)
        contenders = {"runner": functools.partial(cheap.through_runner, name, batch, turns), "a DataLoader": stock}
        if number == 0:
            contenders["its twin"] = stock
        races = [baton.race(contenders, turns) for _ in range(rounds)]
        if number == 0:
            baton.report("The peer against itself", races, "its twin", "a DataLoader", "µs", scale)
        baton.report(f"A sample of a set {name}", races, "runner", "a DataLoader", "µs", scale)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--turns", type=int, default=24)
    parser.add_argument("--batch", type=int, default=256, choices=[8, 16, 32, 64, 128, 256, 512, 1024])
    main(**vars(parser.parse_args()))
