import pytest

from oracle import plans
from oracle.trial import Trial

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("trial", plans.grouped("two workers killed", turn=1), ids=plans.title)
def test_two_workers_of_which_one_is_killed_end_as_two_processes_do_without_the_runner(check, trial):
    check(trial)


@pytest.mark.parametrize("habits", [("dropout", "augmentation", "cosine"), ("mean-over-tokens",)], ids="+".join)
def test_three_workers_with_unequal_shares_and_micro_batches_weigh_each_sample_alike(check, habits):
    check(Trial("raw", habits, workers=3, micro_batch=2, drop_last=False, clip=0.3))
