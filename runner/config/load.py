"""The one way to a Config: a draft's words are settled, then its values are resolved, validated and checked.

A file, its overrides, a sweep's trial, a job of the service and a stored run differ only in how the draft is made.
"""

import copy
import dataclasses
import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.common.errors import ConfigError, nearest
from runner.common.log import warn
from runner.common.nested import Key, assign, dotted, fetch, leaves, within
from runner.config import adoption, checks, errors, identity, layers, merge, placement, scalars, targets, yaml_file
from runner.config.captured import Captured
from runner.config.config import Config, as_dict
from runner.config.foreign import Foreign
from runner.config.interpolation import Resolved, resolve
from runner.config.schema import Settings
from runner.config.yaml_file import Document
from runner.storage import is_uri

_TEXT_SETTINGS: list[Key] = [("name",), ("storage",), ("init", "from"), ("validate", "metric")]


@dataclasses.dataclass(frozen=True)
class Recorded:
    """What a stored run's first load derived from its files, and its resolved values can no longer tell."""

    identity: dict[str, Any]
    stages: list[Document]  # the config after each stage
    foreign: Foreign


@dataclasses.dataclass(frozen=True)
class Draft:
    """A config's layers, merged but not resolved. A sweep builds each trial from one, so derived values follow."""

    document: Document
    file: Path
    home: Path
    launch: Path
    now: datetime
    recorded: Recorded | None = None
    captured: Captured | None = None
    in_python: bool = False  # no file has its settings, so later layers may add to `params`

    @classmethod
    def read(cls, path: str | os.PathLike[str], overrides: merge.Overrides = ()) -> "Draft":
        source = path if isinstance(path, str) and is_uri(path) else yaml_file.existing(path, "config")
        document, home = layers.stack(source, overrides)
        file = Path(os.path.abspath(layers.local_name(source)))
        return cls(document, file, Path(os.path.abspath(home)), Path.cwd(), datetime.now())

    @classmethod
    def of(cls, config: Config) -> "Draft":
        """The draft that a config was loaded from."""
        return cls(config.document, config.file, config.home, config.launch, config.now, captured=config.captured)

    def under(self, values: Iterable[tuple[str, Document]]) -> "Draft":
        """A copy with more layers on it, each a dotted key and its value."""
        values = [
            (f"+{name}" if self.in_python and name.startswith("params") else name, layer) for name, layer in values
        ]
        recorded = self.recorded
        if recorded:
            recorded = dataclasses.replace(recorded, stages=[layers.under(stage, values) for stage in recorded.stages])
        return dataclasses.replace(self, document=layers.under(self.document, values), recorded=recorded)

    def build(self) -> Config:
        _settle_words(self.document)
        if not self.recorded:
            config = _build(self)
            checks.check(config)
            return config
        # It passed the checks when it started. They read what was written, which the record no longer has.
        for stage in self.recorded.stages:
            _settle_words(stage)
        return _build(self)


def load(path: str | os.PathLike[str], overrides: merge.Overrides = ()) -> Config:
    """Read a config file. `overrides` are `key=value` strings, or a mapping from dotted keys to values."""
    return Draft.read(path, overrides).build()


def at_time(config: Config, now: datetime) -> Config:
    """The same config with ${now:...} fixed at an earlier start."""
    if now == config.now:
        return config
    earlier = _build(dataclasses.replace(Draft.of(config), now=now))
    timed = {name: getattr(earlier.settings, name) for name in ("params", "stages", "init")}
    return dataclasses.replace(earlier, settings=dataclasses.replace(config.settings, **timed))


