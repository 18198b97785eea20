"""Stored tensors that are read only when they are used, so that a model can be loaded or exported part by part."""

import errno
import functools
import pickle
import weakref
import zipfile
from collections.abc import Callable, Iterable
from typing import IO, Any

import safetensors
import torch

from runner.checkpoint import files, frozen, stock_file
from runner.checkpoint.restoring import SHARD_STUB, Origin
from runner.common.errors import ConfigError
from runner.device import serialization
from runner.device.private import pytree
from runner.records.manifests import Manifest
from runner.storage import Store

_Tensor: Any = torch.Tensor
_NEED_NO_VALUES = (_Tensor.shape.__get__, _Tensor.dtype.__get__, _Tensor.ndim.__get__, _Tensor.size, _Tensor.dim)


class Unread(torch.Tensor):
    """It knows its shape and type. Any other use, as by a module's load hook, reads it and keeps what was read."""

    load: Callable[[], torch.Tensor]
    value: torch.Tensor | None

    @classmethod
    def of(cls, shape: Iterable[int], dtype: torch.dtype, load: Callable[[], torch.Tensor]) -> "Unread":
        tensor: Any = torch.empty(tuple(shape), dtype=dtype, device="meta").as_subclass(cls)
        tensor.load = load
        tensor.value = None
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _NEED_NO_VALUES:
            return super().__torch_function__(function, types, args, kwargs)
        args, kwargs = pytree.tree_map_only(cls, _kept_value, (args, kwargs or {}))
        return function(*args, **kwargs)


def _kept_value(tensor: Unread) -> torch.Tensor:
    tensor.value = read(tensor)
    return tensor.value


def read(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor on the host. Its memory is free again once the caller drops it."""
    if not isinstance(tensor, Unread):
        return tensor
    return tensor.load() if tensor.value is None else tensor.value


def in_checkpoint(store: Store, manifest: Manifest, kinds: Iterable[str]) -> dict[str, Any]:
    """The states of these kinds, by name. Sharded tensors come whole."""
    items = files.read(store, manifest, kinds=kinds, lazily=True)
    return {name: _left_unread(item.state, item.origin) for name, item in items.items()}


def weights(store: Store, manifest: Manifest) -> dict[str, torch.Tensor]:
    """As `files.weights`."""
    return files.weights_in(manifest, in_checkpoint(store, manifest, (*files.WEIGHT_KINDS, "parameter")))


def in_file(folder: Store, name: str) -> dict[str, Any]:
    """The weights in a file that `init.from` names."""
    try:
        if name.endswith(".safetensors"):
            return _Safetensors(folder.reader(name)).tensors()
        try:
            content = frozen.load_whole(folder, name, _torch_file)
        except pickle.UnpicklingError:  # a stock Trainer pickles its module's hyperparameters beside the weights
            return stock_file.weights(folder, name)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, safetensors.SafetensorError) as error:
        cause = str(error)
        if isinstance(error, pickle.UnpicklingError):
            cause = "it is damaged, or holds objects that the safe loader refuses"
        elif isinstance(error, EOFError) or getattr(error, "errno", None) == errno.EINVAL:  # a seek before its start
            cause = "it has been cut short"
        raise ConfigError(f"init.from cannot read weights from {folder.child(name).label}: {cause}.") from None
    return content.get("state_dict", content) if isinstance(content, dict) else {}


def _torch_file(folder: Store, name: str) -> Any:
    origin = Origin()

    def note(storage: Any, saved_on: str) -> Any:
        origin.mapped[storage.data_ptr()] = storage
        return storage

    with folder.reader(name) as file:
        can_be_mapped = zipfile.is_zipfile(file)  # files from before torch 1.6 cannot
        file.seek(0)
        if not can_be_mapped:
            return torch.load(file, map_location="cpu", weights_only=True)
        content = torch.load(_path_of(file), map_location=note, weights_only=True, mmap=True)
    origin.keep_shared_pages(content)
    return _left_unread(content, origin, has_shards=False)


def _left_unread(state: Any, origin: Origin, *, has_shards: bool = True) -> Any:
    def copied(tensor: torch.Tensor) -> torch.Tensor:
        copy = tensor.detach().clone()
        origin.drop_pages(tensor)
        return copy

    def stand_in(_: object, value: Any) -> Any:
        if isinstance(value, dict):
            _, shape, dtype, _ = value[SHARD_STUB]
            return Unread.of(shape, dtype, functools.partial(origin.fill, value, None))
        if origin.is_mapped(value) and not value.is_quantized:
            return Unread.of(value.shape, value.dtype, functools.partial(copied, value))
        return value

    return serialization.mapped(state, stand_in, marker=SHARD_STUB if has_shards else None)


class _Safetensors:
    """The library maps the file, and frees the pages that were read only as it closes it. So each read opens it."""

    def __init__(self, file: IO[bytes]) -> None:
        weakref.finalize(self, file.close)
        self._path = _path_of(file)

    def tensors(self) -> dict[str, Any]:
        tensors = {}
        with safetensors.safe_open(self._path, "pt") as opened:
            names = opened.keys()
            for name in names:
                view = opened.get_tensor(name)
                tensors[name] = Unread.of(view.shape, view.dtype, functools.partial(self._read, name))
        return tensors

    def _read(self, name: str) -> torch.Tensor:
        with safetensors.safe_open(self._path, "pt") as opened:
            return opened.get_tensor(name).clone()


def _path_of(file: IO[bytes]) -> str:
    """Files are mapped by name, and the local copy of a remote one has none of its own."""
    return f"/dev/fd/{file.fileno()}"
