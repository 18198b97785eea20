"""The two ways in which a config names something to call: Hydra's `_target_`, and jsonargparse's `class_path`."""

from collections.abc import Iterator, Mapping
from typing import Any

from runner.common.nested import Key, fetch, leaves

TARGET = "_target_"
CLASS_PATH = "class_path"
OPTIONS = (TARGET, "_partial_", "_recursive_", "_convert_")  # which are no arguments
ARGUMENTS = ("init_args", "dict_kwargs")


def has_class_path(node: object) -> bool:
    """A user's own key may be named `class_path` too, beside other keys or for a file of classes."""
    if not isinstance(node, Mapping) or CLASS_PATH not in node or TARGET in node:
        return False
    if any(name in node for name in ARGUMENTS):
        return True
    name = node[CLASS_PATH]
    is_dotted = isinstance(name, str) and all(part.isidentifier() for part in name.split("."))
    return len(node) == 1 and is_dotted and not name.endswith((".txt", ".json", ".csv", ".yaml", ".yml", ".names"))


def name_of(node: object) -> Any:
    """What a mapping names, or None."""
    if not isinstance(node, Mapping):
        return None
    return node[CLASS_PATH] if has_class_path(node) else node.get(TARGET)


def is_clis_optimizer(params: Mapping[Any, Any]) -> bool:
    """Whether `optimizer` is LightningCLI's, which takes the place of `configure_optimizers`."""
    written = params["optimizer"] if "optimizer" in params else None  # noqa: SIM401, since `get` may be a key
    return has_class_path(written) or (isinstance(written, str) and CLASS_PATH in params["model"])


def named(params: object) -> Iterator[tuple[Key, Any]]:
    """Each `_target_` and `class_path`, by its key in the config."""
    for key, value in leaves(params, ("params",), lists=True):
        if key[-1] == TARGET or (key[-1] == CLASS_PATH and has_class_path(fetch(params, key[1:-1]))):
            yield key, value


def problem(node: Mapping[Any, Any]) -> str | None:
    """What is wrong with the keys of a mapping that has a `class_path`."""
    for name in node:
        if name not in (CLASS_PATH, *ARGUMENTS):
            return f"'{name}' stands beside the class_path {node[CLASS_PATH]}. An argument goes under 'init_args'."
        if name in ARGUMENTS and not isinstance(node[name], Mapping | None):
            return f"'{name}' of {node[CLASS_PATH]} is {node[name]!r}: expected keys and values."
    return None
