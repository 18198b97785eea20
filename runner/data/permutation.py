"""A shuffled order of any length, of which a part is computed without the rest."""

import math

import numpy as np

from runner.common import seeds

_ROUNDS = 8
_BLOCK = 4096  # places that are computed together, since NumPy's cost for a call is that of hundreds


class Permutation:
    """The numbers below `size`, in an order that `key` chooses. Changing it breaks the exact resume of stored runs.

    A Feistel network permutes the cells of the smallest square that holds them. A number that lands beyond the last
    goes through it again (cycle walking: Black and Rogaway, "Ciphers with Arbitrary Finite Domains", 2002).
    """

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        self._side = np.uint64(math.isqrt(size - 1) + 1)
        self._keys = [np.uint64(seeds.derive(key, number)) for number in range(_ROUNDS)]
        self._first = 0  # the place of the block that was last computed
        self._block = np.empty(0, np.int64)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, places: slice) -> np.ndarray:
        """The numbers at consecutive places."""
        start, stop, _ = places.indices(self._size)
        if start < self._first or stop > self._first + len(self._block):
            end = min(max(stop, start + _BLOCK), self._size)
            self._block = self._numbers(np.arange(start, end, dtype=np.uint64))
            self._first = start
        return self._block[start - self._first : stop - self._first]

    def _numbers(self, places: np.ndarray) -> np.ndarray:
        numbers = self._permuted(places)
        beyond = numbers >= np.uint64(self._size)
        while beyond.any():
            numbers[beyond] = self._permuted(numbers[beyond])
            beyond = numbers >= np.uint64(self._size)
        return numbers.astype(np.int64)

    def _permuted(self, cells: np.ndarray) -> np.ndarray:
        side = self._side
        row, column = np.divmod(cells, side)
        for key in self._keys:
            shift = _mixed(column + key) % side
            row, column = column, (row + shift) % side
        return row * side + column


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, in which each bit of the result depends on all those of the value."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
