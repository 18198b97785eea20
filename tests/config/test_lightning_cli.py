"""A LightningCLI config, and `class_path`, against LightningCLI itself."""

import functools
import sys
import textwrap

import pytest
import their_projects
import torch
import yaml
from harness import assert_close_weights, column, weights
from lightning.pytorch.cli import LightningCLI

import runner
from runner.config import imports
from runner.driver.actions import evaluate

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture
def project(lab, monkeypatch):
    their_projects.copy("cli", lab)
    monkeypatch.setattr(sys, "argv", ["waves.py"])
    with imports.on_path([lab.folder]):
        yield lab


def stock(lab, device="cpu", **changes):
    """What LightningCLI builds from the config, and then fits."""
    config = yaml.safe_load((lab.folder / "config.yaml").read_text()) | changes
    config["trainer"] |= QUIET | {"accelerator": device, "devices": 1}
    config["seed_everything"] = False  # which would set variables of this process
    del config["ckpt_path"], config["weights_only"]
    cli = LightningCLI(args=config, run=False, save_config_callback=None)
    cli.trainer.fit(cli.model, datamodule=cli.datamodule)
    return cli


def assert_trained_alike(run, cli):
    assert run.step == cli.trainer.global_step
    torch.testing.assert_close(weights(run), dict(cli.model.state_dict()), check_device=False)
    assert column(run, "val_loss")[run.step] == pytest.approx(cli.trainer.callback_metrics["val_loss"].item(), rel=1e-5)


@pytest.mark.any_device
def test_a_printed_config_trains_as_under_lightningcli(project, device, capsys):
    run = runner.train("runner.yaml", {"workers.gpus": project.gpus})
    output = capsys.readouterr()
    assert "train.length=3ep" in output.out and "seed=7, 2 of the loader's batches in a step." in output.out
    assert "The global batch is 8" in output.out and "warning" not in output.err
    runner.train("runner.yaml", {"workers.gpus": project.gpus})
    assert "Raise params.trainer.max_epochs to go on" in capsys.readouterr().out
    assert_trained_alike(run, stock(project, device))
    assert evaluate(run.store.location)["val_loss"] == pytest.approx(run.best["value"])


def test_it_trains_on_two_workers_with_four_lines_of_ours(project):
    assert len((project.folder / "runner.yaml").read_text().splitlines()) == 4
    # On two devices, each with half of the loader's size.
    two = ["params.trainer.devices=2", "params.data.init_args.batch_size=2", "train.batch_size=8", "workers.gpus=0"]
    run = their_projects.train_on_forks(runner.load("runner.yaml", two))
    assert run.checkpoints[-1].world_size == 2
    assert_trained_alike(run, stock(project))


def test_accumulation_passes_the_loaders_size_through_the_model(project):
    source = """
        import lightning

        SIZES = []

        class Spy(lightning.Callback):
            def on_fit_start(self, trainer, module):
                module.net.register_forward_hook(lambda net, x, y: SIZES.append(len(y)) if net.training else None)
    """
    project.write("spy.py", textwrap.dedent(source))
    import spy

    spying = ["params.trainer.callbacks=[spy.Spy]", "params.trainer.max_epochs=1", "workers.gpus=0"]
    run = runner.train("runner.yaml", [*spying, "params.trainer.accumulate_grad_batches=3"])
    assert run.step == 48 // 12 and spy.SIZES == [4] * 12
    with pytest.raises(runner.ConfigError, match=r"2 batches of 4, .* train\.batch_size is 4"):
        runner.train("runner.yaml", [*spying, "train.batch_size=4"])


def test_a_limit_does_not_lengthen_an_epoch_and_a_last_step_that_is_dropped_is_named(project, capsys):
    def train(limit, *overrides):
        ours = ["workers.gpus=0", "params.trainer.max_epochs=1", "params.trainer.accumulate_grad_batches=5"]
        return runner.train("runner.yaml", [*ours, f"params.trainer.limit_train_batches={limit}", *overrides])

    assert train(5).step == 1
    assert "To keep that step, set train.drop_last=false" in capsys.readouterr().out
    trainer = {"max_epochs": 1, "accumulate_grad_batches": 5, "limit_train_batches": 100}
    assert train(100, "train.drop_last=false").step == stock(project, trainer=trainer).trainer.global_step == 3


@pytest.mark.parametrize(
    ("old", "new"),
    [("negative_slope", "slope"), ("patience", "patients"), ("amsgrad", "ams"), ("nn.LeakyReLU", "nn.Leaky")],
)
def test_what_only_building_can_find_has_its_line_too(project, old, new):
    text = (project.folder / "config.yaml").read_text()
    project.write("config.yaml", text.replace(old, new))
    line = text[: text.index(old)].count("\n") + 1
    with pytest.raises(runner.ConfigError, match=f"^config.yaml:{line}: .*{new}"):
        runner.train("runner.yaml", "workers.gpus=0")


