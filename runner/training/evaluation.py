"""Scoring a data set so that each sample counts once, at any worker count."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from runner.checkpoint.state import State
from runner.common import seeds
from runner.common.errors import ConfigError
from runner.common.log import say_once
from runner.data import batches, loader
from runner.data.held_out import HeldOut
from runner.data.micro_batching import MicroBatching
from runner.data.scoring import Batches
from runner.device.setup import autocast
from runner.distributed.group import Group
from runner.distributed.parallelism import Parallelism
from runner.introspection.walk import Part
from runner.training import modes, private
from runner.training.context import Context
from runner.training.metrics import pair, scalar, scores_in, to_numbers
from runner.training.tally import Tally

DEBUG_BATCHES = 2
Sums = dict[str, list[tuple[float, float]]]


@dataclass
class Evaluation:
    """What `run.validate` or `run.test` was given."""

    context: Context
    state: State
    parallelism: Parallelism
    micro_batching: MicroBatching
    name: str
    held_out: HeldOut
    fn: Callable[[Any], Mapping[str, Any] | None]
    metrics: Mapping[str, Any]
    _is_whole: bool = False  # its metrics have proved not to bear division

    def __call__(self) -> dict[str, float]:
        is_virtual = self.context.settings.train.virtual_workers
        self.parallelism.before_evaluation()
        with torch.no_grad(), modes.evaluating(self.state.modules.values()):
            values = self._tallied() if is_virtual and self.metrics else self._synced()
        if is_virtual:  # which rank met a key first must not decide its place in the history
            values = dict(sorted(values.items()))
        return {f"{self.name}/{key}": value for key, value in values.items()}

    def _synced(self) -> dict[str, float]:
        """Each metric joins the ranks' states in its own way."""
        is_sharded = self.parallelism.is_sharded
        # Sharded ranks must all make as many passes. An idle one would reach a metric, or an unknown end.
        divide = not is_sharded or not (self.metrics or self.held_out.source.iterable)
        data = Batches(self.held_out, self._batch_size(), self._seed, divide=divide and not self._is_whole)
        passes = data.most if is_sharded and data.divided else 0
        self._reset_metrics()
        with contextlib.closing(iter(data)) as loaded:
            values = self._joined(self._sums(itertools.islice(loaded, self._limit), passes), data)
        with contextlib.nullcontext() if data.divided else self.context.group.alone():
            return values | self._computed()

    def _tallied(self) -> dict[str, float]:
        """The metrics' states are joined in the order of the batches, so no bit depends on the worker count."""
        group = self.context.group
        if self._is_whole or not all(map(private.is_metric, self.metrics.values())):
            self._is_whole = True
            return self._synced()
        data = Batches(self.held_out, self._batch_size(), self._seed, divide=True, tallied=True, limit=self._limit)
        self._reset_metrics()
        tally = Tally(self.context, [Part(key, each) for key, each in self.metrics.items()])
        with tally.counting(), contextlib.closing(data.numbered()) as numbered:
            own = self._sums(_counted(numbered, tally, group), 0)
        with group.alone():
            obstacle = tally.join(is_divided=data.divided)
            if not obstacle:
                return self._joined(own, data) | self._computed()
        say_once(f"Under train.virtual_workers every worker scores the whole of '{self.name}', because {obstacle}.")
        self._is_whole = True
        return self._synced()

    @property
    def _seed(self) -> int:
        return seeds.derive(self.context.settings.seed, "evaluation", self.name)

    @property
    def _limit(self) -> int | None:
        return DEBUG_BATCHES if self.context.job.debug else None

    def _reset_metrics(self) -> None:
        for metric in self.metrics.values():
            metric.to(self.context.device.torch).reset()

    def _joined(self, own: tuple[Sums, int], data: Batches) -> dict[str, float]:
        ranks = self.context.group.exchange(f"scoring '{self.name}'", own)
        if not data.divided:  # every rank has scored all of it
            ranks = ranks[:1]
        if not any(count for _, count in ranks):
            raise ConfigError(f"The data set of '{self.name}' is empty.")
        return _ratios([sums for sums, _ in ranks])

    def _computed(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for key, metric in self.metrics.items():
            values |= _flatten(key, metric.compute())
        return values

    def _batch_size(self) -> int:
        """The same at any worker count, so that scores are too."""
        settings, training = self.context.settings, self.held_out.training
        if stated := settings.validate.batch_size or self.held_out.source.batch_size:
            return stated
        size = training.batch_size or settings.train.batch_size or 1
        return min(size, self.micro_batching.limit(training.clock.step + 1) or size)

    def _score(self, loaded: loader.Loaded) -> Any:
        with autocast(self.context.device, self.context.settings.train.precision):
            return self.fn(batches.to_device(loaded.batch, self.context.device))

    def _values_in(self, output: Any) -> dict[str, Any]:
        if isinstance(output, Mapping):
            return scores_in(output)
        if self.metrics and not isinstance(output, float):  # the function has only updated them
            return {}
        raise ConfigError(
            f"The function of '{self.name}' must return a dict, such as {{'acc': value}}, not a "
            f"{type(output).__name__}."
        )

    def _sums(self, data: Iterable[loader.Loaded], passes: int) -> tuple[Sums, int]:
        """For each key, every batch's sum and count. The last batch is used again to make up `passes`."""
        seen = 0
        rows: list[tuple[str, int]] = []
        numbers: list[Any] = []
        for loaded in data:
            for key, value in self._values_in(self._score(loaded)).items():
                rows.append((key, 1 if pair(value) else loaded.size))
                numbers += [scalar(f"{self.name}/{key}", each) for each in pair(value) or (value, loaded.size)]
            seen += 1
        for _ in range(seen, passes):
            self._score(loaded)
        numbers = to_numbers(numbers)
        sums = defaultdict(list)
        for (key, factor), value, count in zip(rows, numbers[::2], numbers[1::2], strict=True):
            # A mean over nothing, times its count, is NaN. It must not spoil the other batches' sum.
            sums[key].append((0 if not count and math.isnan(value) else value * factor, count))
        return dict(sums), seen


def _counted(numbered: Iterable[tuple[int, loader.Loaded]], tally: Tally, group: Group) -> Iterator[loader.Loaded]:
    for number, loaded in numbered:
        with group.alone(), tally.batch(number):
            yield loaded


def _ratios(ranks: list[Sums]) -> dict[str, float]:
    ratios = {}
    for key in dict.fromkeys(key for sums in ranks for key in sums):
        totals, counts = zip(*(pair for sums in ranks for pair in sums.get(key, ())), strict=True)
        # fsum makes the result independent of which rank had which batch.
        total = math.fsum(totals) if all(map(math.isfinite, totals)) else sum(totals)
        ratios[key] = total / math.fsum(counts) if math.fsum(counts) else math.nan
    return ratios


def _flatten(key: str, result: Any) -> dict[str, float]:
    if isinstance(result, Mapping):
        return {name: value for part in result for name, value in _flatten(f"{key}/{part}", result[part]).items()}
    if isinstance(result, tuple | list):
        return _flatten(key, dict(enumerate(result)))
    if isinstance(result, float):
        return {key: float(result)}
    values = torch.as_tensor(result).flatten().tolist()
    if len(values) != 1:
        return _flatten(key, values)
    return {key: float(values[0])}
