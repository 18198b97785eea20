"""`init.state: all` from a stock Trainer's file. A stock Trainer with `ckpt_path=` says what is right."""

import argparse
import functools
import importlib
import os
import warnings
from pathlib import Path

import kit
import numpy as np
import pytest
import torch
from harness import weights
from omegaconf import OmegaConf
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from runner.common.errors import ConfigError

DEFAULTS = {
    "package": "pytorch_lightning",
    "optimizer": "Adam",
    "lr": 0.05,
    "schedule": "epoch",
    "manual": False,
    "size": 48,
    "pickles": False,
}
FORK = "init.from=old.ckpt init.state=all train.shuffle=false checkpoint.every=1h"


class Scorer:
    """A class of the user's that the safe loader does not know."""

    def __reduce__(self):
        return Path.touch, (Path("code-has-run"),)


def program(cfg):
    """A module, its loaders and its callbacks. Each step notes what a restore should have brought back."""
    pl = importlib.import_module(cfg["package"])

    class Counter(pl.Callback):
        epochs = 0

        def on_validation_epoch_end(self, trainer, module):
            self.epochs += 1

        def state_dict(self):
            return {"epochs": self.epochs}

        def load_state_dict(self, state):
            self.epochs = state["epochs"]

    class Module(pl.LightningModule):
        def __init__(self, **hyperparameters):
            super().__init__()
            self.save_hyperparameters(hyperparameters, logger=False)
            self.net = kit.network()
            self.automatic_optimization = not cfg["manual"]

        def training_step(self, batch):
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
            if self.automatic_optimization:
                return loss
            self.zero_grad()
            self.manual_backward(loss)
            for each in self.optimizers():
                each.step()

        def on_before_optimizer_step(self, optimizer):
            scaler = getattr(self.trainer.precision_plugin, "scaler", None)
            seen = {
                "epoch": self.current_epoch,
                "step": self.global_step,
                "lr": float(optimizer.param_groups[0]["lr"]),
                "validations": counter.epochs,
                "waited": stopper.wait_count,
                "scaler": scaler and scaler.state_dict(),
            }
            kit.note("seen", seen)
            kit.fault(self.global_step + 1)

        def validation_step(self, batch):
            self.log("val/loss", F.cross_entropy(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            kind = getattr(torch.optim, cfg["optimizer"])
            if cfg["manual"]:
                return [kind(part.parameters(), lr=cfg["lr"]) for part in (self.net[:2], self.net[2:])]
            options = {"betas": OmegaConf.create([0.8, 0.9])} if cfg["pickles"] else {}
            opt = kind(self.parameters(), lr=cfg["lr"], **options)
            schedules = {
                "epoch": lambda: {"scheduler": lr_scheduler.ExponentialLR(opt, 0.5)},
                "step": lambda: {
                    "scheduler": lr_scheduler.LambdaLR(opt, lambda at: np.cos(at / 20)),
                    "interval": "step",
                },
                "plateau": lambda: {
                    "scheduler": lr_scheduler.ReduceLROnPlateau(opt, factor=0.5, patience=0, threshold=0.9),
                    "monitor": "val/loss",
                },
            }
            return {"optimizer": opt, "lr_scheduler": schedules[cfg["schedule"]]()}

    counter, stopper = Counter(), pl.callbacks.EarlyStopping("val/loss", min_delta=10, patience=50, strict=False)
    return pl, Module, [counter, stopper]


def loaders(cfg, batch_size):
    return DataLoader(kit.Points(cfg["size"]), batch_size), DataLoader(kit.Points(8, seed=1), 8)


def main(run, cfg):
    cfg = cfg.to_dict()
    _, module, callbacks = program(cfg)
    training, held_out = loaders(cfg, 12)
    run.fit(module(), training, val_dataloaders=held_out, callbacks=callbacks)


def stock(cfg, *, saves=None, resumes=False, accumulate=1, scaled=False, **limits):
    """`saves` has ModelCheckpoint's arguments. Without them the file is saved after the fit."""
    pl, module, callbacks = program(cfg)
    pickled = {
        "arguments": argparse.Namespace(depth=2, folder=Path("data")),
        "hydra": OmegaConf.create({"net": {"widths": [1, 2]}}),
        "optimizer": functools.partial(torch.optim.Adam, lr=0.1),
        "nested": pl.utilities.parsing.AttributeDict(a=1),
        "scorer": Scorer(),
    }
    module = module(**pickled) if cfg["pickles"] else module()
    if saves:
        callbacks.append(pl.callbacks.ModelCheckpoint(".", "old", enable_version_counter=False, **saves))
    trainer = pl.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=bool(saves),
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        callbacks=callbacks,
        accumulate_grad_batches=accumulate,
        plugins=[pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0))] if scaled else None,
        **limits,
    )
    with warnings.catch_warnings(action="ignore"):
        resume = {"ckpt_path": "old.ckpt", "weights_only": False} if resumes else {}
        trainer.fit(module, *loaders(cfg, 12 // accumulate), **resume)
    if not saves and not resumes:
        trainer.save_checkpoint("old.ckpt")
    return module.state_dict()


def seen(lab):
    """What the steps since the last call have noted."""
    notes = lab.notes("seen", 0)
    (lab.folder / "notes-seen.jsonl").unlink()
    return notes


AT_EPOCH_END = {"save_on_train_epoch_end": True}
AT_VALIDATION_END = {"save_on_train_epoch_end": False}


@pytest.mark.parametrize(
    ("params", "saves", "accumulate"),
    [
        ({}, None, 1),
        ({"package": "lightning.pytorch", "schedule": "step"}, AT_EPOCH_END, 1),
        pytest.param({"optimizer": "RMSprop"}, AT_VALIDATION_END, 1, marks=pytest.mark.soak),
        ({"optimizer": "AdamW"}, {"every_n_train_steps": 8}, 1),
        pytest.param({"schedule": "plateau"}, None, 1, marks=pytest.mark.soak),
        ({"schedule": "plateau"}, AT_EPOCH_END, 1),
        pytest.param({"schedule": "plateau"}, AT_VALIDATION_END, 1, marks=pytest.mark.soak),
        ({"schedule": "step"}, AT_EPOCH_END, 2),
        ({"manual": True}, AT_EPOCH_END, 1),
    ],
)
def test_a_file_from_an_epochs_end_continues_as_under_a_stock_trainer(lab, capsys, params, saves, accumulate):
    cfg = DEFAULTS | params
    stock(cfg, saves=saves, accumulate=accumulate, max_epochs=2)
    seen(lab)
    expected = stock(cfg, resumes=True, accumulate=accumulate, max_epochs=4)
    steps = seen(lab)
    micro = f"train.micro_batch={12 // accumulate}" if accumulate > 1 else ""
    run = lab.train(main, f"{FORK} train.length=4ep {micro}", params=cfg)
    ours = seen(lab)
    if saves == {"every_n_train_steps": 8}:  # saved before that epoch's validation, which a stock Trainer skips too
        assert ours[0]["validations"] == 1
    assert ours == steps and steps[0]["epoch"] == 2
    torch.testing.assert_close(weights(run), dict(expected), rtol=0, atol=0)
    assert (run.step, run.parent["name"], run.parent["step"]) == (16, "old.ckpt", 8)
    assert "warning" not in capsys.readouterr().err


def as_lightning_1_wrote_it(checkpoint):
    """As in files from 1.6.5 and 1.9.5 that limit_train_batches had cut short."""
    loop = checkpoint["loops"]["fit_loop"]
    for old, new in [
        ("batch_loop.optimizer_loop.optim_progress", "automatic_optimization.optim_progress"),
        ("batch_loop.optimizer_loop.state_dict", "automatic_optimization.state_dict"),
        ("batch_loop.manual_loop.optim_step_progress", "manual_optimization.optim_step_progress"),
        ("batch_loop.manual_loop.state_dict", "manual_optimization.state_dict"),
    ]:
        loop[f"epoch_loop.{old}"] = loop.pop(f"epoch_loop.{new}")
    loop["epoch_loop.batch_loop.optimizer_loop.optim_progress"]["optimizer_position"] = 1
    loop["epoch_loop.batch_loop.state_dict"] = {}
    loop["epoch_loop.batch_progress"]["is_last_batch"] = False
    return checkpoint | {"pytorch-lightning_version": "1.9.5"}


@pytest.mark.parametrize(("epochs", "setting"), [(1, "train.epoch_steps=4"), (2, "")])
def test_a_file_of_lightning_1_continues_at_the_next_epoch(lab, epochs, setting):
    stock(DEFAULTS, saves=AT_VALIDATION_END, max_epochs=epochs)
    expected = stock(DEFAULTS, resumes=True, max_epochs=3)
    torch.save(as_lightning_1_wrote_it(torch.load("old.ckpt")), "old.ckpt")
    run = lab.train(main, f"{FORK} train.length=3ep {setting}", params=DEFAULTS)
    torch.testing.assert_close(weights(run), dict(expected), rtol=0, atol=0)


def test_the_scaler_continues(lab):
    stock(DEFAULTS, scaled=True, max_epochs=1)
    seen(lab)
    stock(DEFAULTS, scaled=True, resumes=True, max_epochs=2)
    steps = seen(lab)
    lab.train(main, f"{FORK} train.precision=fp16", params=DEFAULTS)
    assert seen(lab) == steps and (steps[0]["scaler"]["scale"], steps[0]["scaler"]["_growth_tracker"]) == (64, 4)


@pytest.mark.parametrize("saves", [{"every_n_train_steps": 6}, None])
@pytest.mark.parametrize(("length", "limit"), [("3ep", {"max_epochs": 3}), ("11steps", {"max_steps": 11})])
def test_a_file_from_inside_an_epoch_has_a_stock_trainers_steps_and_rates(lab, capsys, saves, length, limit):
    stock(DEFAULTS, saves=saves, max_steps=6)
    seen(lab)
    stock(DEFAULTS, resumes=True, **limit)
    steps = seen(lab)
    lab.train(main, f"{FORK} train.length={length}", params=DEFAULTS)
    keys = ("epoch", "step", "lr")
    assert [[each[key] for key in keys] for each in seen(lab)] == [[each[key] for key in keys] for each in steps]
    assert ("saved inside an epoch" in capsys.readouterr().err) == bool(saves or "steps" in length)


@pytest.mark.any_device(soak_on_gpu=True)
def test_a_continued_file_is_needed_no_more_and_its_run_resumes_exactly(lab):
    stock(DEFAULTS, max_epochs=1)
    twin = lab.train(main, f"{FORK} name=twin train.length=3ep", params=DEFAULTS)
    for step in (6, 10):  # before its first save, and after it
        lab.plan("bug", step=step)
        with pytest.raises(Exception, match="a planted bug"):
            lab.train(main, f"{FORK} train.length=3ep checkpoint.every=1ep", params=DEFAULTS)
        Path("old.ckpt").write_text("The stock Trainer has gone on.")
    run = lab.train(main, f"{FORK} train.length=3ep", params=DEFAULTS)
    torch.testing.assert_close(weights(run), weights(twin), rtol=0, atol=0)


@pytest.mark.soak
@pytest.mark.parametrize("shard", [False, True])
def test_a_file_continues_on_two_workers(lab, shard):
    stock(DEFAULTS, max_epochs=1)
    expected = stock(DEFAULTS, resumes=True, max_epochs=2)
    run = lab.train(main, f"{FORK} train.shard={shard}", ranks=2, params=DEFAULTS)
    torch.testing.assert_close(weights(run), dict(expected), rtol=1e-4, atol=1e-5)


def test_pickled_hyperparameters_are_passed_over_and_run_no_code(lab):
    cfg = DEFAULTS | {"pickles": True}
    stock(cfg, max_epochs=1)
    os.unlink("code-has-run")  # Lightning has copied the hyperparameters, which does what unpickling would
    run = lab.train(main, FORK, params=DEFAULTS)
    lab.train(main, "name=warm init.from=old.ckpt init.match=exact", params=DEFAULTS)
    assert not os.path.exists("code-has-run")
    expected = stock(cfg, resumes=True, max_epochs=2)
    torch.testing.assert_close(weights(run), dict(expected), rtol=0, atol=0)


def test_a_file_that_cannot_be_continued_says_why(lab):
    stock(DEFAULTS, max_epochs=1)
    whole = torch.load("old.ckpt")
    without = lambda *keys: {key: value for key, value in whole.items() if key not in keys}  # noqa: E731
    for content, message in [
        (without("optimizer_states", "lr_schedulers", "callbacks"), "old.ckpt holds only weights"),
        (whole["state_dict"], "a run or a Lightning checkpoint, and old.ckpt is neither"),
        (without("loops"), "does not say how far its training had come"),
        (whole | {"own": {"scorer": Scorer()}}, "holds a pickled .* at 'own.scorer'"),
        (None, "cannot read old.ckpt: it is damaged"),
    ]:
        torch.save(content or whole, "old.ckpt")
        if content is None:
            os.truncate("old.ckpt", 1000)
        with pytest.raises(ConfigError, match=message):
            lab.train(main, FORK, params=DEFAULTS)
    assert not os.path.exists("code-has-run")
    torch.save(whole, "old.ckpt")
    for params, message in [
        ({"optimizer": "SGD"}, "it is SGD here, and the one there had no dampening, momentum, nesterov"),
        ({"optimizer": "RAdam"}, "it is RAdam here, and the one there had amsgrad"),
        ({"manual": True}, "it has 2 optimizers here, and had 1 there"),
    ]:
        with pytest.raises(ConfigError, match=message):
            lab.train(main, FORK, params=DEFAULTS | params)
    whole["optimizer_states"][0]["param_groups"][0]["weight_decay"] = 0.1
    torch.save(whole, "old.ckpt")
    with pytest.raises(ConfigError, match="it is AdamW here, and the one there had decoupled_weight_decay=False"):
        lab.train(main, FORK, params=DEFAULTS | {"optimizer": "AdamW"})
    lab.write("sharded.ckpt/meta.pt", "")
    with pytest.raises(ConfigError, match=r"sharded\.ckpt is a folder"):
        lab.train(main, "name=other init.from=sharded.ckpt init.state=all", params=DEFAULTS)
    with pytest.raises(ConfigError, match="this run keeps 'net', and that one kept a LightningModule"):
        lab.train("raw", FORK)


def unfreezing(pl):
    class Unfreeze(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[0], optimizer)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = kit.network()

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], lr=0.01)

    return Module(), DataLoader(kit.Points(48), 12), [Unfreeze()]


