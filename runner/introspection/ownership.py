"""Telling the user's code and objects from a library's, and from the runner's."""

import functools
import sys
from pathlib import Path

from runner.config import targets


def is_users(module: str) -> bool:
    names = getattr(sys.modules.get(module), "__dict__", {})
    if module == "__main__" and "__file__" not in names:  # a notebook
        return True
    return is_users_file(names.get("__file__") or "<none>")


@functools.cache
def is_users_file(file: str) -> bool:
    return targets.is_users(Path(file), [Path("/")])


def is_ours(value: object) -> bool:
    return type(value).__module__.startswith("runner.")
