"""The private parts of torch's DataLoader (its iterator and its processes), and of the libraries that people load with.

Those libraries need not be installed, so their objects are known by name.
"""

import copy
import multiprocessing.forkserver
import os
from collections.abc import Generator, Iterator
from enum import Enum, auto
from types import FunctionType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from runner.data import contents

_EXIT_SECONDS = 1.0


def stop_processes(batches: Iterator[Any]) -> None:
    """Of the iterator of a loader that has some."""
    batches._shutdown_workers()  # type: ignore[attr-defined]


def persistent_iterator(loader: DataLoader[Any]) -> Iterator[Any] | None:
    """What a loader with `persistent_workers` uses for every epoch, once it has started."""
    return loader._iterator


def kill_when_blocked(batches: Iterator[Any]) -> None:
    """On stopping, torch would wait five seconds for a blocked process, and then send the SIGTERM that ours ignore."""
    for process in batches._workers:  # type: ignore[attr-defined]
        process.join = lambda timeout=None, join=process.join: join(_EXIT_SECONDS)
        process.terminate = process.kill


def let_the_fork_server_end() -> None:
    """In a process that it has started. It lives for as long as any process has this descriptor open."""
    server: Any = multiprocessing.forkserver._forkserver
    if server._forkserver_pid is None and server._forkserver_alive_fd is not None:
        os.close(server._forkserver_alive_fd)
        server._forkserver_alive_fd = None


def set_worker_dataset(dataset: object) -> None:
    """In a loader process, what `get_worker_info().dataset` gives. That record is frozen."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


def is_hugging_face(dataset: object) -> bool:
    return type(dataset).__module__.startswith("datasets.")


def has_shuffle_buffer(dataset: object) -> bool:
    """Other streams give themselves away on a resume. This one is known, which also helps older checkpoints."""
    if not is_hugging_face(dataset):
        return False
    return any(type(part.value).__name__ == "BufferShuffledExamplesIterable" for part in contents.parts(dataset))


def is_batched_hugging_face(dataset: object) -> bool:
    """Whether `batch` has made it. A later `map` may have undone that."""
    if not is_hugging_face(dataset):
        return False
    functions = (part.value for part in contents.parts(dataset) if isinstance(part.value, FunctionType))
    return any(each.__name__ in ("_batch_fn", "_batch_arrow_table") for each in functions)


def is_torchdatas(thing: object, name: str) -> bool:
    """Whether it is of that class of torchdata's, which is torch's with a state, and iterates as that class does."""
    method = getattr(type(thing), "__iter__", None)
    is_theirs = str(getattr(method, "__module__", "")).startswith("torchdata.stateful_dataloader.")
    return is_theirs and getattr(method, "__qualname__", "") == f"{name}.__iter__"


def empty_the_state(loader: Any) -> None:
    """Of a StatefulDataLoader that the runner reads for.

    Asked for its state, it would begin to iterate the data set, and load into it the state that it was last given.
    """
    batches = persistent_iterator(loader)
    if batches is not None and loader.num_workers:  # left to the collector, each process would hold it up for seconds
        stop_processes(batches)
    loader.next_iter_state = None
    loader.load_state_dict({})  # which drops its iterator
    loader.state_dict = dict


class Stage(Enum):
    """The parts of a webdataset pipeline that matter to the runner."""

    PIPELINE = auto()
    MIX = auto()
    LOADER = auto()
    ONE_RANK_ONLY = auto()
    RESAMPLING = auto()
    UNSEEDED_SHUFFLE = auto()
    COUNTING_SHUFFLE = auto()
    BATCHING = auto()
    UNBATCHING = auto()


_WEB_STAGES = {
    "DataPipeline": Stage.PIPELINE,
    "RandomMix": Stage.MIX,
    "RoundRobin": Stage.MIX,
    "single_node_only": Stage.ONE_RANK_ONLY,
    "ResampledShards": Stage.RESAMPLING,
    "_shuffle": Stage.UNSEEDED_SHUFFLE,
    "detshuffle": Stage.COUNTING_SHUFFLE,
    "_batched": Stage.BATCHING,
    "_unbatched": Stage.UNBATCHING,
    "_unlisted": Stage.UNBATCHING,
}


def web_stage(thing: Any) -> Stage | None:
    if type(thing) is DataLoader:
        return Stage.LOADER
    function = thing.f if type(thing).__name__ == "FilterFunction" else thing
    kinds = [function] if isinstance(function, FunctionType) else type(thing).__mro__
    names = [each.__name__ for each in kinds if str(each.__module__).startswith("webdataset.")]
    stage = next((_WEB_STAGES[name] for name in names if name in _WEB_STAGES), None)
    if stage is Stage.UNSEEDED_SHUFFLE:
        seeds = [*thing.args[2:4], thing.kw.get("rng"), thing.kw.get("seed")]
        return stage if all(each is None for each in seeds) else None
    return stage


def with_seed(shuffle: Any, seed: int) -> Any:
    """A copy of an unseeded shuffle of webdataset's."""
    seeded = copy.copy(shuffle)
    seeded.kw = shuffle.kw | {"seed": seed}
    return seeded


