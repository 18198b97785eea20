"""What a user's `data` amounts to: a data set, how to collate it and who decides its order."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from runner.core.errors import ConfigError
from runner.core.messages import warn
from runner.core.order import derive
from runner.worker.seeding import seed_cpu
from runner.worker.warm_data import Residence, on_device


class Tensors:
    """Tensors with one row for each sample, from which a batch is a single indexing."""

    def __init__(
        self, tensors: Iterable[Any], pack: Callable[[Iterable[Any]], Any], residence: Residence | None = None
    ) -> None:
        self.tensors, self.pack = [torch.as_tensor(tensor) for tensor in tensors], pack
        lengths = [len(tensor) if tensor.ndim else None for tensor in self.tensors]
        if len(set(lengths)) != 1 or None in lengths:
            raise ConfigError(
                f"The tensors of a data set need one row for each sample, but their lengths are {lengths}."
            )
        self.device = residence.device if residence and residence.admit(self.tensors) else None

    def __len__(self) -> int:
        return len(self.tensors[0])

    def rows(self, indices: list[int]) -> Any:
        index = torch.from_numpy(np.array(indices) % len(self))
        if not self.device:
            return self.pack(tensor.index_select(0, index.to(tensor.device)) for tensor in self.tensors)
        index = self.device.pin(index).to(self.device.torch, non_blocking=True)
        return self.pack(on_device(tensor, self.device.torch).index_select(0, index) for tensor in self.tensors)


@dataclass
class Source:
    dataset: Any
    loader: torch_data.DataLoader[Any] | None = None
    workers: int = 0

    @classmethod
    def of(cls, data: Any, residence: Residence | None = None) -> "Source":
        """A tuple of tensors stays on the device if `residence` admits it."""
        if isinstance(data, torch_data.DataLoader):
            if data.batch_sampler is None:
                raise ConfigError(
                    "A DataLoader with batch_size=None is not supported: the runner forms the batches from samples."
                )
            if type(data).__iter__ is not torch_data.DataLoader.__iter__:
                warn(
                    f"{type(data).__name__}.__iter__ is not called: "
                    "the runner reads the loader's data set and collate_fn."
                )
            source = cls(data.dataset, data, data.num_workers)
        elif isinstance(data, tuple) and data and all(hasattr(item, "shape") for item in data):
            source = cls(Tensors(data, tuple, residence))
        elif isinstance(data, list | tuple | dict) and any(
            isinstance(item, torch_data.DataLoader) for item in (data.values() if isinstance(data, dict) else data[:8])
        ):
            raise ConfigError(
                "Several loaders at once are not supported. Join their data sets with StackDataset or ConcatDataset."
            )
        else:
            source = cls(data)
        if type(source.dataset) is torch_data.TensorDataset and source.stacked:
            source.dataset, source.workers = Tensors(source.dataset.tensors, list), 0
        indexed = hasattr(source.dataset, "__len__") and hasattr(source.dataset, "__getitem__")
        if not (indexed or source.iterable or isinstance(source.dataset, Tensors)):
            raise ConfigError(
                f"Expected a Dataset with a length, a DataLoader or a tuple of tensors, not a {type(data).__name__}."
            )
        return source

    @property
    def iterable(self) -> bool:
        return isinstance(self.dataset, torch_data.IterableDataset)

    @property
    def stateful(self) -> bool:
        return hasattr(self.dataset, "state_dict") and hasattr(self.dataset, "load_state_dict")

    @property
    def collate(self) -> Callable[[list[Any]], Any]:
        return torch_data.default_collate if self.loader is None else self.loader.collate_fn

    @property
    def stacked(self) -> bool:
        return self.collate is torch_data.default_collate

    @property
    def batch_size(self) -> int | None:
        if self.loader is None or self.batch_sampler is not None:
            return None
        return self.loader.batch_sampler.batch_size  # type: ignore[union-attr]

    @property
    def batch_sampler(self) -> Any:
        """The user's own, which then decides the global batches."""
        sampler = None if self.loader is None else self.loader.batch_sampler
        return None if type(sampler) is torch_data.BatchSampler else sampler

    @property
    def sampler(self) -> Any:
        """The user's own, unless all it does is to visit each sample once, as we do."""
        if self.loader is None or self.iterable or self.batch_sampler is not None:
            return None
        sampler = self.loader.batch_sampler.sampler  # type: ignore[union-attr]
        if type(sampler) is torch_data.DistributedSampler:
            return None
        stock = type(sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler)
        return (
            None
            if stock and len(sampler) == len(self.dataset) and not getattr(sampler, "replacement", False)
            else sampler
        )

    def settle_state(self, *, kept: bool) -> None:
        """For a training set, whose state must reach the checkpoints."""
        name = type(self.dataset).__name__
        if self.stateful and self.workers:
            warn(
                f"{name} has state, which loader processes would each change a copy of, so it is read in the worker "
                "itself."
            )
            self.workers = 0
        if self.stateful and not self.iterable and not kept:
            warn(f"{name} has a state_dict, but was not given to run.keep, so a resume will lose its state.")

    def draw(self, lap: int, *seed: int | str) -> list[Any]:
        """One lap of the user's sampler or batch sampler, the same on every rank."""
        sampler = self.sampler if self.batch_sampler is None else self.batch_sampler
        name = type(sampler).__name__
        if not hasattr(sampler, "__len__"):
            raise ConfigError(f"The sampler {name} needs a __len__, which says how long an epoch is.")
        seed_cpu(*seed, lap)
        for each in (sampler, getattr(sampler, "sampler", None)):
            if getattr(each, "num_replicas", 1) != 1:
                raise ConfigError(
                    f"The sampler {name} shards by rank, and so does the runner. Give it num_replicas=1, rank=0."
                )
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(lap)
            if isinstance(generator := getattr(each, "generator", None), torch.Generator):
                generator.manual_seed(derive(*seed, lap))
        drawn = list(itertools.islice(sampler, len(sampler)))
        with _whole_numbers(name):
            if self.batch_sampler is None:
                return list(map(operator.index, drawn))
            return [list(map(operator.index, batch)) for batch in drawn]


@contextlib.contextmanager
def _whole_numbers(sampler: str) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise ConfigError(f"The sampler {sampler} must yield whole-number indices: {error}.") from None
