"""A stop ends a run that hangs, and says why. It waits for one that is only slow."""

import bdb
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time

import kit
import pytest
import sweeps
import torch
from harness import LAB, assert_same_run, wait_for

import runner
from runner.records import lease
from runner.records.attempts import Attempt
from runner.watchdog.blame import Sighting, is_anyone_at_work
from runner.watchdog.heartbeat import Phase
from runner.watchdog.stalls import Pace

pytestmark = pytest.mark.slow
SOAK = pytest.mark.soak
HANG = "guards.hang=20s"  # under which a stop waits for 5 s
SLOW_SECONDS = 10  # longer than that, with the time that it takes to tell


def ask_to_stop(stored):
    lease.request_stop(stored.store, lease.holder(stored.store))


def reach(lab, step, rank=0):
    wait_for(lambda: len(lab.notes("batch", rank)) >= step, 240)
    time.sleep(0.5)  # in which it gets from its note into its fault


def assert_stopped_for_a_hang(run, function, *, rank=0, phase="step", step=6, limit=20):
    """Before the limit, which would have ended it in any case."""
    pattern = (
        rf"it hung: rank {rank} made no progress for (\d+) s, in the phase '{phase}', after step {step}, "
        rf"at {LAB}/kit.py:\d+ in {function}"
    )
    found = re.fullmatch(pattern, run.status["reason"] or "")
    assert run.state == "stopped" and found and int(found[1]) < limit, run.status
    assert run.summary()["attempts"] == 1


@pytest.mark.parametrize(
    ("trainer", "action", "function", "how", "status"),
    [
        ("raw", "gil", "_hold_the_gil", signal.SIGTERM, 143),
        pytest.param("lightning", "gil", "_hold_the_gil", "runner stop", 143, marks=SOAK),
        pytest.param("lightning", "pause", "_pause", signal.SIGINT, 130, marks=SOAK),
        pytest.param("raw", "freeze", "<lambda>", signal.SIGTERM, 143, marks=SOAK),
    ],
)
def test_a_stop_ends_a_hung_command_with_the_reason_and_the_run_resumes(lab, trainer, action, function, how, status):
    lab.plan(action, step=7)
    driver = lab.start("train", LAB / f"{trainer}.yaml", HANG, "workers.restarts=0")
    reach(lab, 7)
    if how == "runner stop":
        assert re.search("is stopped, because it hung: .* Saved at step 6", lab.command("stop", "runs/run"))
    else:
        driver.send_signal(how)
        wait_for(lambda: "Stopping" in driver.output())
        assert lease.stop_requested(lab.run.store, lease.holder(lab.run.store))
    assert driver.wait(60) == status, driver.output()
    assert_stopped_for_a_hang(lab.run, function)
    assert f"Stopped, because {lab.run.status['reason']}. Saved at step 6; " in driver.output()
    assert "Restarting" not in driver.output()
    wait_for(lambda: not lab.processes(), 10)
    assert_same_run(lab.train(trainer), lab.undisturbed(trainer))


@SOAK
def test_a_stop_ends_a_hung_loader_process_where_there_is_no_limit(lab):
    lab.plan("sleep", step=84, where="sample")
    driver = lab.start("train", LAB / "loading.yaml", "guards.hang=never")
    reach(lab, 7)
    ask_to_stop(lab.run)
    assert driver.wait(120) == 143
    assert_stopped_for_a_hang(lab.run, "<lambda>", phase="loading data", step=7, limit=60)
    assert re.search(rf"has been loading data for step 8 for \d+ s, at {LAB}/kit.py", driver.output())
    assert_same_run(lab.train("loading"), lab.twin().train("loading"))


@SOAK
def test_a_stop_ends_a_hung_validation(lab):
    lab.plan("pause", step=8, where="validation")
    driver = lab.start("train", LAB / "raw.yaml", HANG)
    wait_for((lab.folder / "paused").exists)
    driver.terminate()
    assert driver.wait(60) == 143
    assert_stopped_for_a_hang(lab.run, "_pause", phase="validation", step=8)
    assert_same_run(lab.train("raw"), lab.undisturbed("raw"))


