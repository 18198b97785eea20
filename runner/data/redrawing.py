"""Drawing the lap of one of torch's own samplers again, so that a checkpoint need not hold its indices."""

import hashlib
import io
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DistributedSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from runner.storage import Store

_FEWEST_INDICES = 10_000  # a shorter lap adds too little to a checkpoint to matter
_MOST_ROWS_FOR_AN_INDEX = 10  # beyond which storing the table would cost more than it saves
_FOLDER = "sampler"


class Table(NamedTuple):
    """What a sampler draws from: its weights, or a subset's indices. The run's directory holds it once."""

    name: str  # from its contents
    rows: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "Table":
        digest = hashlib.sha256(rows.dtype.str.encode())
        digest.update(rows.data)
        return cls(digest.hexdigest()[:32], rows)

    @classmethod
    def read(cls, store: Store, name: str) -> "Table | None":
        """None if it is missing or damaged."""
        try:
            table = cls.of(np.load(io.BytesIO(store.get(file_of(name)) or b"")))
        except (EOFError, ValueError):
            return None
        return table if table.name == name else None

    def write(self, store: Store) -> None:
        if Table.read(store, self.name) is None:
            buffer = io.BytesIO()
            np.save(buffer, self.rows)
            store.put(file_of(self.name), buffer.getvalue())


def file_of(table_name: str) -> str:
    return f"{_FOLDER}/{table_name}.npy"


class Recipe(NamedTuple):
    """All that a draw depends on. A cursor holds it as a dict."""

    kind: str
    arguments: dict[str, Any]
    length: int
    generator: torch.Tensor  # its state before the draw
    has_own_generator: bool
    table: str | None
    checksum: int = 0  # of the indices, by which another version of torch is found to draw otherwise


def checksum(indices: np.ndarray) -> int:
    return zlib.crc32(indices.astype(np.int64, copy=False).data)


def describe(sampler: Any) -> tuple[Recipe | None, Table | None]:
    """Before it draws. There is no recipe for a sampler with code of its own, which may depend on anything."""
    kind, arguments = _arguments(sampler)
    if not kind or len(sampler) <= _FEWEST_INDICES:
        return None, None
    table = table_of(sampler)
    if kind in ("weighted", "subset") and table is None:
        return None, None
    own = getattr(sampler, "generator", None)
    state = (own or torch.default_generator).get_state()
    return Recipe(kind, arguments, len(sampler), state, own is not None, table.name if table else None), table


def _arguments(sampler: Any) -> tuple[str, dict[str, Any]]:
    if _draws_as(sampler, WeightedRandomSampler):
        return "weighted", {"num_samples": int(sampler.num_samples), "replacement": bool(sampler.replacement)}
    if _draws_as(sampler, SubsetRandomSampler):
        return "subset", {}
    if _draws_as(sampler, RandomSampler):
        arguments = {"num_samples": int(sampler.num_samples), "replacement": bool(sampler.replacement)}
        return "random", arguments | {"size": len(sampler.data_source)}
    if type(sampler) is DistributedSampler:
        names = ("num_replicas", "rank", "shuffle", "seed", "drop_last", "epoch", "num_samples", "total_size")
        return "distributed", {name: int(getattr(sampler, name)) for name in names} | {"size": len(sampler.dataset)}  # type: ignore[arg-type]
    return "", {}


def _draws_as(sampler: Any, stock: Any) -> bool:
    return getattr(type(sampler), "__iter__", None) is stock.__iter__


def table_of(sampler: Any) -> Table | None:
    """A copy, since training may change the sampler's own."""
    if _draws_as(sampler, WeightedRandomSampler):
        rows = sampler.weights
    elif _draws_as(sampler, SubsetRandomSampler):
        rows = sampler.indices
    else:
        return None
    if len(rows) > _MOST_ROWS_FOR_AN_INDEX * len(sampler):
        return None
    if isinstance(rows, torch.Tensor):
        if not rows.is_cpu or rows.dtype == torch.bfloat16:  # which another generator draws from, or NumPy lacks
            return None
        rows = rows.detach().numpy()
    rows = np.array(rows)
    return Table.of(rows) if rows.ndim == 1 and rows.dtype.kind in "iuf" else None


def draw(recipe: Recipe, table: Table | None) -> np.ndarray:
    """With a sampler of its own, so the user's and all generators stay as they are."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.set_state(recipe.generator)
        return np.fromiter(_sampler(recipe, table), np.int64, recipe.length)


def _sampler(recipe: Recipe, table: Table | None) -> Any:
    generator = torch.default_generator if recipe.has_own_generator else None
    arguments = dict(recipe.arguments)
    if table is not None and recipe.kind == "subset":
        return SubsetRandomSampler(table.rows.tolist(), generator)
    if table is not None:
        weighted = WeightedRandomSampler([], generator=generator, **arguments)
        weighted.weights = torch.from_numpy(table.rows)  # the constructor would change their precision
        return weighted
    indices: Any = range(arguments.pop("size"))
    if recipe.kind == "random":
        return RandomSampler(indices, generator=generator, **arguments)
    distributed: DistributedSampler[int] = DistributedSampler(indices, num_replicas=1, rank=0)
    vars(distributed).update(arguments)
    return distributed
