"""Finding the checkpoint that a fork begins from, and copying it into the fork.

With the copy, a restart begins where the first attempt did, though the parent has moved on, or has been deleted.
"""

from typing import NamedTuple

from runner.common.errors import ConfigError, StorageError
from runner.common.log import warn
from runner.records import manifests, parents, references
from runner.records.attempts import Attempt
from runner.records.manifests import Manifest
from runner.records.parents import Parent
from runner.records.run import RunDir
from runner.records.sweep import SweepDir
from runner.storage import Store

_SAMPLER = "sampler"
_TRIES = 3  # a running parent may delete a checkpoint while it is being copied


class Found(NamedTuple):
    """A parent, and where its state can be read."""

    parent: Parent
    store: Store
    manifest: Manifest | None  # None for a file, which has the parent's name


def find(source: str) -> Found:
    store, what = references.find(source)
    if isinstance(what, str) and manifests.read_in(store, manifests.MANIFEST) and RunDir(store.parent.parent).exists:
        store, what = references.find(store.location)  # one of the files of a run's checkpoint
    if isinstance(what, str):
        if what.endswith(".safetensors"):
            raise ConfigError(f"{store.child(what).label} holds only weights. Leave out init.state=all.")
        return Found(Parent(what, _without_options(store.child(what))), store, None)
    run = RunDir(store)
    parent = Parent(
        run.name,
        _without_options(store),
        checkpoint=what.name,
        identity=run.record["identity"],
        stages=[str(each["at"]) for each in run.config["stages"]],
        staged=run.record["staged"],
        hardware=Attempt(store, what.attempt).store.get_record("hardware.json") or {},
    )
    return Found(parent, store, what)


def _without_options(store: Store) -> str:
    """A URI's query may hold a secret."""
    return store.label if "://" in store.location else store.location


def take(attempt: Attempt, source: str) -> Found:
    """The copy in this attempt's run, which is made if there is no sound one. Called by rank 0 alone."""
    run = attempt.run
    held = _sound_copy(run, source)
    if held and not _was_refused(attempt):
        return held
    tries_left = _TRIES
    while True:
        try:
            found = find(source)
        except ConfigError:
            if held:
                return held
            raise
        held = None
        try:
            return _copy(found, source, run)
        except StorageError:
            tries_left -= 1
            is_still_there = not found.manifest or manifests.read(found.store, found.manifest.name)
            if is_still_there or not tries_left:
                raise


def in_copy(run: Store, parent: Parent) -> Found:
    folder = parents.copy_folder(run)
    return Found(parent, folder, manifests.read(folder, parent.checkpoint) if parent.checkpoint else None)


def _sound_copy(run: Store, source: str) -> Found | None:
    parent = parents.copied(run, source)
    if not parent:
        return None
    held = in_copy(run, parent)
    if not parent.checkpoint:
        return held if held.store.exists(parent.name) else None
    return held if held.manifest and not manifests.damage(held.store, held.manifest) else None


def _was_refused(attempt: Attempt) -> bool:
    """The user may since have put a parent that fits under the same name."""
    failure = Attempt(attempt.run, attempt.number - 1).failure
    return bool(failure and failure.kind == "usage")


def _copy(found: Found, source: str, run: Store) -> Found:
    parents.drop_copy(run)
    folder = parents.copy_folder(run)
    if found.manifest:
        _warn_if_trials_may_differ(found, source, run)
        manifests.copy(found.store, found.manifest, folder, found.manifest)
        # The lap under way may have been drawn from weights that the fork's own sampler does not have.
        for name in found.store.names(_SAMPLER):
            content = found.store.get(f"{_SAMPLER}/{name}") if name.endswith(".npy") else None
            if content is not None:
                run.put(f"{_SAMPLER}/{name}", content)
    else:
        # Not as a link, since another program may write to its file again.
        Store.copy_to(found.store, folder, found.parent.name)
        folder.sync("")
    parents.commit_copy(run, source, found.parent)
    return in_copy(run, found.parent)


def _warn_if_trials_may_differ(found: Found, source: str, run: Store) -> None:
    names_a_step = source.rpartition("@")[2].isdecimal()
    if not names_a_step and RunDir(found.store).state == "running" and SweepDir(run.parent).exists:
        warn(
            f"Run '{found.parent.name}' is still training, so this sweep's trials may fork from different steps. "
            "Name a step that its checkpoint.keep_every keeps, as in init.from=RUN@STEP."
        )
