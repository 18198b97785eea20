"""What a user's `data` amounts to: a data set, how to collate it and who decides its order."""

import copy
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from propcache.api import cached_property
from torch.utils import data as torch_data

from runner.common.errors import ConfigError
from runner.common.log import warn
from runner.data import accelerate, contents, own_generators, private, unkept_state
from runner.data.cache import Residence, on_device
from runner.data.stream import Stream, is_indexed, is_tensors
from runner.introspection.accessors import has_state
from runner.introspection.walk import Part
from runner.lifecycle.pipelines import is_ray_dataset, is_ray_iterator


class Tensors:
    """Tensors with one row for each sample, from which a batch is a single indexing."""

    def __init__(
        self, tensors: Iterable[Any], pack: Callable[[Iterable[Any]], Any], residence: Residence | None = None
    ) -> None:
        self.tensors = [torch.as_tensor(tensor) for tensor in tensors]
        self.pack = pack
        lengths = [len(tensor) if tensor.ndim else None for tensor in self.tensors]
        if len(set(lengths)) != 1 or None in lengths:
            raise ConfigError(
                f"The tensors of a data set need one row for each sample, but their lengths are {lengths}."
            )
        self.device = residence.device if residence and residence.admit(self.tensors) else None

    def __len__(self) -> int:
        return len(self.tensors[0])

    def rows(self, indices: list[int]) -> Any:
        places = np.array(indices)
        return self.select(torch.from_numpy(np.where(places < 0, places + len(self), places)))

    def select(self, index: torch.Tensor) -> Any:
        """The rows at indices that are not negative."""
        if not self.device:
            return self.pack(
                [each.index_select(0, index if each.is_cpu else index.to(each.device)) for each in self.tensors]
            )
        index = self.device.pin(index).to(self.device.torch, non_blocking=True)
        return self.pack(on_device(tensor, self.device.torch).index_select(0, index) for tensor in self.tensors)


