"""What training data carries from one lap to the next without a `state_dict`: generators, and plain attributes.

A resume restores them twice. At the end of set-up, the objects that set-up has made get what they had before the
epoch began, so the code at the top of the epoch finds what it would have found, and has the last word. Inside an
epoch, the data that the epoch then asks for gets what it had at the checkpoint.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import Sampler

from runner.common.clock import Clock
from runner.common.log import warn
from runner.data import contents, own_generators
from runner.data.attribute_watch import Watch, attributes
from runner.data.cursor import Cursor
from runner.data.source import Source
from runner.data.stream import Stream
from runner.introspection import accessors, variables
from runner.introspection.accessors import GENERATORS, has_state
from runner.introspection.walk import Part

_MOST_ROOTS = 32
_REMEDY = "Give it state_dict and load_state_dict, and pass it to run.keep unless it is a stream."


class _Generator(NamedTuple):
    value: own_generators.RandomGenerator
    first_checksum: int


class _Holder(NamedTuple):
    reference: weakref.ref[Any]
    identities: dict[str, int]  # of its attributes, at the end of set-up


class Carried:
    """Finds such state, notes it in the cursor, and puts it back on a resume."""

    def __init__(self, cursor: Cursor, clock: Clock, is_kept: Callable[[object], bool]) -> None:
        self.cursor = cursor
        self.clock = clock
        self._is_kept = is_kept
        # What set-up has made, by a name that is the same in every attempt.
        self._generators: dict[str, _Generator] = {}
        self._holders: dict[str, _Holder] = {}
        self._names: dict[str, set[str]] = {}  # of each holder's attributes that are carried
        # Of the epoch's data, by their place in it.
        self._source: Source | None = None
        self._watches: dict[str, Watch] = {}
        self._checksums: dict[str, int] = {}
        self._strays: list[tuple[Any, int]] = []  # what the last epoch changed, and set-up did not make

    def end_set_up(self, roots: dict[str, Any]) -> None:
        """`roots` are data that the trainer was given, which no variable may name."""
        for name, thing in _made_by_set_up(roots):
            if accessors.is_own_generator(thing):
                self._generators[name] = _Generator(thing, own_generators.checksum(thing))
            elif _is_holder(thing) and type(thing).__weakrefoffset__:
                identities = {key: id(each) for key, each in attributes(thing).items()}
                self._holders[name] = _Holder(weakref.ref(thing), identities)
        for name, saved in self.cursor.before_epoch.items():
            if name in self._generators:
                own_generators.put(self._generators[name].value, saved)
            elif name in self._holders:
                Watch(self._holders[name].reference()).put(saved)
                self._names[name] = set(saved)
            else:
                warn(f"Set-up no longer makes {name}, so its state is lost and the resume may not be exact.")

    def begin_epoch(self) -> None:
        """Notes what the top of the next epoch finds."""
        source = self._source
        cursor = self.cursor
        if source is None:  # in this attempt, nothing has run since the restore
            return
        for name, (generator, first) in self._generators.items():
            has_moved = name in cursor.before_epoch or own_generators.checksum(generator) != first
            if has_moved and not self._is_kept(generator):
                cursor.before_epoch[name] = own_generators.state(generator)
        if source.iterable and cursor.offset:  # the lap goes on, and a resume reads it again from its start
            return
        self._settle_samplers()
        for name, (reference, identities) in self._holders.items():
            for watch in self._watches.values():
                if watch.holder is reference():
                    self._names.setdefault(name, set()).update(watch.names)
            if self._names.get(name) and reference() is not None:
                cursor.before_epoch[name] = Watch(reference(), self._names[name]).values(identities)
        self._strays = [(thing, _checksum(thing)) for thing in self._changed() if not self._is_known(thing)]

    def connect(self, source: Source, *, restores: bool) -> None:
        """`restores` where the data is to be as it was at the checkpoint."""
        cursor = self.cursor
        earlier = {id(each.holder): each for each in self._watches.values()}
        self._source = source
        self._watches = {name: earlier.get(id(each)) or Watch(each) for name, each in _holders(source).items()}
        self._checksums = {name: own_generators.checksum(part.value) for name, part in source.generators.items()}
        for watch in self._watches.values():
            for name, (reference, _) in self._holders.items():
                if reference() is watch.holder:
                    watch.carry(self._names.get(name, ()))
            if not source.iterable:
                watch.begin()
        self._warn_of_strays(source)
        if restores:
            own_generators.restore(source.generators, cursor.generators)
            for name, values in cursor.attributes.items():
                if name in self._watches:
                    self._watches[name].put(values)

    def begin_lap(self) -> None:
        """Of a stream, which a resume inside the lap must start as it starts now."""
        for watch in self._watches.values():
            watch.begin()
        self._note_attributes()

    def end_lap(self) -> None:
        for watch in self._watches.values():
            self._settle(watch)
            name = watch.held_iterator()
            if name and self._source and not self._source.workers:
                warn(
                    f"{type(watch.holder).__name__}.{name} is an iterator that goes on from lap to lap, and a resume "
                    "will start it again. Give the stream state_dict and load_state_dict."
                )
        self._note_attributes()

    def before_save(self) -> None:
        if self._source is None:
            return
        if not self.clock.in_epoch:
            self.begin_epoch()
        unkept = {name: part for name, part in self._source.generators.items() if not self._is_kept(part.value)}
        self.cursor.generators = own_generators.states(unkept)
        self._settle_samplers()

    def _warn_of_strays(self, source: Source) -> None:
        in_use = [part.value for part in source.generators.values()]
        in_use += [watch.holder for watch in self._watches.values()]
        for thing, checksum in self._strays:
            if any(thing is each for each in in_use) and _checksum(thing) == checksum:
                remedy = "Pass it to run.keep." if accessors.is_own_generator(thing) else _REMEDY
                warn(
                    f"A {type(thing).__name__} in {source.name} carries state from one epoch to the next, and a "
                    f"resume between epochs will lose it. {remedy}"
                )
        self._strays = []

    def _settle_samplers(self) -> None:
        if self._source and not self._source.iterable:
            for watch in self._watches.values():
                self._settle(watch)
            self._note_attributes()

    def _settle(self, watch: Watch) -> None:
        blocker = watch.settle()
        if blocker is None:
            return
        # What happens only in the first lap is setting up, which a resume does again.
        if watch.note_blocked(self.cursor.lap):
            warn(
                f"{type(watch.holder).__name__} changes from lap to lap, and '{blocker}' cannot be saved, so a resume "
                f"will lose those changes. {_REMEDY}"
            )

    def _note_attributes(self) -> None:
        self.cursor.attributes = {name: watch.values() for name, watch in self._watches.items() if watch.names}

    def _changed(self) -> Iterator[Any]:
        assert self._source
        for name, part in self._source.generators.items():
            is_seeded = any(part.value is getattr(each, "generator", None) for each in self._source.samplers)
            if not is_seeded and own_generators.checksum(part.value) != self._checksums[name]:
                yield part.value
        yield from (watch.holder for watch in self._watches.values() if watch.names)

    def _is_known(self, thing: object) -> bool:
        made: list[object] = [each.value for each in self._generators.values()]
        made += [each.reference() for each in self._holders.values()]
        is_streams = self._source is not None and self._source.iterable and self._source.stateful  # which saves them
        return is_streams or self._is_kept(thing) or any(thing is each for each in made)


def _made_by_set_up(roots: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Data and generators, and all that they hold."""

    def is_root(value: object) -> bool:
        return variables.is_data(value) or issubclass(type(value), (Stream, *GENERATORS)) or _is_holder(value)

    things = variables.walk(variables.in_scope(), lambda each: variables.is_users_object(each) and not is_root(each))
    found = itertools.islice(((name, thing) for name, thing in things if is_root(thing)), _MOST_ROOTS)
    seen = set()
    names = set()
    for root_name, root in [*roots.items(), *found]:
        for path, value, _ in contents.parts(root):
            if id(value) not in seen and (accessors.is_own_generator(value) or _is_holder(value)):
                name = f"{root_name}.{path}".rstrip(".") + f" ({type(value).__name__})"
                while name in names:
                    name += "'"
                seen.add(id(value))
                names.add(name)
                yield name, value


