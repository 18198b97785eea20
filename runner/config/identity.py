"""The settings that make a run the run that it is."""

import copy
import hashlib
import json
from collections.abc import Iterable
from typing import Any

from runner.common.nested import Key, assign, dotted, fetch, leaves

# Left out of the identity, so that a setting added by a later release renames no run.
_DEFAULTS: dict[str, object] = {
    "train.batch_size": None,
    "train.micro_batch": None,
    "train.epoch_steps": None,
    "train.shuffle": True,
    "train.drop_last": True,
    "train.precision": "fp32",
    "train.clip": None,
    "train.deterministic": True,
    "train.tf32": None,
    "train.compile": False,
    "train.graph": False,
    "train.shard": False,
    "train.shard_layers": [],
    "train.virtual_workers": None,
    "init.from": None,
    "init.state": "weights",
    "init.into": None,
    "init.match": "shape",
    "init.skip": [],
    "params": {},
    "stages": [],
    "seed": 0,
}
_SECTIONS = ("main", "seed", "params", "stages", "init", "train")
_UNSET = "(not set)"
# It is in the identity, and so in a derived name. But a run that has run out of memory goes on with another value.
MICRO_BATCH = "train.micro_batch"


def of(values: dict[str, Any], outside: dict[Key, str]) -> dict[str, Any]:
    """Dotted keys and their values. What the environment or the time decided stands as it was written."""
    values = copy.deepcopy(values)
    for key, text in outside.items():
        if key[0] in _SECTIONS and isinstance(fetch(values, key[:-1]), dict | list):
            assign(values, key, text)
    flat = {dotted(key): value for key, value in leaves({name: values[name] for name in _SECTIONS})}
    del flat["train.length"]
    flat = {key: value for key, value in flat.items() if key not in _DEFAULTS or value != _DEFAULTS[key]}
    return json.loads(json.dumps(without(flat, values["per_machine"])))


def digest(identity: dict[str, Any]) -> str:
    return hashlib.sha256(_canonical(identity).encode()).hexdigest()[:8]


def derived_name(stem: str, identity: dict[str, Any]) -> str:
    return f"{stem.replace('@', '-')}-{digest(identity)}"


def difference(old: dict[str, Any], new: dict[str, Any], exempt: Iterable[str] = ()) -> list[str]:
    """One line for each key whose value changed."""
    old = without(old, exempt)
    new = without(new, exempt)
    pairs = {key: [side.get(key, _DEFAULTS.get(key, _UNSET)) for side in (old, new)] for key in old | new}
    return [
        f"{key}: {_show(before)} -> {_show(after)}"
        for key, (before, after) in pairs.items()
        if _canonical(before) != _canonical(after) and key != "params"
    ]


def without(flat: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    prefixes = tuple(f"{name}." for name in names)
    return {key: value for key, value in flat.items() if not f"{key}.".startswith(prefixes)}


def _canonical(value: object) -> str:
    """The same text for 1 and 1.0, and for any order of keys."""
    same = json.loads(json.dumps(value), parse_float=_whole_if_exact)
    return json.dumps(same, sort_keys=True)


def _whole_if_exact(text: str) -> int | float:
    number = float(text)
    return int(number) if number % 1 == 0 else number


def _show(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
