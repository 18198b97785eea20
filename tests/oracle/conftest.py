import dataclasses

import pytest


@pytest.fixture(scope="session")
def bench():
    from oracle.bench import Bench

    with Bench() as bench:
        yield bench


@pytest.fixture
def check(bench):
    """Fails if a trial differs from its plain run, and then says which of its habits do so alone."""

    def check(trial):
        if found := bench.differences(trial):
            alone = [name for name in trial.habits if bench.differences(dataclasses.replace(trial, habits=(name,)))]
            pytest.fail("\n".join([str(trial), f"Habits that differ alone: {alone}", *found]), pytrace=False)

    return check
