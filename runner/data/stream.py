"""`runner.Stream`: what the user states about their data, so that the runner need not guess it."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from runner.common.errors import ConfigError


class Stream:
    """Data, with what the runner would otherwise have to guess about it. It goes wherever data does.

    - `per_rank` says that each rank's data is its own share already. Otherwise every rank has the whole.
    - `batched` says that it yields ready batches, which are not collated again.
    - `replay` makes a resume read it again from the start of its lap, and ignore its `state_dict`.
    """

    def __new__(cls, data: Any = None, *statements: bool, **named: bool) -> "Stream":
        # A DataLoader goes by the class, and takes neither a sampler nor `shuffle` for an IterableDataset.
        if cls is not Stream:
            return super().__new__(cls)
        if is_indexed(data):
            return super().__new__(_IndexedStream)
        return super().__new__(_SizedStream if isinstance(data, Sized) else _IterableStream)

    def __init__(self, data: Any, per_rank: bool = False, batched: bool = False, replay: bool = False) -> None:
        if not (is_indexed(data) or isinstance(data, Iterable)) or isinstance(data, str | bytes):
            raise ConfigError(
                "runner.Stream takes a Dataset, a DataLoader, a tuple of tensors or any iterable of samples, "
                f"not a {type(data).__name__}."
            )
        if isinstance(data, Stream):
            per_rank = per_rank or data.per_rank
            batched = batched or data.batched
            replay = replay or data.replay
            data = data.data
        self.data: Any = data
        self.per_rank: bool = per_rank
        self.batched: bool = batched
        self.replay: bool = replay

    def __getattr__(self, name: str) -> Any:
        """Code that looks at `loader.dataset` still finds the data set's attributes."""
        if name == "data" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.data, name)


class _IterableStream(Stream, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        yield from self.data


class _SizedStream(_IterableStream):
    def __len__(self) -> int:
        return len(self.data)

    def __bool__(self) -> bool:
        return True  # a DataLoader has __len__ even where it has no length


class _IndexedStream(Stream):
    def __len__(self) -> int:
        return len(self.data[0] if is_tensors(self.data) else self.data)

    def __getitem__(self, index: Any) -> Any:
        return tuple(tensor[index] for tensor in self.data) if is_tensors(self.data) else self.data[index]


def is_tensors(data: object) -> bool:
    return isinstance(data, tuple) and bool(data) and all(hasattr(item, "shape") for item in data)


def is_indexed(data: object) -> bool:
    if isinstance(data, IterableDataset | DataLoader):
        return False
    return hasattr(data, "__len__") and hasattr(data, "__getitem__")