@dataclass
class Source:
    """A data set, with what its DataLoader and its `runner.Stream` say about how to read it."""

    dataset: Any
    loader: torch_data.DataLoader[Any] | None = None
    workers: int = 0
    # What runner.Stream states.
    stated: bool = False
    per_rank: bool = False
    batched: bool = False
    replay: bool = False
    is_older: bool = False  # its run began before the runner knew torchdata and webdataset, and keeps its order
    is_one_of_several: bool = False
    given: Any = None  # the user's own object, where `dataset` has only the tensors of its TensorDataset

    @classmethod
    def of(cls, data: Any, residence: Residence | None = None, *, is_older: bool = False) -> "Source":
        """A tuple of tensors stays on the device if `residence` admits it."""
        source = cls(data, is_older=is_older)
        source._unwrap(residence)
        source._check()
        return source

    def renewed(self) -> "Source":
        """This one, unless the user's code has since replaced a TensorDataset's tensors or its collate function."""
        if self.given is None:
            return self
        new = Source.of(self.given, is_older=self.is_older)
        is_same = new.given is not None and list(map(id, new.dataset.tensors)) == list(map(id, self.dataset.tensors))
        return self if is_same else new

    def _unwrap(self, residence: Residence | None) -> None:
        given = self.dataset
        self._take_statements()
        # Where the stream is a loader's own batches, the loader itself is read.
        if isinstance(self.dataset, torch_data.DataLoader) and not (self.batched and _forms_batches(self.dataset)):
            self._take_loader()
            self._take_statements()
        if not self.is_older:
            self._take_what_a_pipeline_shows()
        if is_tensors(self.dataset) and not self.batched:
            if self.loader is None:
                self.dataset = Tensors(self.dataset, tuple, residence)
            elif self.stated:
                self.dataset = torch_data.TensorDataset(*map(torch.as_tensor, self.dataset))
        if type(self.dataset) is torch_data.TensorDataset and self.stacked:
            self.dataset = Tensors(self.dataset.tensors, list)
            self.workers = 0
            self.given = given

    def _take_statements(self) -> None:
        if isinstance(self.dataset, Stream):
            stream = self.dataset
            self.dataset = stream.data
            self.stated = True
            self.per_rank |= stream.per_rank
            self.batched |= stream.batched
            self.replay |= stream.replay

    def _take_what_a_pipeline_shows(self) -> None:
        if self.loader is None and private.is_batched_pipeline(self.dataset):
            self.batched = True
        if private.is_resampled(self.dataset) and not self.stated:
            self.stated = True
            self.per_rank = True

    def _take_loader(self) -> None:
        loader = self.dataset
        is_stock = type(loader).__iter__ is torch_data.DataLoader.__iter__
        if accelerate.is_prepared(loader):
            loader = loader if self.per_rank else accelerate.undivided(loader)
        elif not is_stock and not private.is_torchdatas(loader, "StatefulDataLoader"):
            name = type(loader).__name__
            warn(
                f"{name}.__iter__ is not called: the runner reads the loader's data set and collate_fn. "
                "To train on its own batches, wrap it in runner.Stream(loader, batched=True)."
            )
        self.dataset = loader.dataset
        self.loader = loader
        self.workers = loader.num_workers
        self.batched |= not _forms_batches(loader)

    def _check(self) -> None:
        data = self.dataset
        if self.loader is None and isinstance(data, list | tuple | dict):
            items = data.values() if isinstance(data, dict) else data[:8]
            if any(isinstance(item, torch_data.DataLoader | Stream) for item in items):
                raise ConfigError(
                    "Several loaders at once are supported only by run.fit. "
                    "Join their data sets with StackDataset or ConcatDataset."
                )
        if not (is_indexed(data) or self.iterable or isinstance(data, Tensors)):
            hint = " Wrap any other iterable in runner.Stream." if isinstance(data, Iterable) else ""
            if is_ray_iterator(data):
                raise ConfigError(
                    "This iterator of Ray Data would run the pipeline once for each worker. Pass the ray.data.Dataset "
                    "itself, whose batches are like those of iter_torch_batches."
                )
            raise ConfigError(
                f"Expected a Dataset with a length, a DataLoader or a tuple of tensors, not a {self.name}.{hint}"
            )
        if self.batched and self.batch_sampler is not None:
            raise ConfigError(f"{self.name} yields ready batches, so its loader cannot have a batch sampler.")

    @property
    def name(self) -> str:
        return "The set of tensors" if isinstance(self.dataset, Tensors) else type(self.dataset).__name__

    @property
    def iterable(self) -> bool:
        if isinstance(self.dataset, torch_data.IterableDataset) or is_ray_dataset(self.dataset):
            return True
        return self.stated and not is_indexed(self.dataset) and not isinstance(self.dataset, Tensors)

    @property
    def stateful(self) -> bool:
        return has_state(self.dataset) and not (self.replay and self.iterable)

    @property
    def contents(self) -> dict[str, Any]:
        """The user's objects that make the batches."""
        data = self.dataset.tensors if isinstance(self.dataset, Tensors) else self.dataset
        return {"data": data, "collate": None if self.stacked else self.collate}

    @cached_property
    def generators(self) -> dict[str, Part]:
        """Those that the data and its samplers had when this was first asked."""
        return own_generators.find(self.contents | {"samplers": self.samplers})

    @property
    def collate(self) -> Callable[[list[Any]], Any]:
        if self.batched:
            if self.loader is None or _forms_batches(self.loader):
                return functools.partial(_only, None)
            return functools.partial(_only, self.loader.collate_fn)
        return torch_data.default_collate if self.loader is None else self.loader.collate_fn

    @property
    def stacked(self) -> bool:
        """Whether torch's default collation makes the batches."""
        return self.collate is torch_data.default_collate

    @property
    def batch_size(self) -> int | None:
        if self.loader is None or self.batched or self.batch_sampler is not None:
            return None
        return self.loader.batch_sampler.batch_size  # type: ignore[union-attr]

    @property
    def drops_last(self) -> bool:
        """Whether the loader would leave out a short last batch."""
        return self.batch_size is not None and self.loader.batch_sampler.drop_last  # type: ignore[union-attr]

    @property
    def batch_sampler(self) -> Any:
        """The user's own, which then decides the global batches."""
        sampler = None if self.loader is None else self.loader.batch_sampler
        is_torchdatas = private.is_torchdatas(sampler, "BatchSampler") and (self.iterable or not self.is_older)
        return None if type(sampler) is torch_data.BatchSampler or is_torchdatas else sampler

    @property
    def loaders_sampler(self) -> Any:
        """What would give the loader its indices one by one, whether or not the runner uses it."""
        if self.loader is None or self.iterable or self.batch_sampler is not None:
            return None
        return getattr(self.loader.batch_sampler, "sampler", self.loader.sampler)

    @property
    def sampler(self) -> Any:
        """The user's own, unless all it does is to visit each sample once, as we do."""
        sampler = self.loaders_sampler
        if self._is_distributed(sampler):
            return sampler if self.per_rank else None
        stock = type(sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler)
        stock = stock or (private.is_torchdatas(sampler, "RandomSampler") and not self.is_older)
        if stock and len(sampler) == len(self.dataset) and not getattr(sampler, "replacement", False):
            return None
        return sampler

    @property
    def asks_for_its_order(self) -> bool:
        """Whether the loader would visit the samples one after another."""
        sampler = self.loaders_sampler
        return type(sampler) is torch_data.SequentialSampler or (self._is_distributed(sampler) and not sampler.shuffle)

    @cached_property
    def knows_its_process(self) -> bool:
        """Whether a stream seems to divide itself among loader processes."""
        if private.hugging_face_streams(self.dataset):
            return True
        return contents.mentions_processes([self.dataset, getattr(self.loader, "worker_init_fn", None)])

    @property
    def samplers(self) -> list[Any]:
        """The user's own sampler or batch sampler, and then the sampler that it wraps."""
        outer = self.sampler if self.batch_sampler is None else self.batch_sampler
        return [each for each in (outer, getattr(outer, "sampler", None)) if each is not None]

    def state_before_reading(self) -> Any:
        """A copy of the data set's state. None for a stream that has none until it is first read."""
        try:
            return copy.deepcopy(self.dataset.state_dict())
        except Exception:
            return None

    def settle_state(self, is_kept: Callable[[Any], bool]) -> None:
        """For a training set, whose state must reach the checkpoints."""
        if self.stateful and self.workers and (obstacle := self._obstacle_to_processes()):
            warn(f"{self.name} has state, {obstacle}")
            self.workers = 0
        if private.is_torchdatas(self.loader, "StatefulDataLoader"):
            private.empty_the_state(self.loader)
        unkept_state.check(None if self.iterable else self.dataset, self.samplers, self.loader, is_kept)

    def _is_distributed(self, sampler: object) -> bool:
        is_torchdatas = private.is_torchdatas(sampler, "StatefulDistributedSampler") and not self.is_older
        return type(sampler) is torch_data.DistributedSampler or is_torchdatas

    def _obstacle_to_processes(self) -> str | None:
        """The end of a warning, with its remedy."""
        if not self.iterable:
            return (
                "which loader processes would each change a copy of, so it is read in the worker itself. "
                "Set num_workers=0."
            )
        if self.is_older:
            return (
                "and the release that began this run read it in the worker itself. It still is, to keep its order. "
                "A new run, with init.from, can use its loader processes."
            )
        if self.workers > 1 and not self.knows_its_process:
            return (
                "and does not seem to divide itself among loader processes, which would each give every sample. So "
                "it is read in the worker itself. Divide it by the id and num_workers of get_worker_info(), or set "
                "num_workers to 0 or 1."
            )
        return None


def _forms_batches(loader: torch_data.DataLoader[Any]) -> bool:
    return loader.batch_sampler is not None


def _only(convert: Callable[[Any], Any] | None, items: list[Any]) -> Any:
    return items[0] if convert is None else convert(items[0])
