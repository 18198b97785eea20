"""The random generators that a data set, a sampler or a collate function has of its own."""

import contextlib
import copy
import random
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from runner.common.seeds import derive
from runner.data import contents
from runner.device import serialization
from runner.introspection import accessors
from runner.introspection.walk import Part

T = TypeVar("T")
RandomGenerator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


def find(root: object) -> dict[str, Part]:
    """By a name that is the same in every process."""
    found: dict[str, Part] = {}
    for part in contents.parts(root):
        if accessors.is_own_generator(part.value):
            name = part.name
            while name in found:
                name += "'"
            found[name] = part
    return found


def state(generator: RandomGenerator) -> Any:
    read, _ = accessors.required(generator)
    return read()


def put(generator: RandomGenerator, saved: Any) -> None:
    _, write = accessors.required(generator)
    write(copy.deepcopy(saved))


def checksum(generator: RandomGenerator) -> int:
    return serialization.checksum(serialization.encode(state(generator), "a generator"))


def states(found: dict[str, Part]) -> dict[str, Any]:
    return {name: state(part.value) for name, part in found.items()}


def restore(found: dict[str, Part], saved: dict[str, Any]) -> None:
    for name in found.keys() & saved.keys():
        put(found[name].value, saved[name])


def global_states() -> tuple[Any, Any, Any]:
    """Of the generators that data draws from where it has none of its own."""
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def put_global(of_torch: Any, of_numpy: Any, of_python: Any) -> None:
    torch.set_rng_state(of_torch)
    np.random.set_state(of_numpy)
    random.setstate(of_python)


def seed(generator: RandomGenerator, *parts: int | str) -> None:
    number = derive(*parts)
    if isinstance(generator, torch.Generator):
        generator.manual_seed(number)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(number).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(number >> 31)
    else:
        generator.seed(number)


@contextlib.contextmanager
def left_as_found(found: Iterable[Part]) -> Iterator[None]:
    before = [(part.value, state(part.value)) for part in found]
    try:
        yield
    finally:
        for generator, saved in before:
            put(generator, saved)


def drawn_aside(items: Iterator[T], found: dict[str, Part]) -> Iterator[T]:
    """What making the items draws leaves no trace in the generators. What their user draws in between does."""
    aside = states(found)
    while True:
        with left_as_found(found.values()):
            restore(found, aside)
            item = next(items, None)
            aside = states(found)
        if item is None:
            return
        yield item
