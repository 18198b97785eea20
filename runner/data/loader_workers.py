"""A DataLoader's processes: starting them so that they end with the worker, and keeping those that are to stay."""

import os
import signal
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from runner.common.log import warn
from runner.common.processes import JOB_SIGNALS, end_with_parent, is_running
from runner.common.seeds import derive
from runner.data import contents, private
from runner.data.source import Source
from runner.device import gpu_in_use
from runner.introspection.change_detection import Snapshot
from runner.watchdog.loaders import offer_stack


def unchanged(value: Any) -> Any:
    return value


def read(source: Source, dataset: Any, seed: int, **options: Any) -> Generator[Any, None, None]:
    """One pass in new processes, with the settings of the user's loader and these `options` of a DataLoader."""
    batches = _started(_loader(source, dataset, seed, **options))
    try:
        yield from batches
    finally:
        private.stop_processes(batches)  # a traceback may keep the iterator alive, and its processes with it


def warn_if_alike(source: Source, first: list[Any], second: list[Any]) -> None:
    """Of a stream's first samples in two processes."""
    if contents.fingerprint(first) != contents.fingerprint(second):
        return
    may_be_a_header = len(set(map(contents.fingerprint, first))) == 1
    if not (may_be_a_header and source.knows_its_process):
        warn(
            f"The {source.workers} loader processes of {source.name} give the same samples, so each comes "
            f"{source.workers} times. Divide it by the id and num_workers of get_worker_info(), or set num_workers to "
            "0 or 1."
        )


class PersistentWorkers:
    """Loader processes that stay for later epochs, for as long as their copy of the data set is seen to be current."""

    def __init__(self, source: Source, reader: Any, seed: int) -> None:
        assert source.loader is not None
        self.parts = reader.dataset, source.loader.collate_fn
        self.snapshot = Snapshot(self.parts)
        self.manner = reader.manner
        self.busy = False
        self._requests: list[Iterable[Any]] = [()]
        sampler = _Latest(self._requests)
        self.loader = _loader(
            source, reader, seed, sampler=sampler, batch_size=None, collate_fn=unchanged, persistent_workers=True
        )

    @staticmethod
    def of(source: Source, reader: Any, seed: int) -> "PersistentWorkers":
        """Those of the user's loader if they will do, and otherwise new ones."""
        workers = _by_loader.get(source.loader)
        if workers:
            if workers.busy or workers.manner != reader.manner:  # one loader for training and for validation
                return PersistentWorkers(source, reader, seed)
            if workers.parts[0] is reader.dataset and not workers.snapshot.change(workers.parts):
                return workers
            workers.stop()
        _by_loader[source.loader] = PersistentWorkers(source, reader, seed)
        return _by_loader[source.loader]

    def serve(self, requests: Iterable[Any]) -> Generator[Any, None, None]:
        self._requests[0] = requests
        self.busy = True
        try:
            if private.persistent_iterator(self.loader) is None:
                yield from _started(self.loader)
            else:
                yield from self.loader
        finally:
            self.busy = False
            if self not in _by_loader.values():
                self.stop()

    def stop(self) -> None:
        batches = private.persistent_iterator(self.loader)
        if batches is not None:
            private.stop_processes(batches)


@dataclass
class _Latest:
    """A sampler that gives whatever was last put into its list."""

    requests: list[Iterable[Any]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.requests[0])


_by_loader: weakref.WeakKeyDictionary[Any, PersistentWorkers] = weakref.WeakKeyDictionary()


def stop_persistent() -> None:
    while _by_loader:
        _, workers = _by_loader.popitem()
        workers.stop()


def _loader(source: Source, dataset: Any, seed: int, **options: Any) -> DataLoader[Any]:
    assert source.loader is not None
    for name in ("prefetch_factor", "timeout", "multiprocessing_context"):
        options[name] = getattr(source.loader, name)
    return DataLoader(
        dataset,
        num_workers=source.workers,
        pin_memory=source.loader.pin_memory and gpu_in_use() is not None and not source.iterable,
        worker_init_fn=_Start(source.dataset, source.loader.worker_init_fn),
        generator=torch.Generator().manual_seed(derive(seed, "loader")),
        **options,
    )


def _started(loader: DataLoader[Any]) -> Iterator[Any]:
    # The processes inherit the mask, which spares them until _Start. A fork server would keep it for good.
    method = (loader.multiprocessing_context or torch.multiprocessing).get_start_method()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, () if method == "forkserver" else JOB_SIGNALS)
    try:
        batches = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    private.kill_when_blocked(batches)
    return batches


@dataclass
class _Start:
    """The `worker_init_fn` of a loader process, which ends by calling the user's."""

    dataset: Any
    then: Callable[[int], None] | None
    worker: int = field(default_factory=os.getpid)

    def __call__(self, number: int) -> None:
        # A signal for the whole command must leave the loader alive until the last step is saved,
        # and a killed worker must leave none behind, even a blocked one.
        for each in JOB_SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
        end_with_parent()
        private.let_the_fork_server_end()  # which is the parent then, and so ends with the worker
        if not is_running(self.worker):  # it died before that took effect
            os._exit(1)
        offer_stack()
        private.set_worker_dataset(self.dataset)
        if self.then:
            self.then(number)
