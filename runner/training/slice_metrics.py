"""torchmetrics objects that training passes update, under `train.virtual_workers`."""

import contextlib
from collections.abc import Callable, Iterator

from runner.common.errors import ConfigError
from runner.introspection.private import METRIC_SYNC_FLAGS
from runner.introspection.walk import Part
from runner.training import private
from runner.training.context import Context
from runner.training.slice_state import Layers
from runner.training.tally import Tally

# Given a slice's number, or None for a stand-in, it is entered around that slice's passes.
Counter = Callable[[int | None], contextlib.AbstractContextManager[None]]


def among(layers: Layers) -> list[Part]:
    return [Part(path, layer) for path, layer in layers.items() if private.is_metric(layer)]


@contextlib.contextmanager
def joined(context: Context, metrics: list[Part]) -> Iterator[Counter]:
    """Afterwards every rank's metrics have had all the slices, in their order.

    Such a metric outlasts a change in the number of ranks. It must not be synced again, so it is told not to.
    """
    if not metrics:
        yield lambda number: contextlib.nullcontext()
        return
    tables = [vars(each.value) for each in metrics]
    flags = [{name: table[name] for name in METRIC_SYNC_FLAGS if name in table} for table in tables]
    counts = [private.update_count(each.value) for each in metrics]
    for table, own in zip(tables, flags, strict=True):
        table.update(dict.fromkeys(own, False))
    tally = Tally(context, metrics)
    with tally.counting():
        yield lambda number: tally.aside() if number is None else tally.batch(number)
    if obstacle := tally.join(is_divided=True):
        raise ConfigError(
            f"train.virtual_workers cannot join a metric's slices, because {obstacle}. In a training pass, only update "
            "or call a metric."
        )
    for metric, table, own, count in zip(metrics, tables, flags, counts, strict=True):
        if private.update_count(metric.value) == count:
            table.update(own)
