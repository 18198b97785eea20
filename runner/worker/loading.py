"""Reading samples, in this process or in a DataLoader's, with randomness that depends on neither."""

import contextlib
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import StackDataset, Subset

from runner.worker import loader_processes
from runner.worker.seeding import seed_cpu
from runner.worker.source import Source, Tensors

_STAND_INS = 16


class Request(NamedTuple):
    indices: list[int]
    seed: int  # of the lap
    position: int  # of the first sample, in the lap


class Loaded(NamedTuple):
    batch: Any
    size: int
    fault: str | None = None  # why the batch is only a stand-in


@dataclass
class _Reader:
    dataset: Any
    collate: Callable[[list[Any]], Any]
    tolerant: bool

    def __getitem__(self, request: Request) -> Loaded:
        try:
            return Loaded(self._read(request), len(request.indices))
        except Exception as error:
            # The user's loop still gets a batch, so that its schedulers advance. The update is skipped.
            for shift in range(1, _STAND_INS + 1) if self.tolerant else ():
                others = [
                    (index + shift * len(request.indices) + shift) % len(self.dataset) for index in request.indices
                ]
                with contextlib.suppress(Exception):
                    batch = self._read(request._replace(indices=others))
                    return Loaded(batch, len(others), f"{type(error).__name__}: {error}")
            raise

    def _read(self, request: Request) -> Any:
        if isinstance(self.dataset, Tensors):
            return self.dataset.rows(request.indices)
        if _fetches_batches(self.dataset):
            seed_cpu(request.seed, request.position)
            return self.collate(self.dataset.__getitems__(request.indices))
        samples = []
        for position, index in enumerate(request.indices, request.position):
            seed_cpu(request.seed, position)
            samples.append(self.dataset[index])
        return self.collate(samples)


def _fetches_batches(dataset: Any) -> bool:
    """torch's wrappers have the method whether or not what they wrap does."""
    if type(dataset) is Subset:
        return _fetches_batches(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None)) and not isinstance(dataset, Subset | StackDataset)


def load(source: Source, requests: Iterable[Request], *, tolerant: bool = False) -> Generator[Loaded, None, None]:
    reader = _Reader(source.dataset, source.collate, tolerant)
    if source.workers and source.loader and source.loader.persistent_workers:
        yield from loader_processes.Crew.of(source, reader).serve(requests)
    elif source.workers:
        yield from loader_processes.read(
            source, reader, 0, sampler=requests, batch_size=None, collate_fn=loader_processes.unchanged
        )
    else:
        for request in requests:
            yield reader[request]


def stream(source: Source, seed: int, chunk: int) -> Generator[Any, None, None]:
    """The samples of an iterable data set."""
    if source.workers:
        for samples in loader_processes.read(
            source, source.dataset, seed, batch_size=chunk, collate_fn=loader_processes.unchanged
        ):
            yield from samples
    else:
        yield from source.dataset
