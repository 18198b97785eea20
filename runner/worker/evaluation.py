"""Scoring a data set so that each sample counts once, at any worker count."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from runner.core import order
from runner.core.errors import ConfigError
from runner.worker import batches, loading, modes
from runner.worker.group import Group
from runner.worker.iterable_feed import shards_itself
from runner.worker.meter import scalar, scores_in, to_numbers
from runner.worker.seeding import seed_all, seed_cpu
from runner.worker.source import Source
from runner.worker.torch_setup import autocast

if TYPE_CHECKING:
    from runner.worker.loop import Loop

DEBUG_BATCHES = 2


class Batches:
    """A whole set in order, as the same batches at any worker count. Ranks take turns unless each reads it all."""

    def __init__(self, source: Source, batch_size: int, seed: int, group: Group, *, divide: bool) -> None:
        self.source, self.batch_size, self.seed, self.group = source, batch_size, seed, group
        self.plan = None if source.iterable else self._plan()
        # A rank with no batch would have nothing to bring to a whole-set metric.
        self.divided = divide and (self.plan is None or len(self.plan) >= group.world_size)

    def __iter__(self) -> Generator[loading.Loaded, None, None]:
        turns = (self.group.rank, None, self.group.world_size) if self.divided else (0, None, 1)
        numbers = itertools.count(turns[0], turns[2])
        if self.plan is None:
            loaded = self._stream(*turns)
        else:
            starts = itertools.accumulate(map(len, self.plan), initial=0)
            requests = [
                loading.Request(indices, self.seed, start) for indices, start in zip(self.plan, starts, strict=False)
            ]
            loaded = loading.load(self.source, requests[slice(*turns)])
        with contextlib.closing(loaded):
            for number, each in zip(numbers, loaded, strict=False):
                seed_all(self.group.device, self.seed, "batch", number)
                self.group.pulse.tick()
                yield each

    def _plan(self) -> list[list[int]]:
        source = self.source
        if source.batch_sampler is not None:
            return source.draw(0, self.seed)
        indices = list(range(len(source.dataset))) if source.sampler is None else source.draw(0, self.seed)
        return [indices[start : start + self.batch_size] for start in range(0, len(indices), self.batch_size)]

    def _stream(self, first: int, stop: None, stride: int) -> Generator[loading.Loaded, None, None]:
        with contextlib.closing(loading.stream(self.source, self.seed, self.batch_size)) as samples:
            for number in itertools.count():
                seed_cpu(self.seed, "stream", number)
                chunk = list(itertools.islice(samples, self.batch_size))
                if number == 0 and shards_itself(self.group, chunk):
                    if not self.divided:
                        raise ConfigError(
                            "Under Lightning or train.shard, every rank validates the whole set, "
                            "so an iterable validation set must not shard itself by rank."
                        )
                    first, stride = 0, 1
                if not chunk:
                    return
                if number % stride == first:
                    yield loading.Loaded(self.source.collate(chunk), len(chunk))


@dataclass
class Evaluation:
    """What `run.validate` or `run.test` was given."""

    loop: "Loop"
    name: str
    source: Source
    fn: Callable[[Any], Mapping[str, Any] | None]
    metrics: Mapping[str, Any]

    def __call__(self) -> dict[str, float]:
        loop, group = self.loop, self.loop.group
        size = loop.settings.validate.batch_size or self.source.batch_size or loop.evaluation_batch_size()
        # Sharded ranks must all make as many passes. An idle one would reach a metric, or an unknown end.
        divide = not loop.sharding or not (self.metrics or self.source.iterable)
        data = Batches(
            self.source, size, order.derive(loop.settings.seed, "evaluation", self.name), group, divide=divide
        )
        passes = -(-len(data.plan) // group.world_size) if loop.sharding and data.plan and data.divided else 0
        for metric in self.metrics.values():
            metric.to(group.device.torch).reset()
        with torch.no_grad(), modes.evaluating(loop.state.modules.values(), loop.averagers.wrappers):
            sums, count = self._sums(itertools.islice(data, DEBUG_BATCHES if loop.job.debug else None), passes)
            ranks = group.exchange(f"scoring '{self.name}'", (sums, count))[: None if data.divided else 1]
            if not any(count for _, count in ranks):
                raise ConfigError(f"The data set of '{self.name}' is empty.")
            values = _ratios([sums for sums, _ in ranks])
            with contextlib.nullcontext() if data.divided else group.alone():
                for key, metric in self.metrics.items():
                    values |= _flatten(key, metric.compute())
        return {f"{self.name}/{key}": value for key, value in values.items()}

    def _score(self, loaded: loading.Loaded) -> Any:
        with autocast(self.loop.group.device, self.loop.settings.train.precision):
            return self.fn(batches.to_device(loaded.batch, self.loop.group.device))

    def _sums(self, data: Iterable[loading.Loaded], passes: int) -> tuple[dict[str, list[tuple[float, float]]], int]:
        """For each key, every batch's sum and count. The last batch is used again to make up `passes`."""
        seen = 0
        rows: list[tuple[str, int]] = []
        numbers: list[Any] = []
        for loaded in data:
            output = self._score(loaded)
            if not isinstance(output, Mapping) and not (self.metrics and not isinstance(output, float)):
                raise ConfigError(
                    f"The function of '{self.name}' must return a dict, such as {{'acc': value}}, not a "
                    f"{type(output).__name__}."
                )
            for key, value in scores_in(output).items() if isinstance(output, Mapping) else ():
                is_pair = isinstance(value, tuple | list) and len(value) == 2
                rows.append((key, 1 if is_pair else loaded.size))
                numbers += [scalar(f"{self.name}/{key}", each) for each in (value if is_pair else (value, loaded.size))]
            seen += 1
        for _ in range(seen, passes):
            self._score(loaded)
        numbers, sums = to_numbers(numbers), defaultdict(list)
        for (key, factor), value, count in zip(rows, numbers[::2], numbers[1::2], strict=True):
            sums[key].append((value * factor, count))
        return dict(sums), seen


def _ratios(ranks: list[dict[str, list[tuple[float, float]]]]) -> dict[str, float]:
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
    values = torch.as_tensor(result).flatten().tolist() if not isinstance(result, tuple | list) else result
    if isinstance(result, tuple | list) or len(values) != 1:
        return _flatten(key, dict(enumerate(values)))
    return {key: float(result if isinstance(result, float) else values[0])}
