"""The shortcuts in Lightning's step give what Lightning's own code gives, in both of its packages."""

import importlib
import sys

import pytest
import torch

from runner.lightning.private import shortcuts


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def pl(request):
    return importlib.import_module(request.param)


def trainer_of(pl, *, is_ours, **options):
    trainer = pl.Trainer(accelerator="cpu", devices=1, logger=False, **options)
    if is_ours:
        shortcuts.take_over(trainer, pl=pl)
    return trainer


def tensors_of(entry):
    found = vars(entry) | {f"default {name}": each for name, each in entry._defaults.items()}
    return {name: each for name, each in found.items() if torch.is_tensor(each)}


@pytest.mark.parametrize("reduction", ["mean", "max"])
def test_a_logged_value_is_summed_and_moved_as_in_a_stock_trainer(pl, reduction):
    def logged(is_ours):
        results = trainer_of(pl, is_ours=is_ours).fit_loop.epoch_loop._results
        for value in (2.0, 5.0, 3.0):
            results.log("training_step", "x", torch.tensor(value), on_step=True, reduce_fx=reduction, batch_size=3)
        results.metrics(on_step=False)
        return results["training_step.x"]

    ours, stock = logged(True), logged(False)
    assert isinstance(ours, shortcuts._StayingEntry)
    assert tensors_of(ours) == tensors_of(stock)
    meta = torch.device("meta")
    for name in tensors_of(stock):  # whichever one is elsewhere, all are moved
        entry = logged(True)
        for holder, prefix in ((vars(entry), ""), (entry._defaults, "default ")):
            others = [key for key, each in holder.items() if torch.is_tensor(each) and prefix + key != name]
            holder.update({key: holder[key].to(meta) for key in others})
        assert {each.device for each in tensors_of(entry.to(meta)).values()} == {meta}, name


def test_a_profiler_of_the_users_stays_and_the_idle_one_lets_errors_through(pl):
    profiler = trainer_of(pl, is_ours=True, profiler="simple").profiler
    with profiler.profile("mine"):
        pass
    assert list(profiler.recorded_durations) == ["mine"]

    idle = trainer_of(pl, is_ours=True).profiler
    assert idle.profile("mine")(abs)(-2) == 2
    with pytest.raises(KeyError, match="mine"), idle.profile("mine") as name:
        raise KeyError(name)


def test_a_hook_that_is_replaced_is_inspected_again(pl):
    class Module(pl.LightningModule):
        def training_step(self, batch): ...

        def numbered_step(self, batch, batch_idx): ...

    trainer = trainer_of(pl, is_ours=True)
    trainer.strategy.connect(module := Module())
    loop = trainer.fit_loop.epoch_loop
    stock = sys.modules[type(loop).__module__].is_param_in_hook_signature
    with shortcuts.signatures_read_once(pl):
        assert list(loop._build_kwargs({}, "batch", 7)) == ["batch"]
        module.training_step = module.numbered_step
        assert list(loop._build_kwargs({}, "batch", 7)) == ["batch", "batch_idx"]
    for name in shortcuts._READ_SIGNATURES:
        assert sys.modules[f"{pl.__name__}.{name}"].is_param_in_hook_signature is stock
