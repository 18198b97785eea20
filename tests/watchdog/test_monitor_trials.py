"""The one watchdog of a process that serves many trials."""

import contextlib
import gc
import os
import signal
import time

import psutil
import pytest
from harness import FORKS, wait_for

from runner.common import processes
from runner.config.schema import Guards
from runner.lifecycle.placement import Placement
from runner.records.attempts import Attempt
from runner.storage import open_store
from runner.watchdog.capture import Capture
from runner.watchdog.client import watched
from runner.watchdog.heartbeat import Phase


def attempt_in(folder):
    return Attempt(open_store(folder), 1)


@contextlib.contextmanager
def trial(folder, **guards):
    """Yields its watchdog, once that has reported."""
    attempt = Attempt.begin(open_store(folder), {})
    log = Capture(attempt.store, 0, echo=False)
    with watched(attempt, Guards(**guards), Placement(node="a node", reused=True), log), log.running():
        wait_for(lambda: attempt.heartbeat(0))
        (watchdog,) = psutil.Process().children()
        yield watchdog


def exit_status(function, *arguments):
    worker = FORKS.Process(target=function, args=arguments)
    worker.start()
    worker.join(60)
    return worker.exitcode


def three_trials(folder):
    found = set()
    for name in "abc":
        with trial(folder / name) as watchdog:
            pass
        gc.collect()  # as after each trial
        found.add((watchdog.pid, watchdog.num_fds(), psutil.Process().num_fds()))
    assert len(found) == 1, found
    (folder / "watchdog").write_text(str(watchdog.pid))


def test_it_serves_each_trial_keeps_none_of_their_files_and_ends_with_its_worker(tmp_path):
    assert exit_status(three_trials, tmp_path) == 0
    wait_for(lambda: not processes.is_running(int((tmp_path / "watchdog").read_text())))


def second_trial_ends_badly(folder, fault):
    with trial(folder / "first"):
        pass
    with trial(folder / "second", startup="0.5s"):
        print("last words")
        if fault == "hang":
            time.sleep(3600)
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("fault", ["hang", "kill"])
def test_a_later_trials_hang_and_last_words_are_stored_with_that_trial(tmp_path, fault):
    assert exit_status(second_trial_ends_badly, tmp_path, fault) == -signal.SIGKILL
    first, second = attempt_in(tmp_path / "first"), attempt_in(tmp_path / "second")
    wait_for(lambda: b"last words" in (second.store.get("rank-0.log") or b""))
    assert first.hang is None and not first.store.get("rank-0.log")
    if fault == "hang":
        assert "in second_trial_ends_badly" in second.hang.detail
    else:
        assert second.hang is None


def freezes_while_it_asks_the_scheduler(folder):
    attempt = Attempt.begin(open_store(folder), {})
    log = Capture(attempt.store, 0, echo=False)
    with watched(attempt, Guards(startup="0.5s"), Placement(node="a node", reused=True), log) as heartbeat:
        heartbeat.enter(Phase.ASKING_THE_SCHEDULER)
        wait_for(lambda: attempt.heartbeat(0))
        time.sleep(1.5)  # which may take as long as it likes
        (folder / "waited").touch()
        os.kill(os.getpid(), signal.SIGSTOP)


def test_a_wait_for_the_scheduler_has_no_limit_unless_the_trial_is_frozen(tmp_path):
    assert exit_status(freezes_while_it_asks_the_scheduler, tmp_path) == -signal.SIGKILL
    assert (tmp_path / "waited").exists() and "was frozen" in str(attempt_in(tmp_path).hang)


def first_watchdog_is_unfit(folder, why):
    with trial(folder / "first") as first:
        if why == "frozen":
            first.suspend()
    if why == "dead":
        first.kill()
        wait_for(lambda: not processes.is_running(first.pid))
    if why == "other credentials":
        os.environ["AWS_ACCESS_KEY_ID"] = "another"
    with trial(folder / "second") as second:
        assert second != first and not first.is_running()


@pytest.mark.parametrize("why", ["frozen", "dead", "other credentials"])
def test_one_that_cannot_serve_the_next_trial_is_replaced(tmp_path, why):
    assert exit_status(first_watchdog_is_unfit, tmp_path, why) == 0