def test_a_class_may_be_written_in_each_of_lightningclis_short_ways(project):
    source = """
        import torch
        from lightning import LightningModule
        from torch import nn

        class Parts(LightningModule):
            def __init__(
                self, a: nn.Module, b: nn.Module | None, c: nn.Module, d: nn.Dropout, e: nn.Dropout, f: torch.dtype,
                g: nn.Module | str, h: int, i: float, j: bool,
            ):
                super().__init__()
                self.given = repr([a, b, c, d, e, f, g, h, i, j])
    """
    project.write("parts.py", textwrap.dedent(source))
    given = {"a": "torch.nn.Tanh", "b": "Mish", "c": {"class_path": "Softplus", "init_args": {"beta": 2.0}}}
    given |= {"d": {"p": 0.1}, "e": {"init_args": {"p": 0.2}}, "f": "torch.float16", "g": "some.text"}
    given |= {"h": "4", "i": "1e-3", "j": "false"}
    model = {"class_path": "parts.Parts", "init_args": given}
    ours = runner.instantiate(runner.load("runner.yaml", {"params.model": model}).params["model"])
    assert ours.given == LightningCLI(args={"model": model, "seed_everything": False}, run=False).model.given


def test_short_names_and_a_plateau_scheduler_mean_what_they_do_there(project):
    plateau = {"monitor": "val_loss", "patience": 0, "threshold": 0.9}
    changes = {"optimizer": "Adam", "lr_scheduler": {"class_path": "ReduceLROnPlateau", "init_args": plateau}}
    run = runner.train(
        "runner.yaml", {f"params.{name}": value for name, value in changes.items()} | {"workers.gpus": 0}
    )
    cli = stock(project, **changes)
    assert cli.trainer.optimizers[0].param_groups[0]["lr"] < 1e-3
    assert_trained_alike(run, cli)


def test_bare_arguments_need_only_their_class_and_a_main_of_ones_own_may_pass_the_block_on(project):
    whole = runner.train("runner.yaml", "workers.gpus=0")
    config = yaml.safe_load((project.folder / "config.yaml").read_text())
    config["model"] = config["model"]["init_args"]
    config["data"] = {"count": 48}
    project.write("config.yaml", yaml.safe_dump(config))
    with pytest.raises(runner.ConfigError, match=r"needs 'params.model' with a '_target_' or a 'class_path'"):
        runner.load("runner.yaml")
    classes = ["+params.model.class_path=waves.Regressor", "+params.data.class_path=waves.Waves", "workers.gpus=0"]
    with pytest.raises(runner.ConfigError, match=r"'params.data' does not name its class"):
        runner.load("runner.yaml", classes[:1])
    assert_close_weights(runner.train("runner.yaml", classes), whole)

    their_projects.copy("cli", project)
    main = """
        import runner

        def main(run, cfg):
            model = runner.instantiate(cfg.model)
            optimizer = runner.instantiate(cfg.optimizer, model.parameters())
            model.configure_optimizers = lambda: ([optimizer], [runner.instantiate(cfg.lr_scheduler, optimizer)])
            run.fit(model, runner.instantiate(cfg.data), **runner.instantiate(cfg.trainer))
    """
    project.write("own.py", textwrap.dedent(main))
    assert_close_weights(runner.train("runner.yaml", ["main=own.py:main", "workers.gpus=0"]), whole)


def test_arguments_take_the_types_that_lightningcli_gives_them(project):
    params = runner.load("runner.yaml").params
    cli = LightningCLI(args={name: params[name] for name in ("model", "data")} | {"seed_everything": False}, run=False)
    model, data = runner.instantiate(params["model"]), runner.instantiate(params["data"])
    assert (repr(model), model.widths, model.power) == (repr(cli.model), cli.model.widths, cli.model.power)
    assert (data.cache, len(data.points)) == (cli.datamodule.cache, len(cli.datamodule.points))


def test_a_factory_is_left_to_call_and_a_mapping_is_left_to_read(project):
    source = """
        from __future__ import annotations
        from typing import Callable
        from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable

        def arguments(make: OptimizerCallable, later: list[LRSchedulerCallable], raw: dict, fn: Callable, odd: Nowhere):
            return make, later, raw, fn, odd
    """
    project.write("hinted.py", textwrap.dedent(source))
    adam = {"class_path": "torch.optim.Adam", "init_args": {"lr": 0.5}}
    tanh = {"class_path": "torch.nn.Tanh"}
    later = [{"class_path": "torch.optim.lr_scheduler.StepLR"}]
    given = {"make": adam, "later": later, "raw": adam, "fn": tanh, "odd": tanh}
    make, (schedule,), raw, fn, odd = runner.instantiate({"class_path": "hinted.arguments", "init_args": given})
    assert make([torch.zeros(1)]).defaults["lr"] == 0.5 and isinstance(schedule, functools.partial)
    assert raw == adam and isinstance(fn, torch.nn.Tanh) and isinstance(odd, torch.nn.Tanh)
    for data in ({"class_path": "classes.txt"}, {"class_path": "a.b", "root": "c"}):
        assert runner.instantiate(data) == data
    with pytest.raises(runner.ConfigError, match=r"takes no argument 'lrr'. Did you mean 'lr'"):
        runner.instantiate(adam | {"init_args": {"lrr": 1}}, [])


def test_another_class_path_drops_or_reports_the_earlier_arguments(project, capsys):
    other = {"class_path": "torch.optim.SGD", "init_args": {"lr": 1}}
    assert runner.load("runner.yaml", {"params.optimizer": other}).params["optimizer"] == other
    project.write("sgd.yaml", f"extends: runner.yaml\nparams: {{optimizer: {other}}}")
    runner.load("sgd.yaml")
    assert "sgd.yaml:2: 'params.optimizer' is now torch.optim.SGD, but it keeps" in capsys.readouterr().err
