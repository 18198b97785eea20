"""Errors, hangs and stops: each is explained, and none loses the run."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import kit
import psutil
import pytest
import torch
from harness import LAB, assert_same_run, wait_for
from torch.utils.data import DataLoader

import runner
from runner.lifecycle.restarts import PREEMPTION, Restarts
from runner.records.attempts import Attempt, Failure
from runner.storage import open_store

HANG = "guards.hang=1.5s"


def failures(run):
    return run.summary()["failures"]


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_bug_ends_the_run_with_the_users_traceback_once(lab, trainer, ranks, capfd):
    lab.plan("bug", step=6, rank=ranks - 1, times=2)
    with pytest.raises(runner.RunFailed) as error:
        lab.train(trainer, ranks=ranks)
    first, *traceback = str(error.value).splitlines()
    assert first == f"ValueError on rank {ranks - 1} at step 6:"
    assert traceback[-1] == "ValueError: a planted bug"
    assert all("tests/lab/" in line for line in traceback if line.lstrip().startswith("File"))
    assert (lab.run.state, lab.run.summary()["attempts"], lab.run.summary()["error"]) == (
        "failed",
        1,
        str(error.value),
    )
    assert "Traceback" not in "".join(capfd.readouterr())


def test_an_error_that_may_pass_is_retried_after_a_growing_wait(lab, trainer, monkeypatch, capsys):
    monkeypatch.setattr("runner.lifecycle.restarts._DELAYS", (0, 0.25, 0.5))
    lab.plan("network", step=6, times=3)
    assert_same_run(lab.train(trainer), lab.undisturbed(trainer))
    assert "a planted outage Restarting in 0.5 s." in capsys.readouterr().err
    lab.plan("network", step=14, times=9)
    with pytest.raises(runner.RunFailed, match=r"(?s)out of restarts.*a planted outage"):
        lab.train(trainer, "train.length=4ep workers.restarts=1")


def test_restarts_run_out_without_progress_and_are_renewed_by_it(lab):
    for step in (2, 3, 4):
        lab.plan("kill", step=step)
    lab.plan("kill", step=6, times=9)
    with pytest.raises(runner.RunFailed, match=r"out of restarts: workers\.restarts allows 2.*rank 0 died"):
        lab.train("raw", "workers.restarts=2", fork=True)
    assert lab.run.summary()["attempts"] == 6


def test_preemptions_do_not_use_up_the_restarts(tmp_path):
    """A real drain is in test_ray_cluster.py."""
    store, restarts = open_store(tmp_path), Restarts(str(tmp_path), budget=2)
    verdicts = []
    for drained in [True] * 5 + [False] * 3:
        attempt = Attempt.begin(store, {})
        if drained:
            attempt.ask("save", PREEMPTION)
        verdicts.append(restarts.judge([Failure("peer", "an echo", 0), Failure("lost", "it died", 1)]))
    assert verdicts[:7] == [None] * 7 and "it died" in verdicts[7].message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "where", "step", "message", "frame"),
    [
        ("sleep", "step", 6, "Rank 1 made no progress .* 'step', after step 5", "in loss"),
        ("gil", "step", 6, "Rank 1 made no progress .* 'step', after step 5", "in _hold_the_gil"),
        ("freeze", "step", 6, "Rank 1 was frozen", "in fault"),
        ("sleep", "validation", 8, "Rank 1 made no progress .* 'validation', after step 8", "in fault"),
    ],
)
@pytest.mark.soak_with(trainer="lightning", where="step")
@pytest.mark.soak_with(trainer="raw", where="validation")
def test_a_stuck_rank_is_named_and_replaced(lab, trainer, action, where, step, message, frame):
    lab.plan(action, step=step, rank=1, where=where)
    run = lab.train(trainer, HANG, ranks=3)
    (failure,) = failures(run)
    assert re.match(message, failure["message"])
    first = Attempt(run.store, 1)
    assert frame in first.stacks(1) and all("run_attempt" in first.stacks(rank) for rank in (0, 2))
    assert_same_run(run, lab.undisturbed(trainer, ranks=3))


class Blocks(kit.Points):
    def __getitem__(self, index):
        if index == 30:
            kit.fault(0, "loading", as_rank=0)
        return super().__getitem__(index)


def loads_slowly(run, cfg):
    net = kit.network()
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(net=net, opt=opt)
    time.sleep(cfg.set_up)
    for batch in run.batches(DataLoader(Blocks(48), num_workers=2)):
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)
    time.sleep(cfg.set_up)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_blocked_loader_process_is_blamed_on_its_ranks_loading_phase(lab, ranks):
    lab.plan("sleep", step=0, where="loading")
    run = lab.train(loads_slowly, f"{HANG} train.shuffle=false", ranks=ranks, params={"set_up": 0})
    (failure,) = failures(run)
    assert (
        failure["message"].startswith(f"Rank {ranks - 1} made no progress") and "'loading data'" in failure["message"]
    )
    assert run.state == "finished"


def test_set_up_and_the_code_after_the_loop_have_the_longer_limit(lab):
    assert failures(lab.train(loads_slowly, "guards.hang=1s", params={"set_up": 2})) == []
    with pytest.raises(runner.RunFailed, match=r"out of restarts.*'start-up'"):
        lab.train(loads_slowly, "name=other guards.startup=1s workers.restarts=0", params={"set_up": 60})


def waits_at_its_own_barrier(run, cfg):
    for _ in run.batches(kit.Points(48)):
        kit.fault(run.step + 1)
        torch.distributed.barrier()


def test_a_rank_that_waits_in_the_users_own_collective_is_not_blamed(lab):
    lab.plan("sleep", step=3, rank=2)
    (failure,) = failures(lab.train(waits_at_its_own_barrier, HANG, ranks=3))
    assert failure["message"].startswith("Rank 2 made no progress")


@pytest.mark.slow
@pytest.mark.soak_with(trainer="lightning")
def test_the_command_replaces_its_worker_after_each_kind_of_hang(lab, trainer):
    for step, action in ((3, "sleep"), (6, "freeze"), (9, "gil")):
        lab.plan(action, step=step)
    output = lab.command("train", LAB / f"{trainer}.yaml", HANG, "--fresh")
    assert [each["kind"] for each in failures(lab.run)] == ["hang"] * 3
    assert "was frozen" in output and output.count("Restarting.") == 3
    assert os.listdir("runs") == ["run"] and lab.processes() == []
    assert_same_run(lab.run, lab.undisturbed(trainer))
    assert "in _hold_the_gil" in lab.command("show", "runs/run", "--stacks")


def paused(lab, trainer, *options):
    lab.plan("pause", step=6)
    driver = lab.start("train", LAB / f"{trainer}.yaml", "checkpoint.every=1h", "params.loaders=1", *options)
    wait_for((lab.folder / "paused").exists)
    return driver


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129), ("stop", 143)]
)
@pytest.mark.soak_with(trainer="lightning", status=143)
@pytest.mark.soak_with(trainer="lightning", status=129)
def test_a_stop_saves_at_the_next_step_and_leaves_nothing_behind(lab, trainer, how, status):
    driver = paused(lab, trainer)
    stopper = lab.start("stop", "runs/run") if how == "stop" else None
    for process in [] if stopper else lab.processes():  # all of them, as a terminal or Slurm does
        process.send_signal(how)
    wait_for(lambda: "Stopping" in driver.output())
    (lab.folder / "paused").unlink()
    assert driver.wait(60) == status
    if stopper:
        assert stopper.wait(60) == 0 and "is stopped at step 6" in stopper.output()
    assert (lab.run.state, lab.run.checkpoints[-1].step, len(lab.notes("batch"))) == ("stopped", 6, 6)
    assert "Traceback" not in driver.output() and lab.processes() == []
    assert_same_run(lab.train(trainer, "params.loaders=1"), lab.undisturbed(trainer))


def swallows_exceptions(run, cfg):
    try:
        for _ in run.batches(kit.Points(48)):
            if run.step == 2:
                os.kill(os.getpid(), signal.SIGINT)
    except Exception:
        pass
    kit.note("after", True)


def test_in_python_a_stop_skips_the_code_after_the_loop_and_raises_after_saving(lab):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        lab.train(swallows_exceptions, "checkpoint.every=1h")
    assert (lab.notes("after"), lab.run.checkpoints[-1].step) == ([], 3)
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("action", ["sleep", "gil"])
def test_a_second_ctrl_c_leaves_at_once(lab, action):
    lab.plan(action, step=6)
    driver = lab.start("train", LAB / "raw.yaml", "params.loaders=1")
    wait_for(lambda: len(lab.notes("batch")) == 6)
    for _ in range(2):
        time.sleep(0.5)
        os.killpg(driver.pid, signal.SIGINT)
    assert driver.wait(30) == 130
    wait_for(lambda: not lab.processes(), 10)
    assert (lab.run.state, lab.run.checkpoints[-1].step) == ("stopped", 5)


def test_a_live_run_shows_its_phase_and_stacks_and_refuses_a_second_driver(lab):
    driver = paused(lab, "raw")
    wait_for(lambda: [each for each in lab.run.summary()["ranks"] if each["phase"] == "step" and each["age"] > 1])
    shown = json.loads(lab.command("show", "runs/run", "--stacks", "--json"))
    (rank,) = shown["ranks"]
    assert (shown["state"], rank["step"], psutil.Process(rank["pid"]).ppid()) == ("running", 5, driver.pid)
    assert "in _pause" in shown["stacks"]["0"]
    for flags in ([], ["--fresh"]):
        assert f"already running (process {driver.pid}" in lab.command(
            "train", LAB / "raw.yaml", "params.loaders=1", *flags, status=2
        )
    driver.kill()
    wait_for(lambda: not lab.processes(), 10)  # it is not reaped yet, which must not keep its lease alive
    assert_same_run(lab.train("raw", "params.loaders=1"), lab.undisturbed("raw"))
    driver.wait()


def ragged(run, cfg):
    for _ in run.batches(DataLoader([torch.ones(size) for size in range(24)], num_workers=1)):
        pass


def misuses_a_collective(run, cfg):
    torch.distributed.all_gather([torch.ones(1), torch.ones(1)], torch.ones(2))


@pytest.mark.parametrize(("main", "ranks"), [(ragged, 1), (misuses_a_collective, 2)])
def test_a_bug_inside_a_loader_or_a_collective_is_not_retried(lab, main, ranks):
    with pytest.raises(runner.RunFailed, match="Traceback"):
        lab.train(main, ranks=ranks)
    assert [each["kind"] for each in failures(lab.run)] == ["bug"]


def test_ctrl_c_saves_although_the_pipe_after_the_command_has_closed(lab):
    lab.plan("pause until stopped", step=4)
    command = [sys.executable, "-m", "runner", "train", LAB / "raw.yaml", "checkpoint.every=1h"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as driver:
        wait_for((lab.folder / "paused").exists)
        driver.stdout.close()
        driver.send_signal(signal.SIGINT)
    assert (driver.returncode, lab.run.checkpoints[-1].step) == (130, 4)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["SIGTERM", "stop"])
def test_a_stop_during_a_hang_in_native_code_is_not_forgotten(lab, how):
    lab.plan("gil", step=6)
    driver = lab.start("train", LAB / "raw.yaml", "guards.hang=5s")
    wait_for(lambda: len(lab.notes("batch")) == 6)
    time.sleep(0.3)
    driver.terminate() if how == "SIGTERM" else lab.command("stop", "runs/run")
    assert driver.wait(60) == 143
    assert (lab.run.state, len(lab.notes("batch"))) == ("stopped", 6)
    assert lab.run.status["reason"].endswith(" in _hold_the_gil") and "Restarting" not in driver.output()


def test_a_crash_in_native_code_ends_a_script_and_is_explained(lab):
    lab.plan("crash", step=6)
    lab.write("script.py", f"import runner\nrunner.train({str(LAB / 'raw.yaml')!r})")
    script = lab.start_module("script")
    assert script.wait(60) == -signal.SIGSEGV
    wait_for(lambda: "Rank 0 crashed in native code after step 5" in script.output(), 10)
    assert "in string_at" in script.output() and "crashed" in failures(lab.run)[0]["message"]


def stalls_with_its_storage(run, cfg):
    for _ in run.batches(kit.Points(48)):
        if run.step == 2:
            os.mkfifo(run.dir / "attempts/0001/request-stacks")  # reading it blocks, as on a dead mount
            time.sleep(3600)


def test_the_watchdog_acts_although_the_storage_hangs_too(lab, capfd):
    with pytest.raises(runner.RunFailed, match="The worker hung"):
        lab.train(stalls_with_its_storage, f"{HANG} workers.restarts=0")
    assert "Rank 0 made no progress" in capfd.readouterr().err


def test_a_signal_for_the_whole_job_spares_a_loader_process_that_is_still_starting(lab, monkeypatch):
    handling = torch.utils.data._utils.signal_handling
    install = handling._set_worker_signal_handlers

    def signalled():
        install()
        os.kill(os.getpid(), signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(handling, "_set_worker_signal_handlers", signalled)
    assert lab.train("raw", "params.loaders=1 train.length=1ep workers.restarts=0").state == "finished"
