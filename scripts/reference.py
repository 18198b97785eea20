"""Write the table in docs/config.md, and docs/config.schema.json, from runner/config/schema.py."""

import ast
import dataclasses
import inspect
import itertools
import json
import re
import types
import typing
from pathlib import Path

from pydantic import TypeAdapter

from runner.common.periods import Period
from runner.config import placement, schema

DOCS = Path(__file__).parents[1] / "docs"
# These are gone by the time that a config is validated.
LAYERS = {
    "extends": (
        "Files merged left to right, before this one. Each is looked for beside this file, then in the launch "
        "folder. Mappings merge, and lists are replaced. `{file: theirs.yaml, under: params}` "
        "[mounts](their-configs.md#a-lightningcli-config) a file that was not written for the runner."
    ),
    "hydra": (
        "`{config: configs/train.yaml, overrides: [experiment=a]}`. [Hydra composes](their-configs.md#a-hydra-tree) "
        "that tree into `params`, under the files' own."
    ),
    "computed": (
        "A `_target_` and its arguments. The settings that it returns go over the files, and under the "
        "overrides. Its module lies beside this file, and its warnings are shown."
    ),
}
INTERPOLATED = {"type": "string", "pattern": r"\$\{|^\?\?\?$"}
PERIOD = {"type": "string", "pattern": r"^\s*([\d.][\d._eE+-]*\s*[a-zA-Z]+|never)\s*$"}
SIZE = {"type": "string", "pattern": r"^\s*[\d.]+\s*([kKmMgGtT][iI]?)?[bB]?\s*$"}
TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", dict: "object", type(None): "null"}


def forms(hint):
    """The JSON Schemas of the usual ways to write a value of this type."""
    origin = typing.get_origin(hint)
    inner = typing.get_args(hint)
    if origin is typing.Literal:
        return [{"enum": list(inner)}]
    if origin is typing.Annotated:
        return forms(inner[0])
    if origin in (typing.Union, types.UnionType):
        return [form for each in inner for form in forms(each)]
    if origin in (list, tuple):
        item = forms(inner[0])
        array = {"type": "array", "items": {"anyOf": [*item, INTERPOLATED]}}
        return [array, *item] if inner[0] is str else [array]  # one text may stand for a list of one
    if hint is Period:
        return [PERIOD]
    if hint is placement.Bytes:
        return [*forms(float), SIZE]
    if hint is schema.Stage:
        return [section(list(described(hint)), "")]
    return [{"type": TYPES[origin or hint]} | ({"minimum": 0} if hint in (int, float) else {})]


def parts(hint):
    yield hint
    for each in typing.get_args(hint):
        yield from parts(each)


def unlinked(text):
    return re.sub(r"\[([^[]*?)\]\(\S+\)", r"\1", text)


def described(kind, prefix=""):
    """Each key with its meaning, its default and its JSON Schema. A section comes before its keys."""
    body = ast.parse(inspect.getsource(kind)).body[0].body
    texts = {a.target.id: b.value.value for a, b in itertools.pairwise(body) if isinstance(b, ast.Expr)}
    least = {
        schema.Settings: {"main": "?", "train": {"length": "1ep"}},
        schema.Train: {"length": "1ep"},
        schema.Stage: {"at": "1ep", "params": {}},
    }
    adapter = TypeAdapter(kind)
    defaults = adapter.dump_python(adapter.validate_python(least.get(kind, {})), by_alias=True)
    for name, field in kind.__pydantic_fields__.items():
        key = field.alias or name
        text = " ".join(texts.get(name, "").split())
        hints = list(parts(field.annotation))
        default = None if field.is_required() else defaults[key]
        json_schema = {"description": unlinked(text)} if text else {}
        inner = next((each for each in hints if each in SECTIONS), None)
        if inner:
            keys = list(described(inner, f"{prefix}{key}."))
            json_schema["type"] = ["object", "null", "boolean"] if type(None) in hints else ["object", "null"]
            yield prefix + key, text, None, section(keys, prefix + key + ".") | json_schema
            yield from keys
            continue
        json_schema["anyOf"] = [*forms(field.annotation), INTERPOLATED]
        yield prefix + key, text, default, json_schema | ({} if default in (None, [], {}) else {"default": default})


def section(keys, prefix):
    own = {
        key.removeprefix(prefix): json_schema for key, _, _, json_schema in keys if "." not in key.removeprefix(prefix)
    }
    return {"type": "object", "properties": own, "additionalProperties": False}


SECTIONS = [
    each for each in vars(schema).values() if dataclasses.is_dataclass(each) and each not in (schema.Stage, Period)
]


def shown(default):
    if default in (None, [], {}):
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def files():
    layers = [(key, text, None, {"description": unlinked(text)}) for key, text in LAYERS.items()]
    keys = [*layers, *described(schema.Settings)]
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, text, default, _ in filter(lambda each: each[1], keys):
        meaning, _, told = text.replace("|", "\\|").partition(" Default: ")
        rows.append(f"| `{key}` | {told.removesuffix('.') or shown(default)} | {meaning} |")
    before, mark, rest = (DOCS / "config.md").read_text().partition("<!-- Made by scripts/reference.py -->\n")
    json_schema = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A runner config"}
    return {
        DOCS / "config.md": before + mark + "\n".join(["", *rows, "", rest[rest.index("<!-- End") :]]),
        DOCS / "config.schema.json": json.dumps(json_schema | section(keys, ""), indent=1) + "\n",
    }


if __name__ == "__main__":
    for file, text in files().items():
        file.write_text(text)
