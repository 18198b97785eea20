"""A checkpoint's sharded tensors, through torch.distributed.checkpoint. A kept name's own file has stubs for them."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from propcache.api import cached_property
from torch.distributed import ProcessGroup
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh

from runner.checkpoint.private.dcp import Opener, Reader, writer_to
from runner.checkpoint.restoring import SHARD_STUB
from runner.common.nested import Key, dotted
from runner.device import serialization
from runner.storage import Store


def take_out(states: dict[str, Any]) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The states with stubs, and the tensors that those stand for."""
    shards: dict[str, torch.Tensor] = {}

    def stub(key: Key, value: Any) -> Any:
        if not isinstance(value, dtensor.DTensor):
            return value
        shards[dotted(key)] = value
        dim = getattr(value.placements[0], "dim", None)
        return {SHARD_STUB: (dotted(key), tuple(value.shape), value.dtype, dim)}

    return serialization.mapped(states, stub, marker=SHARD_STUB), shards


def write(shards: dict[str, torch.Tensor], opener: Opener, group: ProcessGroup | None) -> None:
    with _own_errors():
        dcp.save(shards, storage_writer=writer_to(opener), process_group=group)


@dataclass
class Filler:
    """Each rank of a mesh reads just its part, however many wrote. Without one, the tensors are whole."""

    folder: Store
    mesh: DeviceMesh | None

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self.folder)

    def __call__(self, state: Any, live: Mapping[str, Any] | None) -> Any:
        """`live` is a module's own state, whose tensors are read into where they fit."""
        shards = {}

        def fill(key: Key, value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            name, shape, dtype, dim = value[SHARD_STUB]
            target: Any = live.get(dotted(key)) if live else None
            if torch.is_tensor(target) and (target.shape, target.dtype) == (shape, dtype):
                shards[name] = target
            elif self.mesh is None:
                shards[name] = torch.empty(shape, dtype=dtype)
            else:
                placement = dtensor.Replicate() if dim is None else dtensor.Shard(dim)
                shards[name] = dtensor.empty(shape, dtype=dtype, device_mesh=self.mesh, placements=[placement])
            return shards[name]

        state = serialization.mapped(state, fill, marker=SHARD_STUB)
        if shards:
            with _own_errors():
                dcp.load(shards, storage_reader=self._reader, no_dist=True)
        return state


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            yield
    except dcp.CheckpointException as error:  # not an Exception, and every rank has every rank's
        raise next(iter(error.failures.values()))[0] from None
