"""`runner.trainable` in Ray Tune's own Tuner."""

import json
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import machines
import psutil
import pytest
import torch
from harness import LAB, ROOT, STRACE, assert_same_run, column, wait_for, weights

import runner

pytestmark = pytest.mark.ray
SOAK = pytest.mark.soak
IN_ORDER = {"TUNE_MAX_PENDING_TRIALS_PG": "1"}  # or either of two waiting trials may start first
SCRIPT = LAB / "own_tuner.py"


def start(lab, cluster, kind, trainer, *overrides, **env):
    shutil.copy(SCRIPT, lab.folder)
    return lab.start_module("own_tuner", kind, LAB / f"{trainer}.yaml", *overrides, env=cluster.env | env)


def results(lab, script=None):
    """By their rates, the lowest first, each with its `run`."""
    if script:
        assert script.wait(300) == 0, script.output()
        assert "warning:" not in script.output() and "Traceback" not in script.output(), script.output()
    found = json.loads((lab.folder / "results.json").read_text())["results"]
    assert [each["error"] for each in found if each["error"]] == []
    for each in found:
        each["run"] = runner.RunDir.open(each["last"]["run"])
    return sorted(found, key=lambda each: each["run"].config["params"]["lr"])


def frozen_with_a_record(lab, script):
    """Tune rewrites its files in place, so a kill has to come between two writes, once they name a checkpoint."""
    folder = lab.folder / "tune/search"
    script.suspend()
    wait_for(lambda: script.status() == psutil.STATUS_STOPPED)
    is_writing = any(Path(file.path).parent == folder for file in script.open_files())
    states = [file.read_text() for file in folder.glob("experiment_state*")]
    if not is_writing and any(state.endswith("}") and has_checkpoint(json.loads(state)) for state in states):
        return True
    script.resume()
    return False


def has_checkpoint(state):
    """Tune's record holds a trial's checkpoints as a pickle, in hexadecimal."""
    return b"checkpoint_000000".hex() in str(state["trial_data"])


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("trainer", ["raw", pytest.param("lightning", marks=SOAK)])
def test_a_tuner_with_asha_is_killed_restored_and_ends_with_the_bits_of_a_plain_run(lab, cluster, trainer):
    cluster.add(1)
    lab.plan("pause", step=6)
    script = start(lab, cluster, "asha", trainer, TUNE_GLOBAL_CHECKPOINT_S="1", **IN_ORDER)
    wait_for(lambda: (lab.folder / "paused").exists() or script.poll() is not None, 240)
    assert script.poll() is None, script.output()
    wait_for(lambda: frozen_with_a_record(lab, psutil.Process(script.pid)))
    script.kill()
    wait_for(lambda: not lab.processes(), 60)
    (lab.folder / "paused").unlink()

    good, bad = results(lab, start(lab, cluster, "asha", trainer, **IN_ORDER))
    plain = lab.undisturbed(trainer)
    assert_same_run(good["run"], plain)
    assert good["steps"] == [4, 8, 12] and good["last"]["epoch"] == 3 == good["last"]["training_iteration"]
    assert good["last"]["val/loss"] == column(plain, "val/loss")[12]
    assert bad["last"]["step"] == bad["run"].checkpoints[-1].step < 12

    best = runner.RunDir.open(json.loads((lab.folder / "results.json").read_text())["best"])
    (saved,) = best.checkpoints
    steps = [each.step for each in plain.checkpoints]
    assert saved.step == plain.best["step"]
    assert_same_weights(weights(best), weights(plain, steps.index(saved.step)))


