"""Every habit's program, forked with no change. A process of its own keeps their libraries out of other tests."""

import dataclasses
import importlib
from pathlib import Path

import harness
import pytest

from oracle import habits as habits
from oracle import plans, table
from oracle.trial import BATCH

pytestmark = pytest.mark.soak


def fork_and_compare(trial):
    for habit in table.habits_of(trial):
        for name in habit.imports:
            importlib.import_module(name)
    lab = harness.Lab(Path.cwd())
    size = "null" if any("batches" in each.changes for each in table.habits_of(trial)) else BATCH
    settings = f"{trial.overrides} main=oracle.table:main train.batch_size={size} checkpoint.keep_every=1steps"
    params = {"trial": dataclasses.asdict(trial)}
    parent = lab.train(table.main, settings, params=params)
    for step in (4, 6):
        start = f"name=fork-{step} init.from=runs/run@{step} init.state=all"
        fork = lab.train(table.main, f"{settings} {start}", params=params)
        ours, theirs = harness.weights(fork), harness.weights(parent)
        assert [key for key in theirs if not ours[key].equal(theirs[key])] == []
        later = {at: value for at, value in harness.column(parent, "val/loss").items() if at > step}
        assert harness.column(fork, "val/loss") == later


@pytest.mark.parametrize("trial", plans.grouped("undisturbed"), ids=plans.title)
def test_a_fork_of_a_program_ends_as_its_parent_does(lab, trial):
    # That habit logs its ModelCheckpoint's best score, which Lightning forgets in another folder.
    trial = dataclasses.replace(trial, habits=tuple(each for each in trial.habits if each != "own-model-checkpoint"))
    assert harness.call_in_a_fork(fork_and_compare, trial).returncode == 0
