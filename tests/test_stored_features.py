"""Work that a release left unfinished continues to the result which that release reached.

`frozen/features-1.tar.gz` holds a project with stopped runs of many kinds, a prediction and a sweep, and `features-2`
has more kinds of run. Never make an archive again.
"""

import runpy
import shutil
import sys
from pathlib import Path

import fake_wandb
import pyarrow.parquet as pq
import pytest
import stored_work
import sweeps
import torch
from stored_work import CLOSE, assert_continued, assert_continues, assert_reached, samples, warnings
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tracked_runs import values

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
]
MORE_RUNS = [
    "stages",  # it was stopped between the first and the second
    "state-of-many-types",
    pytest.param("state-of-each-rank", marks=pytest.mark.slow),
    pytest.param("sharded-lightning", marks=pytest.mark.slow),
    "fork-of-a-stock-file",
    "unsaved-fork-of-a-stock-file",
    "failed-once",
]


@pytest.fixture
def reached(lab):
    return stored_work.unpack(lab, "features-1")


@pytest.fixture
def more_runs(lab):
    return stored_work.unpack(lab, "features-2")["runs"]


def assert_rows(folder, expected):
    assert Path(folder, "_SUCCESS").exists()
    for name, columns in expected.items():
        rows = pq.read_table(Path(folder, name)).to_pydict()
        assert rows["index"] == columns["index"]
        torch.testing.assert_close(rows, columns, **CLOSE)


@pytest.mark.parametrize("case", RUNS)
def test_a_stored_run_continues_as_it_did_in_its_release(reached, case, capfd):
    shutil.rmtree("runs/parent")  # a fork must not need it
    assert_continues(reached["runs"][case], capfd)


@pytest.mark.parametrize("case", MORE_RUNS)
def test_a_stored_run_of_another_kind_continues_as_it_did_in_its_release(more_runs, case, capfd):
    Path("stock.ckpt").unlink()  # a fork must not need it
    assert_continues(more_runs[case], capfd)


def test_a_stored_history_leaves_out_the_rows_that_a_later_attempt_went_back_on(more_runs):
    case = more_runs["failed-once"]
    assert stored_work.open_stored(case).metrics() == case["stored history"]


@pytest.mark.slow
def test_a_stored_run_goes_on_in_the_trackers_with_its_project_its_id_and_its_media(more_runs, tmp_path_factory, capfd):
    case = more_runs["tracked"]
    name = case["mirrored"]["id"]
    with fake_wandb.in_this_process(tmp_path_factory.mktemp("home")) as server:
        held = server.runs[name]
        held["rows"] += case["mirrored"]["rows"]
        held["files"] |= {path: bytes(size) for path, size in case["mirrored"]["files"].items()}
        run = assert_continues(case, capfd)
        assert (list(server.runs), held["project"]) == ([name], "chosen-once")
        assert values(held["rows"]) == values(run.metrics())
        assert server.lacking(name) == []
    board = EventAccumulator(str(run.dir / "tensorboard"), {"images": 0, "histograms": 0}).Reload()
    assert [each.step for each in board.Scalars("val/loss")] == [5, 10, 15]
    for shown in (board.Images("picture"), board.Histograms("spread")):
        assert [each.step for each in shown] == [3, 6, 9, 12, 15]


@ON_PYTHON_3_11
def test_a_stored_function_continues_from_its_script(reached, capfd, monkeypatch):
    case = reached["runs"]["function"]
    stored_work.open_stored(case)
    monkeypatch.syspath_prepend(Path.cwd())  # as `python script.py` would
    run = runpy.run_path("script.py", run_name="__main__")["result"]
    assert warnings(capfd) == []
    assert_continued(run, case)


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
    assert stored_work.standings(stored) == expected["stored"]
    sweep = runner.sweep("sweep.yaml")
    assert (sweep.name, sweep.state, sweep.best["name"]) == (stored.name, "finished", expected["best"])
    assert warnings(capfd) == []
    assert samples() == expected["samples"]
    for ours, theirs in zip(sweep.trials, expected["trials"], strict=True):
        assert (ours["name"], ours["params"]) == (theirs["name"], pytest.approx(theirs["params"]))
        assert (ours["mean"], ours["std"]) == pytest.approx((theirs["mean"], theirs["std"]), abs=1e-5)
        assert_reached(sweep.run(ours["name"]), theirs)
