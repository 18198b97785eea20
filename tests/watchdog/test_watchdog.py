"""The watchdog: whom it blames, when it names a stall, and how it outlasts its own death and the job's signals."""

import contextlib
import os
import re
import signal
import time

import kit
import psutil
import pytest
from harness import LAB, wait_for

from runner.records.attempts import Attempt
from runner.watchdog import places, shared
from runner.watchdog.blame import Sighting, verdict
from runner.watchdog.heartbeat import Phase
from runner.watchdog.monitor import Monitor
from runner.watchdog.orders import Orders
from runner.watchdog.output import OutputFiles
from runner.watchdog.stalls import Pace


def seen(rank, overdue=5, collectives=7, waiting=False):
    return Sighting(rank, "step", 60, overdue, collectives, waiting)


def test_blame_among_ranks_that_cannot_be_staged_here():
    # On NCCL the waiting rank blocks outside any collective, but has entered one more.
    assert verdict(seen(0, overdue=1, collectives=8), [seen(1)], []) is None
    assert verdict(seen(1), [seen(0, collectives=8)], [])[0] == 1
    assert verdict(seen(0, waiting=True), [seen(1, overdue=-50)], []) is None  # the other is at work
    assert verdict(seen(0, waiting=True), [], [1])[0] == 1  # its machine is silent
    assert verdict(seen(0, waiting=True), [seen(1, waiting=True)], [])[0] is None  # a deadlock


@pytest.fixture
def orders(tmp_path):
    with shared.nameless_file() as memory:
        who = {"rank": 0, "world_size": 1, "node": "", "pid": os.getpid(), "thread": 0}
        how = {"hang": 3, "startup": 3, "supervised": False, "interrupt": False}
        files = {"heartbeat": -1, "dump": -1, "memory": memory, "output": OutputFiles(-1, [], [], -1)}
        yield Orders(str(tmp_path), 1, **who, **how, **files)


@pytest.mark.parametrize("released", [False, True])
def test_a_rank_that_moves_on_while_its_watchdog_looks_is_not_blamed(orders, released):
    """Waking a frozen rank for its stacks releases those that wait for it. The instant is too short to stage."""
    watchdog = Monitor(orders)
    watchdog.heartbeat.enter(Phase.COLLECTIVE if released else Phase.SAVING)
    watchdog.ticks, watchdog.age, watchdog.stacks = watchdog.heartbeat.ticks, 4, "already taken"
    if released:
        watchdog.heartbeat.enter(Phase.SAVING)
    assert (watchdog._examine() is None) == released


def test_a_hang_keeps_its_age_when_the_watchdog_is_replaced(orders):
    first = Monitor(orders)
    for _ in range(3):
        first._look(1.0)
    first._remember()
    second = Monitor(orders)
    second._look(1.0)
    assert second.age == 3


def watchdog(worker=None):
    for child in psutil.Process(worker).children():
        with contextlib.suppress(psutil.Error):
            if "runner.watchdog.monitor" in " ".join(child.cmdline()):
                return child


def loses_its_watchdog_and_hangs(run, cfg):
    for _ in run.batches(kit.Points(48)):
        if kit.fault(run.step + 1):
            first = watchdog()
            first.kill()
            wait_for(lambda: watchdog() not in (None, first))
            time.sleep(3600)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_dead_watchdog_is_replaced_and_the_next_one_notices_the_hang(lab, ranks, capfd):
    lab.plan("kill the watchdog", step=3, rank=ranks - 1)
    run = lab.train(loses_its_watchdog_and_hangs, "guards.hang=1.5s", ranks=ranks)
    (failure,) = run.summary()["failures"]
    assert failure["message"].startswith(f"Rank {ranks - 1} made no progress") and run.state == "finished"
    output = "".join(capfd.readouterr())
    assert output.count(f"warning: The watchdog of rank {ranks - 1} died (Killed), and has been replaced.") == 1


@pytest.mark.slow
def test_a_hang_that_holds_the_gil_is_noticed_although_the_watchdog_dies_in_the_middle_of_it(lab):
    lab.plan("gil", step=3)
    driver = lab.start("train", LAB / "raw.yaml", "guards.hang=6s")
    heartbeat = wait_for(lambda: len(lab.notes("batch")) == 3 and lab.run.summary()["ranks"])[0]
    first = watchdog(heartbeat["pid"])
    wait_for(first.children)  # its standby
    first.kill()
    assert driver.wait(60) == 0
    assert driver.output().count("The watchdog of rank 0 died, and has been replaced.") == 1
    assert "in _hold_the_gil" in Attempt(lab.run.store, 1).hang.detail and lab.processes() == []