def _build(draft: Draft) -> Config:
    document = draft.document
    if "space" in document.value and "main" not in document.value:
        raise ConfigError(f"{document.place(())} is a sweep. Run it with: runner sweep {document.place(())}")
    if draft.recorded:
        adopted = adoption.Adoption(document, draft.recorded.foreign)
    else:
        adopted = adoption.adopt(document, _with_defaults(document), draft.now)
    document = adopted.document
    first = _resolve(document, draft.now)
    settings = errors.validate(Settings, first.values, document.place)
    adopted.check(settings)
    if draft.recorded:
        essence = draft.recorded.identity
        stages = draft.recorded.stages
    else:
        main = targets.relative_main(settings.main, draft.home, draft.file.parent)
        essence = identity.of(as_dict(settings) | {"main": main}, first.outside)
        essence = identity.without(essence, adopted.foreign.outside_identity(settings.params))
        stages = _stages(document, settings)
    if settings.name is None:
        settings = dataclasses.replace(settings, name=identity.derived_name(draft.file.stem, essence))
    later = [_resolve(stage, draft.now) for stage in stages]
    return Config(
        settings=settings,
        staged=[settings.params, *(each.values["params"] for each in later)],
        identity=essence,
        # As it was written, so that a later layer may still change what the trainer's block gives.
        document=dataclasses.replace(draft.document, origins=document.origins),
        file=draft.file,
        home=draft.home,
        launch=draft.launch,
        now=draft.now,
        secrets=[{key: each.outside[key] for key in each.secret} for each in [first, *later]],
        variables=frozenset().union(*(each.variables for each in [first, *later])),
        foreign=adopted.foreign,
        taken=adopted.line,
        captured=draft.captured,
    )


def _settle_words(document: Document) -> None:
    """Decide the unquoted words whose meaning depends on where they stand."""
    for key, value in list(leaves(document.value, lists=True)):
        origin = document.origins.get(key)
        if origin is None or origin.word is None or value is None:
            continue
        if key in _TEXT_SETTINGS or within(key[:-1], placement.LABELS):
            assign(document.value, key, origin.word)
        elif "params" in key and isinstance(value, str):
            _question_word(origin.word, key, origin.place)


def _question_word(word: str, key: Key, place: str) -> None:
    start = f"{place}: '{dotted(key)}' is {word}"
    quoted = f"'{word}'"
    if place.startswith("override"):
        quoted = f'"{quoted}"'  # the shell takes off one pair
    if scalars.is_padded(word):
        raise ConfigError(f"{start}, which is ambiguous. Write {int(word.replace('_', ''))} or {quoted}.")
    if advice := scalars.doubt(word):
        warn(f"{start}, which is read as text: {advice}, or quote it: {quoted}.")


def _resolve(document: Document, now: datetime) -> Resolved:
    resolved = resolve(_with_defaults(document), document.place, now, final=document.final)
    for key in _TEXT_SETTINGS:
        if key in resolved.outside:
            value = fetch(resolved.values, key)
            if isinstance(value, int | float):
                assign(resolved.values, key, str(value))
    return resolved


def _with_defaults(document: Document) -> dict[str, Any]:
    """So that ${seed} and ${workers.count} resolve even where no file sets them. A null setting has its default."""
    defaults = as_dict(errors.validate(Settings, {"main": "?", "train": {"length": "1ep"}}, document.place))
    del defaults["main"], defaults["name"], defaults["train"]["length"]
    raw = {
        name: value
        for name, value in document.value.items()
        if value is not None or name not in Settings.__dataclass_fields__
    }
    return merge.merge(defaults, raw) | {name: value for name, value in raw.items() if value == "???"}


def _stages(document: Document, settings: Settings) -> list[Document]:
    """The config after each stage. Each is resolved afresh, so values derived from a staged one follow it."""
    stages = []
    values = document.value
    for index, stage in enumerate(settings.stages):
        _check_staged_keys(settings.params, stage.params, ("stages", index, "params"), document)
        changes = _written_changes(document, index)
        values = merge.merge(values, {"params": stage.params if changes is None else changes})
        stages.append(dataclasses.replace(document, value=copy.deepcopy(values)))
    return stages


def _written_changes(document: Document, index: int) -> dict[Any, Any] | None:
    """A stage's params before resolving. None where they, the stage or the whole list are one ${...}."""
    stages = document.value["stages"]
    if isinstance(stages, list) and isinstance(stages[index], dict) and isinstance(stages[index]["params"], dict):
        return stages[index]["params"]
    return None


def _check_staged_keys(params: dict[Any, Any], changes: dict[Any, Any], key: Key, document: Document) -> None:
    for name, value in changes.items():
        if name not in params:
            hint = nearest(str(name), params)
            raise ConfigError(f"{document.place((*key, name))}: a stage sets '{name}', which params lacks.{hint}")
        if isinstance(value, dict) and isinstance(params[name], dict):
            _check_staged_keys(params[name], value, (*key, name), document)
