"""Which run or sweep a function from a script or a notebook belongs to, now that it may have been edited."""

import re
from collections.abc import Callable
from typing import TypeVar

from runner.common.errors import ConfigError, StorageError
from runner.common.format import listing
from runner.common.log import say, warn
from runner.config import imports, params
from runner.config.captured import RECORD, Captured
from runner.config.config import Config
from runner.config.fingerprint import STATE
from runner.records.run import RunDir
from runner.records.sweep import SweepDir
from runner.storage import Store

Kind = TypeVar("Kind", RunDir, SweepDir)
_LARGE_BYTES = 64 << 20


def choose(first: Kind, code: Captured, is_complete: Callable[[Kind], bool]) -> Kind:
    """`first` has the derived name. Other code with the same settings gets that name with a number.

    One with work left continues with edited code, as it would with an edited file. A complete one would only hand
    back the old code's result. Weights do not count, since they are drawn anew whenever their cell runs.
    """
    numbered = _numbered(first)
    changes = []
    for number in sorted(numbered, reverse=True):
        changes.append([name for name in _changes(numbered[number].store, code) if not name.startswith(STATE)])
        if not changes[-1]:
            return numbered[number]
    if not numbered:
        return first
    latest = numbered[max(numbered)]
    if not is_complete(latest):
        return latest
    say(f"'{latest.name}' has these settings, but {listing(changes[0])} changed since it finished. This starts anew.")
    return type(first)(first.store.parent.child(f"{first.name}-{max(numbered) + 1}"))


def _numbered(first: Kind) -> dict[int, Kind]:
    storage = first.store.parent
    try:
        names = storage.names()
    except StorageError:  # a bucket's policy may allow no listing here
        names = [first.name]
    matches = filter(None, (re.fullmatch(rf"{re.escape(first.name)}(?:-([0-9]+))?", name) for name in names))
    found = {int(match[1] or 1): type(first)(storage.child(match[0])) for match in matches}
    return {number: each for number, each in found.items() if each.exists}


def _changes(store: Store, code: Captured) -> list[str]:
    record = store.get_record(RECORD)
    if not record:
        return []
    before, now = record["checksums"], code.checksums
    changed = [name for name in now | before if before.get(name) != now.get(name)]
    # What only one of them uses has come or gone with an edit that is in the list already.
    return [name for name in changed if name in before and name in now] or changed


def report_changes(code: Captured | None, store: Store, kind: str = "run") -> None:
    if code and (changes := _changes(store, code)):
        warn(f"The code has changed since this {kind} last started: {', '.join(changes)}.")


def check(config: Config, *, travels: bool, resuming: bool) -> None:
    """Before anything starts. It `travels` where it runs in other processes than this one."""
    code = config.captured
    if not code or code.live is None:
        return
    if travels and code.problem:
        raise ConfigError(f"{code.problem} Workers and trials are other processes, which need a copy.")
    if config.main.startswith("__main__:") and (kind := params.declared_class(imports.import_main(config))):
        for values in config.staged:
            params.build(kind, values, config.document.place)
    if code.trained and not resuming:
        warn(
            f"An earlier call has trained {listing(code.trained)}, so this does not start where that one did. "
            "Build models and optimizers inside the function."
        )
    if len(code.packed) > _LARGE_BYTES:
        say(
            f"The function uses {len(code.packed) >> 20} MiB from outside itself, which is stored with the run and "
            "sent to each worker. What it loads by itself is not."
        )
