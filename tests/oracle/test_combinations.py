import os

import pytest

from oracle import plans

pytestmark = pytest.mark.slow
SEEDS = range(*map(int, os.environ.get("ORACLE_SEEDS", "0:20").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_any_habits_settings_and_kills_end_as_the_program_does_without_the_runner(check, seed):
    check(plans.combination(seed))
