"""The table of habits, and the program that a trial makes of some."""

import dataclasses
import re
from dataclasses import dataclass, field

from oracle import programs
from oracle.trial import Trial

HABITS = {}


@dataclass(frozen=True)
class Habit:
    name: str
    code: type
    changes: frozenset[str]  # two habits that change the same part cannot be combined
    uses: frozenset[str] = frozenset()  # parts that it adds to, as others may, but that none may replace
    trainers: tuple[str, ...] = ("raw", "lightning")
    needs: dict = field(default_factory=dict)  # settings without which the program would be wrong or refused
    imports: tuple[str, ...] = ()  # too slow for the processes of other tests
    any_device: bool = False
    repeatable: bool = True  # scoring the same weights again gives the same
    recorded: bool = False  # its random batches cannot be worked out, but no sample may come twice
    rounding: float = 0.0  # how far results may differ, where the habit says why its arithmetic does


def habit(changes="", **facts):
    def register(code):
        name = re.sub(r"(?<!^)(?=[A-Z])", "-", code.__name__).lower()
        assert name not in HABITS, name
        HABITS[name] = Habit(name, code, frozenset(changes.split()), **facts)
        return code

    return register


def raw_habit(changes="", **facts):
    return habit(changes, trainers=("raw",), **facts)


def lightning_habit(changes="", **facts):
    return habit(changes, trainers=("lightning",), **facts)


def habits_of(trial):
    return [HABITS[name] for name in trial.habits]


def can_join(habit, others):
    agree = all(other.needs.get(key, value) == value for other in others for key, value in habit.needs.items())
    return agree and not any(habit is other or _clash(habit, other) or _clash(other, habit) for other in others)


def _clash(habit, other):
    return habit.changes & (other.changes | other.uses)


def fitted(trial):
    """With the settings that its habits need."""
    return dataclasses.replace(trial, **{key: value for each in habits_of(trial) for key, value in each.needs.items()})


def run_program(run, trial, recording=False):
    shell = programs.RawLoop if trial.trainer == "raw" else programs.Module
    given = {"run": run, "trial": trial, "recording": recording, "__module__": __name__}
    program = type("Program", (*(each.code for each in habits_of(trial)), shell), given)
    program().main()


def main(run, cfg):
    """What the runner is given."""
    trial = Trial(**cfg.trial.to_dict())
    run_program(run, trial, recording=any(each.recorded for each in habits_of(trial)))
