"""A population that a release stopped between two exploits, in `frozen/tuning-1.tar.gz`.

One heir has trained on from its donor's checkpoint, and the other's checkpoint waits in `donors/`.
"""

import stored_work
import sweeps
from stored_work import assert_close, assert_reached

import runner
from runner.sweeps.driver import SweepLaunch


def test_a_stored_population_gives_each_heir_its_donors_checkpoint_once(lab, capfd, monkeypatch):
    monkeypatch.setattr(SweepLaunch, "_run_trials", sweeps.SerialLaunch._run_trials)
    expected = stored_work.unpack(lab, "tuning-1")["population"]
    assert stored_work.standings(runner.SweepDir.open("runs/pbt")) == expected["stored"]
    sweep = runner.sweep("pbt.yaml")
    assert (sweep.state, sweep.best["name"]) == ("finished", expected["best"])
    assert stored_work.warnings(capfd) == []
    assert stored_work.samples() == expected["samples"]
    for ours, theirs in zip(sweep.trials, expected["trials"], strict=True):
        for key in ("name", "params", "lineage"):
            assert_close(ours[key], theirs[key])
        assert_reached(sweep.run(ours["name"]), theirs)
