"""A sample of a `runner.Shards` between `read` and `decode`: packed, so that it can go to any rank or process."""

import functools
import io
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from runner.common.errors import ConfigError, may_pass

_MOST_STAND_INS = 16


class Packed(NamedTuple):
    """One sample that has been read."""

    item: int  # its item's place in the lap
    number: int  # its own place in that item
    label: str  # of the item
    data: bytes
    spares: tuple["Packed", ...] = ()  # from other batches, in case no sample of this one can be decoded


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch would pickle all of the tensor that a row is a view of, and slowly."""
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return NotImplemented
        try:
            return torch.from_numpy, (value.numpy(),)
        except (TypeError, RuntimeError):  # NumPy has no such type
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def pack(sample: Any, item: int, number: int, label: str) -> Packed:
    data = io.BytesIO()
    try:
        _Pickler(data, pickle.HIGHEST_PROTOCOL).dump(sample)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"Sample {number} of {label} cannot be sent to the worker that trains on it: {error}. Have `read` yield "
            "plain values, such as bytes, arrays and dicts, and build anything else in `decode`."
        ) from None
    return Packed(item, number, label, data.getvalue())


class Decoder(functools.partial[Any]):
    """`decode`, as a data set whose index is a packed sample.

    It is a partial because the searches for generators and for changes look inside those, and not inside our objects.
    """

    def __getitem__(self, packed: Packed) -> Any:
        try:
            return self(pickle.loads(packed.data))
        except Exception as error:
            if not may_pass(error):  # which, from a loader process, is told by the text's last line
                error.add_note(f"(in decoding sample {packed.number} of {packed.label})")
            raise

    def stand_ins(self, batch: list[Packed]) -> Iterator[list[Packed]]:
        """What to try in the place of a batch that cannot be decoded."""
        for each in [*batch[:_MOST_STAND_INS], *batch[0].spares]:
            yield [each] * len(batch)
