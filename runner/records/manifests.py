"""The catalogue of a run's checkpoints: which exist, which are sound, which is best and which to keep."""

import functools
import hashlib
import json
import math
import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from runner.common.errors import ConfigError, StorageError, may_pass
from runner.common.log import warn
from runner.records import history
from runner.storage import Store

_NAME = re.compile(r"step-(\d+)-attempt-(\d+)(?:-\d+)?")
_BASE_NAME = re.compile(r"frozen-\d+-attempt-(\d+)(?:-\d+)*")
MANIFEST = "manifest.json"
# Only a checkpoint that has bases is in this format, so that an older release refuses only what it would misread.
FORMAT_WITH_BASES = 2


@dataclass
class Base:
    """Frozen weights that checkpoints share. It has no manifest, and is kept while one of theirs lists it."""

    name: str
    files: dict[str, dict[str, Any]] = field(default_factory=dict)  # each file's bytes and sha256

    @property
    def folder(self) -> str:
        return f"checkpoints/{self.name}"


@dataclass
class Manifest:
    """Written last: a checkpoint exists once it has one."""

    name: str
    step: int
    attempt: int
    world_size: int
    scores: dict[str, float] = field(default_factory=dict)  # of a validation of exactly these weights
    pinned: bool = False  # by checkpoint.keep_every or checkpoint.at_start
    state: dict[str, dict[str, Any]] = field(default_factory=dict)  # each kept name's kind and files
    files: dict[str, dict[str, Any]] = field(default_factory=dict)  # each file's bytes and sha256
    donor: str | None = None  # the trial that it was taken from, under population-based training
    bases: list[Base] = field(default_factory=list)  # they hold the frozen weights that its files have stubs for

    @property
    def folder(self) -> str:
        return f"checkpoints/{self.name}"

    @property
    def holders(self) -> "list[Base | Manifest]":
        """Whose files it needs."""
        return [*self.bases, self]


def folder_name(step: int, attempt: int, repeat: int = 0) -> str:
    return f"step-{step:08d}-attempt-{attempt:04d}" + (f"-{repeat}" if repeat else "")


def base_name(checkpoint: str) -> str:
    """For a base that is written with this checkpoint."""
    return checkpoint.replace("step", "frozen", 1)


def commit(store: Store, manifest: Manifest) -> None:
    """Its files were written `batched`. Their names are durable before it is, and it is durable on return."""
    paths = [f"{holder.folder}/{name}" for holder in manifest.holders for name in holder.files]
    for folder in sorted(set(map(posixpath.dirname, paths))):
        store.sync(folder)
    record = asdict(manifest)
    if manifest.bases:
        version = {"format": FORMAT_WITH_BASES}
    else:
        version = {}
        del record["bases"]
    store.put_record(f"{manifest.folder}/{MANIFEST}", version | record | {"sha256": _digest(record)})