@pytest.mark.parametrize("trainer", ["lightning", pytest.param("raw", marks=SOAK)])
def test_two_workers_train_in_what_tune_reserves_and_save_when_it_stops_them(lab, cluster, trainer):
    """The cluster has no CPU for a second reservation."""
    cluster.add(2)
    lab.plan("pause until stopped", step=6)
    # Ranks whose steps are shorter than 0.2 s look for a stop only at every few of them.
    options = ["workers.count=2", "checkpoint.every=1h", "params.delay=0.25"]
    (stopped,) = results(lab, start(lab, cluster, "stopper", trainer, *options))
    run = stopped["run"]
    assert stopped["steps"] == [4] and {writer for writer in range(3) if lab.notes("batch", writer)} == {0, 1}
    assert (run.checkpoints[-1].step, run.checkpoints[-1].world_size) == (6, 2)
    wait_for(lambda: cluster.free_cpus() == 2)


@SOAK
@pytest.mark.parametrize(("trainer", "workers"), [("raw", 1), ("lightning", 2)])
def test_a_trial_that_hyperband_pauses_ends_with_the_bits_of_a_plain_run(lab, cluster, trainer, workers):
    cluster.add(workers)
    found = results(lab, start(lab, cluster, "hyperband", trainer, f"workers.count={workers}"))
    starts = (lab.folder / "starts.txt").read_text()
    (paused,) = (each for each in found if starts.count(each["last"]["trial_id"]) > 1)
    plain = lab.twin().train(trainer, f"params.lr={paused['config']['params.lr']}", ranks=workers)
    assert_same_run(paused["run"], plain)


@SOAK
@pytest.mark.parametrize(("trainer", "workers"), [("lightning", 1), ("raw", 2)])
def test_pbt_gives_the_worse_trial_the_better_ones_state_and_a_new_rate(lab, cluster, trainer, workers):
    cluster.add(2)
    donor, heir = results(lab, start(lab, cluster, "pbt", trainer, f"workers.count={workers}"))
    assert heir["run"].summary()["lineage"] == [{"step": 8, "donor": donor["run"].name, "params": {"params.lr": 2e-2}}]
    assert_same_run(donor["run"], lab.undisturbed(trainer, workers))
    assert heir["run"].state == "finished" and heir["last"]["step"] == 12


@SOAK
def test_a_searcher_suggests_and_a_stopping_rule_stops(lab, cluster):
    cluster.add(1)
    for each in results(lab, start(lab, cluster, "optuna", "raw")):
        assert each["run"].config["params"]["lr"] == each["config"]["params.lr"]
        assert (each["run"].step, each["steps"]) == (8, [4, 8])


@SOAK
def test_the_example_starts_a_ray_that_calls_no_outside_address(lab):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    text = (ROOT / "experiments/digits/tuner.py").read_text().replace("num_samples=8", "num_samples=2")
    shutil.copytree(ROOT / "experiments/digits", lab.folder / "digits")
    script = lab.write("digits/tuner.py", text)
    done = subprocess.run([*STRACE, sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert runner.read_checkpoint(re.search(r"runner export (\S+)", done.stdout)[1], "net")[1]
    pattern = r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"'
    assert {"127.0.0.1"} <= set(re.findall(pattern, (lab.folder / "trace").read_text())) <= {"127.0.0.1", "::1"}


@SOAK
def test_a_script_runs_as_a_ray_job_and_its_runs_outlast_the_jobs_folder(lab):
    project = machines.project(lab)
    shutil.copy(SCRIPT, project)
    head = machines.Machine(secrets.token_hex(32))
    try:
        head.start_head(2)
        variables = json.dumps({"env_vars": {"LAB_FOLDER": str(lab.folder)}})
        entrypoint = ["python", SCRIPT.name, "one", "raw.yaml", "workers.count=2"]
        head.run(
            "ray",
            "job",
            "submit",
            "--working-dir",
            ".",
            "--runtime-env-json",
            variables,
            "--",
            *entrypoint,
            cwd=project,
        )
    finally:
        head.close()
    (only,) = results(lab)
    assert only["run"].dir.parent == lab.folder / "tune/search/runs"
    assert_same_run(only["run"], lab.undisturbed("raw", 2))
