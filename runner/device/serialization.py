"""State as data that torch's safe loader reads back, and checksums of it."""

import base64
import collections
import copy
import io
import pathlib
import pickle
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from runner.common.errors import ConfigError
from runner.common.nested import Key
from runner.config.params import Params
from runner.device import dtensors

_TAG = "__runner_type__"
_SAFE = (type(None), bool, int, float, complex, str, torch.Size, torch.dtype, torch.device)
_FACTORIES: dict[str, type] = {kind.__name__: kind for kind in (list, dict, set, int, float)}
_DECODERS: dict[str, Callable[..., Any]] = {
    "array": lambda data, dtype, shape: data.numpy().copy().view(dtype).reshape(shape),
    "scalar": lambda data, dtype, shape: data.numpy().view(dtype)[0],
    "bytes": base64.b64decode,
    "deque": collections.deque,
    "defaultdict": lambda factory, items: collections.defaultdict(_FACTORIES[factory], items),
    "path": pathlib.Path,
    "range": range,
}


class Unstorable(ConfigError):
    """A value that a checkpoint cannot hold."""


def encode(value: Any, where: str) -> Any:
    """Tag what the safe loader would refuse. A value that needs no tag keeps its form."""
    kind = type(value)
    if kind in _SAFE:
        return value
    if dtensors.is_sharded(value):
        return value.detach()
    if isinstance(value, torch.Tensor):
        is_plain = kind is torch.Tensor and not value.requires_grad
        return value if is_plain else value.detach().as_subclass(torch.Tensor)
    if kind in (list, tuple, set):
        return kind(item if type(item) in _SAFE else encode(item, f"{where}.{at}") for at, item in enumerate(value))
    if isinstance(value, collections.defaultdict) and has_plain_default(value):
        return _tagged("defaultdict", value.default_factory.__name__, encode(dict(value), where))  # type: ignore[union-attr]
    if isinstance(value, Mapping):
        # A copy keeps the `_metadata` of a module's state.
        plain = copy.copy(value) if kind in (collections.OrderedDict, collections.Counter) else {}
        items = Params.to_dict(value) if isinstance(value, Params) else value
        for key in items:
            plain[_key(key, where)] = encode(items[key], f"{where}.{key}")  # type: ignore[index]
        return plain
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return _tagged("array" if isinstance(value, np.ndarray) else "scalar", data, value.dtype.str, value.shape)
    if kind is bytes:
        return _tagged("bytes", base64.b64encode(value).decode())
    if kind is collections.deque:
        return _tagged("deque", encode(list(value), where), value.maxlen)
    if isinstance(value, pathlib.Path):
        return _tagged("path", str(value))
    if kind is range:
        return _tagged("range", value.start, value.stop, value.step)
    raise Unstorable(
        f"Cannot save '{where}', a {kind.__name__}: a checkpoint holds only tensors, arrays, numbers, text and "
        "plain containers, so that loading one runs no code. Return those from state_dict."
    )


def has_plain_default(value: collections.defaultdict[Any, Any]) -> bool:
    return value.default_factory in _FACTORIES.values()


def _key(key: object, where: str) -> object:
    key = key.item() if isinstance(key, np.generic) else key
    if type(key) not in _SAFE and not (type(key) is tuple and all(type(part) in _SAFE for part in key)):
        raise Unstorable(f"Cannot save '{where}': it has a {type(key).__name__} as a key.")
    return key


def _tagged(tag: str, *parts: Any) -> dict[str, Any]:
    return {_TAG: (tag, *parts)}


def decode(value: Any) -> Any:
    def untagged(_: Key, part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        tag, *arguments = part[_TAG]
        return _DECODERS[tag](*map(decode, arguments))

    return mapped(value, untagged, marker=_TAG)


def mapped(value: Any, change: Callable[[Key, Any], Any], *, marker: str | None = None, key: Key = ()) -> Any:
    """A copy of encoded state, in which `change` has replaced each tensor, and each dict that has the key `marker`.

    torch's pytree would drop the versions of the layers, which a module's state has as an attribute.
    """
    if type(value) in (list, tuple):
        return type(value)(
            item if type(item) in _SAFE else mapped(item, change, marker=marker, key=(*key, at))
            for at, item in enumerate(value)
        )
    if not isinstance(value, dict):
        return change(key, value) if isinstance(value, torch.Tensor) else value
    if marker is not None and marker in value:
        return change(key, value)
    rebuilt = copy.copy(value)
    for name, item in value.items():
        rebuilt[name] = mapped(item, change, marker=marker, key=(*key, name))
    return rebuilt


def without_archive(value: Any) -> bytes:
    """In torch's plain format, which `torch.load` reads too, but cannot map."""
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=False)
    return buffer.getvalue()


def checksum(value: Any, crc: int = 0) -> int:
    """Equal for equal bits. For comparing ranks and steps; files have a stronger one."""
    if isinstance(value, torch.Tensor):
        return _tensor_checksum(dtensors.local(value.detach()).detach(), crc)
    if isinstance(value, Mapping):
        return checksum([(key, value[key]) for key in value], crc)
    if isinstance(value, set):
        return checksum(sorted(map(repr, value)), crc)
    if isinstance(value, list | tuple | collections.deque):
        crc = checksum(len(value), crc)
        for item in value:
            crc = checksum(item, crc)
        return crc
    return zlib.crc32(repr(value).encode() if type(value) in _SAFE else pickle.dumps(value), crc)


def _tensor_checksum(tensor: torch.Tensor, crc: int) -> int:
    crc = checksum((str(tensor.dtype), *tensor.shape), crc)
    return zlib.crc32(host_bytes(tensor), crc)


def host_bytes(tensor: torch.Tensor) -> memoryview:
    """Its values in order. They are copied only if they do not already lie so on the host."""
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    flat = dense.cpu().resolve_conj().reshape(-1)
    if flat.stride() != (1,):
        flat = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat)
    return flat.view(torch.uint8).numpy().data
