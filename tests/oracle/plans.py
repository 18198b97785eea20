"""Which trials to run: every habit in a few circumstances, and combinations drawn from a seed."""

import dataclasses
import random

from oracle import habits as habits
from oracle.table import HABITS, can_join, fitted
from oracle.trial import BATCH, SAMPLES, Trial, period

TRAINERS = ("raw", "lightning")
_LARGEST_GROUP = 6

# Steps count from 0, four to an epoch, so this resumes inside the second epoch, after one validation.
_KILLED = {"kills": (("step", 6, 0),), "save_every": "6steps"}
CIRCUMSTANCES = {
    "undisturbed": {"evaluate": True},
    "killed": _KILLED,
    "killed between epochs": {"kills": (("step", 8, 0),)},
    "two workers": {"workers": 2},
    "two workers killed": _KILLED | {"workers": 2, "kills": (("step", 6, 1),)},
    "gpu": _KILLED | {"gpus": 1},
}


def suits(habit, trainer, circumstance):
    wanted = CIRCUMSTANCES[circumstance]
    agrees = all(wanted.get(key, value) == value for key, value in habit.needs.items())
    return agrees and trainer in habit.trainers and (habit.any_device or not wanted.get("gpus"))


def trial_of(trainer, members, circumstance):
    return fitted(Trial(trainer, tuple(each.name for each in members), **CIRCUMSTANCES[circumstance]))


def alone(names, circumstances):
    return [
        trial_of(trainer, [HABITS[name]], circumstance)
        for name in names
        for trainer in TRAINERS
        for circumstance in circumstances
        if suits(HABITS[name], trainer, circumstance)
    ]


def grouped(circumstance, turn=None):
    """Every habit that suits, in as few programs as will hold them, since a run's start costs more than its steps.

    With `turn`, 0 or 1, a habit of both trainers has only one of them, and the other turn gives it the other.
    """
    trials = []
    for number, trainer in enumerate(TRAINERS):
        members = [
            each
            for at, each in enumerate(HABITS.values())
            if suits(each, trainer, circumstance)
            and (turn is None or len(each.trainers) == 1 or (at + turn) % 2 == number)
        ]
        trials += [trial_of(trainer, group, circumstance) for group in _groups(members)]
    return trials


def _groups(members):
    groups = []
    for habit in sorted(members, key=lambda each: ("net" not in each.changes, -len(each.changes))):
        open_groups = [group for group in groups if len(group) < _LARGEST_GROUP and can_join(habit, group)]
        if open_groups:
            min(open_groups, key=len).append(habit)
        else:
            groups.append([habit])
    return groups


def combination(seed):
    """Some habits, settings and kills. A seed gives the same trial for as long as the table stays the same."""
    dice = random.Random(seed)
    trainer, members = dice.choice(TRAINERS), []
    candidates = [each for each in HABITS.values() if trainer in each.trainers]
    for habit in dice.choices(candidates, [_chance(each) for each in candidates], k=dice.randint(2, 8)):
        if can_join(habit, members):
            members.append(habit)
    trial = fitted(Trial(trainer, tuple(each.name for each in members), **_settings(dice)))
    trial = _for_a_stock_trainer(trial, members) if trainer == "lightning" else trial
    if trial.workers > 1 and trial.micro_batch:  # half of the short batch would leave BatchNorm a single sample
        trial = dataclasses.replace(trial, drop_last=True)
    kills = _kills(dice, trial)
    # An error costs no fork. A second one might be followed by the runner's wait of five seconds.
    fault = "network" if len(kills) == 1 and dice.random() < 0.6 else "kill"
    return dataclasses.replace(trial, kills=kills, fault=fault)


def _chance(habit):
    """Slow habits are drawn less often."""
    if "processes" in habit.changes:
        return 0.15
    return 0.4 if habit.imports or habit.recorded else 1


def _settings(dice):
    return {
        "seed": dice.randrange(1000),
        "length": dice.choice(["2ep", "2ep", "3ep", "6steps", "9steps"]),
        "shuffle": dice.random() < 0.8,
        "drop_last": dice.random() < 0.6,
        "micro_batch": dice.choice([None, None, None, 2, 4, 6]),
        "clip": dice.choice([None, None, 0.3]),
        "precision": dice.choice(["fp32"] * 5 + ["bf16"]),
        "validate_every": dice.choice(["1ep", "1ep", "2ep", "3steps"]),
        "log_every": dice.choice(["1steps", "1steps", "3steps", "1ep"]),
        "save_every": dice.choice(["1steps", "2steps", "3steps", "1ep", "10min"]),
        "workers": 2 if dice.random() < 0.04 else 1,
        "evaluate": dice.random() < 0.2,
    }


def _epoch_steps(trial):
    return SAMPLES // BATCH + (not trial.drop_last)


def _for_a_stock_trainer(trial, members):
    """It accumulates only equal parts, logs by steps, and does not validate at the end unless that is due."""
    needs = {key: value for each in members for key, value in each.needs.items()}
    changes = {"log_every": "2steps"} if trial.log_every == "1ep" else {}
    if trial.micro_batch:
        changes |= {"micro_batch": BATCH // trial.workers // 2, "drop_last": True}
    (length, unit), (every, every_unit) = period(trial.length), period(trial.validate_every)
    if unit != every_unit or length % every:
        by_steps = unit == "steps" and "validate_every" not in needs
        changes |= {"validate_every": "3steps"} if by_steps else {"validate_every": "1ep"}
        changes |= {"length": "2ep"} if unit == "steps" and not by_steps else {}
    return dataclasses.replace(trial, **changes)


def _kills(dice, trial):
    """Only at points that every program reaches: some have four steps in an epoch, and some stop after three epochs."""
    amount, unit = period(trial.length)
    steps = min(12, amount * 4 if unit == "ep" else amount)
    points = [("step", step) for step in range(steps)]
    if not any({"batches", "loop"} & HABITS[name].changes for name in trial.habits):
        ends = range(_epoch_steps(trial), steps + 1, _epoch_steps(trial))
        points += [("epoch", step) for step in ends]
        if trial.validate_every == "1ep":
            points += [("validation", step) for step in ends]
    chosen = dice.sample(points, dice.choice([0, 1, 1, 1, 1, 1, 1, 2]))
    return tuple((where, step, dice.randrange(trial.workers)) for where, step in chosen)


def title(trial):
    """A test's id, by which `-k` finds a habit."""
    return f"{trial.trainer}:{'+'.join(trial.habits)}"
