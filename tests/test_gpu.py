"""What only a GPU can show. test_graph.py, test_ray.py and test_sweep_on_ray.py have more."""

import kit
import pytest
import torch
from harness import LAB, assert_close_weights, assert_same_run

import runner

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "options",
    ["", "train.precision=bf16", "train.precision=fp16 params.fused=true", "train.compile=true", "params.loaders=2"],
)
def test_a_run_resumes_exactly(lab, trainer, options):
    command = ["train", LAB / f"{trainer}.yaml", "workers.gpus=1", *options.split()]
    (twin := lab.twin()).command(*command)
    lab.plan("kill", step=6)
    lab.command(*command, status=-9)
    assert "CPU (" not in lab.command(*command)
    assert_same_run(lab.run, twin.run)


@pytest.mark.ray
def test_two_workers_share_the_card_and_resume_exactly(lab, trainer):
    """Scenario 46, whose sweep is in test_sweep_on_ray.py."""
    command = ["train", LAB / f"{trainer}.yaml", "params.noisy=false", "params.optimizer=SGD", "workers.gpus=0.4"]
    (alone := lab.twin("twin1")).command(*command)
    (twin := lab.twin()).command(*command, "workers.count=2")
    lab.plan("kill", step=6, rank=1)
    lab.command(*command, "workers.count=2")
    assert_same_run(lab.run, twin.run)
    assert_close_weights(lab.run, alone.run)


def greedy(run, cfg):
    """Each sample takes a fifth of the card. Its state is large enough to be saved through pinned memory."""
    net, points = kit.network(), kit.Points(48)
    run.keep(net=net, ballast=torch.nn.Linear(2000, 2000))
    run.keep(opt=(opt := torch.optim.SGD(net.parameters(), lr=0.1)))
    fifth = torch.cuda.get_device_properties(run.device).total_memory // 5

    def loss(batch):
        torch.empty(len(batch[0]) * fifth * cfg.greed, dtype=torch.uint8, device=run.device)
        torch.cuda.empty_cache()  # or cuBLAS would take its workspace from that block, and keep it
        return torch.nn.functional.cross_entropy(net(batch[0]), batch[1])

    for batch in run.batches((points.features, points.labels)):
        run.update(opt, loss, batch)


def test_a_real_out_of_memory_error_halves_the_micro_batch(lab):
    with pytest.raises(runner.RunFailed, match="memory"):
        lab.twin("twin1").train(greedy, "workers.gpus=1", **{"params.greed": 1})
    run = lab.train(greedy, "workers.gpus=1 train.micro_batch=auto", **{"params.greed": 1})
    assert [each["kind"] for each in run.summary()["failures"]] == ["memory", "memory"]  # 12, then 6, then 3
    assert_close_weights(run, lab.twin().train(greedy, "workers.gpus=1", **{"params.greed": 0}))