@SOAK
@pytest.mark.parametrize(
    ("action", "function", "status"), [("pause", "_pause", 143), ("gil", "_hold_the_gil", -signal.SIGKILL)]
)
def test_a_stop_ends_a_hung_run_in_the_users_own_process(lab, action, function, status):
    lab.plan(action, step=7)
    lab.write("script.py", f"import runner\nrunner.train({str(LAB / 'raw.yaml')!r}, [{HANG!r}])")
    script = lab.start_module("script")
    reach(lab, 7)
    script.terminate()
    assert script.wait(60) == status, script.output()
    assert_stopped_for_a_hang(lab.run, function)
    assert "Saved at step 6" in script.output()
    assert_same_run(lab.train("raw"), lab.undisturbed("raw"))


HANDLES_A_SIGNAL = """
import ctypes, signal, sys, time
sys.path.insert(0, {lab!r})
import kit, runner

def handle():
    signal.signal({number}, lambda *_: kit.note("handled", True))

def main(run, cfg):
    if {when!r} == "main":
        handle()
    for _ in run.batches(kit.Points(120)):
        if run.step == 6:
            if {when!r} == "step":
                handle()
            kit.note("waiting", True)
            {wait}

if __name__ == "__main__":
    if {when!r} == "before":
        handle()
    runner.train("config.yaml")
"""
SLEEPS = f"time.sleep({SLOW_SECONDS + 4})"
# In one call, which the signal does not cut short.
HOLDS_THE_GIL = f"ctypes.PyDLL(None).system(b'sleep {SLOW_SECONDS + 4}')"


@SOAK
@pytest.mark.parametrize(
    ("number", "when", "wait"),
    [(signal.SIGHUP, "before", SLEEPS), (signal.SIGTERM, "step", SLEEPS), (signal.SIGHUP, "main", HOLDS_THE_GIL)],
    ids=["before the run", "in the step", "under the GIL"],
)
def test_a_signal_that_the_users_own_handler_takes_is_no_stop(lab, number, when, wait):
    lab.write("script.py", HANDLES_A_SIGNAL.format(lab=str(LAB), number=int(number), when=when, wait=wait))
    config = "main: script.py:main\nname: run\ntrain: {length: 1ep, batch_size: 12}\nguards: {hang: 20s}\n"
    lab.write("config.yaml", config + "workers: {gpus: 0}")
    script = lab.start_module("script")
    wait_for(lambda: lab.notes("waiting"), 120)
    time.sleep(0.5)
    script.send_signal(number)
    assert script.wait(60) == 0, script.output()
    assert lab.notes("handled") and (lab.run.state, lab.run.summary()["attempts"]) == ("finished", 1)


def stop_at(lab, step, rank):
    thread = threading.Thread(target=lambda: reach(lab, step, rank) or ask_to_stop(lab.run), daemon=True)
    thread.start()


@pytest.mark.any_device
@pytest.mark.soak_with(trainer="lightning")
def test_a_stop_ends_the_rank_that_hangs_and_those_that_wait_for_it(lab, trainer):
    lab.plan("pause", step=7, rank=1)
    stop_at(lab, 7, rank=1)
    assert_stopped_for_a_hang(lab.train(trainer, HANG, ranks=2), "_pause", rank=1)
    assert_same_run(lab.train(trainer, ranks=2), lab.undisturbed(trainer, ranks=2))


def deadlocks(run, cfg):
    for _ in run.batches(kit.Points(1200)):
        if run.step == 6:
            ask_to_stop(runner.RunDir.open(run.dir))
            torch.distributed.recv(torch.ones(1), 1 - kit.rank())


@SOAK
def test_a_stop_ends_ranks_that_all_wait_for_each_other(lab):
    run = lab.train(deadlocks, "guards.hang=30s", ranks=2)
    found = re.fullmatch(r"it hung: every rank waited for the others for (\d+) s .* in deadlocks", run.status["reason"])
    assert run.state == "stopped" and found and int(found[1]) < 30


