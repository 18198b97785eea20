"""Reading samples, in this process or in a DataLoader's, with randomness that depends on neither."""

import contextlib
import ctypes
import os
import signal
import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil
import torch
from torch.utils.data import DataLoader, StackDataset, Subset, get_worker_info

from runner.core.order import derive
from runner.worker.seeding import seed_cpu
from runner.worker.snapshot import Snapshot
from runner.worker.source import Source, Tensors

_STAND_INS = 16
_EXIT_SECONDS = 1.0
_PR_SET_PDEATHSIG = 1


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
        yield from _Crew.of(source, reader).serve(requests)
    elif source.workers:
        yield from _in_processes(source, reader, 0, sampler=requests, batch_size=None, collate_fn=_unchanged)
    else:
        for request in requests:
            yield reader[request]


def stream(source: Source, seed: int, chunk: int) -> Generator[Any, None, None]:
    """The samples of an iterable data set."""
    if source.workers:
        for samples in _in_processes(source, source.dataset, seed, batch_size=chunk, collate_fn=_unchanged):
            yield from samples
    else:
        yield from source.dataset


def _unchanged(value: Any) -> Any:
    return value


def _in_processes(source: Source, dataset: Any, seed: int, **options: Any) -> Generator[Any, None, None]:
    batches = _started(_loader(source, dataset, seed, **options))
    try:
        yield from batches
    finally:
        batches._shutdown_workers()  # a traceback may keep the iterator alive, and its processes with it


class _Crew:
    """Loader processes that stay for later epochs, for as long as their copy of the data set is seen to be current."""

    def __init__(self, source: Source, reader: _Reader) -> None:
        self.parts = reader.dataset, reader.collate
        self.snapshot, self.tolerant, self.busy = Snapshot(self.parts), reader.tolerant, False
        self.requests: list[Iterable[Request]] = [()]
        sampler = _Latest(self.requests)
        self.loader = _loader(
            source, reader, 0, sampler=sampler, batch_size=None, collate_fn=_unchanged, persistent_workers=True
        )

    @staticmethod
    def of(source: Source, reader: _Reader) -> "_Crew":
        crew = _crews.get(source.loader)
        if crew and (crew.busy or crew.tolerant != reader.tolerant):  # one loader for training and for validation
            return _Crew(source, reader)
        if not crew or crew.parts[0] is not reader.dataset or crew.snapshot.change(crew.parts):
            if crew:
                crew.dismiss()
            crew = _crews[source.loader] = _Crew(source, reader)
        return crew

    def serve(self, requests: Iterable[Request]) -> Generator[Loaded, None, None]:
        self.requests[0], self.busy = requests, True
        try:
            yield from _started(self.loader) if self.loader._iterator is None else iter(self.loader)
        finally:
            self.busy = False
            if self not in _crews.values():
                self.dismiss()

    def dismiss(self) -> None:
        if self.loader._iterator is not None:
            self.loader._iterator._shutdown_workers()


@dataclass
class _Latest:
    requests: list[Iterable[Request]]

    def __iter__(self) -> Iterator[Request]:
        return iter(self.requests[0])


_crews: weakref.WeakKeyDictionary[Any, _Crew] = weakref.WeakKeyDictionary()


def dismiss_crews() -> None:
    while _crews:
        _crews.popitem()[1].dismiss()


def _loader(source: Source, dataset: Any, seed: int, **options: Any) -> Any:
    assert source.loader is not None
    for name in ("prefetch_factor", "timeout", "multiprocessing_context"):
        options[name] = getattr(source.loader, name)
    return DataLoader(
        dataset,
        num_workers=source.workers,
        pin_memory=torch.cuda.is_initialized() and not source.iterable,
        worker_init_fn=_Start(source.dataset, source.loader.worker_init_fn),
        generator=torch.Generator().manual_seed(derive(seed, "loader")),
        **options,
    )


def _started(loader: DataLoader[Any]) -> Any:
    batches: Any = iter(loader)
    for process in batches._workers:
        # torch would wait five seconds for a blocked process, and then send the SIGTERM that ours ignore.
        process.join = lambda timeout=None, join=process.join: join(_EXIT_SECONDS)
        process.terminate = process.kill
    return batches


@dataclass
class _Start:
    dataset: Any
    then: Callable[[int], None] | None
    worker: int = field(default_factory=os.getpid)

    def __call__(self, number: int) -> None:
        # A signal for the whole command must leave the loader alive until the last step is saved,
        # and a killed worker must leave none behind, even a blocked one.
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, signal.SIG_IGN)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if not _is_alive(self.worker):  # it died before that took effect
            os._exit(1)
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self.then:
            self.then(number)


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
