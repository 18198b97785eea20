"""Noticing that a run's or a sweep's directory was deleted or moved under its command, and clearing up after that.

A local store never makes its folder again, so usually nothing is left. But writers cannot tell that an object store's
prefix is gone, a deletion may be slower than they are, and the user's own code may write there too. So the command
marks whatever is left, and the next one moves it out of its way.
"""

import contextlib
import shlex
from collections.abc import Iterator

from runner.common.errors import RunFailed, Stopped, StorageError
from runner.common.log import say
from runner.storage import Store, is_uri

RUN_RECORD = "run.json"
SWEEP_RECORD = "sweep.json"
PREDICTION_RECORD = "predictions.json"
_MARK = "claims/removed"
CUT_SHORT = "claims/removing"  # there from the first deletion of `runner rm` to its last


@contextlib.contextmanager
def guarded(store: Store, record: str) -> Iterator[None]:
    """Once the directory is gone, that is the error, whatever its loss made the block raise or return."""
    began_as = identity(store, record)
    kind = "sweep" if record == SWEEP_RECORD else "run"

    def check() -> None:
        try:
            if not _has_left(store, record, began_as):
                return
        except StorageError:
            return  # a storage that does not answer has an error of its own
        _mark_remains(store)
        moved = find()
        if moved and moved.location != store.location and moved.has_files(record):
            raise RunFailed(_moved_text(kind, store, moved)) from None
        raise RunFailed(
            f"The directory of {kind} '{store.name}', {store.label}, was deleted or moved while it was running. "
            f"The same command starts the {kind} again from the beginning."
        ) from None

    with store.followed() as find:
        try:
            yield
        except (Exception, Stopped):
            check()
            raise
        check()


def is_gone(run: Store) -> bool:
    """For a run that has begun. A sweep's trial may die before it has a directory, so its sweep's counts too."""
    return not {RUN_RECORD, PREDICTION_RECORD, "attempts"} & set(run.names()) and run.parent.get(SWEEP_RECORD) is None


def holds_remains(store: Store) -> bool:
    """Whether all that is here was left by a command whose directory was removed."""
    return store.get(_MARK) is not None and not _has_record(store)


def is_cut_short(store: Store) -> bool:
    """Whether `runner rm` has begun here and not ended."""
    return not _has_record(store) and store.exists(CUT_SHORT)


def clear_remains(store: Store) -> None:
    """They are kept, since a deletion that was cut short may have left checkpoints."""
    if store.get(_MARK) is None:
        return
    if has_contents(store) and not _has_record(store):
        moved = store.move_aside("remains")
        moved.delete(_MARK)
        say(f"What was left of the deleted {store.label} is now {moved.label}.")
    else:
        store.delete(_MARK)


def has_contents(store: Store) -> bool:
    """Any file but a lease."""
    return any(store.has_files(name) for name in store.names() if name != "claims")


def _has_record(store: Store) -> bool:
    return bool({RUN_RECORD, SWEEP_RECORD} & set(store.names()))


def identity(store: Store, record: str) -> tuple[object, object] | None:
    found = store.get_record(record)
    return (found.get("id"), found.get("created")) if found else None


def _has_left(store: Store, record: str, began_as: tuple[object, object] | None) -> bool:
    """Another command may already have begun a new run in its place. A record that is only torn proves nothing."""
    now = identity(store, record)
    if now is None:
        return store.get(record) is None
    return began_as is not None and now != began_as


def _mark_remains(store: Store) -> None:
    with contextlib.suppress(StorageError):
        # In an object store, a writer that has not ended yet may still leave something.
        if not _has_record(store) and (is_uri(store.location) or store.names()):
            store.put(_MARK, b"")


def _moved_text(kind: str, store: Store, moved: Store) -> str:
    changes = [f"name={moved.name}"]
    if moved.parent.location != store.parent.location:
        changes.insert(0, f"storage={moved.parent.reference}")
    return (
        f"The directory of {kind} '{store.name}' was moved from {store.label} to {moved.label} while it was running. "
        f"To continue it there, add {shlex.join(changes)} to the command. The same command would start a new {kind}."
    )
