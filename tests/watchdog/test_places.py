"""What is said of a run that hangs begins with the user's own line, in whichever process or thread that is."""

import contextlib
import re
import signal
import tempfile
import threading
import time
import traceback

import kit
import psutil
import pytest
from harness import LAB, assert_same_run, wait_for
from torch.utils.data import DataLoader

import runner
from runner.data import private
from runner.data.shard_lane import Lane
from runner.driver import actions
from runner.records.attempts import Attempt
from runner.service.jobs import activity
from runner.service.store.paths import STACK
from runner.storage import open_store
from runner.watchdog import loaders, places, stacks

SOAK = pytest.mark.soak


@pytest.fixture(autouse=True)
def soon_stuck(monkeypatch):
    monkeypatch.setattr(activity, "STUCK_SECONDS", 1.0)


def stuck_in(lab, function):
    """The lines of the message, once it shows the function."""
    wait_for(lambda: lab.notes("batch"))
    return wait_for(lambda: f" in {function}\n" in (now := activity.doing(lab.run, "")) and now, 60).splitlines()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "where", "thread", "caller"),
    [
        ("params.form=indexed", "sample", "Loader process", "__getitem__"),
        ("params.form=shards", "read", "Thread runner-shards", "read"),
        pytest.param("params.form=indexed", "collate", "Loader process", "collate", marks=SOAK),
        pytest.param("params.form=stream", "sample", "Loader process", "__iter__", marks=SOAK),
        pytest.param("params.form=shards", "sample", "Loader process", "decode", marks=SOAK),
        pytest.param("params.start=spawn", "sample", "Loader process", "__getitem__", marks=SOAK),
        pytest.param("params.start=forkserver", "sample", "Loader process", "__getitem__", marks=SOAK),
    ],
)
def test_a_wait_for_data_is_shown_at_the_line_that_loads_it_and_asking_does_no_harm(
    lab, overrides, where, thread, caller
):
    lab.plan("pause", step=84, where=where)
    driver = lab.start("train", LAB / "loading.yaml", overrides)
    first, place, source, title, *calls = stuck_in(lab, "_pause")
    assert first.startswith("Rank 0 has made no progress") and "'loading data'" in first
    assert re.fullmatch(rf"{LAB}/kit.py:\d+ in _pause", place) and source == calls[-1]
    assert title.startswith(thread) and any(line.endswith(f", in {caller}") for line in calls)
    everything = actions.stacks(lab.run)[0]
    assert everything.startswith(f"{LAB}/kit.py") and "in run_attempt" in everything
    assert everything.count("Loader process") == thread.count("Loader process")  # the idle ones are left out
    (lab.folder / "paused").unlink()
    assert driver.wait(60) == 0 and lab.run.summary()["attempts"] == 1


@pytest.mark.slow
def test_a_stuck_step_is_not_blamed_on_a_loader_process_that_is_at_work_meanwhile(lab):
    lab.plan("sleep", step=84, where="sample")
    lab.plan("pause", step=6)
    lab.start("train", LAB / "loading.yaml")
    first, place, _, title, *_ = stuck_in(lab, "_pause")
    assert "'step' after step 5" in first and place.endswith(" in _pause") and title.startswith("Thread MainThread")
    assert "Loader process" in actions.stacks(lab.run)[0]


@pytest.mark.slow
def test_a_hang_names_the_line_of_a_loader_process_that_holds_its_gil(lab):
    lab.plan("gil", step=84, where="sample")
    run = lab.train("loading", "guards.hang=1.5s")
    failure = Attempt(run.store, 1).failure
    assert re.search(rf"after step \d, at {LAB}/kit.py:\d+ in _hold_the_gil\. ", failure.message)
    place, source, title, *_ = failure.detail.splitlines()
    assert place in failure.message and "libc.pthread_mutex_lock" in source and title.startswith("Loader process")
    assert_same_run(run, lab.twin().train("loading"))


class Stuck:
    """One sample hangs, and some others are only slow."""

    def __init__(self, hung=None, slow=()):
        self.hung = hung
        self.slow = slow

    def __len__(self):
        return 144

    def __getitem__(self, index):
        if index == self.hung:
            hangs()
        if index in self.slow:
            is_only_slow()
        return index


def hangs():
    kit.note("hung", True)
    time.sleep(3600)


def is_only_slow():
    time.sleep(3600)  # so that it is at work whenever it is asked


