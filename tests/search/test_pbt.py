"""Population-based training: an heir has its donor's state and its own settings."""

import kit
import pytest
import sweeps
import torch
from harness import assert_same_run, column, weights
from torch.optim import lr_scheduler

from runner.checkpoint.pbt import Inheritance
from runner.driver.actions import evaluate

RATES = {"params.lr": {"loguniform": [1e-4, 2]}}
START = [{"params.lr": 2.0}, {"params.lr": 2e-2}]


def test_an_heir_trains_on_from_its_donors_weights_at_the_mutated_rate(lab, trainer):
    overrides = {"train.length": "4ep", "log.every": "1steps", "checkpoint.keep_last": 99}
    sweeps.write(
        lab, trainer, trials=2, space=RATES, start=START, scheduler={"kind": "pbt", "every": "3ep"}, overrides=overrides
    )
    sweep = sweeps.run(lab)
    heir, donor = sweep.run("trial-0000"), sweep.run("trial-0001")
    (taken,) = sweep.trials[0]["lineage"]
    rate = taken["params"]["params.lr"]
    assert (taken["donor"], taken["step"], sweep.trials[1]["lineage"]) == ("trial-0001", 12, []) and rate not in (
        2.0,
        2e-2,
    )
    assert heir.summary()["lineage"] == [taken] and heir.config["params"]["lr"] == rate
    ours, theirs = (weights(run, [each.step for each in run.checkpoints].index(12)) for run in (heir, donor))
    assert all(torch.equal(ours[key], theirs[key]) for key in theirs)
    assert column(donor, "lr")[13] < 2e-2  # its schedule has decayed, and the heir's keeps that
    assert column(heir, "lr")[13] == pytest.approx(column(donor, "lr")[13] * rate / 2e-2)
    assert column(heir, "lr")[1] == pytest.approx(2.0) and list(column(heir, "lr")) == list(range(1, 17))
    assert column(heir, "val/loss")[heir.best["step"]] == heir.best["value"]


@pytest.mark.slow
def test_an_heir_that_is_killed_keeps_its_mutation(lab, trainer):
    for each in (lab, twin := lab.twin()):
        sweeps.write(each, trainer, trials=2, space=RATES, start=START, scheduler={"kind": "pbt", "every": "2ep"})
    for step in (9, 11):
        lab.plan("kill", step=step)
        sweeps.killed(lab)
    assert sweeps.run(lab).trials[0]["lineage"] == sweeps.run(twin).trials[0]["lineage"] != []
    assert_same_run(sweeps.stored(lab).run("trial-0000"), sweeps.stored(twin).run("trial-0000"))


def test_the_population_goes_on_when_the_trial_that_it_waits_for_fails(lab):
    sweeps.write(lab, trials=3, scheduler={"kind": "pbt", "every": "3steps"})
    lab.plan("bug", step=2, where="trial-0002")
    sweep = sweeps.run(lab)
    assert sweeps.states(sweep) == ["finished", "finished", "failed"]
    assert sorted(each["step"] for trial in sweep.trials for each in trial["lineage"]) == [4, 8]
    assert all(0 <= each["params"]["params.x"] <= 1 for trial in sweep.trials for each in trial["lineage"])


def with_a_temperature(run, cfg):
    net = torch.nn.Linear(4, 2)
    net.register_buffer("temperature", torch.tensor(cfg.x, dtype=torch.float64))
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(net=net, opt=opt)
    run.on_change(lambda: net.temperature.fill_(cfg.x))
    run.validate("val", (torch.zeros(1, 4),), lambda batch: {"loss": cfg.x})
    for batch in run.batches((torch.ones(12, 4),)):
        run.update(opt, lambda batch: net(batch[0]).sum(), batch)
        kit.note("temperature", [cfg.x, net.temperature.item()])


def test_on_change_has_the_last_word_over_the_donors_state(lab):
    lab.config(with_a_temperature)
    sweeps.write(
        lab, lab.folder / "config", trials=2, scheduler="pbt", overrides={"+params.x": 0, "validate.metric": "val/loss"}
    )
    assert any(each["lineage"] for each in sweeps.run(lab).trials)
    assert len({x for x, _ in lab.notes("temperature")}) == 3
    assert all(x == temperature for x, temperature in lab.notes("temperature"))


SCHEDULES = {
    "warm-up from zero": lambda opt, lr: lr_scheduler.LambdaLR(opt, lambda step: step / 10),
    "cosine": lambda opt, lr: lr_scheduler.CosineAnnealingLR(opt, 20),
    "one cycle": lambda opt, lr: lr_scheduler.OneCycleLR(opt, lr, total_steps=20),
    "sequence": lambda opt, lr: lr_scheduler.SequentialLR(
        opt, [lr_scheduler.LinearLR(opt), lr_scheduler.StepLR(opt, 2)], [6]
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_after_a_mutation_a_schedule_is_where_it_would_be_had_it_begun_with_the_new_values(schedule):
    def build(lr, decay):
        opt = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))], lr=lr, weight_decay=decay)
        return {"opt": opt, "schedule": SCHEDULES[schedule](opt, lr)}

    def settings(parts, steps):
        found = []
        for _ in range(steps):
            found += [parts["opt"].param_groups[0][key] for key in ("lr", "weight_decay")]
            for part in parts.values():
                part.step()
        return found

    donor, heir, note = build(0.1, 0.0), build(0.01, 0.5), Inheritance(None, inherited=False)
    for name, part in donor.items():
        note.settle(name, part, part.state_dict(), None)
    settings(donor, 4)
    inheritance = Inheritance(note.built, inherited=True)
    for name, part in heir.items():
        inheritance.settle(name, part, part.state_dict(), saved := donor[name].state_dict())
        part.load_state_dict(saved)
    assert settings(heir, 10) == pytest.approx(settings(build(0.01, 0.5), 14)[8:])


def peaks_when_narrow(run, cfg):
    net = torch.nn.Linear(4, cfg.width)
    opt = torch.optim.SGD(net.parameters(), lr=cfg.x)
    run.keep(net=net, opt=opt)
    for declare, name in ((run.validate, "val"), (run.test, "test")):
        declare(name, (torch.zeros(1, 4),), lambda batch: {"loss": 9.0 * (run.step > 1) if cfg.width == 3 else 1.0})
    for batch in run.batches((torch.ones(12, 4),)):
        run.update(opt, lambda batch: net(batch[0]).sum(), batch)


def test_an_heirs_best_always_belongs_to_the_values_that_it_shows(lab):
    lab.config(peaks_when_narrow)
    overrides = {"+params": {"x": 0, "width": 0}, "validate.metric": "val/loss", "train.length": "3ep"}
    space = sweeps.X | {"params.width": {"grid": [3, 5]}}
    sweeps.write(
        lab, lab.folder / "config", space=space, scheduler={"kind": "pbt", "every": "2ep"}, overrides=overrides
    )
    heir = sweeps.run(lab).trials[0]
    assert (heir["state"], heir["params"]["params.width"], heir["best"]["step"]) == ("finished", 5, 3)
    assert evaluate("runs/sweep/trial-0000")["val/loss"] == heir["best"]["value"] == 1