def _is_holder(value: object) -> bool:
    """A sampler, or something of the user's that can be iterated."""
    kind = type(value)
    is_users = variables.is_users_object(value) and hasattr(kind, "__iter__")
    return issubclass(kind, Sampler) or (is_users and not issubclass(kind, dict | list | tuple | set))


def _holders(source: Source) -> dict[str, Any]:
    if not source.iterable:
        samplers = [] if any(map(has_state, source.samplers)) else source.samplers
        return {f"sampler {at}": each for at, each in enumerate(samplers) if _is_holder(each)}
    if source.stateful:
        return {}
    return {part.name: part.value for part in contents.parts(source.dataset) if _is_holder(part.value)}


def _checksum(thing: Any) -> int:
    if accessors.is_own_generator(thing):
        return own_generators.checksum(thing)
    return contents.fingerprint(attributes(thing))


class LateGenerators:
    """Looks, after each of two batches, for a generator that the data set made while it was read, and goes on using."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.made: dict[str, Part] | None = None

    def look(self) -> bool:
        """Returns whether to look again."""
        found = own_generators.find(self.source.contents)
        if self.made is None:
            self.made = {name: part for name, part in found.items() if name not in self.source.generators}
            return bool(self.made)
        if any(name in found and found[name].value is part.value for name, part in self.made.items()):
            warn(
                f"{self.source.name} makes a random generator while it is read, so a resume cannot restore it and "
                "will not be exact. Make the generator in __init__."
            )
        return False
