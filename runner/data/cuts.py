"""Where a lap's order is cut into batches."""

from dataclasses import dataclass

import numpy as np

from runner.common import seeds


@dataclass(frozen=True)
class EvenCuts:
    """Batches of one size, apart from the last."""

    length: int
    size: int
    drop_last: bool

    def __len__(self) -> int:
        return seeds.batch_count(self.length, self.size, self.drop_last)

    def places(self, step: int) -> range:
        return range(step * self.size, min((step + 1) * self.size, self.length))


@dataclass(frozen=True)
class ListedCuts:
    """A batch sampler's."""

    starts: np.ndarray  # of each batch, and then the end of the last

    def __len__(self) -> int:
        return len(self.starts) - 1

    def places(self, step: int) -> range:
        return range(self.starts[step], self.starts[step + 1])


Cuts = EvenCuts | ListedCuts


def total(parts: list[Cuts], step: int) -> int:
    """The size of a global batch that has one batch of each part."""
    return sum(len(each.places(step)) for each in parts)


def smallest_total(parts: list[Cuts], steps: int) -> int:
    listed = [np.diff(each.starts[: steps + 1]) for each in parts if isinstance(each, ListedCuts)]
    if listed:
        return int(np.sum(listed, axis=0).min())
    return total(parts, steps - 1)
