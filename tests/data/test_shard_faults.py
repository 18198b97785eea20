"""What goes wrong around a `runner.Shards`: its arguments, its items, and its `read` and `decode`."""

import errno
import functools
import gc
import gzip
import os
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import kit
import numpy as np
import pytest
import shard_kit
import torch
from harness import assert_same_run, wait_for
from shard_kit import LENGTHS, counts, flat, steps, train
from torch.utils.data import DataLoader, IterableDataset

import runner
from runner.common.processes import is_running
from runner.data import shard_forks, shard_lane, shard_samples


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("data/*.tar", open), r"a list of items, not the single 'data/\*.tar'"),
        (([], open), "was given no items"),
        (({"a", "b"}, open), "A set has no fixed order"),
        ((7, open), "not a int"),
        ((["a"], "a"), "`read` of runner.Shards must be a function"),
        ((["a"], open, 1000), "`decode` of runner.Shards must be a function"),
        ((["a"], open, None, True), "how many samples are mixed at a time, such as 1000. It cannot be True"),
        ((["a"], open, None, -1), "It cannot be -1"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(runner.ConfigError, match=message):
        runner.Shards(*arguments)


class Odd(runner.Shards):
    def __iter__(self):
        return (each for each in super().__iter__() if each % 2)


MISUSES = {
    "subclass": lambda: Odd(["a"], lambda item: range(99)),
    "folders": lambda: runner.Shards([f"rank{kit.rank()}/{each}" for each in "ab"], lambda item: range(99)),
    "returns nothing": lambda: runner.Shards(["a"], lambda item: None),
    "returns text": lambda: runner.Shards(["a"], lambda item: "text"),
    "cannot be sent": lambda: runner.Shards(["a"], lambda item: [0, threading.Lock()]),
    "empty": lambda: runner.Shards(["a", "b"], lambda item: [], shuffle=8),
    "short": lambda: runner.Shards(["a", "b"], lambda item: range(3)),
    "per rank": lambda: runner.Stream(runner.Shards(["a"], lambda item: range(99)), per_rank=True),
    "divided": lambda: runner.Shards(["a", "b", "c"][kit.rank() :: 2], lambda item: range(99)),
}


def misused(run, cfg):
    for _ in run.batches(MISUSES[cfg.misuse]()):
        pass


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        ("returns nothing", "must yield an item's samples, or return a list of them. For 'a' it returned a NoneType"),
        ("returns text", "For 'a' it returned a str"),
        ("cannot be sent", "Sample 1 of 'a' cannot be sent to the worker that trains on it"),
        ("empty", "have 0 samples, too few for one batch. Does `read` yield them"),
        ("short", "have 6 samples, too few for one batch. Lower train.batch_size"),
        ("per rank", "cannot be per_rank"),
        ("subclass", r"Odd.__iter__ would not be called"),
        ("folders", "The 2 items of runner.Shards on rank 1 are not the 2 of rank 0"),
        ("divided", "The 1 items of runner.Shards on rank 1 are not the 2 of rank 0"),
    ],
)
def test_a_misuse_is_named(lab, misuse, message):
    with pytest.raises(runner.ConfigError, match=message):
        train(lab, misused, ranks=2 if misuse in ("divided", "folders") else 1, misuse=misuse)


def test_a_passing_fault_is_retried_with_a_message_and_leaves_no_trace(lab, capfd):
    twin = train(lab.twin())
    lab.plan("network", step=12, where="read", times=2)
    lab.plan("bug", step=40, where="read")
    run = train(lab)
    assert_same_run(run, twin)
    assert run.summary()["attempts"] == 1 and counts(lab, "decoded") == counts(lab.twin(), "decoded")
    warnings = capfd.readouterr().err
    assert (
        warnings.count("Reading (7, 19) failed at its sample 5 (ConnectionResetError: a planted outage). Trying") == 1
    )
    assert "Reading (37, 48) failed at its sample 3 (ValueError: a planted bug)" in warnings


def test_a_fault_that_outlasts_the_retries_restarts_the_run(lab, monkeypatch):
    monkeypatch.setattr(shard_lane, "_PAUSES", (0.1,))
    lab.plan("network", step=12, where="read", times=2)
    run = train(lab)
    (failure,) = run.summary()["failures"]
    assert failure["kind"] == "transient" and run.state == "finished"


def lines(file):
    with gzip.open(file) as opened:
        yield from map(int, opened)


