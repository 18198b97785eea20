"""`extends: [{file: theirs.yaml, under: params}]`: a file that was not written for the runner, as a layer."""

import dataclasses
import re
from typing import Any

import yaml

from runner.common.errors import ConfigError, nearest
from runner.common.nested import Key, assign, dotted, leaves
from runner.config import foreign_text, scalars
from runner.config.schema import outline
from runner.config.yaml_file import Document, Origin

FORM = "{file: theirs.yaml, under: params}"
_KEYS = ("file", "under")
_SUBCOMMANDS = {"fit", "validate", "test", "predict", "subcommand"}


def entry(written: object, place: str) -> tuple[str, Key]:
    """An item of `extends`: its file, and the key to mount it under, if any."""
    if isinstance(written, str):
        return written, ()
    if not isinstance(written, dict):
        raise ConfigError(f"{place}: 'extends' takes a file or a list of files. A file may also be {FORM}.")
    for name in written:
        if name not in _KEYS:
            raise ConfigError(f"{place}: unknown key '{name}' in 'extends'.{nearest(str(name), _KEYS)}")
    file = written.get("file")
    if not isinstance(file, str):
        raise ConfigError(f"{place}: this item of 'extends' needs a 'file', as in {FORM}.")
    under = written.get("under")
    if under is None:
        return file, ()
    sections = ["params", *(name for name, keys in (outline() or {}).items() if keys)]
    parts = str(under).split(".")
    if parts[0] not in sections or not all(re.fullmatch(r"[\w-]+", part) for part in parts):
        raise ConfigError(f"{place}: 'under' is {under!r}: expected params, or a key in it such as params.model.")
    return file, tuple(parts)


def mounted(theirs: Document, under: Key) -> Document:
    """The layer that has their values at `under`. Each keeps its own file and line."""
    theirs = _of_fit(theirs) if under == ("params",) else theirs
    _check(theirs, under)
    value = _as_their_reader_has_it(theirs)
    value = foreign_text.moved({} if value is None else value, under)
    for name in reversed(under):
        value = {name: value}
    outer = {under[:depth]: theirs.origins[()] for depth in range(len(under))}
    return Document(value, outer | origins(theirs, under))


def origins(theirs: Document, under: Key) -> dict[Key, Origin]:
    """With no words to question: their meaning is settled, and the file is not ours to have changed."""
    return {
        (*under, *key): dataclasses.replace(origin, word=None, is_foreign=True)
        for key, origin in theirs.origins.items()
    }


def refuse_sub_config(value: str, key: Key, place: str) -> None:
    """LightningCLI reads a file whose name stands in the place of a block."""
    if value.endswith((".yaml", ".yml", ".json")):
        raise ConfigError(
            f"{place}: '{dotted(key)}' names the file {value}, which is not read from here. "
            f"Add it to 'extends', after this file: {{file: {value}, under: {dotted(key)}}}."
        )


def _of_fit(theirs: Document) -> Document:
    """A config that is given to LightningCLI before its subcommand has a section for each."""
    top = theirs.value
    if not isinstance(top, dict) or not top.keys() <= _SUBCOMMANDS or not isinstance(top.get("fit"), dict):
        return theirs
    return theirs.part(("fit",)) if {"model", "trainer"} & top["fit"].keys() else theirs


def _check(theirs: Document, under: Key) -> None:
    file = theirs.place(())
    if not isinstance(theirs.value, dict | None) and len(under) == 1:
        raise ConfigError(f"{file}:1: a file under '{dotted(under)}' has to hold keys and values.")
    defaults = theirs.value.get("defaults") if isinstance(theirs.value, dict) else None
    if isinstance(defaults, list) and any(isinstance(each, dict) or each == "_self_" for each in defaults):
        raise ConfigError(
            f"{theirs.place(('defaults',))}: this is Hydra's list of defaults, which 'extends' does not follow. "
            f"To have Hydra compose it, write: hydra: {{config: {file}}}"
        )


def _as_their_reader_has_it(theirs: Document) -> Any:
    """OmegaConf, jsonargparse and PyYAML follow YAML 1.1, where `no` is false and `010` is eight."""
    for key, value in list(leaves(theirs.value, lists=True)):
        origin = theirs.origins.get(key)
        if not (origin and origin.word and isinstance(value, str)):
            continue
        if scalars.is_padded(value) or value.lower() in ("yes", "no", "on", "off"):
            assign(theirs.value, key, yaml.safe_load(value))
    return theirs.value
