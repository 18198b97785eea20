"""Reading YAML into plain values, remembering where each one was written."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from runner.common.errors import ConfigError, nearest
from runner.common.log import warn
from runner.common.nested import Key, dotted, fetch, within
from runner.config import scalars

MAX_BYTES = 1 << 20
MAX_VALUES = 20_000  # after aliases are expanded
MAX_DEPTH = 32
REPLACE = "!replace"  # the tag of a mapping that takes the place of earlier files', and is not merged with it
_QUOTE_BANG = "Put quotes around a value that starts with !"


@dataclass(frozen=True)
class Origin:
    """Where and how a value was written."""

    place: str  # "file:line", or the override as it was typed
    word: str | None = None  # an unquoted scalar, as it was typed
    replaces: bool = False
    is_foreign: bool = False  # in a file that was not written for the runner
    typed: str | None = None  # a whole override, for Hydra to read


class Replacement(dict[Any, Any]):
    """A mapping that `dump` writes with the tag REPLACE."""


@dataclass
class Document:
    """Plain values, with the origin of each."""

    value: Any = None
    origins: dict[Key, Origin] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)  # that it was read from
    # For a config with a computed layer or a Hydra tree, which each new override may change.
    recipe: "Recipe | None" = None
    # Texts that a stored run has resolved already, with their keys. A ${ in one of them is only text.
    final: frozenset[tuple[Key, str]] = frozenset()
    is_from_hydra: bool = False

    def place(self, key: Key) -> str:
        """Where a key was written, or else its closest parent."""
        return self.origin(key).place

    def origin(self, key: Key) -> Origin:
        while key not in self.origins:
            key = key[:-1]
        return self.origins[key]

    def part(self, key: Key) -> "Document":
        origins = {inner[len(key) :]: origin for inner, origin in self.origins.items() if within(inner, key)}
        return Document(fetch(self.value, key), {(): Origin(self.place(key))} | origins)


@dataclass(frozen=True)
class Recipe:
    """What it takes to make a computed layer or Hydra's tree again, under further overrides."""

    files: Document
    folder: Path  # where the function's module is
    overrides: tuple[tuple[str, Document], ...] = ()
    hydra_folder: Path | None = None  # of the file that names the tree
    replaced: tuple[Key, ...] = ()  # the mappings that a file has tagged with REPLACE
    composed: dict[Any, Any] = field(default_factory=dict, compare=False)  # Hydra's trees so far

    def __getstate__(self) -> dict[str, Any]:
        """A config is sent to each worker, which has no use for other trials' trees."""
        return vars(self) | {"composed": {}}


class _Loader(yaml.BaseLoader):
    """Leaves untagged scalars untyped, for `scalars.read`."""

    DEFAULT_SCALAR_TAG = "?"  # type: ignore[misc]


def existing(path: str | os.PathLike[str], kind: str) -> Path:
    file = Path(path).expanduser()
    if not file.exists():
        hint = nearest(file.name, sorted(other.name for other in file.parent.glob("*.y*ml")))
        raise ConfigError(f"{file}: no such {kind} file.{hint}")
    return file


def read_file(path: Path, label: str) -> Document:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{label}: cannot read this file: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{label}: a config may be at most 1 MiB. Put data in a file and name its path.")
    return parse(data, label)