def of_files(run, cfg):
    for batch in run.batches(runner.Shards(cfg.files, lines)):
        kit.note("batch", [run.step + 1, batch.tolist(), 0])


def compressed(numbers):
    return gzip.compress("".join(f"{each}\n" for each in numbers).encode())


def test_a_corrupt_item_is_named_by_the_rank_that_reads_it(lab):
    lab.write("a.gz", compressed(range(30)))
    lab.write("b.gz", compressed(range(30))[:-12])
    with pytest.raises(runner.RunFailed, match=r"(?s)EOFError on rank 1.*in lines.*reading 'b.gz', at its sample \d+"):
        train(lab, of_files, "train.shuffle=false", ranks=2, files=["a.gz", "b.gz"])
    assert lab.run.summary()["attempts"] == 1


def test_an_item_that_has_shrunk_is_noticed_on_a_resume(lab):
    lab.write("a.gz", compressed(range(60)))
    train(lab, of_files, "train.length=3steps", files=["a.gz"])
    lab.write("a.gz", compressed(range(20)))
    with pytest.raises(runner.ConfigError, match=r"'a.gz' now ends after 20 samples, and it had at least 36"):
        train(lab, of_files, files=["a.gz"])


def moved(run, cfg):
    place = kit.notes("place")[-1]
    for _ in run.batches(runner.Shards([place.format(each) for each in "ab"], lambda item: range(30))):
        pass


def test_the_items_may_move_to_another_folder_or_get_another_query(lab):
    kit.note("place", "/mnt/data/{}/part.tar")
    train(lab, moved, "train.length=2steps")
    kit.note("place", "s3://bucket/{}/part.tar?signature=1")
    assert train(lab, moved).step == 10


def curriculum(run, cfg):
    for epoch in run.epochs():
        folder = ["web", f"copy{run.rank}", "books"][epoch]
        for batch in run.batches(runner.Shards([f"{folder}/a.gz"], lines)):
            kit.note("batch", [run.step + 1, batch.tolist(), 0])


def test_files_of_one_name_in_two_folders_are_told_apart_by_what_they_hold(lab):
    for folder, first in {"web": 0, "copy0": 0, "copy1": 0, "books": 100}.items():
        lab.write(f"{folder}/a.gz", compressed(range(first, first + 60)))
    train(lab, curriculum, "train.length=3ep train.epoch_steps=1", ranks=2)
    assert flat(steps(lab)) == [*range(24), *range(100, 112)]


class Lazy:
    def __init__(self, first):
        self.first = first

    @functools.cached_property
    def samples(self):
        return list(range(self.first, self.first + 24))


def lazily(run, cfg):
    items = [Lazy(first) for first in (0, 24, 48)]
    for _ in run.epochs():
        for batch in run.batches(runner.Shards(items, lambda item: item.samples)):
            kit.note("batch", [run.step + 1, batch.tolist(), 0])


def test_items_that_reading_changes_stay_the_same_items(lab):
    for length in ("3steps", "6steps"):
        train(lab, lazily, f"train.length={length} train.epoch_steps=2", ranks=2)
    assert sorted(flat(steps(lab))) == list(range(72))


def narrowing(run, cfg):
    for epoch in run.epochs():
        read = functools.partial(lambda most, first: range(first, first + most), 12 if epoch else 60)
        for batch in run.batches(runner.Shards(cfg.firsts, read)):
            kit.note("batch", [run.step + 1, batch.tolist(), 0])


@pytest.mark.parametrize(("firsts", "then"), [([0, 100], [100, 0]), ([0], [0, 0])])
def test_a_read_that_filters_more_goes_on_after_an_item_that_is_now_too_short(lab, firsts, then):
    train(lab, narrowing, "train.epoch_steps=2 train.shuffle=false", firsts=firsts)
    assert [batch[0] for batch in steps(lab)] == [0, 12, *then]


def forking(run, cfg):
    both = threading.Barrier(2)

    def read(item):
        both.wait(60)
        if not (child := os.fork()):
            os._exit(item)
        return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])] * 6

    for batch in run.batches(runner.Shards([3, 4], read, shuffle=12)):
        kit.note("batch", [run.step + 1, batch.tolist(), 0])


def test_reads_that_fork_at_once_do_not_wait_for_each_other(lab, monkeypatch):
    monkeypatch.setattr(shard_forks, "_GATE_SECONDS", 3600)
    train(lab, forking, "train.length=1ep guards.hang=30s guards.startup=30s workers.restarts=0")
    assert sorted(flat(steps(lab))) == [3] * 6 + [4] * 6


