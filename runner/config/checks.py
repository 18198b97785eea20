"""Checks across a config's keys, and of the code that it names, made before anything is imported."""

import itertools
import os

from runner.common import secrets
from runner.common.errors import ConfigError, nearest
from runner.common.log import warn
from runner.common.nested import Key, dotted, fetch, leaves, within
from runner.config import calls, lightning_params, targets
from runner.config.adoption import LIGHTNING_MAIN
from runner.config.config import Config
from runner.config.schema import Settings, direction


def check(config: Config) -> None:
    _check_credentials(config)
    _check_code(config)
    _check_combinations(config)
    if config.main == LIGHTNING_MAIN:
        lightning_params.check(config)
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
        is_inside = len(key) > 3
        if str(name).isidentifier() and (is_inside or key[1] in lightning_params.BESIDE_THE_TRAINER or not is_ours):
            return None  # as `Adam` or `EarlyStopping`, which is found by the place where it stands
    return targets.check_target(name, config.folders, calls.CLASS_PATH)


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
