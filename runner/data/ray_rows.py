"""Rows of Ray Data, which stay in columns from the block that they come in to the batch that they make."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from runner.common.errors import ConfigError
from runner.lifecycle.pipelines import Columns


class Rows:
    """A queue of rows. Taking some copies nothing."""

    def __init__(self, blocks: Iterable[Columns] = ()) -> None:
        self.blocks: deque[Columns] = deque()
        self._count = 0
        self.extend(blocks)

    def __len__(self) -> int:
        return self._count

    def extend(self, blocks: Iterable[Columns]) -> None:
        for block in filter(_length, blocks):
            self.blocks.append(block)
            self._count += _length(block)

    def take(self, count: int) -> list[Columns]:
        """Removes the first rows."""
        taken = []
        self._count -= count
        while count:
            block = self.blocks.popleft()
            if _length(block) > count:
                self.blocks.appendleft({name: column[count:] for name, column in block.items()})
                block = {name: column[:count] for name, column in block.items()}
            taken.append(block)
            count -= _length(block)
        return taken

    def row(self, index: int) -> dict[str, Any]:
        for block in self.blocks:
            if index < _length(block):
                return {name: column[index] for name, column in block.items()}
            index -= _length(block)
        raise IndexError(index)

    def as_samples(self) -> list[dict[str, Any]]:
        """A dict for each row, for a collate function, which may write to them."""
        samples = []
        for block in self.blocks:
            columns = [map(_writable, column) for column in block.values()]
            samples += [dict(zip(block, values, strict=True)) for values in zip(*columns, strict=True)]
        return samples

    def as_batch(self) -> dict[str, Any]:
        """A tensor for each column that can be one, and a list for any other."""
        names = self.blocks[0].keys()
        for block in self.blocks:
            if block.keys() != names:
                raise ConfigError(
                    f"Some rows of the Ray data set have the columns {list(names)}, and others {list(block)}. "
                    "Give all rows the same, as with select_columns."
                )
        return {name: _joined([block[name] for block in self.blocks]) for name in names}


def _length(block: Columns) -> int:
    return len(next(iter(block.values()), ()))


def _writable(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"


def _joined(pieces: list[Any]) -> Any:
    if all(_is_numeric(piece) and piece.shape[1:] == pieces[0].shape[1:] for piece in pieces):
        return torch.from_numpy(np.concatenate(pieces))
    # Arrow's lists come as an array of arrays, whether or not they have one length.
    values = [value for piece in pieces for value in piece]
    if not all(map(_is_numeric, values)):
        return values
    if all(value.shape == values[0].shape for value in values):
        return torch.from_numpy(np.stack(values))
    return [torch.from_numpy(np.array(value)) for value in values]
