"""The values, functions and attributes of Python, NumPy and torch that draw no random number and call no user's code.

Given only plain values, each gives plain values. What is missing here only costs time, and what is wrongly here gives a
sample other numbers.
"""

import builtins
import itertools
import math
from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch

_DEPTH = 4
_NUMPY_SCALARS = {np.dtype(code).type for code in "?SU" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
SCALARS = frozenset(
    {bool, int, float, complex, str, bytes, range, NoneType, EllipsisType, *_NUMPY_SCALARS}
    | {torch.Tensor, torch.Size, torch.dtype, torch.device}
)
_ARRAYS = frozenset({np.ndarray, np.memmap})
_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})

_OF_PYTHON = """
    abs all any bool dict divmod enumerate float int isinstance len list max min range reversed round slice sorted str
    sum tuple zip AssertionError IndexError KeyError RuntimeError ValueError
"""
_OF_MATH = "ceil cos exp floor log pow sin sqrt"
_OF_BOTH = """
    abs arange clip concatenate cos exp eye flip full full_like linspace log log1p maximum mean minimum ones ones_like
    roll sign sin sqrt stack sum tanh where zeros zeros_like
"""
_OF_NUMPY = "array asarray ascontiguousarray expand_dims frombuffer ndarray"
_OF_TORCH = "as_tensor cat clamp from_numpy is_tensor tensor FloatTensor LongTensor Tensor"

_FUNCTIONS = [
    *(getattr(builtins, name) for name in _OF_PYTHON.split()),
    *(getattr(math, name) for name in _OF_MATH.split()),
    *(getattr(np, name) for name in (_OF_BOTH + _OF_NUMPY).split()),
    *(getattr(torch, name) for name in (_OF_BOTH + _OF_TORCH).split()),
    *_NUMPY_SCALARS,
    torch.nn.functional.one_hot,
]
FUNCTION_IDS = frozenset(map(id, _FUNCTIONS))

_ATTRIBUTES = """
    T abs add append argmax astype bool clamp clip clone contiguous copy detach dim div double dtype expand flatten flip
    float get half int item items keys long max mean min mul ndim numel numpy permute pow ravel repeat reshape roll
    shape size split sqrt squeeze std sub sum to tolist transpose unsqueeze values view
"""
ATTRIBUTES = frozenset(_ATTRIBUTES.split())


def are_plain(values: Sequence[Any], most: int) -> bool:
    """Whether they are numbers, texts, tensors and arrays, or containers with up to `most` such at each depth."""
    for _ in range(_DEPTH):
        kinds = set(map(type, values))
        if kinds <= SCALARS:
            return True
        if kinds & _ARRAYS and any(each.dtype.hasobject for each in values if type(each) in _ARRAYS):
            return False
        if not kinds - SCALARS - _ARRAYS <= _CONTAINERS:
            return False
        containers = values if kinds <= _CONTAINERS else [each for each in values if type(each) in _CONTAINERS]
        if sum(map(len, containers)) > most:
            return False
        values = list(itertools.chain.from_iterable(containers))
        if dict in kinds:
            values += [value for each in containers if type(each) is dict for value in each.values()]
    return False
