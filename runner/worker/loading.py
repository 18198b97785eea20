"""Reading samples, in this process or in a DataLoader's, with randomness that depends on neither."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil
import torch
from torch.utils.data import DataLoader, get_worker_info

from runner.core.order import derive
from runner.worker.seeding import seed_cpu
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
        samples = []
        for position, index in enumerate(request.indices, request.position):
            seed_cpu(request.seed, position)
            samples.append(self.dataset[index])
        return self.collate(samples)


def load(source: Source, requests: Iterable[Request], *, tolerant: bool = False) -> Generator[Loaded, None, None]:
    reader = _Reader(source.dataset, source.collate, tolerant)
    if source.workers:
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
    assert source.loader is not None
    for name in ("prefetch_factor", "timeout", "multiprocessing_context"):
        options[name] = getattr(source.loader, name)
    loader = DataLoader(
        dataset,
        num_workers=source.workers,
        pin_memory=source.loader.pin_memory and torch.cuda.is_initialized(),
        worker_init_fn=_Start(source.dataset, source.loader.worker_init_fn),
        generator=torch.Generator().manual_seed(derive(seed, "loader")),
        **options,
    )
    batches: Any = iter(loader)
    for process in batches._workers:
        # torch would wait five seconds for a blocked process, and then send the SIGTERM that ours ignore.
        process.join = lambda timeout=None, join=process.join: join(_EXIT_SECONDS)
        process.terminate = process.kill
    try:
        yield from batches
    finally:
        batches._shutdown_workers()  # a traceback may keep the iterator alive, and its processes with it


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
