"""`checkpoint.frozen: once`. The right weights are those that the program itself notes, outside any checkpoint."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import fake_wandb
import kit
import pytest
import sweeps
import torch
from harness import assert_same_run, column, weights
from torch import nn
from tuned import ONCE, Tuned, assert_live, assert_nothing_spare, assert_whole, lightning, raw, train

import runner
from runner.checkpoint import files
from runner.common.errors import StorageError
from runner.driver import actions
from runner.driver.trackers import sync
from runner.records import manifests
from runner.storage import open_store


@pytest.fixture
def main(trainer):
    return {"raw": raw, "lightning": lightning}[trainer]


def assert_starts_from(lab, main, source, step):
    options = f"name=child train.length=1steps init.from={source} init.match=exact checkpoint.at_start=true"
    assert_live(lab, step, weights(lab.train(main, options), 0))


def bases(run):
    return sorted(run.dir.glob("checkpoints/frozen-*"))


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def small_head(run, cfg):
    net = nn.Sequential(nn.Linear(2000, 2000).requires_grad_(False), nn.Linear(2000, 1))
    opt = torch.optim.SGD(net[1].parameters(), lr=0.01)
    run.keep(net=net, opt=opt)
    for batch in run.batches((torch.randn(12, 2000),)):
        run.update(opt, lambda batch: net(batch[0]).square().mean(), batch)


def test_a_checkpoint_is_within_twice_the_size_of_what_trains(lab):
    run = lab.train(small_head, ONCE)
    (base,) = bases(run)
    assert size(base) > 2000 * 2001 * 4 and len(run.checkpoints) == 2
    assert max(size(run.dir / each.folder) for each in run.checkpoints) <= 2 * 2001 * 4


def test_a_base_that_does_not_fit_on_the_disk_is_an_error_and_leaves_nothing(lab):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, limits[1]))
    try:
        with pytest.raises(runner.RunFailed, match=r"Cannot write checkpoints/frozen-.*File too large"):
            lab.train(small_head, f"{ONCE} workers.restarts=0")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert lab.run.store.names("checkpoints") == []
    assert len(bases(lab.train(small_head, ONCE))) == 1


def table_and_buffer(run, cfg):
    """A kept Parameter that never trains, and a buffer that is each rank's own and stays as it is."""
    table = nn.Parameter(torch.arange(2048.0), requires_grad=False)
    net = nn.Linear(4, 1)
    net.register_buffer("own", torch.zeros(2048))
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(table=table, net=net, opt=opt)
    for batch in run.batches(kit.Points(24)):
        run.update(opt, lambda batch: net(batch[0]).mean(), batch)
        net.own.fill_(kit.rank())


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.soak)])
def test_a_kept_parameter_and_a_buffer_go_to_a_base_once_they_are_seen_to_stay(lab, ranks):
    run = lab.train(table_and_buffer, ONCE, ranks=ranks)
    assert [len(each.bases) for each in run.checkpoints] == [0, 1, 1, 1]
    inside = run.checkpoints[2]  # at an epoch's end, every rank takes rank 0's buffers
    assert max(inside.files[name]["bytes"] for name in ("net.pt", "table.pt")) < 4096
    for rank in range(ranks):
        items = files.read(run.store, inside, rank)
        assert items["table"].state.tolist() == list(range(2048)) and set(items["net"].state["own"].tolist()) == {rank}


@pytest.mark.any_device
def test_every_command_sees_whole_weights_after_a_move(lab, main):
    train(lab, main, "validate.metric=val/loss")
    shutil.move("runs", "elsewhere")
    run = runner.RunDir.open("elsewhere/run")
    assert_whole(lab, run)
    assert len(bases(run)) == 1
    actions.export("elsewhere/run@last", "weights.pt")
    assert_live(lab, 6, torch.load("weights.pt"))
    assert actions.evaluate(run.best["checkpoint"])["val/loss"] == pytest.approx(run.best["value"])
    assert_starts_from(lab, main, "elsewhere/run@4", 4)


@pytest.mark.parametrize("habit", ["average", "edit", "thaw 0", "thaw 1", "tied", "left out"])
def test_each_checkpoint_has_the_weights_of_its_step_whatever_requires_grad_says(lab, main, habit):
    run = train(lab, main, habit=habit)
    assert_whole(lab, run)
    last = run.checkpoints[-1]
    layer = 64 * 64 * 4
    stored = sum(each["bytes"] for each in last.files.values())
    assert stored // layer == {"average": 1, "thaw 1": 2}.get(habit, 0)


