"""Checks across a config's keys, and of the code that it names, made before anything is imported."""

import itertools
import os
from typing import Any

from runner.common import secrets
from runner.common.errors import ConfigError, nearest
from runner.common.log import warn
from runner.common.nested import Key, dotted, fetch, leaves, within
from runner.config import adoption, calls, targets, trainer_args
from runner.config.adoption import LIGHTNING_MAIN
from runner.config.config import Config
from runner.config.schema import Settings, direction

_LIGHTNING_PARAMS = ("model", "data", "datamodule", "trainer")
_BESIDE_THE_TRAINER = ("callbacks", "logger", "optimizer", "lr_scheduler", "ckpt_path", *adoption.SEEDS)


def check(config: Config) -> None:
    _check_credentials(config)
    _check_code(config)
    _check_combinations(config)
    if config.main == LIGHTNING_MAIN:
        _check_lightning_params(config)
    for key, value in leaves(config.params, ("params",), lists=True):
        if config.document.origin(key).is_foreign:  # such trees name many folders that are yet to be made
            continue
        # Only a warning, since it may be a folder for output.
        if isinstance(value, str) and value.startswith(("./", "../")) and not os.path.exists(config.launch / value):
            warn(f"{config.document.place(key)}: '{dotted(key)}' is {value}, which does not exist in {config.launch}.")


def _check_credentials(config: Config) -> None:
    for key, value in leaves(config.to_record()[0], lists=True):
        if not secrets.are_in(value):
            continue
        start = f"{config.document.place(key)}: '{dotted(key)}'"
        if key[0] in ("storage", "init"):
            secrets.refuse_in_uri(value, start)
        raise ConfigError(
            f"{start} is {secrets.hidden(value)}, and the run would store those credentials. "
            "Take it from the environment, with ${env:NAME}."
        )


def _check_code(config: Config) -> None:
    place = config.document.place
    if problem := targets.check_main(config.settings.main, config.home, config.folders):
        raise ConfigError(f"{place(('main',))}: {problem}")
    for key, value in calls.named(config.settings.params):
        is_target = key[-1] == calls.TARGET
        problem = targets.check_target(value, config.folders) if is_target else _class_path_problem(config, key, value)
        if problem:
            raise ConfigError(f"{place(key)}: {problem}")


def _class_path_problem(config: Config, key: Key, name: object) -> str | None:
    params = config.settings.params
    # An argument of a `_target_`, or a value for the user's own main, may be read by rules of the user's.
    is_ours = config.main == LIGHTNING_MAIN and calls.TARGET not in params.get(key[1], ())
    if not is_ours and not config.document.origin(key).is_foreign:
        return None
    is_model_or_data = key[1] in ("model", "data", "datamodule") and len(key) == 3
    if not is_model_or_data:  # whose arguments may stand beside their class_path
        if problem := calls.problem(fetch(params, key[1:-1])):
            return problem
        if str(name).isidentifier() and (key[1] in ("trainer", *_BESIDE_THE_TRAINER) or not is_ours):
            return None  # as `Adam` or `EarlyStopping`, which LightningCLI finds by itself
    return targets.check_target(name, config.folders, calls.CLASS_PATH)


def _check_lightning_params(config: Config) -> None:
    params = config.settings.params
    place = config.document.place
    written = str(config.document.value)
    for name in params:
        if name in _LIGHTNING_PARAMS or f"{name}}}" in written or f"{name}." in written:
            continue  # other keys are welcome as sources for ${...}
        if config.foreign.lightning and (name in _BESIDE_THE_TRAINER or _is_theirs(config, name)):
            continue
        hint = nearest(str(name), {"model", "data", "trainer"} - params.keys(), "params.")
        if "Did you mean" in hint and isinstance(params[name], dict):  # as each of those three is
            raise ConfigError(f"{place(('params', name))}: unknown key 'params.{name}'.{hint}")
        warn(
            f"{place(('params', name))}: nothing reads 'params.{name}'. "
            f"{LIGHTNING_MAIN} takes its arguments under params.model, params.data and params.trainer."
        )
    model = params.get("model")
    if not isinstance(model, dict) or not {calls.TARGET, calls.CLASS_PATH} & model.keys():
        raise ConfigError(
            f"{place(('params', 'model'))}: {LIGHTNING_MAIN} needs 'params.model' with a '_target_' or a 'class_path'."
        )
    if calls.TARGET not in model and (
        problem := targets.check_target(model[calls.CLASS_PATH], config.folders, calls.CLASS_PATH)
    ):
        raise ConfigError(f"{place(('params', 'model', calls.CLASS_PATH))}: {problem}")
    if config.foreign.lightning:
        _check_their_trainer(config)
    else:
        for name in params.get("trainer") or ():
            if problem := trainer_args.refusal(name):
                raise ConfigError(f"{place(('params', 'trainer', name))}: {problem}")
    if config.settings.stages:
        raise ConfigError(
            f"{place(('stages',))}: {LIGHTNING_MAIN} reads its params once, so stages would do nothing. "
            "Write a main that calls run.on_change and then run.fit."
        )


