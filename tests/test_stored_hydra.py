"""A run that a release began from a Hydra tree, in `frozen/hydra-1.tar.gz`. `scripts/test --hydra` runs these."""

import shutil

import pytest
import stored_work
import their_projects

import runner
from runner.driver.actions import evaluate

pytestmark = their_projects.NEEDS_HYDRA


@pytest.fixture
def reached(lab):
    return stored_work.unpack(lab, "hydra-1")


def test_a_stored_run_continues_in_its_output_folder_with_the_time_of_its_start(lab, reached, capfd, monkeypatch):
    """The tree reads a variable and the launch folder, and neither is part of the identity."""
    monkeypatch.setenv("STORED_USER", "another")
    case = reached["runs"]["tree"]
    stored_work.open_stored(case)
    run = runner.train(case["config"], case["overrides"])
    (warning,) = stored_work.warnings(capfd)
    assert warning.endswith(f"params.user: nobody -> another; params.paths.work: /tmp/project -> {lab.folder}.")
    stored_work.assert_continued(run, case)
    assert (run.dir / "outputs/steps.txt").read_text() == reached["steps"]


def test_a_stored_run_is_evaluated_without_its_tree(reached):
    """It has the values as they were resolved, so it has to be told where the project is now."""
    shutil.rmtree("configs/optimizer")
    run = stored_work.open_stored(reached["runs"]["tree"])
    stored_work.assert_close(evaluate(f"{run.dir}@last", ["params.paths.work=."]), reached["scores"])