def fine_tuned(run, cfg):
    module, loader, callbacks = unfreezing(importlib.import_module("pytorch_lightning"))
    run.fit(module, loader, callbacks=callbacks)


def test_groups_that_a_callback_has_added_continue(lab):
    pl = importlib.import_module("pytorch_lightning")
    quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    module, loader, callbacks = unfreezing(pl)
    saver = pl.callbacks.ModelCheckpoint(".", "old", every_n_epochs=2)
    pl.Trainer(max_epochs=3, callbacks=[*callbacks, saver], **quiet).fit(module, loader)
    module, loader, callbacks = unfreezing(pl)
    pl.Trainer(max_epochs=3, callbacks=callbacks, **quiet).fit(module, loader, ckpt_path="old.ckpt")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*callbacks used to create the checkpoint")
        run = lab.train(fine_tuned, f"{FORK} train.length=3ep")
    torch.testing.assert_close(weights(run), dict(module.state_dict()), rtol=0, atol=0)


def test_what_differs_from_the_file_is_named(lab, capsys):
    stock(DEFAULTS, max_epochs=1)
    seen(lab)
    lab.train(main, f"{FORK} train.batch_size=6", params=DEFAULTS | {"lr": 0.3})
    warned = capsys.readouterr().err
    assert "An epoch has 8 steps here, and had 4 in old.ckpt" in warned
    assert "initial_lr is 0.05 in old.ckpt" in warned and seen(lab)[0]["lr"] == 0.025
