"""A real head, its job server, and Ray's own job client."""

import json
import re
import secrets
import subprocess
import zipfile

import machines
import psutil
import pytest
import sweeps
from harness import assert_same_run, wait_for

import runner
from runner.common.processes import is_running

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def head():
    machine = machines.Machine(secrets.token_hex(32))
    try:
        machine.start_head(2)
        yield machine
    finally:
        machine.close()


def ray_job(head, lab, *entrypoint, status=0):
    variables = json.dumps({"env_vars": {"LAB_FOLDER": str(lab.folder)}})
    command = ["ray", "job", "submit", "--working-dir", ".", "--runtime-env-json", variables, "--", *entrypoint]
    return head.run(*command, cwd=lab.folder / "project", status=status)


@pytest.mark.parametrize("trainer", ["lightning", pytest.param("raw", marks=pytest.mark.soak)])
def test_a_stopped_job_saves_and_the_next_ends_with_the_same_bits(lab, head, trainer):
    """The first is sent by `runner submit`, and the second by `ray job submit`."""
    project = machines.project(lab, note="os.getppid()")
    lab.write("project/.gitignore", "")
    awkward = ['+params.note=it\'s "a b" $HOME; *', "+params.sizes=[1, {a: 'x y'}]", "+params.twice=${params.lr}"]
    options = ["workers.count=2", "params.size=120", "params.delay=0.2", "checkpoint.every=1h", "train.length=2ep"]
    arguments = ["train", f"{trainer}.yaml", *options, *awkward, f"storage={lab.folder}/runs"]
    client = head.start("runner", "submit", *arguments, "--env", f"LAB_FOLDER={lab.folder}", cwd=project)
    wait_for(lambda: len(lab.notes("batch", 0)) >= 2 or client.poll() is not None)
    job = re.search(r"Submitted the job (\S+)\.", client.output())[1]
    (lab.folder / "fault-step-6-0-0").write_text("pause")  # so that the stop cannot come too late
    (warm,) = {psutil.Process(parent) for parent in lab.notes("node")}
    assert "serve_a_job" in warm.cmdline()  # both workers are forks of one warm process
    stop = head.start("ray", "job", "stop", job)
    wait_for(lambda: list(lab.folder.glob("runs/run/claims/*.stop")))
    wait_for(lambda: client.poll() is not None or (lab.folder / "paused").unlink(missing_ok=True))
    assert (stop.wait(), client.returncode) == (0, 143), client.output()
    saved = lab.run.checkpoints[-1].step
    assert saved == lab.notes("batch", 0)[-1][0] and saved % 10 and f"Saved at step {saved}" in client.output()

    wait_for(lambda: not is_running(warm.pid))

    local = runner.load(project / f"{trainer}.yaml", [*options, *awkward])
    assert lab.run.config["params"] == local.params and local.params["note"] == 'it\'s "a b" $HOME; *'
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project, text=True).strip()
    assert lab.run.summary()["commit"] == commit
    assert "+# not yet committed" in (lab.run.dir / "attempts/0001/changes.diff").read_text()

    (lab.folder / "fault-step-6-0-0").unlink(missing_ok=True)
    output = ray_job(head, lab, "python", "-m", "runner", *arguments)
    assert f"Resuming from step {saved}" in output and "succeeded" in output
    assert {"raw.py" if trainer == "raw" else "lit.py", "kit.py", "base.yaml"} < set(
        zipfile.ZipFile(lab.run.dir / "attempts/0002/code.zip").namelist()
    )
    assert_same_run(lab.run, lab.twin().train(trainer, " ".join(options) + " params.delay=0", ranks=2))


def test_a_job_whose_run_is_stopped_has_the_status_of_a_stop(lab, head):
    options = [
        "params.size=1200",
        "params.delay=0.2",
        f"storage={lab.folder}/runs",
        "--env",
        f"LAB_FOLDER={lab.folder}",
    ]
    client = head.start("runner", "submit", "train", "raw.yaml", *options, cwd=machines.project(lab))
    wait_for(lambda: lab.notes("batch", 0) or client.poll() is not None)
    lab.command("stop", "runs/run")
    assert client.wait(60) == 143 and "The job failed" not in client.output(), client.output()


SCRIPT = """
import sys, runner
from ray import tune
runner.sweep("reader.yaml", {"storage": sys.argv[1]}, name="sweep", space={"params.x": tune.uniform(0, 1)}, trials=3)
"""
READER = """
import bowl, kit
def main(run, cfg):
    kit.note("data", open(cfg.data).read())
    bowl.main(run, cfg)
"""


@pytest.mark.soak
def test_a_sweep_script_finds_its_data_and_siblings_and_a_failed_sweep_fails_its_job(lab, head):
    machines.project(lab)
    lab.write("project/data/train.csv", "the data")
    lab.write("project/reader.py", READER)
    lab.write("project/reader.yaml", "extends: bowl.yaml\nmain: reader.py:main\nparams: {data: ./data/train.csv}")
    lab.write("project/script.py", SCRIPT)
    ray_job(head, lab, "python", "script.py", f"{lab.folder}/runs")
    assert lab.notes("data") == ["the data"] * 3 and sweeps.states(sweeps.stored(lab)) == ["finished"] * 3
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(lab.folder / "project")
        assert_same_run(runner.train("../runs/sweep/best.yaml"), sweeps.stored(lab).best_run)

    lab.write("project/sweep.yaml", "config: bowl.yaml\ntrials: 2\nspace: {params.x: {uniform: [0, 1]}}")
    output = ray_job(
        head,
        lab,
        "python",
        "-m",
        "runner",
        "sweep",
        "sweep.yaml",
        "params.fate=bug",
        f"storage={lab.folder}/runs",
        status=1,
    )
    assert "ValueError: a bug in every step" in output and re.search(r"Job '\S+' failed", output)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("storage=runs", "'storage' is runs, inside the job's unpacked folder"),
        (
            "workers.cpus=64",
            "A worker needs 64 CPU, but the cluster does not autoscale, and has only nodes with 2 CPU.",
        ),
        pytest.param(
            "+params.data=/no/such/train.csv",
            "'params.data' is /no/such/train.csv, which does not exist on the node",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_a_job_that_cannot_work_fails_before_training(lab, head, override, message):
    command = ["runner", "submit", "train", "raw.yaml", f"storage={lab.folder}/runs", override, "--no-check"]
    assert message in head.run(*command, cwd=machines.project(lab), status=2)
    assert not list(lab.folder.glob("runs/*/attempts"))


def test_a_wrong_token_is_explained_and_not_shown(lab, head):
    command = ["runner", "submit", "train", "raw.yaml", "storage=/shared/runs"]
    output = head.run(*command, cwd=machines.project(lab), env={"RAY_AUTH_TOKEN": "not-the-token"}, status=2)
    assert "Set RAY_AUTH_TOKEN" in output and "not-the-token" not in output
