"""`checkpoint.frozen: once`. The right weights are those that the program itself notes, outside any checkpoint."""

import json
import os
import shutil
import signal
from pathlib import Path

import kit
import pytest
import pytorch_lightning as pl
import sweeps
import torch
from harness import assert_same_run, weights
from torch import nn
from torch.utils.data import DataLoader

import runner
from runner.checkpoint import files
from runner.common.errors import StorageError
from runner.device import dtensors
from runner.driver import actions
from runner.records import manifests
from runner.storage import open_store

ONCE = "checkpoint.frozen=once checkpoint.keep_last=99"


class Tuned(pl.LightningModule):
    """Two frozen layers, the second one far larger, and a head that trains. `habit` is what it does before a step."""

    def __init__(self, habit=None, width=64, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.body = nn.Sequential(nn.Linear(4, width), nn.Linear(width, width)).requires_grad_(False)
        self.head = nn.Linear(width, 2)
        if habit == "average":
            self.average = nn.Linear(width, width).requires_grad_(False)
        if habit == "tied":
            self.twin = self.body[1]
        if habit == "left out":  # of the optimizer, though it has gradients
            self.body.requires_grad_(True)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, batch):
        return nn.functional.cross_entropy(self.head(self.body(batch[0]).tanh()), batch[1])

    def before_step(self, step):
        kit.fault(step)
        self.seen += 1
        habit = self.hparams.habit
        if habit == "average":
            self.average.weight.data.mul_(0.9)
        if habit == "edit" and step == 3:
            dtensors.local(self.body[0].weight.data)[0, 0] += 1
        if habit in ("thaw 0", "thaw 1") and step >= 3:
            self.body[int(habit[-1])].requires_grad_(True)

    def note(self, step):
        state = {key: dtensors.whole(each).cpu() for key, each in self.state_dict().items()}
        if kit.rank() == 0:
            torch.save(state, f"live-{step}.pt")

    def on_train_batch_start(self, *_):
        self.before_step(self.global_step + 1)

    def training_step(self, batch):
        return self(batch)

    def on_train_batch_end(self, *_):
        self.note(self.global_step)

    def validation_step(self, batch):
        self.log("val/loss", self(batch))

    def val_dataloader(self):
        return DataLoader(kit.Points(12, seed=1), batch_size=12)

    def configure_optimizers(self):
        trained = self.head if self.hparams.habit == "left out" else self
        return torch.optim.SGD(trained.parameters(), lr=self.hparams.lr, momentum=0.9)


def raw(run, cfg):
    net = Tuned(**cfg)
    opt = net.configure_optimizers()
    run.keep(net=net, opt=opt)
    run.validate("val", kit.Points(12, seed=1), lambda batch: {"loss": net(batch)})
    for batch in run.batches(kit.Points(36)):
        net.before_step(run.step + 1)
        run.update(opt, net, batch)
        net.note(run.step + 1)


def lightning(run, cfg):
    run.fit(Tuned(**cfg), DataLoader(kit.Points(36)))


@pytest.fixture
def main(trainer):
    return {"raw": raw, "lightning": lightning}[trainer]


def train(lab, main, overrides="", habit=None, width=64, **options):
    return lab.train(main, f"{ONCE} {overrides}", params={"habit": habit, "width": width}, **options)


def assert_live(lab, step, tensors):
    ours = {key.removeprefix("net."): each for key, each in tensors.items()}
    torch.testing.assert_close(ours, dict(torch.load(lab.folder / f"live-{step}.pt")), rtol=0, atol=0)


def assert_whole(lab, run):
    """Every checkpoint has the weights of its step, and nothing else takes room."""
    assert any(each.bases for each in run.checkpoints)
    for at, manifest in enumerate(run.checkpoints):
        assert manifests.damage(run.store, manifest) is None
        assert_live(lab, manifest.step, weights(run, at))
    assert_nothing_spare(run)


def assert_nothing_spare(run):
    used = {holder.name for manifest in run.checkpoints for holder in manifest.holders}
    assert {name for name in run.store.names("checkpoints") if run.store.has_files(f"checkpoints/{name}")} == used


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
    child = lab.train(main, "train.length=1steps init.from=elsewhere/run@4 init.match=exact checkpoint.at_start=true")
    assert_live(lab, 4, weights(child, 0))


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


@pytest.mark.parametrize("at", [2, *(pytest.param(at, marks=pytest.mark.soak) for at in range(1, 36) if at != 2)])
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
def test_a_sharded_run_keeps_its_base_at_another_worker_count(lab):
    train(lab, raw, "train.shard=true train.length=4steps", habit="edit", ranks=2)
    run = train(lab, raw, "train.shard=true", habit="edit", ranks=3)
    assert_whole(lab, run)
    layer = 64 * 64 * 4
    assert [size(each) > layer for each in bases(run)].count(True) == 1
    assert sum(each["bytes"] for name, each in run.checkpoints[-1].files.items() if "distcp" in name) < 2 * layer
    before, after = (torch.load(f"live-{step}.pt") for step in (4, 5))
    assert all(torch.equal(before[key], after[key]) for key in before if key.startswith("body"))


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
