"""The one order in which the slices' gradients are added: neighbours in pairs, then those sums in pairs, and so on."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from runner.common import seeds


class Subtree(NamedTuple):
    """The sum of `size` slices from `start` on. Its size is a power of two, and divides its start."""

    start: int
    size: int


def push(stack: list[Subtree], subtree: Subtree) -> int:
    """Add the next subtree to those before it. Returns how many times the last two were then joined."""
    stack.append(subtree)
    joins = 0
    while len(stack) > 1 and _are_siblings(*stack[-2:]):
        right = stack.pop()
        stack[-1] = Subtree(stack[-1].start, 2 * right.size)
        joins += 1
    return joins


def _are_siblings(left: Subtree, right: Subtree) -> bool:
    return left.size == right.size and left.start % (2 * left.size) == 0


def own_slices(slices: int, samples: int, rank: int, world_size: int) -> range:
    """The numbers of a rank's slices. In a batch of fewer samples than slices, the last slices have none."""
    return range(min(slices, samples))[seeds.share(slices, rank, world_size)]


@functools.cache
def subtrees(numbers: range) -> tuple[Subtree, ...]:
    """What is left once a rank has added up all that it can of these slices."""
    stack: list[Subtree] = []
    for number in numbers:
        push(stack, Subtree(number, 1))
    return tuple(stack)


def additions(parts: Iterable[Subtree]) -> list[tuple[int, int]]:
    """How to finish the tree: add each pair's second part to its first, in turn. Part 0 is then the whole sum."""
    stack: list[Subtree] = []
    places: list[int] = []
    pairs = []
    for place, part in enumerate(parts):
        places.append(place)
        for _ in range(push(stack, part)):
            pairs.append((places[-2], places[-1]))
            places.pop()
    while len(places) > 1:  # the number of slices is no power of two
        pairs.append((places[-2], places[-1]))
        places.pop()
    return pairs
