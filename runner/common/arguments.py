"""Refusing an argument of the wrong type at the Python API, with what it accepts."""

import os
from typing import Any, NoReturn

from runner.common.errors import ConfigError


def refuse(what: str, value: object, accepted: str) -> NoReturn:
    """Only the type is shown, since the value may be large or secret."""
    given = "None" if value is None else f"of type {type(value).__name__}"
    raise ConfigError(f"{what} is {given}: expected {accepted}.")


def check(what: str, value: object, kinds: Any, accepted: str) -> None:
    if not isinstance(value, kinds):
        refuse(what, value, accepted)


def check_flags(**flags: object) -> None:
    """Text is refused, since 'false' would count as true."""
    for name, value in flags.items():
        if isinstance(value, str | list | tuple | dict):
            refuse(f"'{name}'", value, "True or False")


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and isinstance(os.fspath(value), str)