def web_stages(thing: Any) -> list[Stage]:
    """Those that a sample passes in a webdataset pipeline, also inside its loader. Empty for any other data."""
    stage = web_stage(thing)
    if stage is Stage.PIPELINE:
        return [stage, *(found for each in thing.pipeline for found in web_stages(each))]
    if stage is Stage.MIX:
        return [stage, *(found for each in thing.datasets for found in web_stages(each))]
    if stage is Stage.LOADER:
        return web_stages(thing.dataset) + ([] if thing.batch_sampler is None else [Stage.BATCHING])
    return [stage] if stage else []


def is_batched_pipeline(thing: object) -> bool:
    """Whether it is webdataset's, and yields batches."""
    if web_stage(thing) not in (Stage.PIPELINE, Stage.MIX):
        return False
    changes = [each for each in web_stages(thing) if each in (Stage.BATCHING, Stage.UNBATCHING)]
    return changes[-1:] == [Stage.BATCHING]


def is_resampled(thing: object) -> bool:
    """Whether it is webdataset's, and each rank and process draws shards of its own."""
    stages = web_stages(thing)
    return stages.count(Stage.RESAMPLING) >= max(1, stages.count(Stage.ONE_RANK_ONLY))


def has_unsplit_shards(thing: object) -> bool:
    """Whether it is webdataset's, and was not told how to split its shards among ranks."""
    return Stage.ONE_RANK_ONLY in web_stages(thing)


def hugging_face_streams(dataset: object) -> list[Any]:
    """The data set itself, or those that it holds."""
    values = [dataset] if is_hugging_face(dataset) else [part.value for part in contents.parts(dataset)]
    return [each for each in values if is_hugging_face(each) and isinstance(each, IterableDataset)]


def forget_states(dataset: object) -> None:
    """Hugging Face's stream begins at a loaded state whenever it is iterated in that state's epoch."""
    for each in hugging_face_streams(dataset):
        each.load_state_dict({})


def using_states_once(dataset: object, samples: Iterator[Any]) -> Generator[Any, None, None]:
    """A stream may go through one of Hugging Face's again and again. Only its first pass is to begin at the state."""
    loaded = [(each, each._state_dict) for each in hugging_face_streams(dataset) if each._starting_state_dict]
    while loaded:
        try:
            sample = next(samples)
        except StopIteration:
            return
        for stream, before in loaded:
            if stream._state_dict is not before:  # each iterator makes its own
                stream.load_state_dict({})
        loaded = [(stream, before) for stream, before in loaded if stream._starting_state_dict]
        yield sample
    yield from samples


def is_stateful_distributed(sampler: object) -> bool:
    """Whether it is torchdata's sampler of that name, or a subclass."""
    kinds = [each for each in type(sampler).__mro__ if str(each.__module__).startswith("torchdata.")]
    return any(each.__name__ == "StatefulDistributedSampler" for each in kinds)


def rewind(sampler: Any) -> None:
    """A StatefulDistributedSampler leaves out as many indices as its loaded state has given."""
    sampler.next_yielded = None
