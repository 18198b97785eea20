"""What LightningCLI, or the script of a Hydra project, would build from a config."""

import importlib
from collections.abc import Iterable, Mapping
from types import MethodType, ModuleType
from typing import Any

from runner.common.log import say
from runner.config import calls
from runner.config.foreign import Foreign
from runner.config.instantiate import BadCall, instantiate, placing_errors
from runner.lightning.private import api

_HOMES = {"callbacks": "callbacks", "logger": "loggers", "profiler": "profilers"}


def build(cfg: Any, foreign: Foreign) -> tuple[Any, Any, dict[str, Any]]:
    """The module, its data, and the arguments for `run.fit`."""
    module = _module_or_data(cfg["model"])
    data = _module_or_data(_value(cfg, "datamodule" if "datamodule" in cfg else "data") or None)
    pl = api.package_of(module)
    if pl is None:  # which run.fit refuses
        return module, data, {}
    _give_optimizer(pl, module, cfg)
    block = _value(cfg, "trainer") or {}
    left_out = {*foreign.taken({"trainer": dict(block)}), *calls.OPTIONS}
    written = {name: block[name] for name in block if name not in left_out and block[name] is not None}
    for name in ("callbacks", "logger"):
        if name not in written and _value(cfg, name):
            written[name] = cfg[name]
    return module, data, {name: _argument(pl, name, value) for name, value in written.items()}


def _value(node: Any, name: str) -> Any:
    """`cfg.get` may be one of the user's keys."""
    return node[name] if name in node else None  # noqa: SIM401


def _module_or_data(node: Any) -> Any:
    """Where LightningCLI's script names the class, its config has the bare arguments. Ours adds the class_path."""
    if not isinstance(node, Mapping) or calls.CLASS_PATH not in node or calls.TARGET in node:
        return instantiate(node)
    call = {name: node[name] for name in node if name in (calls.CLASS_PATH, *calls.ARGUMENTS)}
    bare = {name: node[name] for name in node if name not in call}
    return instantiate(call | {"init_args": bare | dict(call.get("init_args") or {})})


def _argument(pl: ModuleType, name: str, value: Any) -> Any:
    if name not in _HOMES or (isinstance(value, str) and name == "profiler"):
        return instantiate(value)
    home = f"{pl.__name__}.{_HOMES[name]}"
    if isinstance(value, Mapping) and calls.name_of(value) is None:
        # Hydra's trees name each callback. One with no class is a leftover of a group that was not chosen.
        return [_built(value[key], [home]) for key in value if calls.name_of(value[key]) is not None]
    if isinstance(value, list):
        return [_built(each, [home]) for each in value]
    return _built(value, [home])


def _built(node: Any, homes: Iterable[str], *args: Any) -> Any:
    """LightningCLI takes a class's bare name, and a name alone for a class with no arguments."""
    if isinstance(node, str):
        node = {calls.CLASS_PATH: node}
    name = calls.name_of(node)
    if not calls.has_class_path(node) or "." in name:
        return instantiate(node, *args)
    for home in homes:
        if hasattr(importlib.import_module(home), name):
            return instantiate(dict(node) | {calls.CLASS_PATH: f"{home}.{name}"}, *args)
    raise BadCall(f"'class_path' is '{name}', which is not in {' or '.join(homes)}. Write its module before it.", name)


def _give_optimizer(pl: ModuleType, module: Any, cfg: Any) -> None:
    """LightningCLI's `optimizer` and `lr_scheduler` take the place of the module's `configure_optimizers`."""
    if not calls.is_clis_optimizer(cfg):
        return
    schedule = _value(cfg, "lr_scheduler")
    if api.is_overridden(pl, module, "configure_optimizers"):
        say(f"params.optimizer takes the place of {type(module).__name__}.configure_optimizers, as in LightningCLI.")

    @placing_errors(cfg)
    def configure_optimizers(self: Any) -> Any:
        optimizer = _built(cfg["optimizer"], ["torch.optim"], self.parameters())
        if not schedule:
            return optimizer
        # LightningCLI has a ReduceLROnPlateau that knows its monitor.
        is_plateau = (calls.name_of(schedule) or schedule) == "ReduceLROnPlateau"
        scheduler = _built(schedule, [f"{pl.__name__}.cli" if is_plateau else "torch.optim.lr_scheduler"], optimizer)
        monitor = {"monitor": scheduler.monitor} if hasattr(scheduler, "monitor") else {}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler} | monitor}

    module.configure_optimizers = MethodType(configure_optimizers, module)
