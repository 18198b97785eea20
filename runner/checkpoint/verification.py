"""Choosing a sound checkpoint, with the reading divided among the ranks. Every rank must make the same calls."""

import functools
import re
from typing import Any

from runner.common.errors import StorageError
from runner.common.log import warn
from runner.distributed.group import Group
from runner.records import manifests
from runner.records.manifests import Inspector, Manifest
from runner.storage import Store

_WRITER = re.compile(r"(?:/__|\.rank-)(\d+)(?:_\d+\.distcp|\.pt)$")  # the rank in a file's name


def newest_sound(store: Store, group: Group) -> Manifest | None:
    """The checkpoint to resume from. None means that the run starts from its beginning."""
    found = manifests.catalogue(store, _warn_of_partial) if group.is_main else []
    found = group.from_main("choosing a checkpoint", found)
    inspector = _inspector(store, group)
    chosen = inspector.first_sound(reversed(found), warns=group.is_main)
    problems = list(filter(None, inspector.base_damage.values()))
    if problems and not chosen:
        # Starting again would delete checkpoints that lack only a file which the user may still have.
        raise StorageError(
            f"Run '{store.name}' cannot continue, because its frozen weights are damaged: {problems[0]}. "
            "Its checkpoints are kept. Put that file back from a copy of the run, or start again with --fresh."
        )
    return chosen


def first_sound(store: Store, choices: list[Manifest], group: Group) -> Manifest | None:
    return _inspector(store, group).first_sound(choices, warns=group.is_main)


def damage(folder: Store, files: dict[str, dict[str, Any]], group: Group) -> str | None:
    """Each rank checksums the files that it wrote, or its share of them where the worker count has changed."""
    mine = {name: facts for name, facts in files.items() if _writer(name) % group.world_size == group.rank}
    problem = manifests.file_damage(folder, mine, group.heartbeat.tick)
    return next(filter(None, group.exchange("checking a checkpoint", problem)), None)


def _inspector(store: Store, group: Group) -> Inspector:
    return Inspector(store, functools.partial(damage, group=group))


def _writer(name: str) -> int:
    match = _WRITER.search(name)
    return int(match[1]) if match else 0


def _warn_of_partial(name: str) -> None:
    warn(f"The checkpoint {name} is partial or damaged (it has no sound manifest), and is passed over.")
