"""A fork server and the loader processes that it has started end with their worker. The user's processes go on."""

import os
import signal

import psutil
import pytest
from harness import LAB, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.soak]
FORK_SERVER = "params.start=forkserver"
WITH_PROCESSES_OF_ITS_OWN = f"""
import multiprocessing, subprocess, sys, time
sys.path.insert(0, {str(LAB)!r})
import kit, loading

def main(run, cfg):
    served = multiprocessing.get_context("forkserver").Process(target=time.sleep, args=(300,))
    served.start()
    kit.note("own", [served.pid, subprocess.Popen(["sleep", "300"]).pid])
    loading.main(run, cfg)
"""


def start_and_hang(lab, *overrides):
    """Returns the command and its worker's fork server, once a loader process holds its GIL."""
    lab.plan("gil", step=84, where="sample")
    driver = lab.start("train", LAB / "loading.yaml", FORK_SERVER, "workers.restarts=0", *overrides, cold=True)
    wait_for(lambda: not any(lab.folder.glob("fault-*")), 60)
    (server,) = (each for each in psutil.Process(driver.pid).children(recursive=True) if is_the_fork_server(each))
    return driver, server


def is_the_fork_server(process):
    return "forkserver import" in " ".join(process.cmdline()) and process.cmdline() != process.parent().cmdline()


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("end", ["hang", "kill"])
def test_nothing_outlives_a_worker_whose_loaders_came_from_a_fork_server(lab, end):
    driver, server = start_and_hang(lab, "guards.hang=3s" if end == "hang" else "guards.hang=never")
    family = server.parent().children(recursive=True)
    if end == "kill":
        server.parent().kill()
    assert driver.wait(60) == 1, driver.output()
    assert wait_for(lambda: all(map(is_gone, family)) and not lab.processes(), 10)


def test_a_hang_ends_the_loaders_of_a_fork_server_and_none_of_the_users_processes(lab):
    script = lab.write("script.py", WITH_PROCESSES_OF_ITS_OWN)
    driver, server = start_and_hang(lab, "guards.hang=3s", f"main={script}:main")
    (own,) = lab.notes("own")
    try:
        loaders = [each for each in server.children() if each.pid not in own]
        assert len(loaders) == 2 and driver.wait(60) == 1, driver.output()
        wait_for(lambda: all(map(is_gone, loaders)), 10)
        assert not any(is_gone(psutil.Process(pid)) for pid in own)
    finally:
        for pid in own:
            os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not lab.processes(), 10)
