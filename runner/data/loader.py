"""Reading samples, in this process or in a DataLoader's, with randomness that depends on neither."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, IterDataPipe, StackDataset, Subset, default_collate

from runner.data import batches, loader_workers, own_generators, seeded_samples, web_pipelines
from runner.data.shard_samples import Decoder
from runner.data.source import Source, Tensors
from runner.device.rng import seed_cpu

_STAND_INS = 16


class Request(NamedTuple):
    """The samples of one batch, and what their seeds are made from."""

    indices: list[int]
    seed: int  # of the lap
    position: int  # of the first sample, in the lap
    slices: tuple[int, ...] = ()  # the sizes of parts that are to be read by themselves. The batch is then their list.


class Loaded(NamedTuple):
    """A collated batch, with its number of samples."""

    batch: Any
    size: int
    fault: str | None = None  # why the batch is only a stand-in
    layout: batches.Layout | None = None


class Manner(NamedTuple):
    """How batches are read."""

    tolerant: bool = False  # a batch that cannot be read gets a stand-in
    splits: bool = False  # batches may be cut into micro-batches
    seeds_own_generators: bool = True  # in loader processes, whose copies of them no checkpoint can reach
    always_seeds_them: bool = False  # in this process too, where what they draw would depend on the rank's share
    indexes_at_once: bool = False  # a request's whole list is one index, which gives a ready batch


@dataclass
class _Reader:
    """A data set whose index is a whole request. None is an idle turn of a loader process."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    manner: Manner
    generators: dict[str, own_generators.RandomGenerator] | None = (
        None  # those to seed. They are looked for after worker_init_fn.
    )

    def __getitem__(self, request: Request | None) -> Loaded | None:
        if request is None:
            return None
        if not request.slices:
            return self._load(request)
        starts = itertools.accumulate(request.slices, initial=0)
        parts = [
            self._load(Request(request.indices[start:stop], request.seed, request.position + start))
            for start, stop in itertools.pairwise(starts)
        ]
        return Loaded(parts, len(request.indices))

    def _load(self, request: Request) -> Loaded:
        try:
            if self.generators is None:
                return self._read_first(request)
            return self._read(request)
        except Exception as error:
            stand_in = self._stand_in(request) if self.manner.tolerant else None
            if stand_in is None:
                raise
            notes = getattr(error, "__notes__", [])
            return stand_in._replace(fault=" ".join([f"{type(error).__name__}: {error}", *notes]))

    def _stand_in(self, request: Request) -> Loaded | None:
        """The user's loop still gets a batch, so that its schedulers advance. The update is skipped."""
        for others in self._others(request.indices):
            with contextlib.suppress(Exception):
                return self._read(request._replace(indices=others))
        return None

    def _others(self, indices: list[Any]) -> Iterator[list[Any]]:
        if isinstance(self.dataset, Decoder):
            yield from self.dataset.stand_ins(indices)
            return
        for shift in range(1, _STAND_INS + 1):
            step = shift * len(indices) + shift
            yield [(index + step) % len(self.dataset) for index in indices]

    def _read_first(self, request: Request) -> Loaded:
        """A data set may make its generator when it first needs one. The batch is then read again, with it seeded."""
        before = self._find_generators()
        self.generators = before
        loaded = self._read(request)
        self.generators = self._find_generators()
        return loaded if self.generators.keys() == before.keys() else self._read(request)

    def _find_generators(self) -> dict[str, own_generators.RandomGenerator]:
        found = own_generators.find({"data": self.dataset, "collate": self.collate})
        return {name: part.value for name, part in found.items()}

    def _read(self, request: Request) -> Loaded:
        if isinstance(self.dataset, Tensors):
            return Loaded(self.dataset.rows(request.indices), len(request.indices))
        if self.manner.indexes_at_once:
            self._seed(request.seed, request.position)
            samples = [self.dataset[request.indices]]
        elif _fetches_batches(self.dataset) and not any(isinstance(each, list) for each in request.indices[:1]):
            self._seed(request.seed, request.position)
            samples = self.dataset.__getitems__(request.indices)
        else:
            samples = seeded_samples.read(
                self.dataset, request.indices, request.seed, request.position, self._seed, has_own=bool(self.generators)
            )
        return collated(samples, len(request.indices), self.collate, splits=self.manner.splits)

    def _seed(self, *parts: int) -> None:
        seed_cpu(*parts)
        if self.generators:
            for name, generator in self.generators.items():
                own_generators.seed(generator, *parts, name)


