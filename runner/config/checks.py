"""Checks across a config's keys, and of the code that it names, made before anything is imported."""

import itertools
import os

from runner.common import secrets
from runner.common.errors import ConfigError, nearest
from runner.common.log import warn
from runner.common.nested import Key, dotted, leaves, within
from runner.config import targets, trainer_args
from runner.config.config import Config
from runner.config.schema import Settings, direction

LIGHTNING_MAIN = "runner.lightning:main"


def check(config: Config) -> None:
    _check_credentials(config)
    _check_code(config)
    _check_combinations(config)
    if config.main == LIGHTNING_MAIN:
        _check_lightning_params(config)
    for key, value in leaves(config.params, ("params",), lists=True):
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
    for key, value in leaves(config.settings.params, ("params",), lists=True):
        if key[-1] != "_target_":
            continue
        if problem := targets.check_target(value, config.folders):
            raise ConfigError(f"{place(key)}: {problem}")


def _check_lightning_params(config: Config) -> None:
    params = config.settings.params
    place = config.document.place
    written = str(config.document.value)
    for name in params:
        if name in ("model", "data", "datamodule", "trainer") or f"{name}}}" in written or f"{name}." in written:
            continue  # other keys are welcome as sources for ${...}
        hint = nearest(str(name), {"model", "data", "trainer"} - params.keys(), "params.")
        if "Did you mean" in hint and isinstance(params[name], dict):  # as each of those three is
            raise ConfigError(f"{place(('params', name))}: unknown key 'params.{name}'.{hint}")
        warn(
            f"{place(('params', name))}: nothing reads 'params.{name}'. "
            f"{LIGHTNING_MAIN} takes its arguments under params.model, params.data and params.trainer."
        )
    if not isinstance(params.get("model"), dict) or "_target_" not in params["model"]:
        raise ConfigError(f"{place(('params', 'model'))}: {LIGHTNING_MAIN} needs 'params.model' with a '_target_'.")
    for name in params.get("trainer") or ():
        if problem := trainer_args.refusal(name):
            raise ConfigError(f"{place(('params', 'trainer', name))}: {problem}")
    if config.settings.stages:
        raise ConfigError(
            f"{place(('stages',))}: {LIGHTNING_MAIN} reads its params once, so stages would do nothing. "
            "Write a main that calls run.on_change and then run.fit."
        )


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
