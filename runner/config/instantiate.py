"""Building the objects that `_target_` and `class_path` name."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from runner.common.errors import ConfigError, nearest
from runner.common.nested import leaves
from runner.config import calls, hints
from runner.config.params import foreign_of, live_of


class BadCall(ConfigError):
    """Something that a config names cannot be found, or cannot be called with those arguments."""

    def __init__(self, message: str, name: str = "", argument: str | None = None) -> None:
        super().__init__(message)
        self.name = name
        self.argument = argument


def instantiate(node: Any, *args: Any, **kwargs: Any) -> Any:
    """Build what a mapping's `_target_` or `class_path` names, as in `runner.instantiate(cfg.opt, net.parameters())`.

    Inner mappings are built first, and other values come back as plain data. `args` and `kwargs` are further arguments.
    In the mapping, `_args_` gives positional arguments, and `_partial_: true` returns a function to call later.
    """
    with placing_errors(node):
        return _build(node, args, kwargs, Any, as_omegaconf=foreign_of(node).hydra)


@contextlib.contextmanager
def placing_errors(cfg: object) -> Iterator[None]:
    """Begin a BadCall with its file and line. It is looked for by name, since a list's items do not know their keys."""
    try:
        yield
    except BadCall as error:
        live = live_of(cfg)
        places = live.places or {}
        # A bare name has been given its module by now.
        named = [key for key, name in calls.named(live.values) if f".{error.name}".endswith(f".{name}")]
        blocks = [(*key[:-1], *part) for key in named for part in ((), *zip(calls.ARGUMENTS))]
        for key in [(*block, error.argument) for block in blocks] if error.argument else named:
            if key in places:
                raise ConfigError(f"{places[key]}: {error}") from None
        raise


def _build(node: Any, args: tuple[Any, ...], kwargs: dict[str, Any], hint: Any, *, as_omegaconf: bool) -> Any:
    """`hint` annotates the parameter that the result is for. `as_omegaconf` is Hydra's way with plain mappings."""
    if isinstance(node, list):
        return [_build(item, (), {}, Any, as_omegaconf=as_omegaconf) for item in node]
    if not isinstance(node, Mapping):
        return node
    if calls.has_class_path(node):
        return _from_class_path(node, args, kwargs, hint)
    if calls.TARGET in node or calls.TARGET in kwargs:
        return _from_target(node, args, kwargs, as_omegaconf)
    return {
        name: _build(node[name], (), {}, Any, as_omegaconf=as_omegaconf) for name in node if name not in kwargs
    } | kwargs


def _from_target(node: Mapping[Any, Any], args: tuple[Any, ...], kwargs: dict[str, Any], as_omegaconf: bool) -> Any:
    written = {name: node[name] for name in node if name not in kwargs}
    options: dict[str, Any] = {name: (written | kwargs).get(name) for name in calls.OPTIONS}
    if options["_convert_"]:
        as_omegaconf = options["_convert_"] == "none"
    values = {}
    for name, value in written.items():
        built = (
            _plain(value) if options["_recursive_"] is False else _build(value, (), {}, Any, as_omegaconf=as_omegaconf)
        )
        is_data = options["_recursive_"] is False or calls.name_of(value) is None
        values[name] = _as_omegaconf(built) if as_omegaconf and is_data and isinstance(built, dict) else built
    values = {name: value for name, value in (values | kwargs).items() if name not in calls.OPTIONS}
    args = (*values.pop("_args_", ()), *args)
    name = options[calls.TARGET]
    return _call(name, _resolve(name, calls.TARGET), args, values, later=bool(options["_partial_"]))


def _from_class_path(node: Mapping[Any, Any], args: tuple[Any, ...], kwargs: dict[str, Any], hint: Any) -> Any:
    name = node[calls.CLASS_PATH]
    if problem := calls.problem(node):
        raise ConfigError(problem)
    target = hints.class_named(name, hint) or _resolve(name, calls.CLASS_PATH)
    annotations = hints.of_parameters(target)
    values: dict[str, Any] = {}
    for part in calls.ARGUMENTS:
        written = node[part] if node.get(part) else {}
        values |= {key: _argument(written[key], annotations.get(key, Any)) for key in written if key not in kwargs}
    return _call(name, target, args, values | kwargs, later=hints.wants_factory(hint, target))


def _argument(value: Any, hint: Any) -> Any:
    """One of `init_args`, as its parameter's annotation has it."""
    if calls.has_class_path(value) and hints.wants_mapping(hint):
        return _plain(value)
    if isinstance(value, str) and hints.wants_object(hint, value):  # short for a class with no arguments
        value = {calls.CLASS_PATH: value}
    elif isinstance(value, Mapping) and calls.name_of(value) is None and (kind := hints.only_class(hint)):
        arguments = value if value and set(value) <= set(calls.ARGUMENTS) else {"init_args": value}
        value = {calls.CLASS_PATH: kind.__name__, **arguments}
    if calls.name_of(value) is not None:
        return _build(value, (), {}, hint, as_omegaconf=False)
    if isinstance(value, Mapping):
        value = {name: _argument(value[name], hints.of_item(hint, name)) for name in value}
    elif isinstance(value, list):
        value = [_argument(item, hints.of_item(hint, index)) for index, item in enumerate(value)]
    return hints.converted(value, hint, lambda name: _resolve(name, "init_args"))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(value[name]) for name in value}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _as_omegaconf(mapping: dict[Any, Any]) -> Any:
    """Code that was written for Hydra reads such an argument's keys as attributes."""
    from omegaconf import OmegaConf

    texts = [leaf for _, leaf in leaves(mapping, lists=True) if isinstance(leaf, str)]
    if any("${" in text for text in texts):  # it is resolved, and would be resolved again
        return mapping
    return OmegaConf.create(mapping, flags={"allow_objects": True})


def _call(name: str, target: Any, args: tuple[Any, ...], values: dict[str, Any], *, later: bool) -> Any:
    _check_arguments(name, target, args, values, later)
    return functools.partial(target, *args, **values) if later else target(*args, **values)


def _resolve(name: str, key: str) -> Any:
    first, *rest = name.replace(":", ".").split(".")
    if not rest and key == calls.CLASS_PATH:
        raise BadCall(f"'{key}' is '{name}', and no such class fits its place. Write its module before it.", name)
    found = importlib.import_module(first)
    for part in rest:
        is_package = inspect.ismodule(found) and hasattr(found, "__path__")
        if hasattr(found, part):
            found = getattr(found, part)
        elif is_package and importlib.util.find_spec(f"{found.__name__}.{part}"):
            found = importlib.import_module(f"{found.__name__}.{part}")
        else:
            raise BadCall(f"'{key}' is '{name}', but there is no '{part}'.{nearest(part, dir(found))}", name)
    return found


def _check_arguments(
    name: str, target: Callable[..., object], args: tuple[object, ...], values: dict[str, object], later: bool
) -> None:
    try:
        signature = inspect.signature(target)
    except (TypeError, ValueError):
        return
    bind = signature.bind_partial if later else signature.bind
    try:
        bind(*args, **values)
    except TypeError as error:
        unknown = [key for key in values if key not in signature.parameters]
        open_ended = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        if unknown and not open_ended:
            hint = nearest(str(unknown[0]), signature.parameters)
            raise BadCall(f"'{name}' takes no argument '{unknown[0]}'.{hint}", name, unknown[0]) from None
        raise BadCall(f"'{name}' cannot be built from the config: {error}.", name) from None
