"""Putting Lightning 2.6's prediction loop on the runner's batches, with its own hooks and `predict_step`."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader

from runner.common.errors import ConfigError
from runner.common.log import warn
from runner.data.in_order import Share
from runner.data.shards import Shards
from runner.data.stream import Stream
from runner.device.private import pytree
from runner.lifecycle.pipelines import is_ray_dataset
from runner.lightning.private.mixins import Mixin, mix_in
from runner.lightning.stand_in import StandIn
from runner.training.context import Context
from runner.training.prediction import Predictions

_NAME = "predict"
_COLUMN = "prediction"


def take_over(trainer: Any, *, context: Context, pl: ModuleType, predictions: Predictions) -> None:
    loop = trainer.predict_loop
    mix_in(loop, _PredictionLoop, pl=pl, context=context, declared=predictions)
    source = loop._data_source
    source.dataloader = functools.partial(_requested, source.dataloader, predictions)


class _Set(StandIn):
    """Lightning finds it empty, and is given its batches one by one."""

    def __init__(self, name: str, loader: Any, predictions: Predictions) -> None:
        is_known = isinstance(loader, DataLoader | Stream | Shards) or is_ray_dataset(loader)
        self.title = name
        held_out = predictions.hold(loader if is_known else Stream(loader, batched=True))
        self.in_order = predictions.in_order(name, held_out)
        super().__init__(loader, self.in_order.length, held_out.training)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def _requested(request: Callable[[], Any], predictions: Predictions) -> list[_Set]:
    given = request()
    is_combined = any(kind.__name__ == "CombinedLoader" for kind in type(given).__mro__)
    loaders = given.flattened if is_combined else pytree.tree_leaves(given)
    if not loaders or any(each is None or hasattr(each, "shape") for each in loaders):
        raise ConfigError("predict_dataloader must return a DataLoader, or several of them.")
    names = [_NAME] if len(loaders) == 1 else [f"{_NAME}-{at}" for at in range(len(loaders))]
    return [_Set(name, loader, predictions) for name, loader in zip(names, loaders, strict=True)]


class _PredictionLoop(Mixin):
    pl: ModuleType
    context: Context
    declared: Predictions
    skip = False

    def run(self) -> Any:
        with contextlib.ExitStack() as self._during_run:
            return super().run()

    def setup_data(self) -> None:
        """The loaders are made in the whole world, as validation's are, where a rank and a world size fit together."""
        self.context.seed("prediction loaders")
        super().setup_data()
        self._during_run.enter_context(self.context.group.alone())

    def on_run_start(self) -> None:
        super().on_run_start()
        end_hook = self._end_hook()
        if end_hook and any(each.in_order.is_divided for each in self._combined_loader.flattened):
            warn(
                f"{end_hook} sees only its own worker's batches, and all_gather does not add the others'. The Parquet "
                "files have every row. If it needs them all, predict on one worker."
            )
        for at, (each, most) in enumerate(zip(self._combined_loader.flattened, self.max_batches, strict=True)):
            limit = None if most == math.inf else int(most)
            compute = functools.partial(self._columns_of, at, limit)
            was_begun = self.declared.write(each.title, each.in_order, compute, limit)
            if was_begun and (end_hook or self._keeps_outputs()):
                warn(
                    "After a resume, the hooks at the end of prediction have seen only the batches since then. "
                    "The Parquet files have every row."
                )

    def _end_hook(self) -> str | None:
        """One of the user's, which may write what it has collected. Lightning's writer expects a rank's share."""
        for owner in (self.trainer.lightning_module, *self.trainer.callbacks):
            for name in ("on_predict_epoch_end", "on_predict_end"):
                package = getattr(getattr(owner, name), "__module__", None) or ""
                if not package.startswith((f"{self.pl.__name__}.", "runner.")):
                    return f"{type(owner).__name__}.{name}"
        return None

    def _columns_of(self, at: int, length: int | None, share: Share) -> Mapping[str, Any]:
        self.current_batch_indices = share.indices or []
        self.batch_progress.is_last_batch = share.number + 1 == length
        # This makes Lightning keep the step's output, on the host.
        self._return_predictions = True
        try:
            self._predict_step(share.loaded.batch, share.number, at, None)
        finally:
            self._return_predictions = False
        outputs = self._predictions[at]
        return _as_columns(outputs[-1] if self._keeps_outputs() else outputs.pop())

    def _store_data_for_prediction_writer(self, batch_idx: int, dataloader_idx: int) -> bool:
        if self._keeps_outputs():
            self.epoch_batch_indices[dataloader_idx].append(self.current_batch_indices)
        return self._keeps_outputs()

    def _keeps_outputs(self) -> bool:
        """For a callback that wants them all at the end."""
        kind = self.pl.callbacks.BasePredictionWriter
        return any(isinstance(each, kind) and each.interval.on_epoch for each in self.trainer.callbacks)


def _as_columns(output: Any) -> Mapping[str, Any]:
    if output is None:
        raise ConfigError("predict_step returned None. Return a tensor, or a dict of columns with a row a sample.")
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "_asdict"):
        return output._asdict()
    if isinstance(output, tuple):
        return {f"{_COLUMN}_{at}": each for at, each in enumerate(output)}
    return {_COLUMN: output}
