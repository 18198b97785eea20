"""Checks of the `params` that `runner.lightning:main` builds, made before anything is imported."""

import re
from typing import Any

from runner.common.errors import ConfigError, nearest
from runner.common.log import warn
from runner.common.nested import leaves
from runner.config import adoption, calls, mounts, targets, trainer_args
from runner.config.adoption import LIGHTNING_MAIN
from runner.config.config import Config

_BUILT = ("model", "data", "datamodule", "trainer")
BESIDE_THE_TRAINER = ("callbacks", "logger", "optimizer", "lr_scheduler", "ckpt_path", *adoption.SEEDS)
_ALWAYS = {
    "train": "trains. To score a run, use `runner eval`",
    "test": "tests a module that has a test_step",
}


def check(config: Config) -> None:
    params = config.params
    place = config.document.place
    _check_keys(config)
    if config.foreign.lightning:
        _check_their_class(config, "model")
    _check_model(config)
    if config.foreign.lightning:
        _check_their_class(config, "datamodule" if "datamodule" in params else "data")
        _check_their_trainer(config)
        _warn_of_what_is_not_done(config)
    else:
        for name in params.get("trainer") or ():
            if problem := trainer_args.refusal(name):
                raise ConfigError(f"{place(('params', 'trainer', name))}: {problem}")
    if config.settings.stages:
        raise ConfigError(
            f"{place(('stages',))}: {LIGHTNING_MAIN} reads its params once, so stages would do nothing. "
            "Write a main that calls run.on_change and then run.fit."
        )


def _check_keys(config: Config) -> None:
    params = config.params
    place = config.document.place
    written = str(config.document.value)
    for name in params:
        first, dot, rest = str(name).partition(".")
        if dot and first in (*_BUILT, *BESIDE_THE_TRAINER) and _is_theirs(config, name):
            raise ConfigError(
                f"{place(('params', name))}: '{name}' is one key here, and nothing reads it. "
                f"Write '{rest}' under '{first}'."
            )
        if name in _BUILT or f"{name}}}" in written or f"{name}." in written:
            continue  # other keys are welcome as sources for ${...}
        if config.foreign.lightning and (name in (*BESIDE_THE_TRAINER, *_ALWAYS) or _is_theirs(config, name)):
            continue
        hint = nearest(str(name), {"model", "data", "trainer"} - params.keys(), "params.")
        if "Did you mean" in hint and isinstance(params[name], dict):  # as each of those three is
            raise ConfigError(f"{place(('params', name))}: unknown key 'params.{name}'.{hint}")
        warn(
            f"{place(('params', name))}: nothing reads 'params.{name}'. "
            f"{LIGHTNING_MAIN} takes its arguments under params.model, params.data and params.trainer."
        )


def _is_theirs(config: Config, name: Any) -> bool:
    """Such a file has keys for the script that it came with."""
    return any(origin.is_foreign for key, origin in config.document.origins.items() if key[:2] == ("params", name))


def _check_model(config: Config) -> None:
    model = config.params.get("model")
    place = config.document.place
    if not isinstance(model, dict) or not {calls.TARGET, calls.CLASS_PATH} & model.keys():
        raise ConfigError(
            f"{place(('params', 'model'))}: {LIGHTNING_MAIN} needs 'params.model' with a '_target_' or a 'class_path'."
        )
    if calls.TARGET not in model and (
        problem := targets.check_target(model[calls.CLASS_PATH], config.folders, calls.CLASS_PATH)
    ):
        raise ConfigError(f"{place(('params', 'model', calls.CLASS_PATH))}: {problem}")


def _check_their_class(config: Config, name: str) -> None:
    """The model or the data, in each of the ways in which LightningCLI lets them be written."""
    block = config.params.get(name)
    place = config.document.place
    key = ("params", name)
    if isinstance(block, str):
        mounts.refuse_sub_config(block, key, place(key))
    is_unnamed = isinstance(block, dict) and name != "model" and not _names_a_class(block)
    if block and (isinstance(block, str) or is_unnamed):
        named = block if isinstance(block, str) else "MODULE.CLASS"
        raise ConfigError(
            f"{place(key)}: 'params.{name}' does not name its class with 'class_path'. "
            f"Add 'params: {{{name}: {{class_path: {named}}}}}' to the runner's config."
        )
    if not isinstance(block, dict) or calls.TARGET in block or not isinstance(block.get("init_args"), dict):
        return
    for argument, value in block["init_args"].items():
        if argument in block and block[argument] != value:
            raise ConfigError(
                f"{place((*key, argument))}: 'params.{name}.{argument}' is also set under 'init_args', by "
                f"{place((*key, 'init_args', argument))}. Set it in one of the two places."
            )


def _names_a_class(block: object) -> bool:
    return any(key and key[-1] in (calls.TARGET, calls.CLASS_PATH) for key, _ in leaves(block, lists=True))


def _check_their_trainer(config: Config) -> None:
    for name, value in (config.params.get("trainer") or {}).items():
        at = config.document.place(("params", "trainer", name))
        if name == calls.TARGET and not adoption.is_lightnings_trainer(value):
            raise ConfigError(f"{at}: the trainer is {value}, and the runner builds only Lightning's own Trainer.")
        is_known = name in trainer_args.PASSED_ON or trainer_args.refusal(name) or name in calls.OPTIONS
        if not is_known and value is not None:
            hint = nearest(str(name), trainer_args.PASSED_ON | trainer_args.OWNED)
            raise ConfigError(f"{at}: Lightning's Trainer has no argument '{name}'.{hint}")


def _warn_of_what_is_not_done(config: Config) -> None:
    """Their own script would have acted on these."""
    place = config.document.place
    for name, doing in _ALWAYS.items():
        if config.params.get(name) is False:
            warn(f"{place(('params', name))}: '{name}' is false, but {LIGHTNING_MAIN} always {doing}.")
    texts = "\n".join(value for _, value in leaves(config.document.value, lists=True) if isinstance(value, str))
    is_for_cli = calls.CLASS_PATH in config.params["model"] and not config.foreign.hydra
    for name, value in config.params.items():
        # LightningCLI builds an object from each mapping. Other scripts have plain ones for their own use.
        is_object = _names_a_class(value) or (is_for_cli and isinstance(value, dict) and bool(value))
        is_referred_to = re.search(rf"[{{:'\"]\s*(params\.|\.+){re.escape(str(name))}\b", texts)
        if is_object and not is_referred_to and not _is_built(config, name):
            remedy = "Move it under params.model, params.data or params.trainer"
            if name in ("optimizer", "lr_scheduler") and not _names_a_class(value):
                remedy = f"Add params.{name}.class_path"
            warn(
                f"{place(('params', name))}: {LIGHTNING_MAIN} builds nothing from '{name}', so it has no effect. "
                f"{remedy}, or set it to null."
            )


def _is_built(config: Config, name: Any) -> bool:
    params = config.params
    if name in ("callbacks", "logger"):
        return (params.get("trainer") or {}).get(name) is None
    if name in ("optimizer", "lr_scheduler"):
        return calls.is_clis_optimizer(params)
    # Those of our own files have had their warning.
    return name in _BUILT or not _is_theirs(config, name)
