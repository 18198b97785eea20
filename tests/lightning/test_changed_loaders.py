"""A program changes its loaders in place between epochs. A stock Trainer's batches, or the loader's, are the answer."""

import random

import kit
import pytest
import pytorch_lightning as pl
import torch
from harness import assert_same_run, column
from torch.utils.data import DataLoader, TensorDataset, default_collate

import runner
from runner.data import cursor, training_data


class Numbers(torch.utils.data.Dataset):
    def __init__(self):
        self.values = list(range(6))

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return (torch.tensor(self.values[index]),)


def plus_100(samples):
    return [default_collate(samples)[0] + 100]


def numbers(**options):
    return lambda: DataLoader(Numbers(), 2, **{key: list(each) for key, each in options.items()})


def tensors():
    return DataLoader(TensorDataset(torch.arange(6)), 2)


# How the loader is made, and what is done to it.
CHANGES = {
    "collate_fn": (numbers(), lambda loader: setattr(loader, "collate_fn", plus_100)),
    "collate_fn of tensors": (tensors, lambda loader: setattr(loader, "collate_fn", plus_100)),
    "tensors": (tensors, lambda loader: setattr(loader.dataset, "tensors", (torch.arange(100, 106),))),
    "sampler": (numbers(sampler=[0, 1, 2, 3]), lambda loader: loader.sampler.reverse()),
    "fewer samples": (numbers(), lambda loader: setattr(loader.dataset, "values", [7, 8])),
    "batch size": (numbers(), lambda loader: setattr(loader.batch_sampler, "batch_size", 6)),
}


class Module(pl.LightningModule):
    def __init__(self, change, through_the_trainer, topic):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)
        self.make, self.change = CHANGES[change]
        self.held_out = self.make()
        self.through_the_trainer = through_the_trainer
        self.topic = topic

    def train_dataloader(self):
        return self.make()

    def val_dataloader(self):
        return self.held_out

    def on_train_epoch_end(self):
        if self.through_the_trainer:
            self.change(self.trainer.train_dataloader)
        self.change(self.trainer.val_dataloaders if self.through_the_trainer else self.held_out)

    def training_step(self, batch):
        kit.note(self.topic, ["training", batch[0].tolist()])
        return self.net.weight.sum()

    def validation_step(self, batch):
        kit.note(self.topic, ["validation", batch[0].tolist()])
        self.log("mean", batch[0].float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def lightning(run, cfg):
    run.fit(Module(cfg.change, cfg.through_the_trainer, "ours"), num_sanity_val_steps=0)


def stock(change, through_the_trainer):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = pl.Trainer(max_epochs=2, num_sanity_val_steps=0, **quiet)
    trainer.fit(Module(change, through_the_trainer, "theirs"))
    return trainer.callback_metrics["mean"].item()


def train(lab, change, through_the_trainer=False, overrides="", ranks=1):
    overrides = f"train.length=2ep train.shuffle=false train.batch_size=null validate.every=1ep {overrides}"
    params = {"change": change, "through_the_trainer": through_the_trainer}
    return lab.train(lightning, overrides, ranks=ranks, params=params)


@pytest.mark.parametrize(
    ("change", "through_the_trainer"), [*((each, False) for each in CHANGES), ("collate_fn", True)]
)
def test_lightning_has_a_stock_trainers_batches(lab, change, through_the_trainer):
    run = train(lab, change, through_the_trainer)
    mean = stock(change, through_the_trainer)
    assert lab.notes("ours") == lab.notes("theirs")
    assert list(column(run, "mean").values())[-1] == pytest.approx(mean)


@pytest.mark.parametrize("change", ["tensors", "fewer samples"])
def test_a_divided_validation_follows_the_change_too(lab, change):
    run = train(lab, change, overrides="validate.divide=true", ranks=2)
    assert list(column(run, "mean").values())[-1] == pytest.approx(stock(change, False))


@pytest.mark.parametrize("rules", [cursor.THIRD_RULES, cursor.PRESENT_RULES])
@pytest.mark.parametrize(
    ("change", "through_the_trainer"), [("tensors", False), ("sampler", False), ("collate_fn", True)]
)
def test_a_run_of_an_earlier_release_is_told(lab, change, through_the_trainer, rules, monkeypatch, capfd):
    monkeypatch.setattr(training_data, "PRESENT_RULES", rules)
    train(lab, change, through_the_trainer)
    assert ("ignored this change" in capfd.readouterr().out) == (rules == cursor.THIRD_RULES)


class ShufflesItself(list):
    def __iter__(self):
        random.shuffle(self)
        return iter(self[:])


class Unchanged(Module):
    """Rank 0 looks at a batch, as a callback that logs pictures does."""

    def __init__(self):
        super().__init__("sampler", False, "ours")
        self.held_out = DataLoader(Numbers(), 2, sampler=ShufflesItself(range(6)))

    def on_train_epoch_start(self):
        kit.fault(self.global_step)

    def validation_step(self, batch):
        self.log("largest", batch[0].float().max())

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            next(iter(self.trainer.val_dataloaders))


def unchanged(run, cfg):
    run.fit(Unchanged())


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sampler_that_only_changes_itself_is_drawn_once_and_resumes_exactly(lab, ranks, monkeypatch, capfd):
    monkeypatch.setattr(training_data, "PRESENT_RULES", cursor.THIRD_RULES)
    overrides = "train.length=4ep train.batch_size=2 validate.every=1ep"
    whole = lab.twin().train(unchanged, overrides, ranks=ranks)
    assert len(set(column(whole, "largest").values())) == 1
    lab.plan("bug", step=4)
    with pytest.raises(runner.RunFailed, match="a planted bug"):
        lab.train(unchanged, overrides, ranks=ranks)
    assert_same_run(lab.train(unchanged, overrides, ranks=ranks), whole)
    assert "ignored this change" not in capfd.readouterr().out


def raw(run, cfg):
    net = torch.nn.Linear(1, 1)
    run.keep(net=net, opt=(opt := torch.optim.SGD(net.parameters())))
    make, change = CHANGES[cfg.change]
    held_out = make()
    run.validate("val", held_out, lambda batch: {"mean": batch[0].float().mean()})
    for epoch in run.epochs():
        if epoch:
            change(held_out)
        kit.note("means", torch.cat([batch[0] for batch in held_out]).float().mean().item())
        for batch in run.batches((torch.ones(2),)):
            run.update(opt, lambda batch: net.weight.sum(), batch)


@pytest.mark.any_device
@pytest.mark.parametrize("change", ["collate_fn of tensors", "tensors", "fewer samples"])
def test_a_raw_loop_scores_what_the_loader_now_gives(lab, change):
    run = lab.train(raw, "train.length=2ep train.batch_size=2 validate.every=1ep", params={"change": change})
    assert list(column(run, "val/mean").values()) == pytest.approx(lab.notes("means"))
