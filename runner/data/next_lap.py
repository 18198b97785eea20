"""Giving a new copy of a stream the state in which the last lap left another, so that it goes on as that one would."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from runner.data import contents, own_generators, private
from runner.device.rng import seed_cpu


def carry(dataset: Any, state: Any, *, was_left_early: bool, used: int = 0) -> None:
    """`used` samples were read after `state` was taken. None is the state that the stream has."""
    if private.is_hugging_face(dataset):  # each of its iterators begins anew
        private.forget_states(dataset)
        return
    if state is not None:
        _load(dataset, state)
    if used:
        list(itertools.islice(samples(dataset, may_be_spent=state is not None), used))
        state = copy.deepcopy(dataset.state_dict())
    if was_left_early and state is not None and not _begins_anew(dataset):
        _load(dataset, state)


def samples(dataset: Any, *, may_be_spent: bool) -> Iterator[Any]:
    """The last lap's state may be that of a spent iterator, after which the next one begins anew."""
    for sample in dataset:
        may_be_spent = False
        yield sample
    if may_be_spent:
        yield from dataset


def _load(dataset: Any, state: Any) -> None:
    dataset.load_state_dict(copy.deepcopy(state))
    private.forget_states(dataset)


def _begins_anew(dataset: Any) -> bool:
    """Some streams go on only in the first iterator after a state is loaded, which this uses up."""
    _, second, third = (_peek(dataset) for _ in range(3))
    return second == third


def _peek(dataset: Any) -> int:
    seed_cpu(0, "peek")
    with own_generators.left_as_found(own_generators.find(dataset).values()):
        first = list(itertools.islice(dataset, 1))
        return contents.fingerprint(dataset.state_dict(), contents.fingerprint(first))