def test_retention_deletes_a_base_with_the_last_checkpoint_that_uses_it(lab):
    run = train(lab, raw, "checkpoint.keep_last=1", habit="thaw 1")
    assert_nothing_spare(run)
    assert bases(run) == []
    assert_live(lab, 6, weights(run))


def test_the_setting_may_change_between_attempts(lab):
    for length, frozen in enumerate(["always", "once", "always", "once"], 1):
        run = train(lab, raw, f"train.length={length}steps checkpoint.frozen={frozen}")
    formats = [json.loads((run.dir / each.folder / "manifest.json").read_text())["format"] for each in run.checkpoints]
    assert formats == [1, 2, 1, 2]
    assert_whole(lab, run)


@pytest.mark.any_device(soak_on_gpu=True)
@pytest.mark.parametrize("main", [raw, pytest.param(lightning, marks=pytest.mark.soak)])
def test_a_killed_run_on_two_ranks_resumes_exactly_and_stores_no_second_base(lab, main):
    lab.plan("kill", step=5, rank=1)
    run = train(lab, main, habit="edit", ranks=2)
    assert run.summary()["attempts"] == 2 and len(bases(run)) == 1
    assert_whole(lab, run)
    assert_same_run(run, train(lab.twin(), main, "checkpoint.frozen=always", habit="edit", ranks=2))


def killed_in_a_save(run, cfg):
    """Dies just before the `cfg.at`-th file of `checkpoints` takes its name, or is deleted."""
    count = 0

    def fatal(call):
        def counted(path, *arguments, **options):
            nonlocal count
            count += "/checkpoints/" in str(path)
            if count == cfg.at and not Path("killed").exists():
                Path("killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return call(path, *arguments, **options)

        return counted

    os.replace, os.unlink, os.rmdir = map(fatal, (os.replace, os.unlink, os.rmdir))
    raw(run, {"habit": "average", "width": 64})


@pytest.mark.parametrize("at", [2, *(pytest.param(at, marks=pytest.mark.soak) for at in range(3, 36, 2))])
def test_a_kill_at_any_point_of_a_save_loses_nothing_and_leaves_nothing(lab, at):
    run = lab.train(killed_in_a_save, "checkpoint.frozen=once checkpoint.keep_last=1", params={"at": at}, fork=True)
    assert run.summary()["attempts"] == 2
    assert_whole(lab, run)
    assert_same_run(run, train(lab.twin(), raw, "checkpoint.frozen=always", habit="average"))


@pytest.mark.any_device
def test_background_saves_and_lazy_reads(lab):
    run = train(lab, raw, habit="edit", width=1100)  # above the size that is written in the background
    assert_whole(lab, run)
    item = files.read(run.store, run.checkpoints[-1], lazily=True)["net"]
    assert item.state["body.1.weight"].untyped_storage().data_ptr() in item.origin.mapped


@pytest.mark.parametrize("harm", [flip_a_bit, Path.unlink])
def test_a_run_whose_base_is_damaged_keeps_its_checkpoints_and_continues_once_that_is_mended(lab, harm, capsys):
    (base,) = bases(train(lab, raw, "train.length=4steps"))
    sound = (base / "net.pt").read_bytes()
    harm(base / "net.pt")
    with pytest.raises(StorageError, match="no sound checkpoint"):
        actions.export("runs/run@last", "weights.pt")
    assert f"of its frozen weights, checkpoints/{base.name}/net.pt" in capsys.readouterr().err
    with pytest.raises(runner.RunFailed, match=f"frozen weights are damaged: checkpoints/{base.name}/net.pt"):
        train(lab, raw)
    (base / "net.pt").write_bytes(sound)
    run = train(lab, raw)
    assert [each.step for each in run.checkpoints] == [1, 2, 3, 4, 5, 6] and bases(run) == [base]
    assert_whole(lab, run)


def harms_its_base(run, cfg):
    def harm():
        if run.step == 4 and kit.rank() == 0:
            flip_a_bit(max(Path("runs/run/checkpoints").glob("frozen-*/**/*.*"), key=os.path.getsize))

    run.every("1steps", harm)
    raw(run, {})


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.soak)])
def test_a_base_that_is_damaged_under_a_run_is_stored_again_for_earlier_checkpoints_too(lab, ranks):
    run = lab.train(harms_its_base, f"{ONCE} train.shard={ranks > 1}", ranks=ranks)
    assert "The frozen weights are damaged" in (run.dir / "attempts/0001/rank-0.log").read_text()
    assert_whole(lab, run)


