"""What a release offered goes on working, and what it stored goes on opening. CONTRIBUTING.md has the rules.

Never make an archive in `frozen/` again: it stands for what users hold. A new format gets an archive of its own.
"""

import functools
import importlib.util
import inspect
import json
import random
import re
from pathlib import Path
from types import SimpleNamespace

import kit
import numpy as np
import pytest
import pytorch_lightning as pl
import stored_work
import sweeps
import torch
from harness import ROOT, assert_close_weights, column
from pydantic import TypeAdapter
from torch.utils.data import DataLoader

import runner
from runner.cli import commands
from runner.common.nested import dotted, leaves
from runner.config import calls, hydra_layer, mounts
from runner.config.schema import Settings, outline
from runner.search import dimension
from runner.search.schema import Scheduler, SweepSettings
from runner.service.api import app
from runner.sweeps.driver import SweepLaunch

FROZEN = Path(__file__).with_name("frozen")
KEY = "the-key-of-the-frozen-service"
_BUILT = ("Image", "Video", "Text", "Histogram", "Stream", "Shards")  # the classes that programs call
_READERS = {
    "RunDir": "open name dir state step best config metrics summary",
    "SweepDir": "open name dir state trials best best_run run frame metrics summary",
    "Config": "to_dict",
}


def signature(name, thing):
    if inspect.isclass(thing):
        thing = functools.partial(thing.__init__, None)  # Stream's __new__ takes any arguments
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(thing).parameters.values()]
    return f"{name}{inspect.Signature(parameters)}"


def choices_and_defaults(prefix, schema):
    for key, each in schema.get("properties", {}).items():
        yield f"{prefix}{key}"
        if "default" in each:
            yield f"{prefix}{key} is {json.dumps(each['default'])} by default"
        choices = (choice for form in each.get("anyOf", [each]) for choice in form.get("enum", []))
        yield from (f"{prefix}{key} may be {choice}" for choice in choices)
        yield from choices_and_defaults(f"{prefix}{key}.", each)


def variables():
    """Those that the manual names and the source reads."""
    manual, source = (
        "".join(file.read_text() for file in ROOT.glob(pattern)) for pattern in ("docs/*.md", "runner/**/*.py")
    )
    return {name for name in re.findall(r"\bRUNNER_[A-Z_]+", manual) if f'"{name}"' in source}


def surface():
    for name in runner.__all__:
        thing = getattr(runner, name)
        is_built = inspect.isfunction(thing) or name in _BUILT
        yield signature(f"runner.{name}", thing) if is_built else f"runner.{name}"
        members = (
            [each for each in vars(thing) if each[0] != "_"]
            if name in ("Run", "Params")
            else _READERS.get(name, "").split()
        )
        for each in members:
            yield signature(f"{name}.{each}", member) if callable(member := getattr(thing, each)) else f"{name}.{each}"
    for name, command in commands.commands.items():
        yield " ".join(["command", name, *(each.name.upper() for each in command.params if each.opts[0][0] != "-")])
        words = (word for each in command.params for word in [*each.opts, *each.secondary_opts])
        yield from (f"command {name} {word}" for word in words if word[0] == "-")
    for title, kind in (("config", Settings), ("sweep", SweepSettings)):
        yield from (f"{title} {dotted(key)}" for key, _ in leaves(outline(kind)))
    yield from choices_and_defaults("config ", json.loads((ROOT / "docs/config.schema.json").read_text()))
    for title, kind in (("sweep ", SweepSettings), ("sweep scheduler.", Scheduler)):
        yield from choices_and_defaults(title, TypeAdapter(kind).json_schema())
    yield from (f"config hydra.{key}" for key in hydra_layer._KEYS)
    yield from (f"config extends.{key}" for key in mounts._KEYS)
    yield from (f"call {key}" for key in (calls.TARGET, calls.CLASS_PATH, *calls.ARGUMENTS))
    yield from (f"space {kind}" for kind in [*dimension.LISTS, *dimension.RANGES])
    yield from (f"variable {name}" for name in variables())
    yield f"module {importlib.util.find_spec('runner.cluster.spot').name}"
    resources = SimpleNamespace(records=None, limits=SimpleNamespace(packed=0))
    paths = app.build(
        None, SimpleNamespace(resources=resources, records=None, folders=SimpleNamespace(storage=".")), ""
    ).openapi()["paths"]
    yield from (f"route {method.upper()} {path}" for path, methods in paths.items() for method in methods)


def test_the_public_surface_is_the_pinned_one():
    pinned, now = set((FROZEN / "surface.txt").read_text().splitlines()), set(surface())
    assert sorted(pinned - now) == [], "this was promised; only a new optional argument may change a line"
    assert sorted(now - pinned) == [], "add these lines to frozen/surface.txt"


def draw(place):
    kit.note("draws", f"{place} {random.randrange(1000)} {np.random.randint(1000)} {torch.randint(1000, ()).item()}")


