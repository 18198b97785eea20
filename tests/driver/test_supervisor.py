"""The command as the parent of its one worker: crashes, the signals of a scheduler, and a real terminal."""

import contextlib
import fcntl
import multiprocessing
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys
import termios
import time

import kit
import psutil
import pytest
import torch
from harness import LAB, assert_same_run, wait_for

from runner.driver import crashes
from runner.driver.signals import Stopper
from runner.records import lease
from runner.records.attempts import Attempt
from runner.storage import open_store


def failures(run):
    return run.summary()["failures"]


def paused_at(lab, step):
    """The worker, once it is inside that step."""
    file = lab.folder / "paused"
    pid = wait_for(lambda: file.exists() and file.read_text())
    assert lab.notes("batch")[-1][0] == step
    return psutil.Process(int(pid))


def go_on(lab):
    (lab.folder / "paused").unlink()


def test_a_segfault_and_a_killed_worker_are_named_and_the_run_ends_as_an_undisturbed_one(lab, trainer):
    lab.plan("crash", step=4)
    lab.plan("kill", step=9)
    output = lab.command("train", LAB / f"{trainer}.yaml", "workers.restarts=1")
    assert "Rank 0 crashed in native code after step 3, with SIGSEGV" in output and "in string_at" in output
    assert "Rank 0 was killed by SIGKILL after step 8. The kernel does that when memory runs out." in output
    assert [each["kind"] for each in failures(lab.run)] == ["lost"] * 2 and lab.processes() == []
    assert_same_run(lab.run, lab.undisturbed(trainer))


def test_crashes_with_no_new_checkpoint_use_up_the_restarts(lab):
    lab.plan("crash", step=4, times=9)
    output = lab.command("train", LAB / "raw.yaml", "workers.restarts=1", status=1)
    assert re.search("out of restarts.*SIGSEGV", output) and output.count("in string_at") == 2
    assert (lab.run.state, lab.run.summary()["attempts"]) == ("failed", 2)


@pytest.mark.parametrize(
    ("status", "words"),
    [(3, "exited with status 3"), (-signal.SIGXCPU, "was killed by SIGXCPU"), (-40, "was killed by signal 40")],
)
def test_a_death_that_no_watchdog_saw_is_explained_by_its_status(tmp_path, monkeypatch, status, words):
    monkeypatch.setattr(crashes, "_WATCHDOG_SECONDS", 0)
    failure = crashes.explain(Attempt.begin(open_store(tmp_path), {}), status)
    assert str(failure) == f"Rank 0 {words} during start-up."


def test_killing_the_parent_ends_a_stuck_worker_and_its_helpers_and_frees_the_lease(lab):
    lab.plan("gil", step=6)
    driver = lab.start("train", LAB / "raw.yaml", "params.loaders=1")
    wait_for(lambda: len(lab.notes("batch")) == 6)
    driver.kill()
    wait_for(lambda: not lab.processes(), 10)
    assert_same_run(lab.train("raw", "params.loaders=1"), lab.undisturbed("raw"))


@pytest.mark.parametrize("to", ["parent", "worker", "all"])
def test_sigusr1_saves_at_once_and_training_goes_on(lab, to):
    lab.plan("pause", step=6)
    options = ["checkpoint.every=1h", "checkpoint.keep_last=9", "params.loaders=1"]
    driver = lab.start("train", LAB / "raw.yaml", *options)
    worker = paused_at(lab, 6)
    for process in {"parent": [driver], "worker": [worker], "all": lab.processes()}[to]:
        process.send_signal(signal.SIGUSR1)
    wait_for(lambda: Attempt(lab.run.store, 1).asked("save"))
    go_on(lab)
    assert driver.wait(60) == 0, driver.output()
    assert 6 in [each.step for each in lab.run.checkpoints]
    assert lab.run.summary()["attempts"] == 1 and "warning" not in driver.output()
    assert_same_run(lab.run, lab.undisturbed("raw"))


def test_a_signal_for_the_worker_alone_stops_the_command(lab):
    lab.plan("pause", step=6)
    driver = lab.start("train", LAB / "raw.yaml", "checkpoint.every=1h")
    paused_at(lab, 6).send_signal(signal.SIGHUP)
    wait_for(lambda: "Stopping" in driver.output())
    go_on(lab)
    assert driver.wait(60) == 129 and "Saved at step 6" in driver.output()