@pytest.mark.any_device(soak_on_gpu=True)
@pytest.mark.parametrize("main", [raw, pytest.param(lightning, marks=pytest.mark.soak)])
def test_a_sharded_run_keeps_its_base_at_another_worker_count(lab, main):
    train(lab, main, "train.shard=true train.length=4steps", habit="edit", ranks=2)
    run = train(lab, main, "train.shard=true", habit="edit", ranks=3)
    assert_whole(lab, run)
    layer = 64 * 64 * 4
    assert [size(each) > layer for each in bases(run)].count(True) == 1
    assert sum(each["bytes"] for name, each in run.checkpoints[-1].files.items() if "distcp" in name) < 2 * layer
    before, after = (torch.load(f"live-{step}.pt") for step in (4, 5))
    assert all(torch.equal(before[key], after[key]) for key in before if key.startswith("body"))
    actions.export("runs/run@last", "weights.pt")
    assert_live(lab, 6, torch.load("weights.pt"))
    if main is lightning:
        actions.export("runs/run@last", "model.ckpt")
        assert_live(lab, 6, Tuned.load_from_checkpoint("model.ckpt", map_location="cpu").state_dict())
    assert actions.evaluate("runs/run@last")["val/loss"] == pytest.approx(column(run, "val/loss")[6], rel=1e-5)
    assert_starts_from(lab, main, "runs/run@5", 5)


def test_a_copy_of_a_checkpoint_has_bases_of_its_own(lab):
    run = train(lab, raw, "train.length=1steps")
    (manifest,), other = run.checkpoints, open_store("other")
    manifests.copy(run.store, manifest, other, manifest)
    shutil.rmtree("runs")
    assert_live(lab, 1, files.weights(other, manifests.read(other, manifest.name)))


def test_an_heir_has_its_donors_base_and_a_sweeps_retention_deletes_it(lab):
    lab.config(raw)
    settings = {"+params.lr": 1, "train.length": "4ep", "validate.metric": "val/loss", "checkpoint.frozen": "once"}
    keys = {
        "trials": 2,
        "space": {"params.lr": {"loguniform": [1e-4, 1]}},
        "scheduler": {"kind": "pbt", "every": "2ep"},
    }
    keys["start"] = [{"params.lr": 1e-4}, {"params.lr": 0.1}]
    sweeps.write(lab, lab.folder / "config", overrides=settings, keep_best=1, **keys)
    sweep = sweeps.run(lab)
    settings["checkpoint.frozen"] = "always"
    sweeps.write(lab, lab.folder / "config", overrides=settings, keep_best=1, name="twin", **keys)
    twin = sweeps.run(lab)
    assert any(each["lineage"] for each in sweep.trials) and sweeps.decisions(sweep) == sweeps.decisions(twin)
    assert sweep.best_run.checkpoints[-1].bases and not twin.best_run.checkpoints[-1].bases
    assert_same_run(sweep.best_run, twin.best_run)
    assert list(sweep.dir.rglob("frozen-*")) == bases(sweep.best_run) and len(bases(sweep.best_run)) == 1


def test_a_warm_start_from_one_file_finds_its_base_or_says_that_it_lacks_it(lab, main):
    run = train(lab, main, "train.length=2steps")
    file = run.dir / run.checkpoints[-1].folder / ("net.pt" if main is raw else "lightning.ckpt")
    assert_starts_from(lab, main, file, 2)
    shutil.copy(file, "alone.pt")
    with pytest.raises(runner.ConfigError, match=r"alone\.pt lacks its frozen weights"):
        lab.train(main, "name=other init.from=alone.pt")


def test_an_exported_ckpt_loads_without_the_runner(lab):
    train(lab, lightning, "train.length=2steps")
    actions.export("runs/run@last", "model.ckpt")
    assert_live(lab, 2, Tuned.load_from_checkpoint("model.ckpt").state_dict())


@pytest.mark.soak
def test_a_wandb_artifact_has_the_frozen_weights(lab):
    run = train(lab, raw, "train.length=1ep validate.metric=val/loss")
    run.record["config"]["log"]["wandb"] = {"artifact": True}
    with fake_wandb.in_this_process(lab.twin("wandb").folder) as server, runner.common.log.scope():
        sync(run)
    for name, data in server.uploads.items():
        lab.write(name, data)
    shutil.rmtree("runs")
    assert_starts_from(lab, raw, "artifact/net.pt", 3)
