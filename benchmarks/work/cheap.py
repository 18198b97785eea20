"""Sets whose samples cost next to nothing, read by the runner and by a DataLoader, in turns. Nothing is trained."""

import itertools
import random

import baton
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import runner

SIZE = 51_200
SAMPLES_IN_A_TURN = 5120


class Rows(Dataset):
    def __init__(self):
        self.x, self.y = torch.randn(SIZE, 64), torch.randint(10, (SIZE,))

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Listed(Rows):
    def __init__(self):
        self.pairs = [(torch.randn(64), index % 10) for index in range(SIZE)]

    def __getitem__(self, index):
        return self.pairs[index]


class TorchNoise(Rows):
    def __getitem__(self, index):
        return self.x[index] + torch.randn(64), self.y[index]


class AllNoise(Rows):
    def __getitem__(self, index):
        row = self.x[index] * np.random.rand() + torch.randn(64)
        return -row if random.random() < 0.5 else row, self.y[index]


class Counted(Rows):
    """It draws nothing, but the runner cannot prove that of code which sets an attribute."""

    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return self.x[index], self.y[index]


SETS = {
    "that indexes two tensors": Rows,
    "that indexes a list": Listed,
    "that draws from torch": TorchNoise,
    "that draws from all three generators": AllNoise,
    "whose code the runner cannot follow": Counted,
}


def _take_turns(batches, size):
    for number, _ in enumerate(batches, 1):
        if number * size % SAMPLES_IN_A_TURN == 0:
            baton.hand_over()


def main(run, cfg):
    _take_turns(run.batches(SETS[cfg.set]()), cfg.size)


def through_runner(name, size, turns):
    length = f"{turns * SAMPLES_IN_A_TURN // size}steps"
    runner.train(main, {"train.length": length, "train.batch_size": size, "params.set": name, "params.size": size})


def stock(name, size, turns):
    """With no processes, which is fastest for such samples."""
    loader = DataLoader(SETS[name](), size, shuffle=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    _take_turns(itertools.islice(batches, turns * SAMPLES_IN_A_TURN // size), size)
