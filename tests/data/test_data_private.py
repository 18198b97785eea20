"""Each private API in data/private.py, against the installed libraries."""

import multiprocessing
import signal
import time

import webdataset as wds
from torch.utils.data import DataLoader, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from runner.data import private


def loader_of(dataset, **options):
    return DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="fork", **options)


class Told:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return get_worker_info().dataset


def test_a_loader_process_can_be_told_of_another_data_set():
    loader = loader_of(Told(), worker_init_fn=lambda _: private.set_worker_dataset("another"))
    assert list(loader) == ["another"], "WorkerInfo.dataset can no longer be set"


def test_persistent_processes_are_found_and_stopped():
    before = set(multiprocessing.active_children())
    loader = loader_of([1, 2], persistent_workers=True)
    assert private.persistent_iterator(loader) is None, "DataLoader._iterator is set before the first epoch"
    batches = iter(loader)
    assert list(batches) == [1, 2]
    assert private.persistent_iterator(loader) is batches, "DataLoader._iterator is no longer its iterator"
    (process,) = set(multiprocessing.active_children()) - before
    private.stop_processes(batches)
    assert not process.is_alive(), "_shutdown_workers no longer ends persistent processes"


class Blocked(Told):
    def __init__(self):
        self.has_begun = multiprocessing.get_context("fork").Event()

    def __getitem__(self, index):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self.has_begun.set()
        time.sleep(60)


def test_a_blocked_process_that_ignores_sigterm_is_killed():
    before = set(multiprocessing.active_children())
    dataset = Blocked()
    batches = iter(loader_of(dataset))
    (process,) = set(multiprocessing.active_children()) - before
    try:
        private.kill_when_blocked(batches)
        assert dataset.has_begun.wait(60)
        private.stop_processes(batches)
        type(process).join(process, 30)
        assert process.exitcode == -signal.SIGKILL, "_shutdown_workers no longer calls terminate on each of _workers"
    finally:
        process.kill()


def test_a_stateful_data_loader_forgets_the_state_that_it_was_given():
    loader = StatefulDataLoader(range(4), batch_size=2, shuffle=True)
    assert private.is_torchdatas(loader.batch_sampler, "BatchSampler")
    assert private.is_torchdatas(loader.sampler, "RandomSampler")
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    private.empty_the_state(loader)
    assert loader.state_dict() == {} and len(list(loader)) == 2, "the state no longer waits in next_iter_state"


def test_the_stages_of_a_webdataset_pipeline_are_known():
    shards = wds.WebDataset("0.tar", resampled=True, shardshuffle=False, detshuffle=True).shuffle(4).shuffle(4, seed=1)
    mixed = wds.RoundRobin([wds.RandomMix([shards.listed(2).unlisted()])])
    stages = private.web_stages(wds.WebLoader(mixed, batch_size=2).unbatched())
    assert [each.name for each in stages] == [
        *["PIPELINE", "MIX", "MIX", "PIPELINE", "RESAMPLING", "ONE_RANK_ONLY", "COUNTING_SHUFFLE", "UNSEEDED_SHUFFLE"],
        *["BATCHING", "UNBATCHING"] * 2,
    ]
    assert list(private.with_seed(wds.shuffle(8), 3)(iter(range(8)))) == list(wds.shuffle(8, seed=3)(iter(range(8))))


def test_a_hugging_face_stream_is_seen_to_have_used_its_state():
    import datasets

    stream = datasets.Dataset.from_dict({"n": range(3)}).to_iterable_dataset()
    next(iter(stream))
    stream.load_state_dict(stream.state_dict())
    twice = (row["n"] for _ in range(2) for row in stream)
    assert list(private.using_states_once([stream], twice)) == [1, 2, 0, 1, 2], "_state_dict is no longer made anew"


def test_a_stateful_distributed_sampler_is_rewound():
    sampler = StatefulDistributedSampler(range(4), 1, 0)
    whole = list(sampler)
    sampler.load_state_dict(sampler.state_dict())
    private.rewind(sampler)
    assert private.is_stateful_distributed(sampler) and list(sampler) == whole, "its position is not next_yielded"
