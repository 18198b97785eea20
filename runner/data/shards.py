"""`runner.Shards`: data in many pieces, which the runner reads once and divides among the workers."""

import numbers
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from runner.common.errors import ConfigError
from runner.common.masking import masked
from runner.data.shard_samples import Decoder


class Shards(IterableDataset[Any]):
    """The way to train on more data than a machine holds. It goes wherever data does, in a DataLoader too.

    - `items` is a list, usually of files or URIs, that is the same on every rank.
    - `read(item)` yields the item's samples, in a fixed order.
    - `decode(sample)` does the costly and random work, on the rank that trains on the sample.
    - `shuffle` is how many samples are mixed at a time.
    """

    def __init__(
        self,
        items: Iterable[Any],
        read: Callable[[Any], Iterable[Any]],
        decode: Callable[[Any], Any] | None = None,
        shuffle: int = 0,
    ) -> None:
        self.items: list[Any] = _listed(items)
        if not callable(read):
            raise ConfigError(f"The `read` of runner.Shards must be a function of an item, not {reprlib.repr(read)}.")
        if decode is not None and not callable(decode):
            raise ConfigError(
                f"The `decode` of runner.Shards must be a function of a sample, not {reprlib.repr(decode)}."
            )
        if isinstance(shuffle, bool) or not isinstance(shuffle, numbers.Integral) or shuffle < 0:
            raise ConfigError(
                f"The `shuffle` of runner.Shards is how many samples are mixed at a time, such as 1000. It cannot be "
                f"{shuffle!r}."
            )
        self.read: Callable[[Any], Iterable[Any]] = read
        self.decode: Callable[[Any], Any] | None = decode
        self.shuffle: int = int(shuffle)
        self._decoder: Decoder = Decoder(_unchanged)

    def decoder(self) -> Decoder:
        """The same object from epoch to epoch, or persistent loader processes would not stay."""
        decode = _unchanged if self.decode is None else self.decode
        if self._decoder.func is not decode:
            self._decoder = Decoder(decode)
        return self._decoder

    def __iter__(self) -> Iterator[Any]:
        """Each decoded sample once, with nothing shuffled. The runner itself does not come this way."""
        process = get_worker_info()
        items = self.items[process.id :: process.num_workers] if process else self.items
        for item in items:
            for sample in samples_of(self.read, item):
                yield sample if self.decode is None else self.decode(sample)


def _unchanged(sample: Any) -> Any:
    return sample


def samples_of(read: Callable[[Any], Iterable[Any]], item: Any) -> Iterator[Any]:
    samples = read(item)
    is_iterable = isinstance(samples, Iterable) or hasattr(samples, "__getitem__")
    if not is_iterable or isinstance(samples, str | bytes | dict):
        raise ConfigError(
            f"The `read` of runner.Shards must yield an item's samples, or return a list of them. For {label(item)} "
            f"it returned a {type(samples).__name__}."
        )
    return iter(samples)


def label(item: Any) -> str:
    """An item, as messages name it. A URI's query may hold a signature, and is left out."""
    if not isinstance(item, str | os.PathLike):
        return masked(_SHORT.repr(item))
    return masked(f"'{without_query(str(item))}'")


def without_query(name: str) -> str:
    return name.partition("?")[0] if "://" in name else name


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200


def _listed(items: Iterable[Any]) -> list[Any]:
    if isinstance(items, str | bytes | os.PathLike):
        raise ConfigError(
            f"runner.Shards takes a list of items, not the single {label(items)}. Put one file in a list, and for a "
            "folder or a pattern write sorted(glob.glob(pattern))."
        )
    if isinstance(items, set | frozenset):
        raise ConfigError("runner.Shards takes a list of items. A set has no fixed order, so pass sorted(items).")
    if not isinstance(items, Iterable):
        raise ConfigError(f"runner.Shards takes a list of items, not a {type(items).__name__}.")
    listed = list(items)
    if not listed:
        raise ConfigError("runner.Shards was given no items. If they come from a pattern, it matches no file here.")
    return listed
