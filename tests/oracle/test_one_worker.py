import pytest

from oracle import plans

pytestmark = pytest.mark.slow


def in_two_turns(circumstance):
    """CI gives a habit of both trainers one of them. test_workers.py kills it under the other."""
    first = plans.grouped(circumstance, turn=0)
    second = [each for each in plans.grouped(circumstance, turn=1) if each not in first]
    return [*first, *(pytest.param(each, marks=pytest.mark.soak) for each in second)]


@pytest.mark.parametrize("trial", plans.grouped("undisturbed", turn=0), ids=plans.title)
def test_a_program_trains_scores_and_logs_as_it_does_without_the_runner(check, trial):
    check(trial)


@pytest.mark.parametrize("trial", in_two_turns("killed"), ids=plans.title)
def test_a_program_that_is_killed_ends_as_it_does_without_the_runner(check, trial):
    check(trial)


@pytest.mark.gpu
@pytest.mark.parametrize("trial", in_two_turns("gpu"), ids=plans.title)
def test_a_program_that_is_killed_on_a_gpu_ends_as_it_does_there_without_the_runner(check, trial):
    check(trial)