@pytest.mark.parametrize("loaders", [0, 1])
def test_a_sample_that_cannot_be_decoded_is_named(lab, loaders):
    lab.write("undecodable-9", "")
    lab.write("loaders", str(loaders))
    with pytest.raises(runner.RunFailed, match=r"(?s)not a picture.*in decoding sample 2 of \(7, 19\)"):
        train(lab)


@pytest.mark.parametrize(("ranks", "more", "bad"), [(1, "", range(12, 24)), (2, "train.virtual_workers=12", [14])])
def test_a_batch_that_cannot_be_decoded_counts_as_a_bad_batch(lab, ranks, more, bad, capfd):
    for index in bad:
        lab.write(f"undecodable-{index}", "")
    lab.write("loaders", str(ranks - 1))
    run = train(lab, overrides=f"guards.bad_batches=1 train.shuffle=false train.length=1ep {more}", ranks=ranks)
    assert run.step == 5 and flat(steps(lab)[2:]) == list(range(24, 60))
    sums = [value for _, value in lab.notes("weights", 0)]
    assert sums[0] == sums[1] != sums[2]
    assert re.search(rf"not a picture.* decoding sample {bad[0] - 7} of \(7, 19\)", capfd.readouterr().out)


def slow(run, cfg):
    def read(item):
        for index in range(*item):
            time.sleep(0.1 if index in range(30, 55) else 0)
            if index == 90 and not kit.notes("hung"):
                kit.note("hung", True)
                time.sleep(3600)
            yield index

    for batch in run.batches(runner.Shards([(0, 100)], read, shuffle=28)):
        kit.note("batch", [run.step + 1, batch.tolist(), 0])


@pytest.mark.slow
def test_the_watchdog_ends_a_read_that_hangs_and_not_one_that_is_slow(lab, capfd):
    run = train(lab, slow, "guards.hang=1.5s train.length=1ep", ranks=2)
    (failure,) = run.summary()["failures"]
    assert re.match(r"Rank 0 made no progress .* 'loading data'", failure["message"])
    assert run.state == "finished" and run.step == 8 and lab.notes("hung") == [True]
    assert re.search(
        rf"Reading \(0, 100\) has given no sample for 1 s, at {__file__}:\d+ in read", capfd.readouterr().err
    )


LOCK = threading.Lock()


def read_with_the_lock(item):
    for index in range(*item):
        with LOCK:
            time.sleep(0.01)
        yield index


def decode_with_the_lock(index):
    if not LOCK.acquire(timeout=5):
        raise OSError(errno.EDEADLK, os.strerror(errno.EDEADLK))
    LOCK.release()
    return index


def shares_a_lock(run, cfg):
    shards = runner.Shards([(0, 200)], read_with_the_lock, decode_with_the_lock, shuffle=48)
    for _ in run.batches(DataLoader(shards, batch_size=12, num_workers=1, drop_last=True)):
        pass


def test_loader_processes_are_not_forked_while_read_holds_a_lock(lab):
    assert train(lab, shares_a_lock, "train.length=2steps").step == 2
    assert [thread for thread in threading.enumerate() if thread.name == "runner-shards"] == []


def frames(item):
    """PyAV keeps a converter for each thread, and to destroy one is to wait for threads of its own."""
    import av

    for index in range(*item):
        frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), index, np.uint8), format="bgr24")
        yield int(frame.reformat(32, 32, "rgb24", threads=2).to_ndarray()[0, 0, 0])


def of_a_video(run, cfg):
    for batch in run.batches(DataLoader(runner.Shards([(0, 200)], frames), batch_size=12, num_workers=1)):
        kit.note("batch", [run.step + 1, batch.tolist(), 0])


def forking_after_a_video(run, cfg):
    list(frames((0, 1)))
    forking(run, cfg)


@pytest.mark.parametrize(
    ("main", "samples"), [(of_a_video, list(range(12))), (forking_after_a_video, [3] * 6 + [4] * 6)]
)
def test_a_fork_does_not_destroy_what_a_library_keeps_for_another_thread(lab, main, samples):
    train(lab, main, "train.length=1steps guards.hang=30s guards.startup=30s workers.restarts=0", fork=True)
    assert sorted(flat(steps(lab))) == samples


