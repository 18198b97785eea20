"""The stored work that needs Ray to continue. It shares one cluster."""

import json
import sys
from pathlib import Path

import pytest
import stored_work
from stored_work import assert_close, assert_job_reached, assert_reached, samples, warnings_in

import runner

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def env(head):
    head.add(3)
    return head.env


def test_a_stored_run_continues_inside_a_lap_of_ray_data(lab, env):
    case = stored_work.unpack(lab, "streams-1")["runs"]["ray-data"]
    run = stored_work.open_stored(case)
    assert warnings_in(lab.command("train", case["config"], *case["overrides"], env=env)) == []
    stored_work.assert_continued(runner.RunDir.open(run.dir), case)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Tune's own record holds 3.11's bytecode")
def test_a_stored_tuner_is_restored_and_hears_of_every_validation(lab, env):
    """It was killed after a trial had passed a validation that Tune's record lacks, so that trial has to go back."""
    expected = stored_work.unpack(lab, "tuning-1")["tuner"]
    script = lab.start_module("tuner", env=env)
    assert script.wait(200) == 0, script.output()
    assert warnings_in(script.output()) == []
    assert samples() == expected["samples"]
    found = json.loads(Path("results.json").read_text())
    assert found.keys() == expected["trials"].keys()
    for rate, theirs in expected["trials"].items():
        ours = found[rate]
        assert (ours["run"], ours["heard"]) == (theirs["run"], theirs["heard"])
        assert runner.RunDir.open(ours["best"]).checkpoints[-1].step == theirs["best"]
        assert_reached(runner.RunDir.open(f"runs/search/{ours['run']}"), theirs)


def test_a_cancelled_hyperband_job_resumes_with_its_paused_trials_and_its_child(lab, env):
    """test_stored_service.py describes the archive."""
    reached = stored_work.unpack(lab, "service-1")
    expected = reached["search"]
    api = stored_work.serve(lab, reached["key"], env)
    api.ok("POST", f"{expected['job']}/resume", status=200)
    assert_job_reached(api, expected["job"], expected["result"])
    assert_job_reached(api, expected["child"], expected["child's result"])
    sweep = runner.SweepDir.open(api.place(expected["job"]))
    for ours, theirs in zip(sweep.trials, expected["trials"], strict=True):
        for key in ("name", "state", "params"):
            assert_close(ours[key], theirs[key])
        assert_reached(sweep.run(ours["name"]), theirs, theirs["state"])
