"""The order in which slices are added, against the same tree written as a recursion."""

import pytest

from runner.distributed import tree


def by_recursion(start, stop):
    """The left part is the largest power of two that leaves something for the right."""
    if stop - start == 1:
        return start
    middle = start + 2 ** ((stop - start - 1).bit_length() - 1)
    return by_recursion(start, middle), by_recursion(middle, stop)


@pytest.mark.parametrize("slices", [1, 2, 3, 6, 8, 13, 32])
def test_any_number_of_ranks_adds_the_same_pairs(slices):
    for ranks in range(1, slices + 1):
        for samples in (1, slices // 2 + 1, 100):
            own = [tree.own_slices(slices, samples, rank, ranks) for rank in range(ranks)]
            parts = [part for each in own for part in tree.subtrees(each)]
            sums = [by_recursion(part.start, part.start + part.size) for part in parts]
            for left, right in tree.additions(parts):
                sums[left] = sums[left], sums[right]
            assert sums[0] == by_recursion(0, min(slices, samples))
