"""The stubs that a checkpoint's files have in the place of frozen weights, and how they are filled from its bases."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from runner.common.errors import ConfigError
from runner.common.nested import Key, dotted
from runner.device import dtensors, serialization
from runner.records import manifests
from runner.storage import Store

STUB = "__runner_frozen__"
# Each frozen tensor's base, by its place in the manifest's list, since a copy renames it. Keys begin with kept names.
Places = dict[Key, int]
Fill = Callable[[Any, Any], Any]  # as in `Origin`


def file_name(name: str) -> str:
    """Of a base's file for a kept name. It has the tensors by their dotted keys."""
    return f"{name}.pt"


def stubbed(states: dict[str, Any], places: Places | None, *, only_sharded: bool = False) -> dict[str, Any]:
    if not places:
        return states
    stubs = {place: {STUB: place} for place in places.values()}  # shared, so that each is pickled once

    def stub(key: Key, tensor: Any) -> Any:
        if key not in places or (only_sharded and not dtensors.is_sharded(tensor)):
            return tensor
        return stubs[places[key]]

    return serialization.mapped(states, stub)


def filled(state: Any, load: Callable[[int], dict[str, Any]]) -> Any:
    """`load` gives this state's file in the base at a place. A sharded tensor remains a stub, for `ShardFiller`."""
    load = functools.cache(load)

    def fill(key: Key, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        found = load(value[STUB])[dotted(key)]
        return found | value if isinstance(found, dict) else found

    return serialization.mapped(state, fill, marker=STUB)


def load_whole(folder: Store, name: str, load: Callable[[Store, str], Any]) -> Any:
    """A file that the user has named. It may be one of a checkpoint's, in its run or in a W&B artifact."""

    def load_frozen(place: int) -> dict[str, Any]:
        label = folder.child(name).label
        manifest = manifests.read_in(folder, manifests.MANIFEST)
        if not manifest or name not in manifest.files:
            raise ConfigError(f"{label} lacks its frozen weights, which its run has. Name the run, or an export of it.")
        base = manifest.bases[place]
        source = (folder if folder.has_files(base.name) else folder.parent).child(base.name)
        file = file_name(name.rpartition(".")[0])
        if problem := manifests.file_damage(source, {file: base.files[file]}):
            raise ConfigError(f"The frozen weights of {label} are damaged: {source.label}/{problem}.")
        return load(source, file)

    return filled(load(folder, name), load_frozen)


@dataclass
class ShardFiller:
    """Reads each sharded tensor from the folder that has it: the checkpoint's own, or one of its bases."""

    own: Fill
    bases: Sequence[Fill]

    def __call__(self, state: Any, live: Any) -> Any:
        # Each filler takes every stub that it sees for its own, so it is shown only those.
        stubs: dict[Key, Any] = {}

        def hide(key: Key, value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            stubs[key] = value
            return {STUB: value[STUB]}

        def show(place: int, key: Key, value: Any) -> Any:
            if not isinstance(value, dict) or value[STUB] != place:
                return value
            return {name: part for name, part in stubs[key].items() if name != STUB}

        state = self.own(serialization.mapped(state, hide, marker=STUB), live)
        for place in sorted({stub[STUB] for stub in stubs.values()}):
            state = self.bases[place](serialization.mapped(state, functools.partial(show, place), marker=STUB), live)
        return state
