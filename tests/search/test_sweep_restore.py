"""A sweep that is killed ends as one that was not. These have no snapshot of Tune's, so the journal does it all."""

import pytest
import sweeps
from harness import column
from ray import tune
from ray.tune.schedulers import HyperBandScheduler, PopulationBasedTraining
from ray.tune.search.optuna import OptunaSearch

import runner
from runner.records import journal

KINDS = {
    "asha and optuna": {"trials": 12, "search": "optuna", "scheduler": {"kind": "asha", "factor": 2}},
    "median": {"trials": 6, "scheduler": "median"},
    "hyperband": {"trials": 6, "scheduler": HyperBandScheduler("epoch", max_t=4, reduction_factor=2)},
    "pbt": {"trials": 3, "scheduler": "pbt"},
    "asynchronous pbt": {
        "trials": 3,
        "scheduler": PopulationBasedTraining(
            "step", None, None, 2, hyperparam_mutations={"params.x": tune.uniform(0, 1)}
        ),
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.soak_with(kind="median")
@pytest.mark.soak_with(kind="asynchronous pbt")
def test_kills_on_both_sides_of_a_journal_entry_change_no_decision(lab, kind):
    for each in (lab, twin := lab.twin()):
        sweeps.write(each, overrides={"train.length": "4ep"})
    undisturbed = sweeps.run(twin, **KINDS[kind])
    assert any(each["state"] == "pruned" or each["lineage"] for each in undisturbed.trials)
    events = list(enumerate(sweeps.events(undisturbed), 1))
    acted = [
        at
        for at, event in events
        if any(e.keys() - {"order"} or e["order"] == "prune" for e in event.get("effects", {}).values())
    ]
    ends = [at for at, event in events if event["event"] == "end"]
    for at in sorted({3, acted[0], acted[0] + 1, acted[-1], ends[1]}):
        for written in (False, True):
            sweeps.killed(lab, events=at, written=written, **KINDS[kind])
    assert sweeps.decisions(sweeps.run(lab, **KINDS[kind])) == sweeps.decisions(undisturbed)
    assert not (lab.folder / "runs/sweep/donors").exists() or not list((lab.folder / "runs/sweep/donors").iterdir())


def test_a_trial_that_is_killed_half_way_has_each_epoch_once(lab):
    sweeps.write(lab, trials=2, scheduler={"kind": "median"})
    lab.plan("kill", step=8, where="trial-0001")
    sweeps.killed(lab)
    assert sweeps.states(sweeps.stored(lab)) == ["finished", "stopped"]
    sweep = sweeps.run(lab)
    assert [each[:2] for each in lab.notes("start")] == [["trial-0000", 0], ["trial-0001", 0], ["trial-0001", 6]]
    reported = [each["step"] for each in sweeps.events(sweep) if each["event"] == "report"]
    assert list(column(sweep.run("trial-0001"), "val/loss")) * 2 == reported == [2, 4, 6, 8, 10, 12] * 2


def test_a_searcher_that_does_not_repeat_itself_is_given_the_results(lab, capsys):
    sweeps.write(lab, overrides={"train.length": "1ep"})
    first = sweeps.run(lab, "trials=3", search=OptunaSearch()).trials
    launch = sweeps.SerialLaunch(sweeps.plan(lab, "trials=4", search=OptunaSearch()), False)
    launch._algorithm = lambda algorithm=launch._algorithm(): algorithm  # noqa: B008
    trials = launch.run().trials
    known = [(each.params, each.value) for each in launch._algorithm().searcher._ot_study.trials if each.value]
    assert trials[:3] == first and known == [(each["params"], each["best"]["value"]) for each in trials]
    assert "does not suggest its earlier points again" in capsys.readouterr().err


def test_a_torn_journal_loses_no_trial_and_trains_none_again(lab, monkeypatch, capsys):
    monkeypatch.setattr(journal, "PART_EVENTS", 8)
    sweeps.write(lab, trials=5, overrides={"train.length": "1ep"})
    before = sweeps.decisions(sweeps.run(lab))
    first, last = sorted((lab.folder / "runs/sweep/journal").glob("*.jsonl"))
    last.write_bytes(last.read_bytes()[:400])
    (lab.folder / "runs/sweep/sweep.json").write_bytes(b"")
    assert sweeps.decisions(sweeps.run(lab)) == before and len(lab.notes("start")) == 5
    assert "000001.jsonl is damaged" in capsys.readouterr().err
    first.write_bytes(b"")
    with pytest.raises(runner.RunnerError, match=r"000000\.jsonl is damaged"):
        sweeps.run(lab)