def collated(samples: Any, size: int, collate: Callable[[list[Any]], Any], *, splits: bool) -> Loaded:
    if not splits or collate is default_collate or not isinstance(samples, list):
        return Loaded(collate(samples), size)
    batch = collate(list(samples))
    return Loaded(batch, size, layout=batches.layout(batch, samples, collate))


def _fetches_batches(dataset: object) -> bool:
    """torch's wrappers have the method whether or not what they wrap does."""
    if type(dataset) is Subset:
        return _fetches_batches(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None)) and not isinstance(dataset, Subset | StackDataset)


def load(
    source: Source, requests: Iterable[Request], manner: Manner, *, seed: int, first: int = 0
) -> Generator[Loaded, None, None]:
    """`seed` is the loader processes'. `first` is the first request's number in its lap."""
    seeds_own = bool(source.workers) and manner.seeds_own_generators
    reader = _Reader(source.dataset, source.collate, manner, None if seeds_own or manner.always_seeds_them else {})
    if not source.workers:
        loaded: Generator[Loaded | None, None, None] = (reader[request] for request in requests)
    else:
        # Processes take turns. Idle turns give each batch to the process that a whole lap would give it to.
        idle = first % source.workers if seeds_own else 0
        turns = itertools.chain(itertools.repeat(None, idle), requests)
        if stays(source):
            loaded = loader_workers.PersistentWorkers.of(source, reader, seed).serve(turns)
        else:
            loaded = _in_new_processes(source, reader, turns, seed)
    with contextlib.closing(loaded):
        for each in loaded:
            if each is not None:
                yield each


def load_once(source: Source, requests: list[Request]) -> list[Any]:
    """Uncollated samples. A set that has loader processes is read in them, since it may open files that they need."""
    reader = _Reader(source.dataset, list, Manner(), None if source.workers else {})
    if not source.workers:
        return [reader[request] for request in requests]
    return list(_in_new_processes(source, reader, requests, seed=0))


def _in_new_processes(
    source: Source, reader: _Reader, requests: Iterable[Request | None], seed: int
) -> Generator[Loaded | None, None, None]:
    return loader_workers.read(
        source, reader, seed, sampler=requests, batch_size=None, collate_fn=loader_workers.unchanged
    )


def stays(source: Source) -> bool:
    """Whether the loader asks for processes that outlast an epoch."""
    return source.workers > 0 and source.loader is not None and source.loader.persistent_workers


def stream(source: Source, seed: int, chunk: int, *, lap: int = 0) -> Generator[Any, None, None]:
    """The samples of an iterable data set. `_InProcess` says what `lap` does."""
    dataset = web_pipelines.repeatable(source, lap)
    if not source.workers:
        yield from dataset
        return
    if lap and stays(source) and not isinstance(dataset, IterDataPipe):  # which torch itself divides and seeds
        dataset = _InProcess(dataset, lap)
    chunks = loader_workers.read(source, dataset, seed, batch_size=chunk, collate_fn=loader_workers.unchanged)
    with contextlib.closing(chunks):
        firsts = list(itertools.islice(chunks, min(2, source.workers)))
        if len(firsts) == 2:
            loader_workers.warn_if_alike(source, *firsts)
        while firsts:
            yield from firsts.pop(0)
        for samples in chunks:
            yield from samples


@dataclass
class _InProcess(IterableDataset[Any]):
    """A stream in a loader process."""

    dataset: Any
    lap: int  # where the processes were to stay, and its own generators would have moved on since the first

    def __iter__(self) -> Iterator[Any]:
        for part in own_generators.find(self.dataset).values():
            # From its own state, so that generators which were alike in all processes still are.
            own_generators.seed(part.value, own_generators.checksum(part.value), self.lap)
        return iter(self.dataset)
