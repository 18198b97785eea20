"""Taking the `trainer:` block of a LightningCLI or Hydra config as settings, where our own are silent."""

import dataclasses
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from runner.common.errors import ConfigError
from runner.common.log import warn
from runner.common.nested import Key, fetch, leaves
from runner.config import calls, equivalents, errors, merge, mounts, trainer_args
from runner.config.config import as_dict
from runner.config.equivalents import Equivalent, NoEquivalent
from runner.config.foreign import Foreign
from runner.config.interpolation import needs_resolving, resolve
from runner.config.schema import Settings
from runner.config.yaml_file import Document, Origin

LIGHTNING_MAIN = "runner.lightning:main"
_TRAINER = ("params", "trainer")
SEEDS = ("seed_everything", "seed")  # LightningCLI's, and that of the usual Hydra tree


@dataclass(frozen=True)
class Adoption:
    """A config with the settings that its trainer's block gave."""

    document: Document
    foreign: Foreign
    line: str = ""  # that says what was taken
    also_set: tuple[Equivalent, ...] = ()  # by our own keys, with which they have to agree

    def check(self, settings: Settings) -> None:
        """Each is compared as its setting reads it, so that `10 epochs` agrees with `max_epochs: 10`."""
        ours = as_dict(settings)
        for each in self.also_set:
            key = tuple(each.setting.split("."))
            theirs = errors.validate(Settings, merge.merge(ours, _nested(key, each.value)), self.document.place)
            value = fetch(ours, key)
            both_want_gpus = each.setting == "workers.gpus" and value and each.value
            if fetch(as_dict(theirs), key) == value or both_want_gpus:
                continue
            argument = (*_TRAINER, each.argument)
            raise ConfigError(
                f"{self.document.place(argument)}: the trainer's '{each.argument}' means {_shown(each)}, but "
                f"{self.document.place(key)} sets it to {_text(value)}. {_how_to_drop(each.argument)}"
            )


def adopt(document: Document, values: dict[str, Any], now: datetime) -> Adoption:
    """`values` are the document's, with the defaults that a ${...} may refer to."""
    if not _is_written_for_lightning(document):
        return Adoption(document, Foreign(hydra=document.is_from_hydra))
    foreign = Foreign(hydra=document.is_from_hydra, lightning=True)

    def resolved(name: str) -> Any:
        written = values["params"].get(name)
        if not any(needs_resolving(value) for _, value in leaves(written, lists=True)):
            return written
        return resolve(values, document.place, now, only=("params", name)).values["params"][name]

    trainer = resolved("trainer") or {}
    if isinstance(trainer, str):
        mounts.refuse_sub_config(trainer, _TRAINER, document.place(_TRAINER))
    if not isinstance(trainer, dict):
        raise ConfigError(f"{document.place(_TRAINER)}: 'params.trainer' is {trainer!r}: expected keys and values.")
    found = _equivalents(trainer, document)
    taken: list[tuple[Equivalent, Key]] = [
        (each, (*_TRAINER, each.argument)) for each in found if _is_silent(document, each.setting)
    ]
    also_set = tuple(each for each in found if not _is_silent(document, each.setting))
    if document.value.get("main") == LIGHTNING_MAIN:
        # Ours win over these with no conflict: a sweep repeats its trials with other seeds.
        beside = _beside_the_trainer({name: resolved(name) for name in (*SEEDS, "ckpt_path")})
        if beside and _is_silent(document, "init.from") and _is_silent(document, "init.state"):
            taken += [(each, ("params", each.argument)) for each in beside if each.setting.startswith("init.")]
        if _is_silent(document, "seed"):
            taken += [(each, ("params", each.argument)) for each in beside if each.setting == "seed"][:1]
    words = [_shown(each) for each, _ in taken]
    accumulation = foreign.accumulation({"trainer": trainer})
    if accumulation > 1:
        words.append(f"{accumulation} of the loader's batches in a step")
    line = f"Taken from the trainer's config: {', '.join(words)}." if words else ""
    return Adoption(_with_settings(document, taken), foreign, line, also_set)