class Cycle:
    """As PyAV's containers and filter graphs are. Those wait for their threads when they are destroyed."""

    destroyed = 0

    def __init__(self):
        self.itself = self
        self.maker = os.getpid()

    def __del__(self):
        Cycle.destroyed += self.maker != os.getpid()


def leaves_garbage(run, cfg):
    def read(item):
        Cycle()
        return range(*item)

    def decode(index):
        gc.collect()
        return [Cycle.destroyed, gc.isenabled()]

    gc.set_threshold(0)  # so that the garbage is still there at the fork
    gc.enable() if cfg.collects else gc.disable()
    for destroyed, is_on in run.batches(DataLoader(runner.Shards([(0, 12)], read, decode), 12, num_workers=1)):
        kit.note("garbage", [int(destroyed.max()), bool(is_on.all()), gc.isenabled()])


@pytest.mark.parametrize("collects", [True, False])
def test_a_loader_process_leaves_the_garbage_of_read_alone(lab, collects):
    train(lab, leaves_garbage, "train.length=2ep", fork=True, collects=collects)
    assert lab.notes("garbage") == [[0, collects, collects]] * 2


class Stuck:
    """A fork that destroys it never begins its work, as with PyAV's converter."""

    is_armed = False

    def __init__(self):
        self.maker = os.getpid()

    def __del__(self):
        if Stuck.is_armed and self.maker != os.getpid():
            kit.note("stuck", os.getpid())
            time.sleep(120)


def with_a_pool(run, cfg):
    local = threading.local()

    def read(item):
        with ThreadPoolExecutor(1, initializer=lambda: setattr(local, "value", Stuck())) as pool:
            yield from pool.map(int, range(*item))

    for _ in run.batches(DataLoader(runner.Shards([(0, 200)], read), batch_size=12, num_workers=1)):
        Stuck.is_armed = True  # for the second lap, since start-up has a longer limit


@pytest.mark.slow
def test_a_loader_process_that_hangs_in_its_fork_ends_with_the_hung_worker(lab):
    with pytest.raises(runner.RunnerError, match="made no progress"):
        train(lab, with_a_pool, "train.length=2ep guards.hang=3s workers.restarts=0", fork=True)
    (stuck,) = lab.notes("stuck")
    wait_for(lambda: not is_running(stuck), 10)


def frames_from_a_pool(item):
    with ThreadPoolExecutor(1) as pool:
        yield from pool.map(lambda index: next(frames((index, index + 1))), range(*item))


def converted(index):
    return next(frames((index, index + 1)))


def through_a_fork_server(run, cfg):
    converted(0)
    shards = runner.Shards([(0, 200)], frames_from_a_pool, converted)
    for batch in run.batches(DataLoader(shards, 12, num_workers=1, multiprocessing_context="forkserver")):
        kit.note("batch", [run.step + 1, batch.tolist(), 0])


@pytest.mark.slow
def test_a_fork_server_serves_the_uses_of_pyav_that_hang_a_fork(lab):
    train(lab, through_a_fork_server, "train.length=1steps workers.restarts=0", fork=True)
    assert flat(steps(lab)) == list(range(12))


def drawn(generator, item):
    return generator.sample(range(24), 24)


class Doubled(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return (2 * each for each in self.inner)


DOUBTFUL = {
    "own": lambda: runner.Shards(["a"], functools.partial(drawn, random.Random(0))),
    "random": lambda: runner.Shards(["a"], lambda item: random.sample(range(24), 24)),
    "wrapped": lambda: Doubled(runner.Shards(shard_kit.items(LENGTHS), lambda item: range(*item))),
}


def doubtful(run, cfg):
    for _ in run.batches(DOUBTFUL[cfg.doubt]()):
        pass


@pytest.mark.parametrize(
    ("doubt", "warning"),
    [
        ("random", "`read` of runner.Shards uses the global random"),
        ("own", "uses a random generator that outlasts the item"),
        ("wrapped", "Doubled iterates a runner.Shards"),
    ],
)
def test_what_breaks_the_promises_gets_one_warning(lab, doubt, warning, capfd):
    train(lab, doubtful, doubt=doubt)
    assert capfd.readouterr().err.count(warning) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_travels_without_the_tensor_that_it_is_a_view_of(dtype):
    row = torch.randn(1000, 100).to(dtype)[7]
    packed = shard_samples.pack({"x": row}, 0, 7, "'a'")
    assert len(packed.data) < 1000 and torch.equal(shard_samples.Decoder(dict)[packed]["x"], row)
