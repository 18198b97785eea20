"""A fine-tune in both trainers. It notes its weights after each step, outside any checkpoint."""

import kit
import pytorch_lightning as pl
import torch
from harness import weights
from torch import nn
from torch.utils.data import DataLoader

from runner.device import dtensors
from runner.records import manifests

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
