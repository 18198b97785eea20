"""Real commands on an embedded Ray."""

import contextlib
import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from harness import LAB, ROOT, STRACE, assert_same_run, wait_for

import runner

pytestmark = pytest.mark.ray


@pytest.mark.parametrize("trainer", [pytest.param("raw", marks=pytest.mark.soak), "lightning"])
def test_three_workers_survive_the_kill_of_one_and_of_the_driver(lab, trainer):
    """The twin runs on forked ranks, so this also shows that Ray changes no bit."""
    options = "workers.count=3 train.batch_size=11 params.loaders=1 checkpoint.every=2steps"
    command = ["train", LAB / f"{trainer}.yaml", *options.split()]
    lab.plan("kill", step=4, rank=1)
    lab.plan("pause", step=8)
    driver = lab.start(*command)
    wait_for((lab.folder / "paused").exists, 240)
    driver.kill()
    driver.wait()
    wait_for(lambda: not lab.processes(), 30)
    assert "The process of rank 1 died. Restarting." in driver.output()
    assert lab.run.state == "stopped"
    assert "Resuming from step 6 (checkpoints/step-00000006-attempt-0002)." in lab.command(*command)
    assert_same_run(lab.run, lab.twin().train(trainer, options, ranks=3))
    assert lab.run.summary()["attempts"] == 3
    assert lab.processes() == []


def test_the_two_demos_run_side_by_side_in_silence_and_on_loopback(lab):
    home, scratch = lab.folder / "home", f"/tmp/t{os.getpid()}"
    home.mkdir()
    os.mkdir(scratch)
    variables = {"HOME": str(home), "RAY_TMPDIR": scratch}
    demos = [
        lab.start("train", ROOT / "experiments" / "digits" / name, env=variables, cold=True)
        for name in ("config.yaml", "lightning.yaml")
    ]
    wait_for(lambda: all("epoch 1 " in demo.output() or demo.poll() is not None for demo in demos), 300)
    listening = set()
    for process in lab.processes():
        try:
            listening |= {each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
        except psutil.NoSuchProcess:
            continue
    assert "libtorch" not in "".join(each.path for each in psutil.Process(demos[1].pid).memory_maps())
    for demo, name in zip(demos, ("digits", "digits-lightning"), strict=True):
        assert demo.wait(300) == 0, demo.output()
        assert runner.RunDir.open(f"runs/{name}").best["value"] >= 0.97
        ours = (
            r"Run '|Training on 2 workers|The global batch|The best checkpoint|step \d+ |\d+% |Waiting \d+ s|Finished "
            r"at step 440"
        )
        assert [line for line in demo.output().splitlines() if not re.match(ours, line)] == []
    assert listening and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)
    assert list(home.iterdir()) == []
    os.rmdir(scratch)  # fails unless it is empty


def test_signals_to_every_process_of_the_job_save_and_a_dead_controller_is_replaced(lab):
    def steps():
        return len(lab.notes("batch", 0))

    def signal_them_all(number):
        for process in [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    options = [
        "workers.launcher=ray",
        "train.length=500ep",
        "params.delay=0.02",
        "params.loaders=1",
        "checkpoint.every=1h",
    ]
    driver = lab.start("train", LAB / "raw.yaml", *options, "validate.metric=null")
    wait_for(steps)
    (controller,) = (each for each in psutil.Process(driver.pid).children(True) if "TrainContr" in each.name())
    controller.kill()
    wait_for(
        lambda: (
            lab.run.summary()["attempts"] == 2
            and lab.run.summary()["ranks"]
            and lab.run.summary()["ranks"][0]["step"] > 2
        )
    )
    signal_them_all(signal.SIGUSR1)
    (saved,) = wait_for(lambda: lab.run.checkpoints, 30)
    wait_for(lambda: lab.notes("batch", 0)[-1][0] > saved.step + 2, 30)
    signal_them_all(signal.SIGTERM)
    assert driver.wait(60) == 143, driver.output()
    assert lab.run.checkpoints[-1].step == lab.notes("batch", 0)[-1][0]
    assert lab.run.summary()["attempts"] == 2
    assert "controller died" in driver.output() and lab.processes() == []


SCRIPT = """
import sys, ray, runner
for length in ("1ep", "2ep"):
    print(runner.train("code/config.yaml", {"train.length": length}).step, "torch" in sys.modules, ray.is_initialized())
"""
MAIN = """
import torch, sibling
def main(run, cfg):
    sibling.log = open(f"left-open-{run.rank}", "a")
    for _ in run.batches((torch.ones(4),)):
        print(sibling.read(cfg.data), "on", run.rank)
        sibling.log.write(f"{run.step} ")
"""


def test_python_trains_twice_with_relative_paths_and_calls_no_outside_address(lab):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    lab.write("data/train.csv", "the data")
    lab.write("code/sibling.py", "def read(path): return open(path).read()")
    lab.write("code/train.py", MAIN)
    lab.write(
        "code/config.yaml",
        "main: train.py:main\nparams: {data: ./data/train.csv}\ntrain: {length: 1ep, batch_size: 4}\nworkers: {count: "
        "2, gpus: 0}",
    )
    done = subprocess.run([*STRACE, sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert {"1 False False", "2 False False", "the data on 0", "[rank 1] the data on 1"} <= set(lines), done.stderr
    assert [(lab.folder / f"left-open-{rank}").read_text() for rank in (0, 1)] == ["0 1 "] * 2
    addresses = set(
        re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', (lab.folder / "trace").read_text())
    )
    assert addresses and addresses <= {"127.0.0.1", "::1"}


@pytest.mark.soak  # test_jobs.py sees that workers are forks
@pytest.mark.parametrize("forks", ["1", "0"])
def test_workers_are_forks_of_one_warm_process_unless_that_is_turned_off(lab, forks):
    lab.plan("pause", step=2)
    driver = lab.start("train", LAB / "raw.yaml", "workers.launcher=ray", env={"RUNNER_FORK_WORKERS": forks})
    parent = psutil.Process(
        int(wait_for(lambda: (lab.folder / "paused").exists() and (lab.folder / "paused").read_text()))
    ).parent()
    assert ("fork_server" in " ".join(parent.cmdline())) == (forks == "1")
    if forks == "1":
        parent.kill()  # its workers go with it, and Ray then starts others in its own way
    (lab.folder / "paused").unlink()
    assert driver.wait(200) == 0, driver.output()
    assert_same_run(lab.run, lab.undisturbed("raw"))
    assert lab.run.summary()["attempts"] == 1 + int(forks)
