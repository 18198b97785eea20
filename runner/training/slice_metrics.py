"""torchmetrics objects that training passes update, under `train.virtual_workers`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from runner.common.errors import ConfigError
from runner.introspection.private import METRIC_SYNC_FLAGS
from runner.introspection.walk import Part
from runner.training import private
from runner.training.context import Context
from runner.training.slice_state import Layers
from runner.training.tally import METHODS, Tally, wrapped


def among(layers: Layers) -> list[Part]:
    return [Part(path, layer) for path, layer in layers.items() if private.is_metric(layer)]


class SliceMetrics:
    """For one update. Afterwards every rank's metrics have had all the slices, in their order.

    Such a metric outlasts a change in the number of ranks. It must not be synced again, so it is told not to.
    Most metrics serve only in validation, so the costly tally begins with the first call on one.
    """

    def __init__(self, context: Context, metrics: list[Part]) -> None:
        self._context = context
        self._metrics = metrics
        self._tally: Tally | None = None
        self._number: int | None = None  # of the slice under way
        self._whole = contextlib.ExitStack()  # ends with the last slice
        self._slice = contextlib.ExitStack()
        self._before: list[tuple[Any, int, dict[str, bool]]] = []  # each metric, its count of updates, and its flags

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        """Around all of this rank's slices."""
        with self._whole:
            for _, metric, _ in self._metrics:
                for method in METHODS:
                    self._whole.enter_context(wrapped(metric, method, functools.partial(self._begin, metric, method)))
            yield
        if self._metrics and any(self._context.group.exchange("asking after metrics", self._tally is not None)):
            self._join(self._tally or self._make_tally())

    @contextlib.contextmanager
    def counting(self, number: int | None) -> Iterator[None]:
        """Around one slice's passes. A stand-in has no number."""
        self._number = number
        with self._slice:
            self._count_the_slice()
            yield

    def _count_the_slice(self) -> None:
        if self._tally:
            self._slice.enter_context(self._tally.aside() if self._number is None else self._tally.batch(self._number))

    def _begin(self, metric: Any, method: str, function: object, /, *args: Any, **kwargs: Any) -> Any:
        self._whole.close()
        self._tally = self._make_tally()
        self._whole.enter_context(self._tally.counting())
        self._count_the_slice()
        return getattr(metric, method)(*args, **kwargs)

    def _make_tally(self) -> Tally:
        for _, metric, _ in self._metrics:
            flags = {name: value for name, value in vars(metric).items() if name in METRIC_SYNC_FLAGS}
            self._before.append((metric, private.update_count(metric), flags))
            vars(metric).update(dict.fromkeys(flags, False))
        return Tally(self._context, self._metrics)

    def _join(self, tally: Tally) -> None:
        if obstacle := tally.join(is_divided=True):
            raise ConfigError(
                f"train.virtual_workers cannot join a metric's slices, because {obstacle}. In a training pass, only "
                "update or call a metric."
            )
        for metric, count, flags in self._before:
            if private.update_count(metric) == count:
                vars(metric).update(flags)
