"""Seeds and sample order, computed from the run's seed so that there is no generator to save."""

import hashlib

import numpy as np

_EMPTY_HASH = hashlib.blake2b(digest_size=8)  # copying it is faster than making another


def derive(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part. Changing this breaks the exact resume of stored runs."""
    hashed = _EMPTY_HASH.copy()
    hashed.update(repr(parts).encode())
    return int.from_bytes(hashed.digest(), "little") >> 1


def sample_order(size: int, seed: int, lap: int, shuffle: bool) -> np.ndarray:
    """The order of one lap through a data set."""
    return permutation(size, seed, "order", lap) if shuffle else np.arange(size)


def permutation(size: int, *parts: int | str) -> np.ndarray:
    # NumPy freezes RandomState's stream across releases, and not Generator's.
    return np.random.RandomState(divmod(derive(*parts), 2**32)).permutation(size)


def batch_count(size: int, batch_size: int, drop_last: bool) -> int:
    return size // batch_size if drop_last else -(-size // batch_size)


def share(size: int, rank: int, world_size: int) -> slice:
    """One rank's part of a global batch. The parts in rank order are the batch."""
    base, extra = divmod(size, world_size)
    start = rank * base + min(rank, extra)
    length = base + 1 if rank < extra else base
    return slice(start, start + length)
