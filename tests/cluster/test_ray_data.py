"""Ray Data itself, on a cluster and on the embedded Ray. test_ray_batches.py has the cases that need no Ray."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter

import pipeline
import pytest
from harness import LAB, STRACE, assert_same_run, column, wait_for

import runner
from runner.cluster import connection, resources
from runner.cluster.nodes import DATA_CPUS, Need
from runner.common.errors import ConfigError
from runner.common.imported import once_imported

CONFIG = LAB / "pipeline.yaml"
MEAN_SQUARE = sum(each**2 for each in range(pipeline.HELD_OUT)) / pipeline.HELD_OUT
ROWS = list(range(70))
NO_STOCK_RAY = {"RAY_ENABLE_AUTO_CONNECT": "0"}  # so that a fault in the runner fails, and calls no outside address


def laps(lab):
    """Steps that were done again count once."""
    steps = {(step, rank): ids for rank in (0, 1) for step, ids, _ in lab.notes("batch", rank)}
    return [[each for (step, _), ids in sorted(steps.items()) if step // 6 == lap for each in ids] for lap in (0, 1)]


@pytest.mark.ray
def test_two_workers_wait_for_a_cpu_aloud_and_survive_a_kill_on_a_cluster_that_has_grown(lab, cluster):
    """Ray cuts its blocks by the cluster's CPUs, which are 2 as the first lap begins and 5 at its resume."""
    twin = lab.twin()
    command = ["train", CONFIG, "workers.count=2", "params.pool=1"]
    cluster.add(2)
    lab.plan("kill", step=3, rank=1)
    for each in (twin, lab):
        each.write("impatient", "")
        driver = each.start(*command, env=cluster.env)
        wait_for(lambda: "0 of 2 CPUs free. Its tasks need CPUs beside" in driver.output() or driver.poll() is not None)
        more = cluster.add(3)
        assert driver.wait(200) == 0, driver.output()
        wait_for(lambda: cluster.free_cpus() == 5, 30)
        cluster.remove(more)

    first, second = laps(lab)
    assert sorted(first) == sorted(second) == ROWS and first != second
    assert Counter(map(int, (twin.folder / "made").read_text().split())) == dict.fromkeys(ROWS, 2)
    assert_same_run(lab.run, twin.run)
    assert lab.run.summary()["attempts"] == 2 and "may repeat" not in driver.output()
    assert column(lab.run, "val/square") == pytest.approx({6: MEAN_SQUARE, 12: MEAN_SQUARE})


@pytest.mark.ray
def test_one_worker_starts_the_embedded_ray_and_shows_only_the_users_error(lab):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    command = [*STRACE, sys.executable, "-m", "runner", "train", CONFIG, "params.bad_row=40"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | NO_STOCK_RAY)
    output = done.stdout + done.stderr
    assert done.returncode == 1 and output.count("ValueError: row 40 is corrupt") == 1, output
    assert output.count('File "') == 1 and "pipeline.py" in output
    assert not re.search(r"INFO|WARNING|Running Dataset|Execution plan", output)
    pattern = r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"'
    assert {"127.0.0.1"} <= set(re.findall(pattern, (lab.folder / "trace").read_text())) <= {"127.0.0.1", "::1"}
    assert lab.processes() == []


@pytest.mark.ray
@pytest.mark.soak
def test_lightning_resumes_on_the_embedded_ray_at_another_count_and_is_evaluated(lab):
    options = ["params.trainer=lightning", "params.pool=2", "workers.cpus=0.5"]
    cold = {"env": NO_STOCK_RAY, "cold": True}
    output = lab.command("train", CONFIG, *options, "workers.count=2", "train.length=3steps", **cold)
    output += lab.command("train", CONFIG, *options, "train.length=12steps", **cold)
    assert list(map(sorted, laps(lab))) == [ROWS, ROWS] and "may repeat" not in output
    scores = json.loads(lab.command("eval", "runs/run", "--json", **cold).splitlines()[-1])
    assert scores["test/square"] == pytest.approx(MEAN_SQUARE)
    assert "net" in lab.command("check", "--build", CONFIG, **cold)
    assert lab.processes() == []


@pytest.mark.ray
@pytest.mark.soak
def test_a_sweeps_trials_leave_the_cpus_of_their_pipelines_free(lab):
    sweep = {"config": str(CONFIG), "space": {"params.seed": {"choice": [1, 2, 3]}}, "trials": 3, "concurrency": 2}
    lab.write("sweep.yaml", json.dumps(sweep))
    lab.command("sweep", "sweep.yaml", "validate.metric=val/square", "validate.mode=min", "params.pool=1")
    trials = [runner.RunDir.open(each) for each in lab.folder.glob("runs/*/trial-*")]
    assert [each.step for each in trials] == [12] * 3
    assert lab.processes() == []


@pytest.mark.ray
@pytest.mark.soak
def test_a_sweep_that_fills_its_cluster_says_what_its_trial_waits_for(lab, cluster):
    cluster.add(1)
    lab.write("impatient", "")
    lab.write("sweep.yaml", json.dumps({"config": str(CONFIG), "space": {"params.seed": {"choice": [1]}}, "trials": 1}))
    driver = lab.start("sweep", "sweep.yaml", "validate.metric=val/square", "validate.mode=min", env=cluster.env)
    wait_for(lambda: "In a trial: Waiting" in driver.output() or driver.poll() is not None)
    cluster.add(2)
    assert driver.wait(200) == 0 and "a sweep's concurrency" in driver.output(), driver.output()


SCRIPT = """
import sys, ray.data, runner
def train(length, *options):
    print("reached", runner.train(sys.argv[1], [f"train.length={length}steps", *options]).step)
train(3)
kept = ray.data.from_items(list(range(5)))
train(6)
train(12, "workers.count=2")
print("counted", kept.sum("item"))
"""


@pytest.mark.ray
@pytest.mark.soak
def test_a_script_keeps_the_ray_that_its_first_run_started(lab):
    command = [sys.executable, "-c", SCRIPT, CONFIG]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | NO_STOCK_RAY)
    assert {"reached 3", "reached 6", "reached 12", "counted 10"} <= set(done.stdout.splitlines()), done.stderr
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert list(map(sorted, laps(lab))) == [ROWS, ROWS]
    assert lab.processes() == []


def test_the_cpus_for_data_hold_no_worker():
    assert resources._for_workers({"CPU": 10}, {DATA_CPUS: "8"}).holds(Need({"CPU": 0.5})) == 4


def test_an_action_follows_the_import_of_its_module(lab, monkeypatch):
    lab.write("awaited.py", "VALUE = 7")
    monkeypatch.syspath_prepend(lab.folder)
    seen = []
    for _ in range(2):  # the second time, it has been imported already
        with once_imported("awaited", lambda: seen.append(sys.modules["awaited"].VALUE)):
            importlib.import_module("awaited")
    del sys.modules["awaited"]
    importlib.import_module("awaited")
    assert seen == [7, 7]


@pytest.mark.parametrize("value", ["0", "many"])
def test_a_bad_count_of_cpus_for_data_is_refused(monkeypatch, value):
    monkeypatch.setenv(connection.DATA_CPUS_VARIABLE, value)
    with pytest.raises(ConfigError, match="RUNNER_DATA_CPUS"):
        connection._cpus_for_data(1)
