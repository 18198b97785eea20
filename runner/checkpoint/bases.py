"""`checkpoint.frozen: once`: which weights a save finds in an earlier base, puts in a new one, or keeps to itself.

A tensor is left to a base only if its checksum says that the base has these very bits. `requires_grad` is merely the
first guess at which tensors are worth putting in one. From then on, it is those that are the same in two saves.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from runner.checkpoint import frozen, verification, weight_index
from runner.checkpoint.files import Item
from runner.checkpoint.folder_writer import FolderWriter
from runner.checkpoint.weight_index import Index, Weights
from runner.common.log import warn
from runner.common.nested import Key, dotted
from runner.distributed.group import Group
from runner.records import manifests
from runner.records.manifests import Base, Manifest
from runner.storage import Store

_INDEX = "_index.pt"
_LEAST_BYTES = 4096  # less is not worth the files of a base


@dataclass
class _Known:
    """A base that the last checkpoint uses."""

    base: Base
    index: Index
    dates: list[float | None]  # of its files, when they were last known to be sound

    def used_by(self, index: Index) -> Index:
        return {key: entry for key, entry in self.index.items() if index.get(key) == entry}


class Bases:
    """One attempt's account of its run's bases. Every rank has one, and rank 0's decides."""

    def __init__(self, store: Store, resumed: Manifest | None, group: Group) -> None:
        """`resumed` has just been verified."""
        self.store = store
        self._known = [self._adopted(base) for base in resumed.bases] if resumed and group.is_main else []
        # As of the last save:
        self._successors: dict[str, Base] = {}  # new bases with all that damaged ones had, by the names of those
        self._step = resumed.step if resumed else None
        self._index: Index = {key: entry for known in self._known for key, entry in known.index.items()}

    def store_frozen(self, manifest: Manifest, items: dict[str, Item], group: Group) -> frozen.Places:
        """Every rank must call it. Afterwards the manifest lists the bases that hold the tensors in the result."""
        weights = weight_index.weights_in(items)
        index = weight_index.index_of(weights, group)
        # Otherwise the rest moves to a new base, so that a checkpoint never needs more than twice its frozen weights.
        self._known = [each for each in self._known if _is_mostly_used(each, index)]
        damaged = self._forget_damaged(group)

        wanted = self._unchanged(index, manifest.step) if self._index else weight_index.marked_frozen(items, weights)
        wanted |= {key for each in damaged for key in each.used_by(index)}
        stored = {key for each in self._known for key in each.used_by(index)}
        new = {key: entry for key, entry in index.items() if key in wanted and key not in stored}
        new = group.from_main("choosing the frozen weights", new)
        successors = {}
        if weight_index.size(new) >= _LEAST_BYTES:
            base = self._write(manifests.base_name(manifest.name), new, weights, group)
            if group.is_main:
                self._known.append(_Known(base, new, self._dates(base)))
            successors = {each.base.name: base for each in damaged if each.used_by(new) == each.index}
        self._step = manifest.step
        self._index = index

        places = {key: place for place, each in enumerate(self._known) for key in each.used_by(index)}
        bases = [each.base for each in self._known]
        decided = group.from_main("listing the frozen weights", (bases, places, successors))
        manifest.bases, places, self._successors = decided
        return places

    def mend(self, earlier: list[Manifest], group: Group) -> None:
        """Earlier checkpoints take the base that the last save has stored in the place of a damaged one."""
        for manifest in earlier:
            if any(base.name in self._successors for base in manifest.bases):
                manifest.bases = [self._successors.get(base.name, base) for base in manifest.bases]
                if group.is_main:
                    manifests.commit(self.store, manifest)

    def _unchanged(self, index: Index, step: int) -> set[Key]:
        if step == self._step:
            return set()  # a second save of one step says nothing of what trains
        return {key for key, entry in index.items() if entry == self._index.get(key)}

    def _adopted(self, base: Base) -> _Known:
        with self.store.reader(f"{base.folder}/{_INDEX}") as file:
            return _Known(base, torch.load(file, weights_only=True), self._dates(base))

    def _dates(self, base: Base) -> list[float | None]:
        return [self.store.modified(f"{base.folder}/{name}") for name in base.files]

    def _forget_damaged(self, group: Group) -> list[_Known]:
        """Returns them. A base is read again only if one of its files has gone or has another date."""
        damaged = []
        dates = {each.base.name: self._dates(each.base) for each in self._known}
        suspects = [each.base for each in self._known if each.dates != dates[each.base.name]]
        for base in group.from_main("checking the frozen weights", suspects):
            problem = verification.damage(self.store.child(base.folder), base.files, group)
            if problem and group.is_main:
                warn(f"The frozen weights are damaged ({base.folder}/{problem}), so they are stored again.")
                damaged += [each for each in self._known if each.base == base]
        self._known = [each for each in self._known if each not in damaged]
        for each in self._known:
            each.dates = dates[each.base.name]
        return damaged

    def _write(self, name: str, index: Index, weights: Weights, group: Group) -> Base:
        base = Base(name)
        writer = FolderWriter(self.store, base.folder, group)
        states: dict[str, dict[str, Any]] = defaultdict(dict)
        for key in index:
            if key in weights:  # another rank's buffers may differ from rank 0's
                states[str(key[0])][dotted(key[1:])] = weights[key]
        states = writer.save_shards(states)
        if group.is_main:
            for kept_name, state in states.items():
                writer.save(frozen.file_name(kept_name), state, as_on_host=True)
            writer.save(_INDEX, index, as_on_host=True)
        for facts in group.exchange("listing the files of the frozen weights", writer.facts):
            base.files |= facts
        return base


def _is_mostly_used(known: _Known, index: Index) -> bool:
    return 2 * weight_index.size(known.used_by(index)) >= weight_index.size(known.index)
