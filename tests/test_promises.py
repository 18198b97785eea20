"""What a release offered goes on working, and what it stored goes on opening. CONTRIBUTING.md has the rules.

Never make `frozen/format-1.tar.gz` again: it stands for what users hold. A new format gets an archive of its own.
"""

import inspect
import re
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
import sweeps
from harness import assert_close_weights, column, wait_for

import runner
from runner.cli import commands
from runner.core.settings import outline
from runner.core.tree import dotted, leaves
from runner.driver.sweep import SweepLaunch
from runner.search.settings import SweepSettings
from runner.service import app

FROZEN = Path(__file__).with_name("frozen")
KEY = "the-key-of-the-frozen-service"
_READERS = {
    "RunDir": "open name dir state step best config metrics summary",
    "SweepDir": "open name dir state trials best best_run run frame metrics summary",
    "Config": "to_dict",
}


def signature(name, thing):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(thing).parameters.values()]
    return f"{name}{inspect.Signature(parameters)}"


def surface():
    for name in runner.__all__:
        thing = getattr(runner, name)
        is_built = inspect.isfunction(thing) or name in ("Image", "Video", "Text", "Histogram")
        yield signature(f"runner.{name}", thing) if is_built else f"runner.{name}"
        members = (
            [each for each in vars(thing) if each[0] != "_"]
            if name in ("Run", "Params")
            else _READERS.get(name, "").split()
        )
        for each in members:
            yield signature(f"{name}.{each}", member) if callable(member := getattr(thing, each)) else f"{name}.{each}"
    for name, command in commands.commands.items():
        yield from (f"command {name} {word}" for each in command.params for word in [*each.opts, *each.secondary_opts])
    for title, keys in (("config", outline()), ("sweep", outline(SweepSettings))):
        yield from (f"{title} {dotted(key)}" for key, _ in leaves(keys))
    things = SimpleNamespace(records=None, limits=SimpleNamespace(packed=0))
    paths = app.build(
        None, SimpleNamespace(things=things, records=None, folders=SimpleNamespace(storage=".")), ""
    ).openapi()["paths"]
    yield from (f"route {method.upper()} {path}" for path, methods in paths.items() for method in methods)


def test_the_public_surface_is_the_pinned_one():
    pinned, now = set((FROZEN / "surface.txt").read_text().splitlines()), set(surface())
    assert sorted(pinned - now) == [], "this was promised; only a new optional argument may change a line"
    assert sorted(now - pinned) == [], "add these lines to frozen/surface.txt"


@pytest.fixture(params=sorted(FROZEN.glob("format-*.tar.gz")), ids=lambda file: file.name)
def stored(request, lab):
    """A project with a stopped run of each trainer, a stopped sweep, and a service's records."""
    with tarfile.open(request.param) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # which Python 3.11.4 added
        archive.extractall(lab.folder)
    return lab


@pytest.mark.parametrize("name", ["raw", "lit"])
def test_a_stored_run_opens_and_continues(stored, name):
    run = runner.RunDir.open(f"runs/{name}")
    assert (run.state, run.step, run.best["step"], list(column(run, "val/loss"))) == ("stopped", 6, 4, [4])
    assert run.summary()["time"]["seconds"] and run.checkpoints[-1].step == 6
    run, twin = (runner.train(f"experiments/{name}/config.yaml", extra) for extra in ([], ["name=twin"]))
    assert run.summary()["attempts"] == 2 and column(run, "val/loss") == pytest.approx(
        column(twin, "val/loss"), rel=1e-4
    )
    assert_close_weights(run, twin)  # another processor may round otherwise


def test_a_stored_sweep_opens_and_continues(stored, monkeypatch):
    monkeypatch.setattr(SweepLaunch, "_conduct", sweeps.SerialLaunch._conduct)
    before = runner.SweepDir.open("runs/sweep")
    assert before.state == "stopped" and sweeps.states(before) == ["finished", "stopped"]
    assert before.run("trial-0001").checkpoints[-1].step == 2
    sweep, twin = (runner.sweep("sweep.yaml", extra) for extra in ([], ["name=twin"]))
    ours, theirs = ([(each["state"], each["step"], each["params"]) for each in one.trials] for one in (sweep, twin))
    assert ours == theirs and len(ours) == 4 and sweep.run("trial-0000").summary()["attempts"] == 1


def test_a_services_records_open_and_its_job_gets_a_child(stored):
    server = stored.start("serve", "--port=0", env={"RUNNER_API_KEY": KEY, "CUDA_VISIBLE_DEVICES": ""})
    url, api = wait_for(lambda: re.search(r"http\S+", server.output()))[0] + "api/v1", requests.Session()
    api.trust_env = False
    user, token = api.get(f"{url}/login/{KEY}").json().values()
    api.headers["Authorization"] = f"Bearer {token}"
    (model,), (dataset,) = (api.get(f"{url}/user/{user}/{kind}").json() for kind in ("model", "dataset"))
    assert (model["name"], dataset["files"]) == ("kept", 1)
    url = f"{url}/user/{user}/model/{model['id']}"
    (job,) = api.get(f"{url}/job").json()
    assert api.get(f"{url}/specs/train").json() == {"seed": 5} and (job["status"], job["result"]["epoch"]) == (
        "Done",
        3,
    )
    (child,) = api.post(f"{url}/job", json={"job": job["id"], "actions": ["evaluate"]}).json()
    child = wait_for(lambda: (now := api.get(f"{url}/job/{child}").json())["status"] in ("Done", "Error") and now)
    assert child["result"]["kpi"][0]["values"]["0"] == pytest.approx(
        min(job["result"]["kpi"][0]["values"].values()), rel=1e-4
    )
