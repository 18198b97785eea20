"""Seeding goes to each generator directly, and must leave the generators as their own functions would."""

import hashlib
import random

import numpy as np
import pytest
import torch

from runner.device.rng import seed_cpu


def draws():
    """Each draws one Gaussian, and so leaves a spare one that the next seeding must drop."""
    return random.gauss(0, 1), random.random(), np.random.normal(), np.random.rand(), torch.randn(1).item()


@pytest.mark.parametrize("parts", [(0, "step", 0, 0), (2**62, 123_456), ("cached",)])
def test_seeding_equals_the_generators_own_functions(parts):
    seed = int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1
    random.seed(seed)
    np.random.seed(seed >> 31)
    torch.manual_seed(seed)
    expected = draws()
    assert seed_cpu(*parts) == seed
    assert draws() == expected
