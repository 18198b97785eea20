"""Work that a release left unfinished continues to the result which that release reached.

`frozen/features-1.tar.gz` holds a project with a stopped run of each kind, a prediction and a sweep. Its `reached.json`
has what the release made of each when it continued them, and its `make.py` shows how. Never make the archive again.
"""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import sweeps
import torch
from harness import weights

import runner
from runner.driver.predict import Prediction
from runner.sweeps.driver import SweepLaunch

ON_PYTHON_3_11 = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a function is stored as 3.11's bytecode")
RUNS = [
    "shards",
    "unmixed-shards",
    "stream-with-state",
    "stream-in-processes",
    "replayed-stream",
    "keyed-permutation",
    "large-sampler",
    "virtual-workers",  # it was stopped on two workers
    "counts-and-plateau",
    "fork",
    "unsaved-fork",  # it failed in its first step, and has only the copy of its parent's checkpoint
    "mapping",
    "several-loaders",
    "mounted-config",
    pytest.param("function", marks=ON_PYTHON_3_11),
]
# Another processor may round otherwise, and another machine is rightly warned of.
CLOSE = {"rtol": 1e-4, "atol": 1e-6}
OTHER_MACHINE = r"The bits will differ .*\(((device|threads|torch): [^;]*(; )?)+\)\.|torch \S+ is newer than .*"


@pytest.fixture
def reached(lab):
    sweeps.unpack(lab, "features-1")
    return json.loads(Path("reached.json").read_text())


def samples():
    """The indices in each batch that the experiment has been given."""
    return [json.loads(line) for line in Path("seen.jsonl").read_text().splitlines()]


def warnings(capfd):
    given = re.findall(r"^warning: (?:trial-\S+: )?(.*)", capfd.readouterr().err, re.MULTILINE)
    return [each for each in given if not re.fullmatch(OTHER_MACHINE, each)]


def assert_reached(run, expected):
    assert run.state == "finished"
    torch.testing.assert_close({key: each.tolist() for key, each in weights(run).items()}, expected["weights"], **CLOSE)
    torch.testing.assert_close(run.metrics(), expected["history"], **CLOSE)


def assert_rows(folder, expected):
    assert Path(folder, "_SUCCESS").exists()
    for name, columns in expected.items():
        rows = pq.read_table(Path(folder, name)).to_pydict()
        assert rows["index"] == columns["index"]
        torch.testing.assert_close(rows, columns, **CLOSE)


@pytest.mark.parametrize("case", RUNS)
def test_a_stored_run_continues_as_it_did_in_its_release(reached, case, capfd, monkeypatch):
    shutil.rmtree("runs/parent")  # a fork must not need it
    expected = reached["runs"][case]
    stored = runner.RunDir.open(f"runs/{expected['stored']['name']}")
    assert {"name": stored.name, "state": stored.state, "step": stored.step} == expected["stored"]
    if case == "function":
        monkeypatch.syspath_prepend(Path.cwd())  # as `python script.py` would
        run = runpy.run_path("script.py", run_name="__main__")["result"]
    else:
        run = runner.train(expected["config"], expected["overrides"])
    assert (run.name, run.summary()["attempts"]) == (stored.name, 2)
    assert warnings(capfd) == []
    assert samples() == expected["samples"]
    assert_reached(run, expected)


@ON_PYTHON_3_11
def test_a_stored_function_runs_without_its_script(reached):
    Path("script.py").unlink()
    assert Prediction(f"runs/{reached['runs']['function']['stored']['name']}@7", [], "out").predict()
    assert_rows("out", reached["function's rows"])


def test_a_stored_prediction_continues_after_its_last_row(reached, capfd):
    assert Path("predictions/UNFINISHED").exists()
    assert Prediction("runs/parent@7", [], "predictions").predict()
    assert warnings(capfd) == []
    assert samples() == reached["prediction"]["samples"]
    assert_rows("predictions", reached["prediction"]["rows"])


def test_a_stored_sweep_continues_from_between_the_repeats_of_a_point(reached, capfd, monkeypatch):
    monkeypatch.setattr(SweepLaunch, "_run_trials", sweeps.SerialLaunch._run_trials)
    expected = reached["sweep"]
    stored = runner.SweepDir.open(f"runs/{expected['name']}")
    assert stored.state == "stopped"
    assert [[each["state"], each["step"]] for each in stored.trials] == expected["stored"]
    sweep = runner.sweep("sweep.yaml")
    assert (sweep.name, sweep.state, sweep.best["name"]) == (stored.name, "finished", expected["best"])
    assert warnings(capfd) == []
    assert samples() == expected["samples"]
    for ours, theirs in zip(sweep.trials, expected["trials"], strict=True):
        assert (ours["name"], ours["params"]) == (theirs["name"], pytest.approx(theirs["params"]))
        assert (ours["mean"], ours["std"]) == pytest.approx((theirs["mean"], theirs["std"]), abs=1e-5)
        assert_reached(sweep.run(ours["name"]), theirs)
