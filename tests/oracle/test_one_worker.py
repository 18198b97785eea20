import pytest

from oracle import plans

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("trial", plans.grouped("undisturbed", turn=0), ids=plans.title)
def test_a_program_trains_scores_and_logs_as_it_does_without_the_runner(check, trial):
    check(trial)


@pytest.mark.parametrize("trial", plans.grouped("killed"), ids=plans.title)
def test_a_program_that_is_killed_ends_as_it_does_without_the_runner(check, trial):
    check(trial)


@pytest.mark.gpu
@pytest.mark.parametrize("trial", plans.grouped("gpu"), ids=plans.title)
def test_a_program_that_is_killed_on_a_gpu_ends_as_it_does_there_without_the_runner(check, trial):
    check(trial)
