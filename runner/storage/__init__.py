"""A run's files, in a folder or an object store."""

import os

from runner.common import arguments
from runner.storage.base import FORMAT, Store, is_uri, on_progress
from runner.storage.local import LocalStore

__all__ = ["FORMAT", "LocalStore", "Store", "is_uri", "on_progress", "open_store"]


def open_store(location: str | os.PathLike[str]) -> Store:
    if not arguments.is_path(location):
        arguments.refuse("The location", location, "a path or a URI")
    location = os.fspath(location)
    if not is_uri(location):
        return LocalStore(location)
    from runner.storage.remote import RemoteStore  # a run in a folder needs none of it

    return RemoteStore(location)
