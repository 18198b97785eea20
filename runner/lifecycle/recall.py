"""A stored run's config, for a command that names the run and not its file."""

import dataclasses
from collections.abc import Callable

from runner.common.errors import ConfigError
from runner.common.nested import Key
from runner.config import captured, merge, record, targets
from runner.config.config import Config
from runner.lifecycle import admission
from runner.records.run import RunDir


def to_continue(run: RunDir) -> Config:
    """What the run's last command loaded, for where the run is now."""
    place = {"storage": run.store.parent.location, "name": run.name}
    return _config(run, {}, lambda key: key[0] not in place, place)


def to_evaluate(run: RunDir, overrides: merge.Overrides) -> Config:
    """It needs only the secrets in `params`."""
    return _config(run, overrides, lambda key: key[0] == "params", {})


def _config(run: RunDir, overrides: merge.Overrides, is_needed: Callable[[Key], bool], place: dict[str, str]) -> Config:
    stored = run.record | {"config": run.config | place}
    layers = list(merge.parse_overrides(overrides))
    for launch in admission.launches(run):
        config = record.draft(stored, f"{run.store.label}/config.yaml", launch, is_needed).under(layers).build()
        if launch.is_dir() and not targets.check_main(config.main, config.home, config.folders):
            return dataclasses.replace(config, captured=captured.stored(run.store))
    raise ConfigError(
        f"Cannot find '{config.main}', the code of run '{run.name}', beside {run.record['source']['config']}. "
        "Run this command from the folder where the run was started."
    )