def _is_written_for_lightning(document: Document) -> bool:
    """Only where the release refused the config, or could not have read it."""
    params = document.value.get("params")
    if not isinstance(params, dict):
        return False
    block = params.get("trainer")
    names = list(block) if isinstance(block, dict) else []
    if document.value.get("main") == LIGHTNING_MAIN:
        has_foreign_files = any(origin.is_foreign for origin in document.origins.values())
        has_refused = any(name == calls.TARGET or trainer_args.refusal(name) for name in names)
        model = params.get("model")
        return has_foreign_files or has_refused or (isinstance(model, dict) and calls.CLASS_PATH in model)
    # A `main` of the user's may have a block of that name for a trainer of its own.
    if not any(document.origin((*_TRAINER, name)).is_foreign for name in names):
        return False
    target = calls.name_of(block)
    if target is not None:
        return is_lightnings_trainer(target)
    return all(name in trainer_args.PASSED_ON or trainer_args.refusal(name) for name in names)


def is_lightnings_trainer(target: object) -> bool:
    parts = str(target).split(".")
    return parts[0] in ("lightning", "pytorch_lightning") and parts[-1] == "Trainer"


def _equivalents(trainer: dict[str, Any], document: Document) -> list[Equivalent]:
    try:
        found = equivalents.of(trainer)
    except NoEquivalent as error:
        name = error.argument
        raise ConfigError(
            f"{document.place((*_TRAINER, name))}: the trainer's '{name}' is {trainer[name]!r}, {error.reason}. "
            f"{_how_to_drop(name)}"
        ) from None
    if len([each for each in found if each.setting == "train.length"]) > 1:
        raise ConfigError(
            f"{document.place((*_TRAINER, 'max_steps'))}: the trainer has both 'max_steps' and 'max_epochs', and "
            f"train.length is one of the two. {_how_to_drop('max_epochs')}"
        )
    cards = equivalents.cards(trainer.get("devices"))
    if cards and cards != [str(index) for index in range(len(cards))]:
        warn(
            f"{document.place((*_TRAINER, 'devices'))}: the trainer's 'devices' only counts the cards here. To have "
            f"just those, set CUDA_VISIBLE_DEVICES={','.join(cards)} and params.trainer.devices={len(cards)}."
        )
    return found


def _beside_the_trainer(values: dict[str, Any]) -> list[Equivalent]:
    """`seed_everything: true` asks for any seed, and ours will do."""
    seeds = {name: equivalents.as_meant(values[name]) for name in SEEDS}
    found = [Equivalent(name, "seed", seed) for name, seed in seeds.items() if type(seed) is int]
    if isinstance(values["ckpt_path"], str):
        found += [
            Equivalent("ckpt_path", "init.from", values["ckpt_path"]),
            Equivalent("ckpt_path", "init.state", "all"),
        ]
    return found


def _is_silent(document: Document, setting: str) -> bool:
    value = document.value
    for part in setting.split("."):
        if not isinstance(value, dict):  # a whole section may be one ${...}
            return value is None
        value = value.get(part)
    return value is None or (setting == "workers.gpus" and value == "auto")


def _with_settings(document: Document, taken: list[tuple[Equivalent, Key]]) -> Document:
    value = document.value
    origins = dict(document.origins)
    for each, source in taken:
        layer = _nested(tuple(each.setting.split(".")), each.value)
        value = merge.merge(value, layer)
        origins |= {key: Origin(document.place(source)) for key, _ in leaves(layer)}
    return dataclasses.replace(document, value=value, origins=origins)


def _nested(key: Key, value: Any) -> Any:
    for part in reversed(key):
        value = {part: value}
    return value


def _shown(equivalent: Equivalent) -> str:
    return f"{equivalent.setting}={_text(equivalent.value)}"


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _how_to_drop(argument: str) -> str:
    return f"To change it or leave it out, set params.trainer.{argument} to a value or to null."
