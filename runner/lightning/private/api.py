"""Small reaches into Lightning's Trainer, its connectors and its callbacks. Written for 2.6."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any


def package_of(module: object) -> ModuleType | None:
    """`pytorch_lightning` or `lightning.pytorch`, whichever a LightningModule was written for."""
    for kind in type(module).__mro__:
        if kind.__name__ == "LightningModule" and kind.__module__.endswith(".core.module"):
            return importlib.import_module(kind.__module__.removesuffix(".core.module"))
    return None


def is_overridden(pl: ModuleType, owner: object, hook: str) -> bool:
    return pl.utilities.model_helpers.is_overridden(hook, owner)


def set_global_rank(pl: ModuleType, rank: int) -> None:
    pl.utilities.rank_zero_only.rank = rank


class WithoutLauncher:
    """For a DDPStrategy whose processes exist already."""

    def _configure_launcher(self) -> None:
        pass


def offer_meshes(module: Any, meshes: dict[str, Any]) -> None:
    """As `self.device_mesh`, for a `configure_model` that calls `fully_shard` itself."""
    module._device_mesh = meshes


@contextlib.contextmanager
def uncounted(trainer: Any) -> Iterator[None]:
    """Meanwhile `self.log` does nothing, and afterwards the module's torchmetrics objects are as they were."""
    from torchmetrics import Metric

    metrics = [each for each in trainer.lightning_module.modules() if isinstance(each, Metric)]
    before = [(each, each._update_count, _copied_state(each)) for each in metrics]
    results = trainer._results
    results.log = lambda *args, **options: None
    try:
        yield
    finally:
        del results.log
    for metric, count, state in before:
        metric._update_count = count
        metric._computed = None
        for name, value in state.items():
            setattr(metric, name, value)


def _copied_state(metric: Any) -> dict[str, Any]:
    """A list is only appended to, so its tensors need no copies."""
    return {name: list(each) if isinstance(each, list) else each.clone() for name, each in metric.metric_state.items()}


def save_under_the_stock_name(plugin: type) -> None:
    """A precision plugin's state has its class's qualified name for a key in a checkpoint."""
    plugin.__qualname__ = plugin.__name__


def leave_signals_alone(trainer: Any) -> None:
    trainer._signal_connector.register_signal_handlers = lambda: None


def call_after_prepare_data(trainer: Any, call: Callable[[], object]) -> None:
    prepare_data = trainer._data_connector.prepare_data

    def both() -> None:
        prepare_data()
        call()

    trainer._data_connector.prepare_data = both


def call_before_sanity_check(trainer: Any, call: Callable[[], object]) -> None:
    sanity_check = trainer._run_sanity_check

    def both() -> None:
        call()
        sanity_check()

    trainer._run_sanity_check = both


def wants_to_stop(trainer: Any) -> bool:
    """A callback has asked, and `min_steps` and `min_epochs` allow it."""
    return trainer.should_stop and trainer.fit_loop._can_stop_early


def dump_checkpoint(trainer: Any) -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def averaged_layers(trainer: Any) -> dict[str, Any]:
    """Those in WeightAveraging's copy of the module that have buffers which its `state_dict` leaves out."""
    return {
        f"average {at} {name}": layer
        for at, callback in _averaging_callbacks(trainer).items()
        for name, layer in callback._average_model.named_modules()
        if layer._non_persistent_buffers_set
    }


def take_the_average(trainer: Any) -> None:
    """WeightAveraging swaps it in for validation only, and a restore puts back the weights that train."""
    for callback in _averaging_callbacks(trainer).values():
        callback._copy_average_to_current(trainer.lightning_module)


def _averaging_callbacks(trainer: Any) -> dict[int, Any]:
    return {at: each for at, each in enumerate(trainer.callbacks) if getattr(each, "_average_model", None) is not None}


def move_optimizers(pl: ModuleType, strategy: Any) -> None:
    """As Lightning does after a load, for an optimizer that does not move its own state."""
    helpers = sys.modules[pl.strategies.Strategy.__module__]
    helpers._optimizers_to_device(strategy.optimizers, strategy.root_device)


def restore_again(trainer: Any, checkpoint: dict[str, Any], *, training: bool) -> None:
    connector = trainer._checkpoint_connector
    connector._loaded_checkpoint = checkpoint
    connector.restore_model()
    connector.restore_callbacks()
    if training:
        connector.restore_datamodule()
        connector.restore_optimizers_and_schedulers()
    connector._loaded_checkpoint = {}


def validate_during_fit(trainer: Any) -> None:
    first_iteration = trainer._logger_connector._first_loop_iter
    trainer.validating = True
    trainer.lightning_module.on_validation_model_zero_grad()
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True
    trainer._logger_connector._first_loop_iter = first_iteration
