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

from runner.data import loader_workers, own_generators
from runner.data.source import Source
from runner.device.rng import seed_cpu


class Place(TypedDict):
    """Where one process is. Checkpoints store these fields by name."""

    process: int
    chunks: int  # that it has read in this lap
    has_ended: bool
    state: Any  # None for the stream as the worker holds it
    generators: dict[str, Any]


class Position(TypedDict):
    """Where all of them are."""

    places: list[Place]  # in the order of their turns
    taken: int  # of the samples in the first one's next chunk


class _Chunk(NamedTuple):
    process: int
    samples: list[Any]  # none at the end of the process's lap
    place: bytes  # from before them. Pickled at once, since a state may be an object that reading goes on to change.


def beginning(count: int, last_lap: Position | None = None) -> Position:
    """Of a lap. With `last_lap`, each process goes on with the state that it had then."""
    places = [Place(process=at, chunks=0, has_ended=False, state=None, generators={}) for at in range(count)]
    for old in last_lap["places"] if last_lap else []:
        places[old["process"]].update({"state": old["state"], "generators": old["generators"]})
    return Position(places=places, taken=0)


class StatefulProcesses:
    """Gives the samples in a DataLoader's order, in which the processes take turns with `size` samples each."""

    def __init__(self, source: Source, start: Position, *, seed: int, size: int, lap: int) -> None:
        self._source = source
        self._start = start
        reading = _Reading(source.dataset, {each["process"]: each for each in start["places"]}, seed, size, lap)
        self._chunks = loader_workers.read(source, reading, seed, batch_size=None, collate_fn=loader_workers.unchanged)
        self._early: dict[int, deque[_Chunk]] = defaultdict(deque)  # torch's turns begin with process 0
        self._turns: deque[_Chunk] = deque()  # the next chunk of each process that has one
        self._ends: list[_Chunk] = []
        self._taken = start["taken"]

    def samples(self) -> Generator[Any, None, None]:
        with contextlib.closing(self._chunks):
            for place in self._start["places"]:
                self._queue(place["process"])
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
        process = place["process"]
        self._go_to(place)
        generators = own_generators.find(self.dataset)
        own_generators.restore(generators, place["generators"])
        stream = _lazily(self.dataset, may_be_spent=place["state"] is not None and not place["chunks"])
        while not place["has_ended"]:
            before = pickle.dumps(place)
            seed_cpu(self.seed, "process", process, place["chunks"])
            samples = list(itertools.islice(stream, self.size))
            place = Place(
                process=process,
                chunks=place["chunks"] + 1,
                has_ended=len(samples) < self.size,
                state=self.dataset.state_dict(),
                generators=own_generators.states(generators),
            )
            if samples:
                yield _Chunk(process, samples, before)
        return place

    def _go_to(self, place: Place) -> None:
        if place["state"] is None:
            return
        self.dataset.load_state_dict(place["state"])
        if not place["chunks"] and hasattr(self.dataset, "set_epoch"):  # the state is the last lap's
            self.dataset.set_epoch(self.lap)


def _lazily(dataset: Any, *, may_be_spent: bool) -> Iterator[Any]:
    """What `__iter__` itself draws comes from the first chunk's seed.

    The last lap's state may be that of a spent iterator, after which the next one begins anew.
    """
    for sample in dataset:
        may_be_spent = False
        yield sample
    if may_be_spent:
        yield from dataset