def is_signalled(run, cfg):
    for _ in run.batches(kit.Points(1200)):
        if run.step == 2:
            kit.note("watchdog", watchdog().pid)
            for process in (watchdog(), psutil.Process()):
                process.send_signal(cfg.signal)
        if run.step >= 2 and not list(run.dir.glob("checkpoints/*")):
            time.sleep(0.1)
        if run.step == 99:
            assert [watchdog().pid] == kit.notes("watchdog")


def test_sigusr1_makes_rays_workers_save_and_harms_neither_them_nor_their_watchdogs(lab):
    overrides = "checkpoint.every=1h train.length=1ep log.every=1h"
    run = lab.train(is_signalled, overrides, ranks=2, params={"signal": int(signal.SIGUSR1)})
    assert (run.state, run.summary()["attempts"]) == ("finished", 1)
    assert Attempt(run.store, 1).asked("save").startswith("SIGUSR1") and run.checkpoints[0].step < 100


def test_sighup_makes_rays_workers_save_and_stop(lab):
    run = lab.train(is_signalled, "checkpoint.every=1h", ranks=2, params={"signal": int(signal.SIGHUP)})
    assert (run.state, run.summary()["attempts"]) == ("stopped", 1) and run.checkpoints[-1].step > 2


def stalls(run, cfg):
    for _ in run.batches(kit.Points(96)):
        if run.step == 6 and kit.rank() == 1:
            while not list(run.dir.glob("attempts/0001/watchdog-*")):
                time.sleep(0.1)
            time.sleep(1.5)  # in which the line might be repeated, or the other rank named


@pytest.mark.slow
def test_a_stalled_rank_is_named_once_with_its_place_and_the_one_that_waits_is_not(lab, capfd):
    run = lab.train(stalls, "guards.hang=20s train.length=1ep", ranks=2)
    (line,) = [line for line in capfd.readouterr().err.splitlines() if "has been in step" in line]
    assert re.match(rf"warning: Rank 1 has been in step 7 for \d+ s, at {__file__}:\d+ in stalls\. A step", line)
    assert (run.state, run.summary()["attempts"]) == ("finished", 1)


def paused(pace, seconds, phase=Phase.STEP, *, warm=True, steps=100, hang=300):
    """Whether a pause of this length gets named."""
    pace.wait(seconds)
    is_stalled = pace.is_stalled(phase, steps, hang)
    if is_stalled:
        pace.name(0, phase, steps + 1, steps, None, hang)
        assert not pace.is_stalled(phase, steps, hang)
    pace.end_pause(phase, warm=warm)
    return is_stalled


def test_what_is_slow_in_a_healthy_run_is_no_stall():
    assert not paused(Pace(), 29)
    assert not paused(Pace(), 200, steps=2)
    for phase in set(Phase) - {Phase.STEP, Phase.LOADING_DATA}:
        assert not paused(Pace(), 200, phase)
    assert not paused(Pace(seconds=99 * 15), 100)  # every step is slow
    pace = Pace()
    paused(pace, 50, Phase.LOADING_DATA, warm=False, steps=0)
    assert not paused(pace, 60, Phase.LOADING_DATA)  # each epoch fills a buffer


def test_a_long_first_step_hides_no_stall_and_a_habit_is_named_three_times():
    pace = Pace()
    paused(pace, 200, warm=False, steps=0)
    assert [paused(pace, 40) for _ in range(5)] == [True, True, True, False, False]
    assert paused(Pace(), 40, hang=None)


def test_the_users_place_is_found_in_either_form_of_a_stack():
    frames = [
        ("/venv/lib/site-packages/ray/worker.py", 1, "launch"),
        (places.__file__, 2, "run_attempt"),
        ("/home/me/train.py", 3, "main"),
        ("/home/me/model.py", 4, "forward"),
        ("/venv/lib/site-packages/torch/_dynamo/eval_frame.py", 5, "_fn"),
        (contextlib.__file__, 6, "inner"),
    ]
    ours = "".join(f'  File "{file}", line {line}, in {name}\n    code\n' for file, line, name in frames)
    faulthandlers = "".join(f'  File "{file}", line {line} in {name}\n' for file, line, name in reversed(frames))
    for text in (
        f"Thread A (most recent call last):\n{ours}",
        f"Thread 0x1 (most recent call first):\n{faulthandlers}",
    ):
        assert places.users_place(text) == "/home/me/model.py:4 in forward"
        assert not places.is_compiling_or_debugging(text)
        assert places.is_compiling_or_debugging(text.replace("eval_frame", "convert_frame"))