def parse(source: bytes | str, label: str, *, lines: bool = True) -> Document:
    builder = _Builder(label, lines)
    try:
        node = yaml.compose(source, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{builder.at(error.problem_mark)}: {_explain(error, source)}.") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{label}: not UTF-8 text: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise ConfigError(f"{label}: nested more than {MAX_DEPTH} levels deep.") from None
    builder.origins[()] = Origin(label)
    return Document(builder.build(node, ()) if node else None, builder.origins)


def _explain(error: yaml.MarkedYAMLError, source: bytes | str) -> str:
    text = f"bad YAML: {error.problem}"
    if error.context and error.context_mark:
        text += f" ({error.context} from line {error.context_mark.line + 1})"
    if "'\\t'" in text:
        text += ". YAML allows no tabs here; use spaces"
    if "'`'" in text:
        text += ". Remove any ``` lines that came with a copy from Markdown, or quote a value that starts with `"
    if "\u00a0".encode() in (source if isinstance(source, bytes) else source.encode()):
        text += ". The text has no-break spaces, as a web page gives; make them plain ones"
    if "scanning a tag" in text:
        text += f". {_QUOTE_BANG}"
    if "flow" in text and "'{'" in text:
        text += ". Inside [...] or {...}, put quotes around ${...}"
    return text


class _Builder:
    """Turns YAML's nodes into values, within the limits, and notes their origins."""

    def __init__(self, label: str, lines: bool) -> None:
        self.label = label
        self.lines = lines
        self.origins: dict[Key, Origin] = {}
        self.count = 0

    def at(self, mark: yaml.Mark | None) -> str:
        return f"{self.label}:{mark.line + 1}" if self.lines and mark else self.label

    def build(self, node: yaml.Node, key: Key, place: str | None = None) -> Any:
        place = place or self.at(node.start_mark)
        self.spend(len(key), place)
        plain = isinstance(node, yaml.ScalarNode) and node.style is None and node.tag == "?"
        if key:
            self.origins[key] = Origin(place, node.value if plain else None, node.tag == REPLACE)
        tag = node.tag.removeprefix("tag:yaml.org,2002:")
        if tag == REPLACE:
            if not (self.lines and key[:1] == ("params",) and isinstance(node, yaml.MappingNode)):
                raise ConfigError(f"{place}: {REPLACE} is only for a mapping under 'params', in a config's file.")
        elif tag not in ("?", "str", "map", "seq"):
            advice = f" {_QUOTE_BANG}." if node.tag.startswith("!") else ""
            raise ConfigError(f"{place}: the YAML tag '{tag}' is not supported. Write a plain value.{advice}")
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*key, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            entries = self.entries(node, key, len(key)).items()
            return {name: self.build(value, (*key, name), at) for name, (at, value) in entries}
        return scalars.read(node.value) if plain else node.value

    def entries(self, node: yaml.Node, key: Key, depth: int) -> dict[str | int, tuple[str, yaml.Node]]:
        self.spend(depth, self.at(node.start_mark))
        if not isinstance(node, yaml.MappingNode):
            raise ConfigError(f"{self.at(node.start_mark)}: '<<' takes a mapping or a list of mappings.")
        merged: dict[str | int, tuple[str, yaml.Node]] = {}
        own: dict[str | int, tuple[str, yaml.Node]] = {}
        for key_node, value in node.value:
            place = self.at(key_node.start_mark)
            if not isinstance(key_node, yaml.ScalarNode):
                raise ConfigError(f"{place}: a key must be a word, not a list or a mapping.")
            name = key_node.value
            if key_node.style is None and name == "<<":
                bases = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for base in bases:
                    merged = self.entries(base, key, depth + 1) | merged
                continue
            if key_node.style is None and type(scalars.read(name)) is int:
                name = scalars.read(name)
            if name in own:
                warn(f"{place}: '{dotted((*key, name))}' is also set at {own[name][0]}; the last one wins.")
            own[name] = place, value
        return merged | own

    def spend(self, depth: int, place: str) -> None:
        self.count += 1
        if depth > MAX_DEPTH:
            raise ConfigError(f"{place}: nested more than {MAX_DEPTH} levels deep, or an alias holds itself.")
        if self.count > MAX_VALUES:
            raise ConfigError(f"{place}: a config may hold at most {MAX_VALUES:,} values.")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    unsafe = scalars.read(text) != text or scalars.is_padded(text) or scalars.doubt(text)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style="'" if unsafe else None)


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(Replacement, lambda dumper, mapping: dumper.represent_mapping(REPLACE, mapping))


def dump(value: object) -> str:
    """YAML that reads back as the same value, here and in any other YAML reader."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