def signals_itself(run, cfg):
    for _ in run.batches(kit.Points(48)):
        if run.step == 2:
            os.kill(os.getpid(), getattr(signal, cfg.signal))


@contextlib.contextmanager
def handler_of(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def test_in_python_sighup_stops_a_run_unless_it_is_ignored_as_under_nohup(lab):
    with handler_of(signal.SIGHUP, signal.SIG_DFL), pytest.raises(SystemExit, match="129"):
        lab.train(signals_itself, "checkpoint.every=1h", params={"signal": "SIGHUP"})
    assert lab.run.checkpoints[-1].step == 3
    with handler_of(signal.SIGHUP, signal.SIG_IGN):
        assert lab.twin().train(signals_itself, params={"signal": "SIGHUP"}).state == "finished"


def test_in_python_sigusr1_saves_unless_the_script_has_a_handler_of_its_own(lab):
    run = lab.train(signals_itself, "checkpoint.every=1h checkpoint.keep_last=9", params={"signal": "SIGUSR1"})
    assert [each.step for each in run.checkpoints] == [3, 8] and failures(run) == []
    heard = []
    with handler_of(signal.SIGUSR1, lambda *_: heard.append(True)):
        lab.twin().train(signals_itself, params={"signal": "SIGUSR1"})
    assert heard == [True]


def test_a_sighup_that_a_worker_has_already_passed_on_is_one_stop_with_its_own_status(tmp_path):
    """On Ray, the driver's main thread may be in native code until after the worker's request has been seen."""
    held = lease.Lease(open_store(tmp_path))
    stopper = Stopper(held, polled=True)
    both = [signal.SIGHUP, signal.SIGINT]
    with handler_of(signal.SIGHUP, signal.SIG_DFL), stopper.listening(), stopper.telling(lambda: True, print):
        signal.pthread_sigmask(signal.SIG_BLOCK, both)
        signal.raise_signal(signal.SIGHUP)
        lease.request_stop(held.store, held.id)
        stopper.poll()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, both)
    assert (stopper.signal, stopper.urgent) == (signal.SIGHUP, False)


def test_the_worker_ends_as_a_python_does_with_its_files_and_exit_handlers(lab):
    lab.write(
        "train.py",
        "import atexit, torch\ndef main(run, cfg):\n    file = torch.kept = open('unflushed', 'w')\n"
        "    atexit.register(print, 'an exit handler')\n"
        "    for _ in run.batches((torch.ones(4),)):\n        file.write('x')\n"
        "    global last\n    last = open('in-a-global', 'w')\n    last.write('y')\n",
    )
    lab.write("c.yaml", "main: train.py:main\ntrain: {length: 1ep, batch_size: 1}")
    assert lab.command("train", "c.yaml").count("an exit handler") == 1
    assert [(lab.folder / name).read_text() for name in ("unflushed", "in-a-global")] == ["xxxx", "y"]


def write_loop(lab, before, inside="pass", imports="os, torch"):
    lab.write(
        "train.py",
        f"import {imports}\ndef main(run, cfg):\n    {before}\n"
        f"    for _ in run.batches((torch.ones(4),)):\n        {inside}\n",
    )
    lab.write("c.yaml", "main: train.py:main\nname: run\ntrain: {length: 1ep, batch_size: 1}")


ONCE = "if run.step == 2 and not os.path.exists('once'): open('once', 'w'); "


def test_a_wrapper_that_closes_stdout_costs_no_restart(lab):
    write_loop(lab, "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)", "print('a line')", "io, sys, torch")
    assert lab.command("train", "c.yaml").count("a line") == 4
    assert (lab.run.state, lab.run.summary()["attempts"]) == ("finished", 1)


def test_the_users_processes_end_with_a_killed_worker_and_with_a_finished_one(lab):
    start = "multiprocessing.get_context('fork').Process(target=time.sleep, args=(999,), daemon=True).start()"
    write_loop(lab, start, f"{ONCE}print('last words'); os.kill(os.getpid(), 9)", "multiprocessing, os, time, torch")
    assert "last words" in lab.command("train", "c.yaml")
    wait_for(lambda: not lab.processes(), 10)


def test_a_restart_says_that_it_has_imported_edited_code(lab):
    write_loop(lab, "pass", f"{ONCE}open('train.py', 'a').write('#'); os.kill(os.getpid(), 9)")
    assert lab.command("train", "c.yaml").count("The code has changed since this run last started: train.py") == 1


