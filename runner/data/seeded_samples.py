"""Reading samples one by one, each with the random numbers of its place in the lap."""

import hashlib
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from runner.data import draws

_FEWEST = 4  # samples for which finding out what they can draw is quicker than seeding everything


def read(
    dataset: Any, indices: list[Any], seed: int, first: int, seed_all: Callable[[int, int], None], *, has_own: bool
) -> list[Any]:
    """As if `seed_all(seed, position)` came before each sample. `first` is the first one's position.

    `seed_all` is `seed_cpu`, unless the set `has_own` generators that it seeds too. Seeding takes several times as
    long as indexing a tensor, so a generator that no sample can reach is left out.
    """
    drawn = draws.of_samples(dataset, indices) if len(indices) >= _FEWEST else draws.ALL
    if drawn == draws.NONE:
        samples = [dataset[index] for index in indices[:-1]]
    elif drawn == draws.ALL and has_own:
        samples = []
    else:
        samples = _read_seeding(drawn, dataset, indices[:-1], seed, first)
    # The last sample always comes here, since the collate function goes on from where it leaves the generators.
    for position, index in enumerate(indices[len(samples) :], first + len(samples)):
        seed_all(seed, position)
        samples.append(dataset[index])
    return samples


def _read_seeding(generators: int, dataset: Any, indices: list[Any], seed: int, first: int) -> list[Any]:
    """With `seed_cpu(seed, position)` for those generators, written out because each call counts here."""
    of_lap = hashlib.blake2b(f"({seed!r}, ".encode(), digest_size=8)
    samples = []
    for position, index in enumerate(indices, first):
        hashed = of_lap.copy()
        hashed.update(b"%d)" % position)
        number = int.from_bytes(hashed.digest(), "little") >> 1
        if generators & draws.PYTHON:
            random.seed(number)
        if generators & draws.NUMPY:
            np.random.seed(number >> 31)
        if generators & draws.TORCH:
            torch.default_generator.manual_seed(number)
        samples.append(dataset[index])
    return samples
