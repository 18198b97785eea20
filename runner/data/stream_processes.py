"""A stream with state, in loader processes. Each sends its state along with its samples.

So what they have fetched ahead never counts, and a resume puts each process back where the run had got to in it.
"""

import contextlib
import itertools
import pickle
from collections import defaultdict, deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from torch.utils.data import IterableDataset, get_worker_info

from runner.data import contents, loader_workers, next_lap, own_generators, private
from runner.data.source import Source
from runner.device.rng import seed_cpu


class Place(TypedDict):
    """Where one process is. Checkpoints store these fields by name."""

    process: int
    chunks: int  # that it has read in this lap
    has_ended: bool
    state: Any  # None for the stream as the worker holds it
    generators: dict[str, Any]
    has_one_seed: bool  # for all processes, whose global generators then run on through the lap
    global_generators: Any  # in that case, once it has read
    # Until it has read, the state is the last lap's.
    was_left_early: bool
    used: int  # the samples after that state which the last lap had


class Position(TypedDict):
    """Where all of them are."""

    places: list[Place]  # in the order of their turns
    taken: int  # of the samples in the first one's next chunk


class _Chunk(NamedTuple):
    process: int
    samples: list[Any]  # none at the end of the process's lap
    place: bytes  # from before them. Pickled at once, since a state may be an object that reading goes on to change.


def beginning(source: Source, count: int, last_lap: Position | None = None) -> Position:
    """Of a lap. With `last_lap`, each process goes on with the state that it had then."""
    # One that shuffles before it takes its part needs one seed. Hugging Face shuffles with seeds of its own.
    may_shuffle = not private.is_hugging_face(source.dataset) and contents.mentions_shuffling(source.dataset)
    first = Place(
        process=0,
        chunks=0,
        has_ended=False,
        state=None,
        generators={},
        has_one_seed=may_shuffle,
        global_generators=None,
        was_left_early=False,
        used=0,
    )
    places = [first | {"process": at} for at in range(count)]
    if last_lap is None:
        return Position(places=places, taken=0)
    for turn, old in enumerate(last_lap["places"]):
        place = places[old["process"]]
        place["state"] = old["state"]
        place["generators"] = old["generators"]
        place["was_left_early"] = not old["has_ended"] if old["chunks"] else old["was_left_early"]
        place["used"] = old["used"]
        if turn == 0 and last_lap["taken"]:
            place["used"] += last_lap["taken"]
            place["was_left_early"] = True
    return Position(places=places, taken=0)


class StatefulProcesses:
    """Gives the samples in a DataLoader's order, in which the processes take turns with `size` samples each."""

    def __init__(self, source: Source, start: Position, *, seed: int, size: int, lap: int) -> None:
        self._source = source
        self._reading = _Reading(source.dataset, {each["process"]: each for each in start["places"]}, seed, size, lap)
        self._early: dict[int, deque[_Chunk]] = defaultdict(deque)  # torch's turns begin with process 0
        self._turns: deque[_Chunk] = deque()  # the next chunk of each process that has one
        self._ends: list[_Chunk] = []
        self._taken = start["taken"]

    def samples(self) -> Generator[Any, None, None]:
        with contextlib.ExitStack() as processes:
            self._start(processes)
            if self._draws_alike():
                processes.close()
                places = self._reading.places
                self._reading.places = {at: each | {"has_one_seed": False} for at, each in places.items()}
                self._start(processes)
            if len(self._turns) > 1:
                loader_workers.warn_if_alike(self._source, self._turns[0].samples, self._turns[1].samples)
            self._pass_the_turn()
            while self._turns:
                sample = self._turns[0].samples[self._taken]
                self._taken += 1
                self._pass_the_turn()
                yield sample

    def position(self) -> Position:
        """After the last sample that was handed out."""
        places = [pickle.loads(each.place) for each in (*self._turns, *self._ends)]
        return Position(places=places, taken=self._taken)

    def upcoming(self) -> list[list[Any]]:
        """The next samples of each process, by which a resume can check them all."""
        return [each.samples for each in self._turns]

    def _start(self, processes: contextlib.ExitStack) -> None:
        reading = self._reading
        options: dict[str, Any] = {"batch_size": None, "collate_fn": loader_workers.unchanged}
        self._chunks = loader_workers.read(self._source, reading, reading.seed, **options)
        processes.callback(self._chunks.close)
        for each in (self._early, self._turns, self._ends):
            each.clear()
        for process in reading.places:
            self._queue(process)

    def _draws_alike(self) -> bool:
        """Whether one seed gives the processes the same samples, as where they draw from the whole at random."""
        has_just_begun = all(each["has_one_seed"] and not each["chunks"] for each in self._reading.places.values())
        shortest = min((len(each.samples) for each in self._turns), default=0)
        firsts = [contents.fingerprint(each.samples[:shortest]) for each in self._turns]
        return has_just_begun and len(firsts) > 1 and len(set(firsts)) == 1

    def _pass_the_turn(self) -> None:
        if self._turns and self._taken >= len(self._turns[0].samples):
            self._taken = 0
            self._queue(self._turns.popleft().process)

    def _queue(self, process: int) -> None:
        while not self._early[process]:
            chunk = next(self._chunks)
            self._early[chunk.process].append(chunk)
        chunk = self._early[process].popleft()
        if chunk.samples:
            self._turns.append(chunk)
        else:
            self._ends.append(chunk)


@dataclass
class _Reading(IterableDataset[_Chunk]):
    """What a loader process does."""

    dataset: Any
    places: dict[int, Place]
    seed: int
    size: int
    lap: int

    def __iter__(self) -> Iterator[_Chunk]:
        info = get_worker_info()
        assert info
        place = self.places[info.id]
        if not place["has_ended"]:
            place = yield from self._read(place)
        yield _Chunk(info.id, [], pickle.dumps(place))

    def _read(self, place: Place) -> Generator[_Chunk, None, Place]:
        self._go_to(place)
        generators = own_generators.find(self.dataset)
        own_generators.restore(generators, place["generators"])
        # It is lazy, so what `__iter__` itself draws comes from the first chunk's seed.
        stream = next_lap.samples(self.dataset, may_be_spent=place["state"] is not None and not place["chunks"])
        stream = private.using_states_once(self.dataset, stream)
        while not place["has_ended"]:
            before = pickle.dumps(place)
            self._seed(place)
            samples = list(itertools.islice(stream, self.size))
            place = place | {
                "chunks": place["chunks"] + 1,
                "has_ended": len(samples) < self.size,
                "state": self.dataset.state_dict(),
                "generators": own_generators.states(generators),
                "global_generators": own_generators.global_states() if place["has_one_seed"] else None,
                "used": 0,
            }
            if samples:
                yield _Chunk(place["process"], samples, before)
        return place

    def _seed(self, place: Place) -> None:
        if not place["has_one_seed"]:
            seed_cpu(self.seed, "process", place["process"], place["chunks"])
        elif not place["chunks"]:
            seed_cpu(self.seed, "processes")
        else:  # a seed for each chunk would reach the processes at different points of one shuffle
            own_generators.put_global(*place["global_generators"])

    def _go_to(self, place: Place) -> None:
        if place["chunks"]:
            self.dataset.load_state_dict(place["state"])
        elif (place["state"] is not None or place["used"]) and not private.is_hugging_face(self.dataset):
            next_lap.carry(self.dataset, place["state"], was_left_early=place["was_left_early"], used=place["used"])
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(self.lap)
