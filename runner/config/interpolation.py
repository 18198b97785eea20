"""Resolving ${...} with OmegaConf, noting which values came from the environment or the time."""

import copy
import os
import re
from collections.abc import Callable, Set
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import omegaconf
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from runner.common import job_folder, secrets
from runner.common.errors import ConfigError, nearest
from runner.common.nested import Key, assign, dotted, fetch, leaves, within
from runner.config import outputs, scalars
from runner.config.expansion import Budget

# These are served under private names, so a user's own use of OmegaConf is left as it was.
_OUTSIDE = re.compile(r"(?<!\\)\$\{\s*(?:oc\.(?=env))?(env|env\.text|now|hydra)\s*:")
_NO_DEFAULT = object()


@dataclass
class Resolved:
    """A config's values with every ${...} filled in, and what came from outside its files."""

    values: dict[str, Any]
    outside: dict[Key, str]  # the text, as written, of each value that the environment or the time decided
    secret: set[Key] = field(default_factory=set)  # those of them that must not be stored
    variables: set[str] = field(default_factory=set)


@dataclass
class _Lookup:
    now: datetime
    used: bool = False
    variables: set[str] = field(default_factory=set)


_lookup: ContextVar[_Lookup] = ContextVar("lookup")


def _env(name: str, default: object = _NO_DEFAULT) -> object:
    lookup = _lookup.get()
    lookup.used = True
    lookup.variables.add(name)
    if name in os.environ:
        secrets.note_variables([name])
        # A number is a number only if nothing is lost: 007 and 1.10 stay text.
        text = os.environ[name]
        value = scalars.read(text)
        exact = isinstance(value, bool) or str(value) == text or (isinstance(value, float) and "e" in text)
        return value if exact else text
    if default is _NO_DEFAULT:
        raise ConfigError(f"the environment variable {name} is not set")
    return default


def _env_text(name: str, default: object = _NO_DEFAULT) -> str | None:
    """As OmegaConf's own `oc.env`."""
    value = _env(name, default)
    return os.environ.get(name, None if value is None else str(value))


def _hydra(name: str) -> str:
    """The other names were filled in when Hydra composed its tree."""
    if name == "runtime.output_dir":
        return outputs.MARK
    if name != "runtime.cwd":
        raise ConfigError("outside Hydra's own files, only runtime.output_dir and runtime.cwd are known")
    _lookup.get().used = True
    # A job's folder has another path on each node. Every worker starts in its own copy.
    return "." if job_folder.root(os.getcwd()) else os.getcwd()


def _now(pattern: object = "") -> str:
    _lookup.get().used = True
    return _lookup.get().now.strftime(str(pattern) or "%Y%m%d-%H%M%S")


def _register(name: str, resolver: Callable[..., object]) -> None:
    # OmegaConf 2.4 renamed the function. In 2.3, the new name belongs to an older one.
    is_older = omegaconf.__version__.startswith("2.3.")
    register = OmegaConf.register_new_resolver if is_older else OmegaConf.register_resolver
    register(name, resolver, replace=True)


_register("runner.env", _env)
_register("runner.env.text", _env_text)
_register("runner.hydra", _hydra)
_register("runner.now", _now)


def resolve(
    raw: dict[str, Any],
    place: Callable[[Key], str],
    now: datetime | None = None,
    only: Key = (),
    final: Set[tuple[Key, str]] = frozenset(),
) -> Resolved:
    """Fill in the values under `only`. Those in `final` stay as they are, and others may refer to them."""
    resolved = Resolved(copy.deepcopy(raw), {})
    marked = [(key, text) for key, text in leaves(raw, lists=True) if needs_resolving(text)]
    pending = [each for each in marked if each not in final]
    if not pending:
        return resolved
    private = copy.deepcopy(raw)
    for key, text in final & set(marked):
        assign(private, key, text.replace("${", "\\${").replace("???", "?"))
    budget = Budget(raw, place)
    for key, text in pending:
        budget.spend_ahead(key)
        assign(private, key, _OUTSIDE.sub(r"${runner.\1:", text))
        try:
            OmegaConf.create([fetch(private, key)])
        except OmegaConfBaseException as error:
            raise ConfigError(f"{place(key)}: '{dotted(key)}' {_explain(error, key, text, raw)}") from None
    tree = OmegaConf.create(private)
    now = now or datetime.now()
    for key, text in pending:
        if not within(key, only):
            continue
        lookup = _Lookup(now)
        _lookup.set(lookup)
        try:
            value = fetch(tree, key)
            if OmegaConf.is_config(value):
                budget.check(key, value)
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except (OmegaConfBaseException, RecursionError) as error:
            key, cause = _first_to_fail(key, error, tree, dict(pending), budget)
            raise ConfigError(f"{place(key)}: '{dotted(key)}' {_explain(cause, key, fetch(raw, key), raw)}") from None
        assign(resolved.values, key, value)
        if lookup.used:
            resolved.outside[key] = text
            resolved.variables |= lookup.variables
            if any(name in os.environ and secrets.is_secret(name, os.environ[name]) for name in lookup.variables):
                resolved.secret.add(key)
    return resolved


def _first_to_fail(
    key: Key, error: Exception, tree: object, untried: dict[Key, str], budget: Budget
) -> tuple[Key, Exception]:
    """A value may fail only because one that it refers to does, perhaps in another file. That one is at fault."""
    if isinstance(error, RecursionError) or "Recursive interpolation" in str(error):  # a circle has no first
        return key, error
    untried.pop(key, None)
    for target in budget.references(key):
        for inner in [each for each in untried if within(each, target)]:
            try:
                fetch(tree, inner)
            except OmegaConfBaseException as cause:
                return _first_to_fail(inner, cause, tree, untried, budget)
            except RecursionError:
                break
    return key, error


def needs_resolving(value: object) -> bool:
    return isinstance(value, str) and ("${" in value or value == "???")


def _explain(error: Exception, key: Key, text: str, raw: dict[str, Any]) -> str:
    if isinstance(error, MissingMandatoryValue) and text == "???":
        return f"has no value. Give it one, as in {dotted(key)}=..."
    reason = str(error).splitlines()[0].rpartition("while resolving interpolation: ")[2].rstrip(".")
    missing = re.search(r"Interpolation key '(.*)' not found", reason)
    hint = nearest(missing[1], [dotted(key) for key, _ in leaves(raw)]) if missing else ""
    if reason.startswith("Unsupported interpolation type"):
        hint = " If a module of yours registers it for Hydra, name that in hydra.imports."
    return f"is {text!r}: {reason}.{hint}"
