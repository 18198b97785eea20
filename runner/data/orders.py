"""The order of each lap through a data set with a length, which is made once however many epochs the lap has."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

from runner.common import seeds
from runner.common.log import say, warn
from runner.config.schema import Settings
from runner.data import redrawing, sampling
from runner.data.cursor import Cursor
from runner.data.cuts import ListedCuts
from runner.data.permutation import Permutation
from runner.data.redrawing import Recipe, Table
from runner.data.source import Source
from runner.distributed.group import Group
from runner.storage import Store

LARGEST_TABLE = 10_000_000  # samples, whose order takes 80 MB. It is a part of the stored format.


class Order(NamedTuple):
    """A lap's indices, with a batch sampler's cuts."""

    indices: np.ndarray | range | Permutation
    cuts: ListedCuts | None = None

    def at(self, places: range) -> list[int]:
        part = self.indices[places.start : places.stop]
        return list(part) if isinstance(part, range) else part.tolist()

    def tensor_at(self, places: range) -> torch.Tensor:
        part = self.indices[places.start : places.stop]
        return torch.from_numpy(np.arange(part.start, part.stop) if isinstance(part, range) else part)


class Orders:
    """Keeps the order of the cursor's lap, and notes in the cursor what a resume needs to have it again.

    `store` is the run's directory. Without one, the cursor holds every sampler's indices.
    """

    def __init__(self, settings: Settings, group: Group, store: Store | None = None, inherited: bool = False) -> None:
        self._settings = settings
        self._group = group
        self._store = store
        self._inherited = inherited  # the cursor is another trial's
        self._order: Order | None = None
        self._origin: object = None  # what it was made from: the cursor's draw, or the arguments of a computed one
        self._used: str | None = None  # the name of the table that this attempt draws from
        self._unwritten: Table | None = None  # that table, until the next save

    def of_lap(self, source: Source, cursor: Cursor) -> Order:
        """Every rank must ask."""
        if cursor.draw is None and not source.samplers:
            return self._computed(source, cursor)
        if self._order is None or cursor.draw is None or cursor.draw is not self._origin:
            self._order = None  # so that two are never in memory
            self._order = self._sampled(source, cursor)
            self._origin = cursor.draw
        return self._order

    def before_save(self, cursor: Cursor) -> None:
        if self._store and self._unwritten and (self._group.is_main or cursor.sharded):
            self._unwritten.write(self._store)
        self._unwritten = None

    def _computed(self, source: Source, cursor: Cursor) -> Order:
        size = len(source.dataset)
        seed = self._settings.seed
        if source.per_rank and self._group.world_size > 1:
            seed = seeds.derive(seed, self._group.rank)
        if not self._settings.train.shuffle:
            return Order(range(size))
        if size > LARGEST_TABLE and not cursor.always_has_table:
            return Order(Permutation(size, seeds.derive(seed, "order", cursor.lap)))
        if self._order is None or self._origin != (size, seed, cursor.lap):
            self._order = None
            self._order = Order(seeds.sample_order(size, seed, cursor.lap, shuffle=True))
            self._origin = (size, seed, cursor.lap)
        return self._order

    def _sampled(self, source: Source, cursor: Cursor) -> Order:
        if cursor.recipe is not None:
            return self._drawn_again(source, cursor, Recipe(**cursor.recipe))
        if cursor.drawn is None:
            return self._drawn(source, cursor)
        return _listed(cursor.drawn)

    def _drawn(self, source: Source, cursor: Cursor) -> Order:
        # A sampler may shuffle the whole set before it takes its rank's part, so its seed has no rank in it.
        sampling.prepare(source, cursor.lap, self._settings.seed, "sampler")
        recipe, table = redrawing.describe(source.sampler) if self._store else (None, None)
        drawn = sampling.draw(source, self._group)
        order = _listed(drawn)
        # A run stores one table, or weights that change would add one in every lap.
        if table and cursor.table not in (None, table.name):
            recipe = None
        if not self._is_shared(source, recipe) or recipe is None:
            cursor.drawn = drawn
            return order
        cursor.recipe = recipe._replace(checksum=redrawing.checksum(np.asarray(order.indices)))._asdict()
        self._use(table, cursor)
        return order

    def _is_shared(self, source: Source, recipe: Recipe | None) -> bool:
        """Ranks that divide one order may be following rank 0's, which their own samplers do not draw."""
        if source.per_rank:
            return True
        mine = recipe and recipe._replace(generator=recipe.generator.numpy().tobytes())  # type: ignore[arg-type]
        return all(each == mine for each in self._group.exchange("comparing samplers' settings", mine))

    def _drawn_again(self, source: Source, cursor: Cursor, recipe: Recipe) -> Order:
        table = self._table(source, recipe.table) if recipe.table else None
        is_lost = recipe.table is not None and table is None
        if not source.per_rank:  # the ranks draw together
            is_lost = any(self._group.exchange("looking for a sampler's table", is_lost))
        if is_lost:
            self._report_loss(recipe)
            cursor.recipe = None
            cursor.table = None
            return self._drawn(source, cursor) if source.samplers else self._computed(source, cursor)
        indices = redrawing.draw(recipe, table)
        if redrawing.checksum(indices) != recipe.checksum:
            warn(
                "torch draws other indices from the sampler than when the run was saved, so the rest of this lap "
                "differs. For an exact resume, use that version of torch and that kind of CPU."
            )
        self._use(table, cursor)
        return Order(indices)

    def _table(self, source: Source, name: str) -> Table | None:
        present = redrawing.table_of(source.sampler)
        if present and present.name == name:
            return present
        return Table.read(self._store, name) if self._store else None

    def _use(self, table: Table | None, cursor: Cursor) -> None:
        if table is None:
            return
        cursor.table = table.name
        if table.name != self._used:
            self._used = table.name
            self._unwritten = table

    def _report_loss(self, recipe: Recipe) -> None:
        if self._inherited:
            say("This trial's sampler differs from that of the one it took over, so it draws the rest of the lap.")
            return
        warn(
            f"The sampler has changed since this lap was drawn, and the run's {redrawing.file_of(str(recipe.table))} "
            "is missing or damaged. The rest of the lap is drawn from the sampler as it is now, so the resume is "
            "not exact."
        )


def _listed(drawn: list[Any]) -> Order:
    if not drawn or not isinstance(drawn[0], list):
        return Order(np.array(drawn))
    starts = np.cumsum([0, *map(len, drawn)])
    return Order(np.array(list(itertools.chain.from_iterable(drawn))), ListedCuts(starts))
