"""Where the time goes. Only planted waits are asserted on, and only by their share."""

import gzip
import json
import os
import time
from collections import Counter

import kit
import pytest
import torch
from click.testing import CliRunner
from harness import LAB, assert_same_run

import runner
from runner.cli import commands
from runner.tracking.terminal import tables


class Slow(kit.Points):
    def __getitem__(self, index):
        time.sleep(self.seconds)
        return super().__getitem__(index)


def waits(run, cfg):
    net, data = kit.network(), Slow(48)
    data.seconds = cfg.data
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(net=net, opt=opt)
    run.validate("val", kit.Points(4), lambda batch: time.sleep(cfg.validation) or {"loss": 0})
    for batch in run.batches(data):
        time.sleep(cfg.last_rank * (run.rank == run.world_size - 1))
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)


def show(*arguments):
    return CliRunner().invoke(commands, ["show", "runs/run", *arguments]).stdout


def test_slow_loading_and_validation_are_counted_and_the_first_is_named(lab):
    run = lab.train(waits, params={"data": 0.02, "validation": 0.5, "last_rank": 0})
    spent = run.summary()["time"]
    seconds = {part: share * spent["seconds"] for part, share in spent["shares"].items()}
    assert (
        seconds["data"] >= 96 * 0.02 and seconds["validating"] >= 1 and seconds["saving"] > 0 == seconds["recovering"]
    )
    assert sum(spent["shares"].values()) == pytest.approx(1) and spent["peak_memory"] > 1e8
    assert spent["samples_per_second"] == pytest.approx(12 * spent["steps_per_second"])
    assert "Loading data takes" in show() and "█" in show()


def test_one_slow_rank_is_named_and_a_restart_counts_as_recovering(lab):
    lab.plan("kill", step=3, rank=0)
    spent = lab.train(waits, ranks=3, params={"data": 0, "validation": 0, "last_rank": 0.6}).summary()["time"]
    assert spent["shares"]["waiting"] > spent["shares"]["data"] and spent["shares"]["recovering"] > 0
    assert [line.split(" on ")[0] for line in spent["advice"]] == ["Rank 2"] and "Rank 2 on" in show()


@pytest.mark.any_device
def test_a_profile_has_its_windows_steps_and_changes_no_bit(lab, trainer, capsys):
    run = runner.train(LAB / f"{trainer}.yaml", ["log.profile.after=4", f"workers.gpus={lab.gpus}"], profile=True)
    trace = json.loads(gzip.decompress((run.dir / "profile/rank-0.trace.json.gz").read_bytes()))
    steps = Counter(each["cat"] for each in trace["traceEvents"] if each["name"] == "Optimizer.step#AdamW.step")
    assert steps["user_annotation"] == 5
    if lab.gpus and "EMULATED_GPUS" not in os.environ:  # a real one has its own row, with the kernels
        assert steps["gpu_user_annotation"] == 5 and any(each.get("cat") == "kernel" for each in trace["traceEvents"])
    assert (
        "aten::addmm" in (run.dir / "profile/rank-0.txt").read_text() and "Profiled 5 steps" in capsys.readouterr().out
    )
    assert_same_run(run, lab.undisturbed(trainer))


@pytest.mark.parametrize(("length", "message"), [(12, "Profiled 2 steps"), (4, "There is no profile")])
def test_a_run_that_ends_before_the_window_does_says_so(lab, length, message):
    result = CliRunner().invoke(commands, ["train", str(LAB / "raw.yaml"), f"train.length={length}steps", "--profile"])
    assert message in result.output


@pytest.mark.parametrize(
    ("steps", "samples", "shown"),
    [(1740.2, 55686.4, "1,740 steps and 55,686 samples"), (0.01234, 0.2, "0.0123 steps and 0.2 samples")],
)
def test_a_speed_is_shown_in_plain_digits(steps, samples, shown):
    time = {"seconds": 1, "shares": {}, "peak_memory": 0, "peak_gpu_memory": 0, "advice": []}
    assert shown in tables._time(time | {"steps_per_second": steps, "samples_per_second": samples})
