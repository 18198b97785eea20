"""Noticing that an epoch's new stream has a seed of its own, which a lap that is under way cannot use."""

from runner.common.log import warn
from runner.data import own_generators
from runner.data.source import Source


class LaterSeeds:
    """Remembers the generators of the last new stream, as the user's code made them."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[own_generators.RandomGenerator, int]] = {}

    def look(self, source: Source, *, is_inside_a_lap: bool) -> None:
        """At a new stream, before anything is restored into it."""
        found = own_generators.find(source.dataset)
        now = {name: (part.value, own_generators.checksum(part.value)) for name, part in found.items()}
        pairs = [(self._last[name], now[name]) for name in now.keys() & self._last.keys()]
        self._last = now
        if is_inside_a_lap and any(old[0] is not new[0] and old[1] != new[1] for old, new in pairs):
            warn(
                f"This epoch's {source.name} has a random generator with another seed than the last epoch's. Under "
                "train.epoch_steps the lap goes on with the generator that it began with, so the new seed has no "
                "effect. To use it, leave train.epoch_steps unset, and let the stream end."
            )