@pytest.mark.parametrize("ending", ["hangs", "dies"])
def test_a_stuck_command_whose_run_was_deleted_leaves_the_run_in_its_place_alone(lab, ending):
    def files():
        return {file: file.read_bytes() for file in lab.run.dir.rglob("*") if file.is_file()}

    lab.plan("pause", step=6)
    old = lab.start("train", LAB / "raw.yaml", "guards.hang=1s")
    worker = paused_at(lab, 6)
    frozen = lab.processes()
    for process in frozen:
        process.suspend()
    wait_for(lambda: all(each.status() == psutil.STATUS_STOPPED for each in frozen))  # a signal takes a moment
    shutil.rmtree(lab.run.dir)
    lab.train("raw", "seed=5")
    before = files()
    if ending == "dies":
        worker.kill()
    for process in frozen:
        process.resume()
    assert old.wait(60) == 1 and "was deleted" in old.output()
    wait_for(lambda: not lab.processes(), 30)
    assert files() == before


class Terminal:
    """A shell with job control, on a terminal of its own."""

    def __init__(self, folder):
        self.keyboard, theirs = pty.openpty()
        self.screen = ""
        variables = os.environ | {"TERM": "xterm", "COLUMNS": "120", "RUNNER_TEST_LAB": str(folder)}
        self.shell = subprocess.Popen(
            ["bash", "--norc", "--noediting", "-i"],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=variables | {"HISTFILE": os.devnull},
            start_new_session=True,
            preexec_fn=self._take_terminal,
        )
        os.close(theirs)

    @staticmethod
    def _take_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    def type(self, keys, until=""):
        start = len(self.screen)
        os.write(self.keyboard, keys.encode())
        while until not in self.screen[start:]:
            assert select.select([self.keyboard], [], [], 90)[0], self.screen
            self.screen += os.read(self.keyboard, 4096).decode(errors="replace")


@pytest.mark.slow
def test_on_a_real_terminal_a_replaced_worker_can_be_debugged_suspended_and_hung_up_on(lab):
    """One cold command for all of it, since each of its workers imports torch."""
    lab.write(
        "train.py",
        "import os, sys, time, torch\n"
        "def main(run, cfg):\n"
        "    os.fdopen(sys.stderr.fileno(), 'w').close()  # as a file that has replaced the stream is, in the end\n"
        "    for _ in run.batches((torch.ones(9000),)):\n"
        "        time.sleep(0.05)\n"
        "        print('at', run.step)\n"
        "        if run.step == 2 and not os.path.exists('once'):\n"
        "            open('once', 'w')\n"
        "            os.kill(os.getpid(), 9)\n"
        "        if run.step == 3:\n"
        "            breakpoint()\n",
    )
    lab.write("c.yaml", "main: train.py:main\nname: run\ntrain: {length: 1ep, batch_size: 1}\ncheckpoint: {every: 1h}")
    terminal = Terminal(lab.folder)
    try:
        terminal.type(f"{sys.executable} -m runner train c.yaml\n", until="(Pdb)")
        (parent,) = psutil.Process(terminal.shell.pid).children()
        (worker,) = parent.children()
        libraries = "".join(each.path for each in parent.memory_maps())
        assert "killed by SIGKILL" in terminal.screen and "libtorch" not in libraries and "_raylet" not in libraries
        terminal.type("c\n", until="at 5")
        terminal.type("\x03", until="(Pdb)")  # pdb's own use of Ctrl-C
        terminal.type("c\n", until="at ")
        terminal.type("\x1a", until="Stopped")
        wait_for(lambda: parent.status() == worker.status() == psutil.STATUS_STOPPED)
        terminal.type("fg\n", until="at ")
        assert "Stopping" not in terminal.screen
        os.close(terminal.keyboard)
        wait_for(lambda: not lab.processes(), 60)
    finally:
        for process in lab.processes():
            process.kill()
        terminal.shell.wait()
    assert (lab.run.status["state"], lab.run.summary()["attempts"]) == ("stopped", 2)
    assert lab.run.checkpoints[-1].step == lab.run.step > 5


def ends_forks_at_once(run, cfg):
    for _ in range(20):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(5,))
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
    for _ in run.batches((torch.zeros(12),)):
        pass


def test_a_fork_hears_a_sigterm_that_comes_as_it_starts(lab):
    assert lab.train(ends_forks_at_once).state == "finished"