@SOAK
def test_a_hang_that_computes_is_waited_for_until_its_limit_and_is_then_the_reason(lab):
    lab.plan("compute", step=7)
    stop_at(lab, 7, rank=0)
    assert_stopped_for_a_hang(lab.train("raw", "guards.hang=10s"), "_compute")
    assert int(re.search(r"for (\d+) s", lab.run.status["reason"])[1]) >= 10


@SOAK
@pytest.mark.ray
def test_a_forced_stop_ends_a_rank_that_computes_and_the_run_then_resumes_exactly(lab):
    lab.plan("compute", step=7, rank=1)
    arguments = ("train", LAB / "raw.yaml", "workers.count=2", "guards.hang=never")
    driver = lab.start(*arguments)
    reach(lab, 7, rank=1)
    assert "Saved at step 6." in lab.command("stop", "runs/run", "--force")
    assert driver.wait(90) == 143 and "it hung: rank 1" in lab.run.status["reason"]
    lab.command(*arguments)
    assert_same_run(lab.run, lab.undisturbed("raw", ranks=2))


@SOAK
@pytest.mark.ray
def test_a_stop_ends_a_hung_run_on_ray(lab, cluster):
    cluster.add(2)
    lab.plan("gil", step=7, rank=1)
    arguments = ("train", LAB / "raw.yaml", "workers.count=2", "guards.hang=40s")
    driver = lab.start(*arguments, env=cluster.env)
    reach(lab, 7, rank=1)
    driver.terminate()
    assert driver.wait(90) == 143, driver.output()
    assert_stopped_for_a_hang(lab.run, "_hold_the_gil", rank=1, limit=40)
    assert "Saved at step 6" in driver.output() and "Restarting" not in driver.output()
    lab.command(*arguments, env=cluster.env)
    assert_same_run(lab.run, lab.undisturbed("raw", ranks=2))


@SOAK
@pytest.mark.ray
@pytest.mark.parametrize("workers", [1, 2])
def test_a_stop_ends_a_sweep_with_a_hung_trial_which_is_not_failed(lab, cluster, workers):
    cluster.add(2)
    overrides = {"guards.hang": "40s", "workers.restarts": 0, "workers.count": workers, "train.length": "4ep"}
    sweeps.write(lab, trials=1, overrides=overrides)
    lab.plan("pause", step=7, where="trial-0000")
    driver = lab.start("sweep", "sweep.yaml", env=cluster.env)
    wait_for((lab.folder / "paused").exists, 240)
    sweep = sweeps.stored(lab)
    ask_to_stop(sweep)
    assert driver.wait(90) == 143, driver.output()
    trial = sweep.run("trial-0000")
    assert_stopped_for_a_hang(trial, "_pause", limit=40)
    assert (sweep.state, sweep.status["reason"]) == ("stopped", f"trial-0000{trial.status['reason'][2:]}")
    assert sweep.status["reason"] in driver.output() and "Restarting" not in driver.output()
    lab.command("sweep", "sweep.yaml", env=cluster.env)
    assert sweeps.states(sweep) == ["finished"]


def test_a_stop_waits_for_a_step_that_computes_and_says_so(lab):
    lab.plan("compute", step=7)
    driver = lab.start("train", LAB / "raw.yaml", HANG, "checkpoint.every=1h")
    reach(lab, 7)
    driver.terminate()
    wait_for(lambda: lab.run.summary()["ranks"][0]["age"] > SLOW_SECONDS, 60)
    wait_for(lambda: "Rank 0 is still computing" in driver.output(), 5)
    (lab.folder / "paused").unlink()
    assert driver.wait(60) == 143
    assert (lab.run.state, lab.run.status["reason"], lab.run.checkpoints[-1].step) == ("stopped", None, 7)


class SlowToSave:
    def state_dict(self):
        if kit.notes("asked") and not kit.notes("saved"):
            kit.note("saved", True)
            time.sleep(SLOW_SECONDS + 5 if kit.rank() == 0 else 0)  # so that the other may lose patience too
        return {}

    def load_state_dict(self, state):
        pass


def says_it_is_alive(run):
    for _ in range(SLOW_SECONDS):
        time.sleep(1)
        run.alive()


