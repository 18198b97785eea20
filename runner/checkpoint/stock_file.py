"""Reading a file that another program saved, without running the code that its pickled objects name.

A stock Trainer pickles whatever the module's hyperparameters are. torch's safe loader is given an inert stand-in for
each class that it does not know, so the rest of the file can be read.
"""

import argparse
import pathlib
import pickle
import re
import zipfile
from typing import Any

import numpy as np
import torch

from runner.checkpoint import frozen
from runner.common.errors import ConfigError
from runner.common.nested import Key, dotted
from runner.device import serialization
from runner.storage import Store

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_THEIR_TYPES = ("hparams_type", "datamodule_hparams_type")
# The loader puts items only into a real dict.
_DICT_SUBCLASS = re.compile(r".*(dict|munch|box|cfgnode)", re.I)


class _Foreign:
    """In the place of an object, or of a call's result. It holds the object's state, and does nothing."""

    label = ""
    state: Any = None

    def __new__(cls, *arguments: object) -> "_Foreign":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _ForeignDict:
    def __new__(cls, *arguments: object) -> Any:
        return {}


class _Member(_Foreign):
    """What `getattr` gives, by which a method or a nested class is pickled. It may be called in its turn."""

    label = "method or nested class"


def _member(*arguments: object) -> type:
    return _Member


class _Unreadable(Exception):
    """Its arguments are the place and the class of an object that only its own code could make."""


def read(folder: Store, name: str, label: str) -> dict[str, Any]:
    """All that a stock Trainer needs to continue. `label` is the file as the user knows it."""
    try:
        content = frozen.load_whole(folder, name, _load)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError, TypeError, IndexError, KeyError):
        raise ConfigError(
            f"init.from cannot read {label}: it is damaged, or holds objects that the safe loader refuses."
        ) from None
    if not isinstance(content, dict) or not {"state_dict", "pytorch-lightning_version"} <= content.keys():
        raise ConfigError(
            f"init.state=all continues a run or a Lightning checkpoint, and {label} is neither. "
            "Leave out init.state=all to start from its weights."
        )
    if not {"optimizer_states", "lr_schedulers"} <= content.keys():
        raise ConfigError(
            f"{label} holds only weights, with no optimizer's state, as after save_weights_only=True. "
            "Leave out init.state=all to start from them."
        )
    for key in _THEIR_TYPES:
        content.pop(key, None)
    for key in _HYPERPARAMETERS:
        if key in content:
            content[key] = _readable_among(content[key])
    for state in content["lr_schedulers"]:  # OneCycleLR once saved one of its own methods, which it builds again
        for key in [key for key, value in state.items() if value is _Member]:
            del state[key]
    try:
        return serialization.decode(_plain(content, ()))
    except _Unreadable as error:
        key, kind = error.args
        raise ConfigError(
            f"{label} holds a pickled {kind} at '{dotted(key)}', and loading it would run code. If you trust the "
            "file, open it with torch.load(..., weights_only=False), make that entry plain data, and save it again."
        ) from None


def weights(folder: Store, name: str) -> dict[str, Any]:
    """Those of a Lightning checkpoint, whatever else it holds."""
    content = frozen.load_whole(folder, name, _load)
    if not isinstance(content, dict) or "pytorch-lightning_version" not in content:
        raise pickle.UnpicklingError
    try:
        return _plain(content.get("state_dict", {}), ())
    except _Unreadable:
        raise pickle.UnpicklingError from None


def _load(folder: Store, name: str) -> Any:
    with folder.reader(name) as file:
        is_archive = zipfile.is_zipfile(file)  # files from before torch 1.6 are not
        file.seek(0)
        if not is_archive:
            return torch.load(file, map_location="cpu", weights_only=True)
        unknown = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        harmless = _harmless()
        allowed = [(harmless.get(each) or _stand_in(each), each) for each in unknown]
        with torch.serialization.safe_globals([*allowed, _Member, *_number_types()]):
            # torch maps only by name, and the local copy of a remote file has none of its own.
            return torch.load(f"/dev/fd/{file.fileno()}", map_location="cpu", weights_only=True, mmap=True)


def _harmless() -> dict[str, Any]:
    """Plain data that the loader does not know. A schedule that uses NumPy leaves its numbers in the optimizer."""
    makers = {"scalar": np.float64().__reduce__()[0], "_reconstruct": np.empty(0).__reduce__()[0]}
    known: dict[str, Any] = {"numpy.dtype": np.dtype, "numpy.ndarray": np.ndarray}
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        known |= {f"{module}.{name}": maker for name, maker in makers.items()}
    for module in ("pathlib", "pathlib._local"):
        known[f"{module}.PosixPath"] = pathlib.PosixPath
    return known | {"argparse.Namespace": argparse.Namespace, "builtins.getattr": _member}


def _number_types() -> list[Any]:
    codes = np.typecodes["AllInteger"] + np.typecodes["Float"] + "?U"
    return list({type(np.dtype(code)) for code in codes})


def _stand_in(name: str) -> type:
    if _DICT_SUBCLASS.fullmatch(name) and name.partition(".")[0] not in ("builtins", "typing"):
        return type("ForeignDict", (_ForeignDict,), {})
    return type("Foreign", (_Foreign,), {"label": name})


def _readable_among(hyperparameters: Any) -> dict[str, Any]:
    """The module is built from the config, so these serve only a hook that looks at them."""
    values = _unwrapped(hyperparameters)
    if not isinstance(values, dict):
        return {}
    readable = {}
    for name, value in values.items():
        try:
            readable[name] = _plain(value, ())
        except _Unreadable:
            continue
    return readable


def _unwrapped(value: Any) -> Any:
    """What OmegaConf's containers and values hold. Hydra leaves its lists in an optimizer's groups, as `betas`."""
    if isinstance(value, _Foreign) and value.label.startswith("omegaconf.") and isinstance(value.state, dict):
        return value.state.get("_content", value.state.get("_val", value))
    return value


def _plain(value: Any, key: Key) -> Any:
    """Containers are changed in place, so that a module's state keeps the versions of its layers."""
    value = _unwrapped(value)
    if isinstance(value, argparse.Namespace):
        _plain(vars(value), key)
    elif isinstance(value, dict):
        for name in list(value):
            _plain(name, key)
            value[name] = _plain(value[name], (*key, name))
    elif type(value) in (list, tuple):
        return type(value)(_plain(each, (*key, at)) for at, each in enumerate(value))
    elif isinstance(value, _Foreign | type):
        raise _Unreadable(key, getattr(value, "label", "class"))
    return value
