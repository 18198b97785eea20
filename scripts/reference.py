"""Write the parts of the manual that come from the source.

The table in docs/config.md, and docs/config.schema.json, come from runner/config/schema.py. docs/api.md comes from the
docstrings of what `runner` exports.
"""

import ast
import dataclasses
import inspect
import itertools
import json
import re
import textwrap
import types
import typing
from pathlib import Path

from pydantic import TypeAdapter

import runner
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

# Each part of docs/api.md, with the pages that explain it, and its names. A class is followed by its public members.
API = {
    "Inside an experiment": (
        "[Writing an experiment](experiments.md) shows how these fit together.",
        [
            "Run keep batches epochs update validate test log fit predict total_steps every after_validation on_change "
            "parallel gather alive step step_in_epoch epoch progress scores device rank is_main world_size dir",
            "Params to_dict",
            "instantiate",
        ],
    ),
    "Data": ("See [Data and seeds](data.md) and [Shards](shards.md).", ["Stream", "Shards", "cached"]),
    "Values to log": ("Give these to `run.log`.", ["Image", "Video", "Text", "Histogram"]),
    "Starting runs and sweeps": (
        "See [Python and notebooks](python.md), [Sweeps](sweeps.md) and [Your own Tune script](tune.md).",
        ["train", "sweep", "trainable", "load", "Config to_dict"],
    ),
    "Reading results": (
        "None of these changes what is stored.",
        [
            "read_checkpoint",
            "RunDir open name dir state step best config metrics summary",
            "SweepDir open name dir state trials best best_run run frame metrics summary",
        ],
    ),
    "Errors": ("The other two are kinds of `RunnerError`.", ["RunnerError", "ConfigError", "RunFailed"]),
}
API_START = """# Python API

<!-- Made by scripts/reference.py from the docstrings. Change those, and run it. -->

This page lists all that `import runner` offers. Whatever it leaves out is internal, and may change in any release.
The settings are in [Configs](config.md), and the command line is in [Commands](commands.md).
"""
# What a program calls the object, where it is not the class that the program names.
INSTANCES = {"Run": "run", "Params": "cfg"}
BUILT_BY_USERS = ("Stream", "Shards", "Image", "Video", "Text", "Histogram")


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


def call_text(name, function):
    """How to call it. Annotations are left out, since the unions of paths and mappings would bury the names."""
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(plain)}"


def api_entry(level, name, thing, call=None):
    if not thing.__doc__:
        raise SystemExit(f"{name} is public, so it needs a docstring.")
    blocks = [f"{'#' * level} `{name}`"]
    if call:
        lines = textwrap.wrap(call_text(name, call), 110, subsequent_indent="    ")
        blocks.append("\n".join(["```python", *lines, "```"]))
    return [*blocks, inspect.cleandoc(thing.__doc__)]


def api_entries(name, *members):
    thing = getattr(runner, name)
    if inspect.isfunction(thing):
        return api_entry(3, f"runner.{name}", thing, thing)
    blocks = api_entry(3, f"runner.{name}", thing, thing.__init__ if name in BUILT_BY_USERS else None)
    for each in members:
        member = getattr(thing, each)
        blocks += api_entry(4, f"{INSTANCES.get(name, name)}.{each}", member, member if callable(member) else None)
    return blocks


def api_page():
    contents = " · ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in API)
    blocks = [API_START.strip(), contents]
    for title, (introduction, entries) in API.items():
        blocks += [f"## {title}", introduction]
        for entry in entries:
            blocks += api_entries(*entry.split())
    return "\n\n".join(blocks) + "\n"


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
        DOCS / "api.md": api_page(),
    }


if __name__ == "__main__":
    for file, text in files().items():
        file.write_text(text)