def _names_a_class(block: dict[Any, Any]) -> bool:
    return any(key[-1] in (calls.TARGET, calls.CLASS_PATH) for key, _ in leaves(block, lists=True))


def _is_theirs(config: Config, name: Any) -> bool:
    """Such a file has keys for the script that it came with."""
    return any(origin.is_foreign for key, origin in config.document.origins.items() if key[:2] == ("params", name))


def _check_their_trainer(config: Config) -> None:
    params = config.settings.params
    place = config.document.place
    trainer = params.get("trainer") or {}
    for name, value in trainer.items():
        at = place(("params", "trainer", name))
        if name == calls.TARGET and not adoption.is_lightnings_trainer(value):
            raise ConfigError(f"{at}: the trainer is {value}, and the runner builds only Lightning's own Trainer.")
        is_known = name in trainer_args.PASSED_ON or trainer_args.refusal(name) or name in calls.OPTIONS
        if not is_known and value is not None:
            hint = nearest(str(name), trainer_args.PASSED_ON | trainer_args.OWNED)
            raise ConfigError(f"{at}: Lightning's Trainer has no argument '{name}'.{hint}")
    for name in ("data", "datamodule"):
        data = params.get(name)
        is_built = name == "datamodule" or "datamodule" not in params
        if is_built and data and isinstance(data, dict) and not _names_a_class(data):
            raise ConfigError(
                f"{place(('params', name))}: 'params.{name}' does not name its class. "
                f"Add 'params: {{{name}: {{class_path: MODULE.CLASS}}}}' to the runner's config."
            )
    for name, doing in (("train", "trains"), ("test", "tests a module that has a test_step")):
        if params.get(name) is False:
            warn(f"{place(('params', name))}: '{name}' is false, but {LIGHTNING_MAIN} always {doing}.")


def _check_combinations(config: Config) -> None:
    settings = config.settings
    place = config.document.place
    train = settings.train
    workers = settings.workers

    def refuse(key: Key, text: str) -> None:
        raise ConfigError(f"{place(key)}: {text}")

    if train.batch_size and train.batch_size < workers.most:
        refuse(
            ("train", "batch_size"),
            f"'train.batch_size' is {train.batch_size}, the global batch, which is too small to give each of "
            f"{workers.most} workers a sample.",
        )
    if settings.guards.patience and not settings.validate.metric:
        refuse(("guards", "patience"), "'guards.patience' needs 'validate.metric', the score to watch.")
    metric = settings.validate.metric
    if metric and not direction(metric) and ("validate", "mode") not in config.document.origins:
        warn(
            f"{place(('validate', 'metric'))}: a higher '{metric}' is taken as better. Set validate.mode to max or min."
        )
    if settings.init.state == "all" and not settings.init.source:
        refuse(("init", "state"), "init.state=all needs 'init.from', the run or the Lightning checkpoint to fork from.")
    for name in ("skip", "into"):
        if settings.init.state == "all" and getattr(settings.init, name):
            refuse(
                ("init", name),
                f"'init.{name}' cannot be used with init.state=all, since the optimizers' state is that of the whole "
                "model. Leave out one of the two.",
            )
    if train.shard_layers and not train.shard:
        refuse(("train", "shard_layers"), "'train.shard_layers' needs train.shard=true.")
    if train.shard and settings.validate.divide:
        refuse(
            ("validate", "divide"),
            "'validate.divide' cannot be used with train.shard, where every forward pass needs all workers.",
        )
    if problem := _against_virtual_workers(config.settings):
        refuse(("train", "virtual_workers"), problem)
    for (_, earlier), (index, later) in itertools.combinations(enumerate(settings.stages), 2):
        if earlier.at.unit == later.at.unit and earlier.at.amount > later.at.amount:
            refuse(("stages", index), f"stages must be in order, but {later.at} comes after {earlier.at}.")
    known = [tuple(map(str, key)) for key, _ in leaves(config.to_dict())]
    for index, name in enumerate(settings.per_machine):
        if not any(within(key, tuple(name.split("."))) for key in known):
            refuse(
                ("per_machine", index),
                f"unknown key '{name}' in per_machine.{nearest(name, map(dotted, known))}",
            )


def _against_virtual_workers(settings: Settings) -> str | None:
    train = settings.train
    slices = train.virtual_workers
    if slices is None:
        return None
    if settings.workers.most > slices:
        return (
            f"'train.virtual_workers' is {slices}, which leaves some of {settings.workers.most} workers no slice of "
            "the batch. Lower workers.count, or start a new run with more virtual workers."
        )
    if train.batch_size and train.batch_size < slices:
        return f"'train.batch_size' is {train.batch_size}, too small to give each of {slices} virtual workers a sample."
    if train.shard:
        return "'train.virtual_workers' cannot be used with train.shard, whose sums depend on the number of workers."
    if train.micro_batch == "auto":
        return (
            "'train.virtual_workers' cannot be used with train.micro_batch=auto, which depends on each machine's "
            "memory. Give train.micro_batch a number."
        )
    if train.graph:
        return "'train.virtual_workers' cannot be used with train.graph: a graph cannot seed each slice anew."
    return None
