import pytest

from oracle import plans

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("trial", plans.grouped("two workers killed", turn=1), ids=plans.title)
def test_two_workers_of_which_one_is_killed_end_as_two_processes_do_without_the_runner(check, trial):
    check(trial)
