"""A sweep's `repeats`: what differs between the trials of one point."""

import itertools
import json
import math

from runner.common.errors import ConfigError
from runner.config import merge
from runner.config.yaml_file import Document

_MOST = 10_000


class Repeats:
    """A count, which repeats over seeds, or keys with their values, which repeat over every combination."""

    def __init__(self, written: int | dict[str, object], document: Document) -> None:
        self._place = document.place(("repeats",))
        # Sorted, so that a trial's number does not depend on the order in which the keys are written.
        keys = sorted(written) if isinstance(written, dict) else []
        self.values = {key: _values(key, document) for key in keys}
        self.count = math.prod(map(len, self.values.values())) if isinstance(written, dict) else written
        if self.values and self.count > _MOST:
            raise ConfigError(f"{self._place}: 'repeats' makes {self.count:,} trials of each point. List fewer values.")

    @property
    def identity(self) -> int | dict[str, list[object]]:
        return self.values or self.count

    @property
    def keys(self) -> list[str]:
        return list(self.values) or (["seed"] if self.count > 1 else [])

    def all(self, seed: int) -> list[dict[str, object]]:
        """Each repeat's own values. `seed` is the config's."""
        if self.values:
            return [dict(zip(self.values, each, strict=True)) for each in itertools.product(*self.values.values())]
        if self.count > 1:
            return [{"seed": seed + repeat} for repeat in range(self.count)]
        return [{}]


def _values(key: str, document: Document) -> list[object]:
    part = document.part(("repeats", key))
    start = f"{part.place(())}: 'repeats.{key}'"
    values = merge.plain(list(part.value) if isinstance(part.value, range) else part.value, key)
    if not isinstance(values, list) or not values:
        raise ConfigError(f"{start} needs a list of values, as in repeats: {{params.fold: [0, 1, 2]}}.")
    if len(set(map(json.dumps, values))) < len(values):
        raise ConfigError(f"{start} has a value twice, and would train the same run twice.")
    return values