def waits_for_one_of_several(run, cfg):
    ahead = DataLoader(Stuck(slow=range(36, 144)), 12, num_workers=2)
    data = {
        "first process": DataLoader(Stuck(24, slow=range(36, 144)), 12, num_workers=2),
        "second process": DataLoader(Stuck(36, slow=range(48, 144)), 12, num_workers=2),
    }.get(cfg.awaited, ahead)
    if cfg.awaited == "validation":
        run.validate("val", DataLoader(Stuck(0), 12, num_workers=1), lambda batch: {"loss": 0.0})
    for _ in run.batches(data):
        if cfg.awaited == "own loader" and run.step == 2:
            next(iter(DataLoader(Stuck(0), num_workers=1)))


@SOAK
@pytest.mark.slow
@pytest.mark.parametrize(
    ("awaited", "function"),
    [
        ("second process", "hangs"),
        ("first process", "hangs"),
        ("validation", "hangs"),
        ("own loader", "waits_for_one_of_several"),
    ],
)
def test_the_line_is_that_of_the_process_that_is_waited_for(lab, awaited, function):
    overrides = "guards.hang=1.5s workers.restarts=0 train.shuffle=false validate.every=2steps"
    with pytest.raises(runner.RunFailed, match=rf"at {__file__}:\d+ in {function}\. "):
        lab.train(waits_for_one_of_several, overrides, fork=True, params={"awaited": awaited})


def test_the_line_is_that_of_the_reader_that_is_waited_for(tmp_path):
    def read_slowly(item):
        yield done.wait()

    def read_for_ever(item):
        yield done.wait()

    def first_line():
        with tempfile.TemporaryFile("w+") as dump:
            stacks.write(dump.fileno(), training.ident)
            dump.seek(0)
            return places.users_place(places.arranged(dump.read().split("\n\n"), []))

    done = threading.Event()
    lanes = [Lane(read, [(0, "item")], skip=0, lenient=False) for read in (read_slowly, read_for_ever, read_slowly)]
    training = threading.Thread(target=lanes[1].peek, args=(1, lambda: None, 60), daemon=True)
    try:
        for lane in lanes:
            lane.allow(1)
        training.start()
        assert wait_for(lambda: (place := first_line()) and place.endswith(" in read_for_ever"), 3)
    finally:
        done.set()
        training.join()
        for lane in lanes:
            lane.close()


def test_a_process_that_asks_about_itself_gets_the_loader_process_that_it_waits_for(lab):
    def ask():
        try:
            wait_for(lambda: lab.notes("hung"))
            time.sleep(0.3)
            found.extend(loaders.busy_stacks(psutil.Process(), insist=True))
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    found = []
    offering = {"worker_init_fn": lambda _: loaders.offer_stack(), "multiprocessing_context": "fork"}
    with contextlib.chdir(lab.folder):
        batches = iter(DataLoader(Stuck(1, slow=[2]), num_workers=2, **offering))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=ask, daemon=True).start()
            list(batches)
    finally:
        signal.signal(signal.SIGINT, before)
        private.kill_when_blocked(batches)
        private.stop_processes(batches)
    assert [places.frames(each)[-1].function for each in found] == ["hangs"]


def lists_its_threads(number):
    kit.note("threads", [each.name for each in threading.enumerate() if each is not threading.current_thread()])


def starts_loaders(run, cfg):
    for _ in run.batches(DataLoader(kit.Points(24), 12, num_workers=1, worker_init_fn=lists_its_threads)):
        pass


def test_a_loader_process_lists_no_thread_of_ours_that_the_user_might_wait_for(lab):
    lab.train(starts_loaders, "train.length=1ep")
    assert lab.notes("threads") == [[]]


def descend(depth):
    return ascend(depth) if depth else "".join(traceback.format_stack())


def ascend(depth):
    return descend(depth - 1)


def test_a_long_call_of_a_job_is_shown_with_the_users_line_first_and_its_innermost_frames(tmp_path):
    library = '  File "/venv/lib/site-packages/torch/a.py", line 1, in innermost\n    wait()\n'
    job = open_store(tmp_path)
    job.put_record(STACK, {"stack": descend(100) + library, "since": time.time() - 30})
    message = activity.calling(job, "")
    first, place, source, *_, innermost, _ = message.splitlines()
    assert first.startswith("It has been in one call") and re.fullmatch(rf"{__file__}:\d+ in descend", place)
    assert "format_stack()" in source and innermost.endswith("in innermost") and len(message) < 4100
    assert places.users_place(message) == place
