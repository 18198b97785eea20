"""Setting the global random generators from a computed seed."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from runner.common.seeds import derive
from runner.device.base import Device


def seed_cpu(*parts: int | str) -> int:
    # Each generator directly: torch.manual_seed costs thirty times as much.
    seed = derive(*parts)
    random.seed(seed)
    np.random.seed(seed >> 31)
    torch.default_generator.manual_seed(seed)
    return seed


def seed_all(device: Device, *parts: int | str) -> None:
    device.seed(seed_cpu(*parts))


@contextlib.contextmanager
def keeping_all(device: Device) -> Iterator[None]:
    """Afterwards the global generators are as they were."""
    python = random.getstate()
    numpy = np.random.get_state()
    try:
        with device.keeping_generators():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
