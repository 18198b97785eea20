"""HyperBand with stated budgets, on trials whose scores are known."""

import pytest
import sweeps

from runner.lifecycle.trial import Outcome
from runner.records.journal import Journal
from runner.records.reports import Report
from runner.search.controller import SweepController
from runner.search.hyperband import HyperBand

BRACKETS = [[(4, 1), (2, 2), (1, 4)], [(2, 2), (1, 4)]]
XS = [0.9, 0.4, 0.7, 0.1, 0.35, 0.8]  # the nearest to 0.3 has the lowest loss
EPOCHS = [1, 4, 1, 2, 4, 2]


def write(lab, **overrides):
    sweeps.write(lab, space={"params.x": {"grid": XS}}, overrides={"train.length": "4ep"} | overrides)


def epochs(sweep):
    return [each["step"] // 2 for each in sweep.trials]


@pytest.mark.parametrize("goal", [{}, {"validate.metric": "val/other", "validate.mode": "max"}], ids=["min", "max"])
def test_the_best_of_each_rung_go_on_from_where_they_were(lab, goal):
    write(lab, **goal)
    sweep = sweeps.run(lab, scheduler=HyperBand(BRACKETS))
    assert epochs(sweep) == EPOCHS
    assert sweeps.states(sweep) == ["finished" if each == 4 else "pruned" for each in EPOCHS]
    starts = [(int(name[-1]), step // 2) for name, step, *_ in lab.notes("start")]
    assert starts == [(0, 0), (1, 0), (2, 0), (3, 0), (1, 1), (4, 0), (5, 0), (4, 2)]


def test_a_failed_trial_holds_up_no_rung_and_a_score_of_nan_loses(lab):
    points = [{"params.x": 0.3, "params.fate": fate} for fate in ("always-nan", "none", "bug")]
    space = {"params.x": {"uniform": [0, 1]}, "params.fate": {"choice": ["always-nan", "none", "bug"]}}
    sweeps.write(lab, space=space, start=points, trials=3, overrides={"train.length": "3ep"})
    sweep = sweeps.run(lab, scheduler=HyperBand([[(3, 1), (1, 3)]]))
    assert sweeps.states(sweep) == ["pruned", "finished", "failed"]


def test_trials_that_run_at_once_meet_the_same_fates(lab):
    write(lab)
    plan = sweeps.plan(lab, scheduler=HyperBand(BRACKETS))
    algorithm = sweeps.SerialLaunch(plan, False)._algorithm()
    controller = SweepController(plan, Journal(plan.store), algorithm, {}, False)
    reached = {}
    while not controller.is_over:
        while controller.next():
            pass
        name = max(controller.active)  # the latest is the fastest
        trial = controller.journal.trials[name]
        verdict = trial.order
        if verdict == "continue":
            epoch = reached[name] = reached.get(name, 0) + 1
            score = {"val/loss": (trial.params["params.x"] - 0.3) ** 2}
            verdict = controller.hear(name, Report(2 * epoch, epoch, score, None, epoch == 4))
        if verdict != "continue" or reached[name] == 4:
            state = {"pause": "stopped", "prune": "pruned", "continue": "finished"}[verdict]
            controller.close(name, Outcome(state))
    assert [reached[name] for name in sorted(reached)] == EPOCHS


@pytest.mark.slow
@pytest.mark.soak
def test_kills_on_both_sides_of_any_journal_entry_change_no_decision(lab):
    for each in (lab, twin := lab.twin()):
        write(each)
    undisturbed = sweeps.run(twin, scheduler=HyperBand(BRACKETS))
    for at in range(6, len(sweeps.events(undisturbed))):
        for written in (False, True):
            sweeps.killed(lab, events=at, written=written, scheduler=HyperBand(BRACKETS))
    assert sweeps.decisions(sweeps.run(lab, scheduler=HyperBand(BRACKETS))) == sweeps.decisions(undisturbed)