class Drawing(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        draw(f"sample {index}")
        return torch.ones(1)


class DrawingModule(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)

    def on_train_epoch_start(self):
        draw("epoch")

    def training_step(self, batch):
        draw("step")
        return self.net(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def draws_in_a_loop(run, cfg):
    draw("set-up")
    run.keep(module=(module := DrawingModule()), opt=(opt := module.configure_optimizers()))
    for _ in run.epochs():
        module.on_train_epoch_start()
        for batch in run.batches(Drawing()):
            run.update(opt, module.training_step, batch)


def draws_in_lightning(run, cfg):
    draw("set-up")
    run.fit(DrawingModule(), DataLoader(Drawing()))


@pytest.mark.parametrize("main", [draws_in_a_loop, draws_in_lightning])
def test_a_seed_gives_the_draws_that_it_always_gave(lab, main):
    """The stored runs use no randomness after their set-up, so they would not notice another derivation."""
    lab.train(main, "+seed=7 train.batch_size=2")
    assert sorted(lab.notes("draws")) == (FROZEN / "draws.txt").read_text().splitlines()


def test_a_sweeps_default_name_is_the_one_that_it_always_had(lab):
    lab.write("train.py", "def main(run, cfg): ...")
    lab.write("config.yaml", "{main: 'train.py:main', params: {x: 1}, train: {length: 9ep}, validate: {metric: loss}}")
    sweeps.write(lab, name=None, trials=4, scheduler={"kind": "asha", "after": "2ep", "factor": 3})
    assert sweeps.plan(lab, "config=config.yaml").store.name == "sweep-fb9b92db"


@pytest.fixture
def stored(lab):
    """A project with a stopped run of each trainer, a stopped sweep, and a service's records."""
    sweeps.unpack(lab, "format-1")
    return lab


@pytest.mark.parametrize("name", ["raw", "lit"])
@pytest.mark.parametrize("archive", sorted(file.name.removesuffix(".tar.gz") for file in FROZEN.glob("format-*")))
def test_a_stored_run_opens_and_continues(lab, archive, name):
    """Format 2 is only of checkpoints that leave frozen weights to a base, so its archive has only runs."""
    sweeps.unpack(lab, archive)
    run = runner.RunDir.open(f"runs/{name}")
    assert (run.state, run.step, run.best["step"], list(column(run, "val/loss"))) == ("stopped", 6, 4, [4])
    assert run.summary()["time"]["seconds"] and run.checkpoints[-1].step == 6
    run, twin = (runner.train(f"experiments/{name}/config.yaml", extra) for extra in ([], ["name=twin"]))
    assert run.summary()["attempts"] == 2 and column(run, "val/loss") == pytest.approx(
        column(twin, "val/loss"), rel=1e-4
    )
    assert_close_weights(run, twin)  # another processor may round otherwise


def test_a_stored_base_opens_whole_from_shards_too(lab):
    sweeps.unpack(lab, "format-2")
    whole, sharded = (runner.read_checkpoint(f"runs/{name}@4", "net")[1] for name in ("raw", "sharded"))
    assert whole["0.weight"].shape == (256, 4) and torch.equal(whole["0.weight"], sharded["0.weight"])
    torch.testing.assert_close(whole, sharded)


def test_the_json_of_runs_and_sweeps_keeps_its_keys(stored):
    run, sweep = runner.RunDir.open("runs/raw").summary(), runner.SweepDir.open("runs/sweep").summary()
    listed = json.loads(stored.command("ls", "--json"))[0]
    now = {"show": run, "show best": run["best"], "show sweep": sweep, "trial": sweep["trials"][0], "ls": listed}
    pinned = json.loads((FROZEN / "json-keys.json").read_text())
    assert {name: set(keys) - set(now[name]) for name, keys in pinned.items()} == {name: set() for name in now}


def test_a_stored_sweep_opens_and_continues(stored, monkeypatch):
    monkeypatch.setattr(SweepLaunch, "_run_trials", sweeps.SerialLaunch._run_trials)
    before = runner.SweepDir.open("runs/sweep")
    assert before.state == "stopped" and sweeps.states(before) == ["finished", "stopped"]
    assert before.run("trial-0001").checkpoints[-1].step == 2
    sweep, twin = (runner.sweep("sweep.yaml", extra) for extra in ([], ["name=twin"]))
    ours, theirs = ([(each["state"], each["step"], each["params"]) for each in one.trials] for one in (sweep, twin))
    assert ours == theirs and len(ours) == 4 and sweep.run("trial-0000").summary()["attempts"] == 1


def test_a_services_records_open_and_its_job_gets_a_child(stored):
    api = stored_work.serve(stored, KEY, {"RUNNER_API_KEY": KEY})
    (model,), (dataset,) = (api.ok("GET", kind) for kind in ("model", "dataset"))
    assert (model["name"], dataset["files"]) == ("kept", 1)
    owner = f"model/{model['id']}"
    (job,) = api.ok("GET", f"{owner}/job")
    assert api.ok("GET", f"{owner}/specs/train") == {"seed": 5}
    assert (job["status"], job["result"]["epoch"]) == ("Done", 3)
    (child,) = api.post(owner, "evaluate", parent=job["id"])
    best = min(job["result"]["kpi"][0]["values"].values())
    assert api.ended(child)["result"]["kpi"][0]["values"]["0"] == pytest.approx(best, rel=1e-4)
