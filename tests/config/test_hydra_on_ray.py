"""A Hydra project from the command line, on Ray. `scripts/test --hydra` runs it."""

import pytest
import their_projects

pytestmark = [*their_projects.NEEDS_HYDRA, pytest.mark.ray]


def test_the_template_trains_on_two_workers_with_five_lines_of_ours(lab):
    their_projects.copy("template", lab)
    assert len((lab.folder / "runner.yaml").read_text().splitlines()) == 5
    output = lab.command("train", "runner.yaml", "name=run")
    assert "Taken from the trainer's config: train.length=3ep, workers.gpus=0, workers.count=2" in output
    assert "Training on 2 workers" in output and "warning" not in output
    assert lab.run.state == "finished" and lab.run.step == 3 * 64 // 16
    assert lab.run.store.get("outputs/checkpoints/last.ckpt")
    assert b"val/acc" in lab.run.store.get("outputs/csv/version_0/metrics.csv")
