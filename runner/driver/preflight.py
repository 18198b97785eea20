"""Checks that are worth making before a run directory exists or Ray starts."""

from runner.cluster.data.attempt import own_ray_on_demand
from runner.common import job_folder
from runner.common.errors import ConfigError
from runner.config import imports, params, targets
from runner.config.load import Config
from runner.driver import fresh_python
from runner.lifecycle import forks
from runner.records import parents, references
from runner.storage import open_store


def check(config: Config, *, typed: bool, resuming: bool) -> None:
    """`typed` where the class of `cfg` would otherwise be checked late, or never."""
    if job_folder.root(config.storage_location):
        raise ConfigError(config.vanishing_storage())
    if config.init.source and not resuming:
        try:
            _find_source(config, config.init.source)
        except ConfigError as error:
            raise ConfigError(f"{config.document.place(('init', 'from'))}: init.from: {error}") from None
    if typed:
        _check_typed_params(config)


def _find_source(config: Config, source: str) -> None:
    if config.init.state != "all":
        references.find(source)
    elif not parents.copied(open_store(config.location), source):  # a fork that has begun needs no parent
        forks.find(source)


def _check_typed_params(config: Config) -> None:
    """A class for `cfg` can only be checked by importing it, and with it torch. So another process does that."""
    if targets.annotates_cfg(config.main, config.home, config.folders):
        # Any other fault is the workers' to report: they may have what this machine lacks.
        fresh_python.call(_build_typed_params, config)


def _build_typed_params(config: Config) -> None:
    with own_ray_on_demand(config), imports.importable(config):
        if kind := params.declared_class(imports.import_main(config)):
            for values in config.staged:
                params.build(kind, values, config.document.place)
