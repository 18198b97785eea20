"""The records of a server that a release stopped with jobs in its queue, in `frozen/service-1.tar.gz`.

Its `experiments/detect` is a tiny regression in the place of the detector, whose checkpoints have over 100 MB. The
project is now in another folder than the one that its jobs' orders name. test_stored_on_ray.py resumes its AutoML job.
"""

import json

import pytest
import stored_work
from harness import wait_for
from stored_work import assert_job_reached

import runner
from runner.service.jobs import moved
from runner.service.store.database import JobRecord
from runner.service.store.paths import Folders

pytestmark = pytest.mark.slow


def assert_has(ours, theirs):
    """A later release may add keys."""
    if isinstance(theirs, dict):
        for key in theirs:
            assert_has(ours[key], theirs[key])
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_has(*pair)
    else:
        assert ours == theirs


@pytest.fixture
def reached(lab):
    return stored_work.unpack(lab, "service-1")


@pytest.fixture
def api(lab, reached):
    """It logs in with the key that the release generated."""
    return stored_work.serve(lab, reached["key"])


def test_a_stored_token_holds_unless_it_has_logged_out(api, reached):
    """Both were given for two hundred years."""

    def ask(token):
        return api.send("GET", "model", headers={"Authorization": f"Bearer {token}"})

    assert api.user == reached["user"]
    assert ask(reached["token"]).status_code == 200
    refusal = ask(reached["logged-out token"])
    assert (refusal.status_code, refusal.json()["error_desc"]) == (401, "The token has logged out. Log in again.")


def test_stored_models_data_sets_specs_and_a_cancelled_search_are_shown_as_they_were(api, reached):
    for path, answer in reached["answers"].items():
        assert_has(api.ok("GET", path), answer)
    search = reached["search"]
    name = search["job"].rpartition("/")[2]
    assert_has(json.loads(api.files(search["job"])[f"{name}/controller.json"]), search["experiments"])
    assert stored_work.standings(runner.SweepDir.open(api.place(search["job"]))) == search["stored"]


def test_a_stored_queue_goes_on(api, reached):
    """A train job ended with no server to see it. Its children wait, and so does the page's resume of a run."""
    for job, expected in reached["chain"].items():
        assert_job_reached(api, job, expected)
    _, _, export, inference = reached["chain"]
    assert (api.download(export) / "model.safetensors").exists()
    assert (api.download(inference) / "a.jpg").read_text() == reached["inferred"]
    wait_for(lambda: api.ok("GET", "run/shared")["state"] not in ("pending", "running"))
    stored_work.assert_reached(runner.RunDir.open("runs/shared"), reached["shared"])
    assert stored_work.samples() == reached["shared"]["samples"]


@pytest.mark.parametrize(
    ("storage", "config", "ordered"),
    [
        ("copy/runs", "copy/experiments/a/config.yaml", "copy/runs"),
        ("alone/runs", "project/experiments/a/config.yaml", "alone/runs"),
        ("link", "project/experiments/a/config.yaml", "project/runs"),
    ],
    ids=["a copy of the project", "the storage alone", "another name for the same place"],
)
def test_an_order_follows_its_storage(lab, storage, config, ordered):
    def order(config, storage):
        overrides = {"storage": f"{lab.folder}/{storage}/.service/user/jobs/job", "train.length": "1ep", "seed": 1}
        return {"config": str(lab.folder / config), "overrides": overrides}

    for project in ("project", "copy"):
        lab.write(f"{project}/experiments/a/config.yaml", "")
    (lab.folder / "link").symlink_to("project/runs")
    job = JobRecord("job", "user", "model/a", "train", None, order("project/experiments/a/config.yaml", "project/runs"))
    assert moved.order_of(job, Folders(lab.folder / storage)) == order(config, ordered)
