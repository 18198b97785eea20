"""Where a checkpoint's files are written and read: one for each kept name, and more where ranks differ."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from runner.checkpoint import frozen
from runner.checkpoint.folder_writer import MAPPED_BYTES, FolderWriter
from runner.checkpoint.restoring import Origin, own_copy
from runner.common.errors import ConfigError
from runner.common.nested import Key, dotted, fetch
from runner.device import serialization
from runner.distributed.group import Group
from runner.records.manifests import Base, Manifest
from runner.storage import Store

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

WEIGHT_KINDS = ("module", "lightning")
_CPU = torch.device("cpu")


@dataclass
class Item:
    """What a checkpoint has under one name."""

    kind: str  # module, lightning, parameter, optimizer or other
    state: Any
    replicated: set[Key] = field(default_factory=set)  # the parameters, which no rank may differ in
    origin: Origin = field(default_factory=Origin)  # of one that was read

    def copy(self, device: torch.device, live: Any = None) -> Any:
        """The state, free of its file. Modules and optimizers move what they load, so theirs stays on the host."""
        state = self.origin.fill(self.state, None)
        return own_copy(state, self.origin, device if self.kind == "other" else _CPU, live)


def write(
    store: Store, manifest: Manifest, items: dict[str, Item], group: Group, places: frozen.Places | None = None
) -> None:
    """Every rank writes its encoded items. Afterwards rank 0's manifest lists them all, ready to commit.

    Another rank's lists only rank 0's files and its own, which are all that it verifies or reads. The tensors
    in `places` are left out, since the manifest's bases hold them.
    """
    writer = FolderWriter(store, manifest.folder, group)
    states = {name: item.state for name, item in items.items()}
    # The ranks compare their whole tensors first, frozen or not.
    states = writer.save_shards(frozen.stubbed(states, places, only_sharded=True))
    mine = {name: {"whole": state} for name, state in frozen.stubbed(states, places).items()} if group.is_main else {}
    if group.world_size > 1:
        mine |= _differences(states, items, group, manifest.step)
    written = {}
    for name, content in mine.items():
        written[name] = _file_name(name, items[name].kind, group.rank)
        stored = content if group.rank else content["whole"]
        writer.save(written[name], stored, as_on_host=items[name].kind != "other", compact=bool(places))

    def enter(rank: int, names: dict[str, str], facts: dict[str, dict[str, Any]]) -> None:
        manifest.files |= facts
        for name, file_name in names.items():
            entry = manifest.state.setdefault(name, {"kind": items[name].kind, "files": {}})
            entry["files"][str(rank)] = file_name

    def enter_all(ranks: list[tuple[dict[str, str], dict[str, dict[str, Any]]]]) -> Any:
        for rank, each in enumerate(ranks):
            enter(rank, *each)
        return ranks[0]

    of_main = group.decide("listing checkpoint files", (written, writer.facts), enter_all)
    if not group.is_main:
        enter(0, *of_main)
        enter(group.rank, written, writer.facts)


def _file_name(name: str, kind: str, rank: int) -> str:
    if rank:
        return f"{name}.rank-{rank}.pt"
    return f"{name}.ckpt" if kind == "lightning" else f"{name}.pt"


def _differences(states: dict[str, Any], items: dict[str, Item], group: Group, step: int) -> dict[str, Any]:
    """What this rank holds that rank 0 does not."""
    sums = {name: {key: serialization.checksum(part) for key, part in _parts(state)} for name, state in states.items()}
    group.heartbeat.tick()
    theirs = group.from_main(f"saving {', '.join(sorted(states))}", sums)
    changed = {name: [key for key in sums[name] if sums[name][key] != theirs[name].get(key)] for name in states}
    _refuse_drift(changed, items, group, step)
    differences: dict[str, Any] = {}
    for name, keys in changed.items():
        if () in keys or sums[name].keys() != theirs[name].keys():
            differences[name] = {"whole": states[name]}
        elif keys:
            differences[name] = {"parts": {key: fetch(states[name], key) for key in keys}}
    return differences


def _refuse_drift(changed: dict[str, list[Key]], items: dict[str, Item], group: Group, step: int) -> None:
    drifted = [dotted((name, *key)) for name, keys in changed.items() for key in keys if key in items[name].replicated]
    if first := group.decide("comparing replicas", drifted[:1], _first_drift):
        rank, name = first
        raise ConfigError(
            f"At step {step}, '{name}' differs between rank 0 and rank {rank}, so the workers are training "
            "different models. Step through run.update, or call the module that run.parallel(module) returns."
        )


def _first_drift(ranks: list[list[str]]) -> tuple[int, str] | None:
    return next(((rank, names[0]) for rank, names in enumerate(ranks) if names), None)


def _parts(state: Any, key: Key = ()) -> Iterable[tuple[Key, Any]]:
    if isinstance(state, dict) and state and len(key) < 2:
        for name, value in state.items():
            yield from _parts(value, (*key, name))
    else:
        yield key, state


def read(
    store: Store,
    manifest: Manifest,
    rank: int = 0,
    *,
    kinds: Iterable[str] | None = None,
    mesh: "DeviceMesh | None" = None,
    lazily: bool = False,
) -> dict[str, Item]:
    """All on the host. `lazily` leaves large tensors in their files, and stubs for sharded ones: see `Origin`.

    Sharded tensors are split over `mesh`, or whole where there is none.
    """
    origin = Origin()
    if any("/" in name for name in manifest.files):
        from runner.checkpoint import dcp

        origin.fill = dcp.Filler(store.child(manifest.folder), mesh)
        if manifest.bases:
            fillers = [dcp.Filler(store.child(base.folder), mesh) for base in manifest.bases]
            origin.fill = frozen.ShardFiller(origin.fill, fillers)

    def load(holder: Manifest | Base, name: str) -> Any:
        mapped = lazily and holder.files[name]["bytes"] >= MAPPED_BYTES

        def note(storage: Any, saved_on: str) -> Any:
            if mapped:
                origin.mapped[storage.data_ptr()] = storage
            if saved_on != "cpu" and storage.nbytes():
                origin.on_gpu[storage.data_ptr()] = storage
            return storage

        with store.reader(f"{holder.folder}/{name}") as file:
            # torch maps only by name, and the local copy of a remote file has none of its own.
            source = f"/dev/fd/{file.fileno()}" if mapped else file
            return torch.load(source, map_location=note, weights_only=True, mmap=mapped)

    def load_frozen(name: str, place: int) -> dict[str, Any]:
        return load(manifest.bases[place], frozen.file_name(name))

    items = {}
    for name, entry in manifest.state.items():
        if kinds is not None and entry["kind"] not in kinds:
            continue
        own = load(manifest, entry["files"][str(rank)]) if rank and str(rank) in entry["files"] else {}
        state = own["whole"] if "whole" in own else load(manifest, entry["files"]["0"])
        if manifest.bases:
            state = frozen.filled(state, functools.partial(load_frozen, name))
        for key, part in own.get("parts", {}).items():
            fetch(state, key[:-1])[key[-1]] = part
        origin.keep_shared_pages(state)
        if not lazily:
            state = origin.fill(state, None)
        items[name] = Item(entry["kind"], serialization.decode(state), origin=origin)
    return items


def weights(store: Store, manifest: Manifest) -> dict[str, torch.Tensor]:
    """Every kept module's tensors, as `name.key`. A LightningModule's have no prefix."""
    items = read(store, manifest, kinds=(*WEIGHT_KINDS, "parameter"))
    return weights_in(manifest, {name: item.state for name, item in items.items()})


def weights_in(manifest: Manifest, states: dict[str, Any]) -> dict[str, torch.Tensor]:
    """As `weights`, of the states that have been read, by name."""
    tensors: dict[str, torch.Tensor] = {}
    for name, state in states.items():
        kind = manifest.state[name]["kind"]
        if kind == "parameter":
            named = {name: state}
        elif kind == "lightning":
            named = state["state_dict"]
        else:
            named = {f"{name}.{key}": value for key, value in state.items()}
        tensors |= {key: value for key, value in named.items() if isinstance(value, torch.Tensor)}
    return tensors
