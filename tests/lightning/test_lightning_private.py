"""Each private API in lightning/private/, against both of the installed Lightning packages.

These name what has changed. The oracle suite shows that the results are still a stock Trainer's.
"""

import functools
import importlib
import inspect
import pathlib
import re
import sys

import pytest
import torch

from runner.lightning.private import (
    api,
    connector,
    division,
    evaluation,
    loops,
    micro_batches,
    prediction,
    quiet,
    results,
    slice_logs,
    slices,
)
from runner.lightning.private.logged_values import OPTIONS

# What each mixin is put on, from a Trainer.
TARGETS = {
    loops._FitLoop: "fit_loop",
    loops._EpochLoop: "fit_loop.epoch_loop",
    micro_batches._MicroBatches: "fit_loop.epoch_loop.automatic_optimization",
    evaluation._EvaluationLoop: "fit_loop.epoch_loop.val_loop",
    division._DividedLoop: "validate_loop",
    division._NotedResults: "validate_loop._results",
    evaluation._Modes: "test_loop._module_mode",
    slices._Transfers: "fit_loop.epoch_loop",
    slices._Passes: "fit_loop.epoch_loop.automatic_optimization",
    slice_logs.SliceResults: "fit_loop.epoch_loop._results",
    results._Results: "fit_loop.epoch_loop._results",
    connector._Connector: "_logger_connector",
    prediction._PredictionLoop: "predict_loop",
}
OUR_OWN = {"_after_step", "_whole_sets", "log_unshared", "samples"}
OUR_OWN |= {"_score", "_divide", "_owners", "_ignored", "tally", "set_aside", "log_again"}
OUR_OWN |= {"_transfer", "_make_passes", "record", "recording", "log_recorded", "_log_whole", "_with_idle_passes"}
OUR_OWN |= {"_columns_of", "_keeps_outputs", "_end_hook"}
ATTRIBUTES = """
    _run_sanity_check _results _signal_connector.register_signal_handlers _data_connector.prepare_data
    _checkpoint_connector._loaded_checkpoint _checkpoint_connector.dump_checkpoint _checkpoint_connector.restore_model
    _checkpoint_connector.restore_callbacks _checkpoint_connector.restore_datamodule
    _checkpoint_connector.restore_optimizers_and_schedulers _logger_connector._first_loop_iter
    _logger_connector._callback_metrics fit_loop._can_stop_early fit_loop._combined_loader
    fit_loop._should_reload_train_dl fit_loop.epoch_progress.total.processed fit_loop.epoch_loop.advance
    fit_loop.epoch_loop.on_advance_end fit_loop.epoch_loop.batch_progress.is_last_batch
    fit_loop.epoch_loop.manual_optimization.on_iteration_done fit_loop.epoch_loop.automatic_optimization._training_step
    validate_loop._combined_loader validate_loop._is_sequential validate_loop._module_mode.mode
    validate_loop._has_run validate_loop._stage.dataloader_prefix validate_loop.max_batches
    validate_loop.num_dataloaders validate_loop._results.dataloader_idx
    predict_loop._data_source.dataloader predict_loop._combined_loader predict_loop._predict_step
    predict_loop._predictions predict_loop._return_predictions predict_loop.max_batches
    predict_loop.current_batch_indices predict_loop.epoch_batch_indices
"""


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def pl(request):
    return importlib.import_module(request.param)


@pytest.fixture
def stock(pl, tmp_path):
    return pl.Trainer(accelerator="cpu", devices=1, logger=False, default_root_dir=tmp_path)


def follow(owner, path):
    return functools.reduce(getattr, path.split("."), owner)


def test_the_attributes_that_are_reached_for_exist(stock):
    for path in ATTRIBUTES.split():
        owner, _, name = path.rpartition(".")
        assert name in dir(follow(stock, owner) if owner else stock), f"Trainer.{path} is gone"


def test_each_mixin_overrides_what_is_there_and_hides_nothing_else(stock):
    for mixin, path in TARGETS.items():
        target = follow(stock, path)
        for name in {name for name in vars(mixin) if not name.startswith("__")} - OUR_OWN:
            assert hasattr(type(target), name), f"{type(target).__name__}.{name} is gone"
            if inspect.isfunction(ours := vars(mixin)[name]) and name != "log":
                theirs = list(inspect.signature(getattr(type(target), name)).parameters)
                is_wrapped = "args" in theirs  # by a decorator that hides the signature
                assert is_wrapped or list(inspect.signature(ours).parameters) == theirs, f"{path}.{name} takes {theirs}"
        for name in set(getattr(mixin, "__annotations__", {})) - {"batch_size"}:
            assert not hasattr(target, name), f"{type(target).__name__} now has a '{name}' of its own"


def test_the_epoch_loop_does_no_more_than_ours_which_replaces_it(stock):
    calls = re.findall(r"self\.(\w+)", inspect.getsource(type(stock.fit_loop.epoch_loop).run))
    assert calls == ["reset", "on_run_start", "done", "advance", "on_advance_end", "on_iteration_done"]


def test_a_closure_has_its_three_parts(stock):
    module = sys.modules[type(stock.fit_loop.epoch_loop.automatic_optimization).__module__]
    closure = module.Closure(1, 2, 3)
    assert (closure._step_fn, closure._backward_fn, closure._zero_grad_fn) == (1, 2, 3), "Closure has changed"


def test_a_logged_value_has_its_sums_and_its_options(stock):
    logged = stock.fit_loop.epoch_loop._results
    logged.log("training_step", "x", torch.tensor(2.0), on_step=True, on_epoch=True, batch_size=3)
    entry = logged["training_step.x"]
    found = (entry.value, entry.cumulated_batch_size, entry._forward_cache, entry._computed, entry.has_reset)
    assert found == (6, 3, 2, None, False), "_ResultMetric has changed"
    assert [name for name in OPTIONS if not hasattr(entry.meta, name)] == [], "_Metadata has changed"
    assert entry.meta.forked_name(on_step=True) == "x_step" and entry.meta.is_mean_reduction


def test_the_small_reaches_hold(pl, stock):
    class Module(pl.LightningModule):
        def test_step(self, batch):
            pass

    module = Module()
    assert api.package_of(module) is pl, "LightningModule has moved from core.module"
    assert api.is_overridden(pl, module, "test_step") and not api.is_overridden(pl, module, "validation_step")
    assert pl.utilities.rank_zero_only.rank == 0, "rank_zero_only keeps the rank elsewhere"
    assert "_configure_launcher" in vars(pl.strategies.DDPStrategy), "DDPStrategy starts its processes elsewhere"
    api.move_optimizers(pl, stock.strategy)
    with results.numbers_logged_without_a_wait(pl):
        assert module._LightningModule__to_tensor(2.0, "x") == 2
    averaging = pl.callbacks.WeightAveraging()
    assert averaging._average_model is None and averaging._copy_average_to_current, "WeightAveraging has changed"
    dump = inspect.getsource(type(stock._checkpoint_connector).dump_checkpoint)
    assert "prec_plugin.__class__.__qualname__" in dump, "a precision plugin's state has another key"


def test_the_advice_that_is_silenced_still_has_its_words(pl):
    source = "".join(file.read_text() for file in pathlib.Path(pl.__file__).parent.rglob("*.py"))
    source = re.sub(r'"\s+f?"', "", source)
    for words in (
        "sync_dist=True",
        "does not have many workers",
        "smaller than the logging interval",
        "has `__len__` defined",
    ):
        assert words in quiet._MOOT and words in source, f"Lightning no longer says '{words}'"
