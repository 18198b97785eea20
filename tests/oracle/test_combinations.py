import os

import pytest

from oracle import plans
from oracle.trial import Trial

pytestmark = pytest.mark.slow
SEEDS = range(*map(int, os.environ.get("ORACLE_SEEDS", "0:20").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_any_habits_settings_and_kills_end_as_the_program_does_without_the_runner(check, seed):
    check(plans.combination(seed))


def test_eval_scores_an_averaged_copy_with_its_own_unsaved_buffers(check):
    check(Trial("lightning", ("ema-weight-averaging", "queue-in-unsaved-buffer"), drop_last=False, evaluate=True))


def test_a_weight_that_a_hook_derives_is_not_taken_for_a_forgotten_copy(check):
    habits = ("weight-norm-by-hook", "metric-tracker", "weight-cached-until-train")
    check(Trial("lightning", habits, seed=910, micro_batch=4, kills=(("step", 11, 0),), evaluate=True))