def waits_for_a_program(run):
    code = f"import time\nend = time.monotonic() + {SLOW_SECONDS}\nwhile time.monotonic() < end: pass"
    subprocess.run([sys.executable, "-c", code], check=True)


def downloads(run):
    with open(os.devnull, "wb", buffering=0) as file:
        for _ in range(SLOW_SECONDS * 10):
            file.write(bytes(100_000))
            time.sleep(0.1)


def downloads_from_a_socket(run):
    def serve():
        with listener.accept()[0] as line:
            for _ in range(SLOW_SECONDS * 10):
                line.sendall(bytes(100_000))
                time.sleep(0.1)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        with socket.create_connection(listener.getsockname(), timeout=60) as line:
            while line.recv(1 << 20):
                pass


def compiles(run):
    torch.compile(lambda x: x + 1, backend=lambda graph, _: time.sleep(SLOW_SECONDS) or graph)(torch.ones(1))


def is_debugged(run):
    debugger = bdb.Bdb()
    debugger.user_line = lambda frame: time.sleep(SLOW_SECONDS) or debugger.set_continue()
    debugger.set_trace()


def waits_as_it_has_before(run):
    time.sleep(SLOW_SECONDS)


def waits_for_rank_0_through_a_file(run):
    if kit.rank() == 0:
        says_it_is_alive(run)
        (run.dir / "ready").touch()
    wait_for((run.dir / "ready").exists)


def saves(run):
    kit.note("asked", True)
    time.sleep(0.5)


def is_slow(run, cfg):
    run.keep(slow=SlowToSave())
    for _ in run.batches(kit.Points(1200)):
        if run.step == 0 and cfg.way == "waits_as_it_has_before":
            time.sleep(SLOW_SECONDS)
        if run.step == 6:
            ask_to_stop(runner.RunDir.open(run.dir))
            globals()[cfg.way](run)


@SOAK
@pytest.mark.parametrize(
    ("way", "ranks"),
    [
        (says_it_is_alive, 1),
        (waits_for_a_program, 1),
        (downloads, 1),
        (downloads_from_a_socket, 1),
        (compiles, 1),
        (is_debugged, 1),
        (waits_as_it_has_before, 1),
        (waits_for_rank_0_through_a_file, 2),
        (saves, 2),
    ],
)
def test_a_stop_waits_for_what_is_slow_but_healthy(lab, way, ranks):
    run = lab.train(is_slow, f"{HANG} checkpoint.every=1h", ranks=ranks, fork=True, params={"way": way.__name__})
    assert (run.state, run.status["reason"], Attempt(run.store, 1).hang) == ("stopped", None, None)
    assert run.checkpoints[-1].step >= 7


def test_the_patience_of_a_stop_follows_the_pace_of_the_run():
    assert Pace().patience_of_a_stop(Phase.STEP, 100, 300) == Pace().patience_of_a_stop(Phase.STEP, 100, None) == 30
    assert Pace(seconds=99 * 15).patience_of_a_stop(Phase.STEP, 100, 300) == 150
    for phase, steps in ((Phase.STEP, 2), (Phase.VALIDATION, 100), (Phase.START_UP, 0), (Phase.FINISHING, 100)):
        assert Pace().patience_of_a_stop(phase, steps, 300) == 60
    for phase in (Phase.SAVING, Phase.DEBUGGER, Phase.ASKING_THE_SCHEDULER):
        assert Pace().patience_of_a_stop(phase, 100, 300) is None
    pace = Pace()
    pace.note_idle(40)
    pace.end_pause(Phase.VALIDATION, warm=True)
    assert [pace.patience_of_a_stop(phase, 100, 300) for phase in (Phase.VALIDATION, Phase.STEP)] == [120, 30]


def test_a_rank_that_spins_in_a_later_collective_as_on_nccl_does_not_hold_a_stop_up():
    me = Sighting(0, "step", 40, overdue=1, collectives=7, waiting=False)
    assert not is_anyone_at_work(me, [Sighting(1, "step", 40, overdue=-260, collectives=8, waiting=False)])
    assert is_anyone_at_work(me, [Sighting(1, "step", 40, overdue=-260, collectives=7, waiting=False)])