def _digest(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def catalogue(store: Store, on_damage: Callable[[str], None] = lambda name: None) -> list[Manifest]:
    """The committed checkpoints that lie on the run's surviving line of attempts, oldest first."""

    def checked(name: str) -> Manifest | None:
        manifest = read(store, name)
        if not manifest and store.has_files(f"checkpoints/{name}"):
            on_damage(name)
        return manifest

    return surviving(store, history.horizon(store), checked)


def surviving(store: Store, last_step: Callable[[int], float], get: Callable[[str], Manifest | None]) -> list[Manifest]:
    """The catalogue, for a caller that has the history's horizon and its own way to `get` a manifest."""
    found: list[Manifest] = []
    for name, step, attempt in _folders(store):
        if step <= last_step(attempt) and (manifest := get(name)):
            # An heir's earlier weights belong to values, and maybe to a shape, that it no longer has.
            if manifest.donor:
                found.clear()
            found.append(manifest)
    return found


def last_saved_by(store: Store, attempt: int) -> Manifest | None:
    """For whoever waits for a save. Unlike `catalogue`, it lists no history."""
    own = (name for name, _, writer in reversed(_folders(store)) if writer == attempt)
    return next(filter(None, (read(store, name) for name in own)), None)


def read(store: Store, name: str) -> Manifest | None:
    return read_in(store, f"checkpoints/{name}/{MANIFEST}")


def read_in(store: Store, file: str) -> Manifest | None:
    """A manifest at any place. None if it is missing or damaged."""
    record = store.get_record(file, newest=FORMAT_WITH_BASES)
    if not record:
        return None
    checksum = record.pop("sha256", None)
    if checksum != _digest(record):
        return None
    bases = [Base(**each) for each in record.pop("bases", [])]  # format 1 has none
    return Manifest(**record, bases=bases)


def copy(store: Store, manifest: Manifest, target: Store, renamed: Manifest) -> None:
    """Its bases are copied too. They are named after the new checkpoint, since retention goes by the attempt."""
    bases = [Base(f"{base_name(renamed.name)}-{place}", base.files) for place, base in enumerate(manifest.bases)]
    renamed = replace(renamed, bases=bases)
    for old, new in zip(manifest.holders, renamed.holders, strict=True):
        source = store.child(old.folder)
        folder = target.child(new.folder)
        for name in old.files:
            source.copy_to(folder, name)
    commit(target, renamed)


def _folders(store: Store) -> list[tuple[str, int, int]]:
    return _checkpoints_among(store.names("checkpoints"))


def _checkpoints_among(names: list[str]) -> list[tuple[str, int, int]]:
    matches = filter(None, map(_NAME.fullmatch, names))
    return sorted(((m[0], int(m[1]), int(m[2])) for m in matches), key=lambda each: each[1:])


def file_damage(folder: Store, files: dict[str, dict[str, Any]], tick: Callable[[], None] = lambda: None) -> str | None:
    """What is wrong with these files of a checkpoint or a base, if anything."""
    for name, expected in files.items():
        digest = hashlib.sha256()
        try:
            with folder.reader(name) as file:
                while chunk := file.read(1 << 24):
                    digest.update(chunk)
                    tick()
        except FileNotFoundError:
            return f"{name} is missing"
        except OSError as error:
            # It may be sound, and falling back would abandon it.
            raise StorageError(f"Cannot read {name} in {folder.label}: {error}.", may_pass(error)) from None
        if digest.hexdigest() != expected["sha256"]:
            return f"{name} does not match its checksum"
    return None


class Inspector:
    """Finds damage to a run's checkpoints. A base is read once, however many of them use it."""

    def __init__(self, store: Store, check: Callable[[Store, dict[str, Any]], str | None] = file_damage) -> None:
        self.store = store
        self._check = check
        self.base_damage: dict[str, str | None] = {}  # of each base that has been read, by its name

    def damage(self, manifest: Manifest) -> str | None:
        if problem := self._check(self.store.child(manifest.folder), manifest.files):
            return problem
        for base in manifest.bases:
            if base.name not in self.base_damage:
                problem = self._check(self.store.child(base.folder), base.files)
                self.base_damage[base.name] = problem and f"{base.folder}/{problem}"
            if problem := self.base_damage[base.name]:
                return f"of its frozen weights, {problem}"
        return None

    def first_sound(self, manifests: Iterable[Manifest], *, warns: bool = True) -> Manifest | None:
        for manifest in manifests:
            problem = self.damage(manifest)
            if not problem:
                return manifest
            if warns:
                warn(f"The checkpoint {manifest.name} is damaged ({problem}), and is passed over.")
        return None


def damage(store: Store, manifest: Manifest) -> str | None:
    """What is wrong with a checkpoint's files or its bases', if anything."""
    return Inspector(store).damage(manifest)


def first_sound(
    store: Store, manifests: Iterable[Manifest], tick: Callable[[], None] = lambda: None
) -> Manifest | None:
    return Inspector(store, functools.partial(file_damage, tick=tick)).first_sound(manifests)


def ranked(manifests: Iterable[Manifest], metric: str | None, mode: str | None) -> list[Manifest]:
    """Best first. A score that is not finite has no rank, and the earlier of two equals wins."""
    scored = {each.step: each for each in manifests if math.isfinite(each.scores.get(metric or "", math.nan))}
    sign = 1 if mode == "min" else -1
    return sorted(scored.values(), key=lambda each: (sign * each.scores[metric or ""], each.step))


def select(store: Store, which: str, metric: str | None, mode: str | None) -> Manifest:
    """The sound checkpoint that `best`, `last` or a step names."""
    manifests = catalogue(store)
    if not manifests:
        raise ConfigError(f"Run '{store.name}' has no checkpoint.")
    if which == "best":
        choices = ranked(manifests, metric, mode)
        if not choices:
            cause = f"none has a finite '{metric}'" if metric else "it has no validate.metric"
            raise ConfigError(f"Run '{store.name}' has no best checkpoint: {cause}. Use @last.")
    elif which == "last":
        choices = manifests[::-1]
    else:
        choices = [each for each in manifests[::-1] if which.isdecimal() and each.step == int(which)]
    if not choices:
        steps = ", ".join(dict.fromkeys(f"@{each.step}" for each in manifests))
        names = "@best, @last" if ranked(manifests, metric, mode) else "@last"
        raise ConfigError(f"Run '{store.name}' has no checkpoint @{which}. It has {names}, {steps}.")
    manifest = first_sound(store, choices)
    if not manifest:
        raise StorageError(f"Run '{store.name}' has no sound checkpoint @{which}.")
    return manifest


def prune(store: Store, keep: Iterable[Manifest], attempt: int) -> None:
    """Delete every other checkpoint, partial and abandoned ones too, but never a newer attempt's. Then their bases."""
    kept = {manifest.name: manifest for manifest in keep}
    names = store.names("checkpoints")
    checkpoints = _checkpoints_among(names)
    for name, _, writer in checkpoints:
        if name not in kept and writer <= attempt:
            if not store.delete_object(f"checkpoints/{name}/{MANIFEST}"):
                return  # it stays whole, and the others would be refused too
            store.delete(f"checkpoints/{name}")
    if all(writer <= attempt for _, _, writer in checkpoints):  # a newer attempt's may use any base
        _delete_unused(store, _bases_among(names, attempt), kept.values())


def clear_partial(store: Store, attempt: int) -> None:
    """What earlier attempts left half written, which might otherwise fill the room for the next save."""
    names = store.names("checkpoints")
    checkpoints = _checkpoints_among(names)
    for name, _, writer in checkpoints:
        if writer < attempt and MANIFEST not in store.names(f"checkpoints/{name}"):
            store.delete(f"checkpoints/{name}")
    if bases := _bases_among(names, attempt - 1):
        _delete_unused(store, bases, filter(None, (read(store, name) for name, _, _ in checkpoints)))


def discard(store: Store, manifest: Manifest, *, with_base: bool) -> None:
    """Delete what a save that failed has written."""
    if store.delete(manifest.folder) and with_base:
        store.delete(Base(base_name(manifest.name)).folder)


def _bases_among(names: list[str], last_attempt: int) -> set[str]:
    matches = filter(None, map(_BASE_NAME.fullmatch, names))
    return {match[0] for match in matches if int(match[1]) <= last_attempt}


def _delete_unused(store: Store, bases: set[str], users: Iterable[Manifest]) -> None:
    used = {base.name for manifest in users for base in manifest.bases}
    for name in sorted(bases - used):
        store.delete(Base(name).folder)
