"""`runner ls`: finding, filtering and sorting runs and sweeps."""

import math
import operator
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from runner.common.errors import ConfigError, RunnerError, nearest
from runner.common.log import warn
from runner.common.nested import dotted, leaves
from runner.records.run import RunDir
from runner.records.sweep import SweepDir
from runner.storage import Store, is_uri

Brief = dict[str, Any]
_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_COLUMNS = ("name", "state", "step", "progress", "created", "best")


def find(store: Store) -> list[Brief]:
    stores = [store] if RunDir(store).exists else list(map(store.child, store.names()))
    if not is_uri(store.location):
        return list(filter(None, map(_brief, stores)))
    with ThreadPoolExecutor(16) as pool:
        return list(filter(None, pool.map(_brief, stores)))


def _brief(store: Store) -> Brief | None:
    try:
        names = store.names()
        if RunDir.RECORD in names:
            return RunDir(store).brief()
        if SweepDir.RECORD in names:
            return SweepDir(store).brief()
    except RunnerError as error:
        warn(str(error))
    return None


def value(brief: Brief, key: str) -> object:
    """A column; a logged key, at its best if it is the run's metric and else at its latest; or a config's key."""
    best = brief["best"]
    if key == "best" or (best and key == best["metric"]):
        return best.get("mean", best["value"]) if best else None  # a sweep with repeats has a mean
    if key in _COLUMNS:
        return brief.get(key)
    if key in brief.get("values", {}):
        latest = brief["values"][key]
        return None if math.isnan(latest) else latest
    return next((each for at, each in leaves(brief.get("config", {})) if dotted(at) == key), None)


def select(
    briefs: list[Brief], states: Iterable[str], conditions: Iterable[str], order: str
) -> tuple[list[Brief], list[str]]:
    """The chosen ones in order, and the further keys that chose them. A leading minus sorts from the highest."""
    tests = [_condition(each) for each in conditions]
    key = order.removeprefix("-")
    keys = [each for each in dict.fromkeys([key, *(name for name, _ in tests)]) if each not in _COLUMNS]
    for name in keys:
        if briefs and all(value(each, name) is None for each in briefs):
            raise ConfigError(f"No run has a value for '{name}'.{nearest(name, _known_keys(briefs))}")
    wanted = set(states) or {each["state"] for each in briefs}
    chosen = [
        each for each in briefs if each["state"] in wanted and all(test(value(each, name)) for name, test in tests)
    ]
    ranked = [each for each in chosen if value(each, key) is not None]
    ranked.sort(key=lambda each: _numbers_first(value(each, key)), reverse=order.startswith("-"))
    return [*ranked, *(each for each in chosen if value(each, key) is None)], keys


def _known_keys(briefs: list[Brief]) -> list[str]:
    known: set[str] = set()
    for brief in briefs[:50]:
        known.update(brief.get("values", {}))
        known.update(dotted(at) for at, _ in leaves(brief.get("config", {})))
    return [*_COLUMNS, *sorted(known)]


def _numbers_first(found: object) -> tuple[int, float, str]:
    return (0, found, "") if isinstance(found, int | float) else (1, 0, str(found))


def _condition(text: str) -> tuple[str, Callable[[object], bool]]:
    match = re.fullmatch(r"\s*([^<>=!]+?)\s*(<=|>=|!=|<|>|==?)\s*([^<>=].*?)\s*", text)
    if not match:
        raise ConfigError(
            f"--where {text}: expected a key, one of {' '.join(_COMPARISONS)}, and a value, such as 'val/acc>0.9'."
        )
    key, sign, word = match.groups()
    compare = _COMPARISONS[sign.replace("==", "=")]
    needs_numbers = compare not in (operator.eq, operator.ne) and key not in ("name", "created")
    try:
        number = float(word)
    except ValueError:
        if needs_numbers:
            raise ConfigError(f"--where {text}: '{word}' is not a number.") from None
        return key, lambda found: found is not None and compare(str(found).lower(), word.lower())

    def test(found: object) -> bool:
        if found is None:
            return False
        if isinstance(found, int | float):
            return compare(found, number)
        if needs_numbers:
            raise ConfigError(f"--where {text}: '{key}' is {found!r} in one run, which is not a number.")
        return compare(str(found), word)

    return key, test
