"""How large ${...} would make a config. Each level of references can multiply it, so this is found out beforehand."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from omegaconf import DictConfig, ListConfig, OmegaConf

from runner.common.errors import ConfigError
from runner.common.nested import Key, dotted, fetch
from runner.config.yaml_file import MAX_BYTES, MAX_VALUES

_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(?:oc\.(?:select|dict\.values)\s*:\s*['\"]?)?([^\s${}:,'\"]+)['\"]?\s*[,}]")


class _Size(NamedTuple):
    values: int
    characters: int


class Budget:
    """What references may still add to a config."""

    def __init__(self, raw: dict[str, Any], place: Callable[[Key], str]) -> None:
        self._raw = raw
        self._place = place
        self._sizes: dict[Key, _Size] = {}
        written = _count(raw)
        # Values from Python have no limit of their own, and may be more already.
        self._values = MAX_VALUES - written if written <= MAX_VALUES else MAX_VALUES
        self._characters = 16 * MAX_BYTES

    def spend_ahead(self, key: Key) -> None:
        """For the value at `key`, as far as reading its references can tell."""
        try:
            size = self._size(key)
        except RecursionError:  # OmegaConf meets it too, and that is reported
            return
        self._values -= size.values - 1
        self._characters -= size.characters
        if self._values < 0:
            raise self._refusal(key, f"{MAX_VALUES:,} values")
        if self._characters < 0:
            raise self._refusal(key, "16 MiB of text")

    def check(self, key: Key, container: DictConfig | ListConfig) -> None:
        """For what reading cannot tell, such as a reference whose name is itself a reference."""
        waiting = [container]
        room = self._values + self._sizes.get(key, _Size(1, 0)).values - 1
        while waiting:
            node = waiting.pop()
            children = list(node.values() if isinstance(node, DictConfig) else node)
            room -= len(children)
            if room < 0:
                raise self._refusal(key, f"{MAX_VALUES:,} values")
            waiting += filter(OmegaConf.is_config, children)
        self._values = room

    def references(self, key: Key) -> list[Key]:
        """The keys that the text at `key` names, as far as reading it can tell."""
        targets = [self._locate(name, key) for name in _REFERENCE.findall(fetch(self._raw, key))]
        return [target for target in targets if target is not None]

    def _refusal(self, key: Key, limit: str) -> ConfigError:
        return ConfigError(
            f"{self._place(key)}: a config may hold at most {limit}, and with ${{...}} filled in, '{dotted(key)}' "
            "takes it beyond that. Put data in a file and name its path."
        )

    def _size(self, key: Key) -> _Size:
        if key not in self._sizes:
            self._sizes[key] = _Size(1, 0)  # for a cycle, which OmegaConf reports
            self._sizes[key] = self._measure(key, fetch(self._raw, key))
        return self._sizes[key]

    def _measure(self, key: Key, value: object) -> _Size:
        if isinstance(value, dict | list):
            names = value if isinstance(value, dict) else range(len(value))
            parts = [self._size((*key, name)) for name in names]
            return _Size(1 + sum(part.values for part in parts), sum(part.characters for part in parts))
        if not isinstance(value, str):
            return _Size(1, 0)
        parts = [self._size(target) for target in self.references(key)]
        return _Size(sum(part.values for part in parts) or 1, len(value) + sum(part.characters for part in parts))

    def _locate(self, name: str, holder: Key) -> Key | None:
        """The key that a reference in the value at `holder` names, if it is written in the config."""
        dots = len(name) - len(name.lstrip("."))
        key: Key | None = holder[:-dots] if dots else ()
        for part in re.findall(r"[^.\[\]]+", name):
            key = None if key is None else self._child(key, part)
        return key

    def _child(self, key: Key, part: str) -> Key | None:
        node = fetch(self._raw, key)
        if isinstance(node, str):  # the path leads through another reference
            whole = _REFERENCE.fullmatch(node)
            target = self._locate(whole[1], key) if whole else None
            return None if target is None else self._child(target, part)
        if isinstance(node, dict) and part in node:
            return (*key, part)
        if not part.isdecimal():
            return None
        number = int(part)
        in_list = isinstance(node, list) and number < len(node)
        in_mapping = isinstance(node, dict) and number in node
        return (*key, number) if in_list or in_mapping else None


def _count(value: object) -> int:
    if isinstance(value, dict):
        return 1 + sum(map(_count, value.values()))
    if isinstance(value, list):
        return 1 + sum(map(_count, value))
    return 1
