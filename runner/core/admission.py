"""Deciding what a command means for a run directory: start, continue, leave alone or refuse."""

import copy
import itertools
import os
import uuid
from datetime import datetime
from fractions import Fraction
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from runner.core import history, identity, layers, targets, user_code, validation, yaml_file
from runner.core.attempts import Attempt
from runner.core.config import SCHEMA, Config
from runner.core.errors import ConfigError
from runner.core.interpolation import resolve
from runner.core.messages import say, warn
from runner.core.periods import Position
from runner.core.rundir import RunDir
from runner.core.settings import Settings
from runner.core.storage import is_uri
from runner.core.tree import Key, fetch, leaves
from runner.core.yaml_file import Document, Origin


def check(config: Config, run: RunDir) -> Config:
    """Refuse other settings under the same name. Returns the config with its time fixed at the run's start."""
    if not run.exists:
        if run.is_taken:
            raise ConfigError(f"{run.store.label} holds files that are not a run. Choose another name or storage.")
        return config
    if changes := identity.difference(run.record["identity"], config.identity, config.per_machine):
        if _never_trained(run):
            return config
        lines = "".join(f"  {line}\n" for line in changes)
        raise ConfigError(
            f"Run '{run.name}' was started with other settings:\n{lines}"
            f"Give it a new name, or branch from it with init.from={run.store.quoted}@last."
        )
    if not _never_trained(run):
        refuse_other_code(config, run, f"Run '{run.name}'")
    return config.at_time(datetime.fromisoformat(run.record["created"]))


def refuse_other_code(config: Config, run: RunDir, title: str) -> None:
    """The identity leaves out the config's folder, so that a project can move. Two experiments may then share one."""
    written = Path(run.record["source"]["config"])
    folders = [(launch / written).parent for launch in _launches(run) if (launch / written).is_file()]
    if folders and config.file.parent.resolve() not in map(Path.resolve, folders) and (edited := _edited(config, run)):
        raise ConfigError(
            f"{title} belongs to {written}, which has the same settings but other code: {', '.join(edited)}. "
            "Give this one a name of its own, with name=NAME."
        )


def _never_trained(run: RunDir) -> bool:
    """Correcting the value that made set-up fail should not cost the name."""
    return run.state == "failed" and run.step == 0 and not run.checkpoints and not history.read(run.store)


def is_complete(config: Config, run: RunDir) -> bool:
    if not run.exists or run.state != "finished":
        return False
    progress, length = run.progress, config.train.length
    reached = length.reached(Position(run.step, Fraction(progress.get("epochs", 0))))
    return reached or run.record["lengths"][-1]["length"] == str(length)


def report_changes(config: Config, run: RunDir) -> None:
    """Warn of what differs from the last start without making it another run."""
    if not run.exists or _never_trained(run):
        return
    before, now = (identity.of(values | {"main": ""}, {}) for values in (run.config, config.to_record()[0]))
    if changes := identity.difference(before, now, config.per_machine):
        warn(f"Values from the environment have changed since this run last started: {'; '.join(changes)}.")
    report_code_changes(config, run)


def report_code_changes(config: Config, run: RunDir) -> None:
    if edited := _edited(config, run):
        warn(f"The code has changed since this run last started: {', '.join(edited)}.")


def _edited(config: Config, run: RunDir) -> list[str]:
    records = (attempt.store.get_record("code.json") for attempt in reversed(Attempt.all(run.store)))
    files = next(filter(None, records), {}).get("files", {})
    return [name for name, old in files.items() if user_code.checksum(config.file.parent / name) != old]


def _launches(run: RunDir) -> list[Path]:
    """Where the run's launch folder may be now: where it was, where it is from the run, or here."""
    source = run.record["source"]
    launches = [Path(source["launch"]), Path.cwd()]
    if source["launch_from_run"] and not is_uri(run.store.location):
        launches.insert(1, Path(os.path.abspath(Path(run.store.location) / source["launch_from_run"])))
    return launches


def register(config: Config, run: RunDir, lineage: list[dict[str, Any]] | None = None) -> None:
    """Write the run's record and its resolved config."""
    lineage = lineage or (run.record.get("lineage", []) if run.exists else [])
    lengths = run.record["lengths"] if run.exists else []
    if not lengths or lengths[-1]["length"] != str(config.train.length):
        if lengths:
            say(f"train.length changes from {lengths[-1]['length']} to {config.train.length} at step {run.step}.")
        lengths = [*lengths, {"step": run.step, "length": str(config.train.length)}]
    values, staged = config.to_record()
    del values["storage"]  # the run may be moved
    values["main"] = targets.relative_main(config.main, config.home, config.file.parent)
    run.record = {
        "id": (run.exists and run.record.get("id")) or uuid.uuid4().hex[:16],
        "created": config.now.isoformat(),
        "identity": config.identity,
        "config": values,
        "lengths": lengths,
        "lineage": lineage,
        # As YAML, because JSON would turn integer keys into text.
        "staged": yaml_file.dump(staged),
        "secrets": [list(map(list, each)) for each in config.secrets],
        "source": {
            "config": os.path.relpath(config.file, config.launch),
            "launch": str(config.launch),
            "launch_from_run": None if is_uri(config.location) else os.path.relpath(config.launch, config.location),
        },
    }
    run.store.put_record("run.json", run.record)
    run.store.put("config.yaml", yaml_file.dump(values).encode())


def recall(run: RunDir, overrides: layers.Overrides = ()) -> Config:
    """The config that a run last started with."""
    source = run.record["source"]
    origin: dict[Key, Origin] = {(): Origin(f"{run.store.label}/config.yaml")}
    staged = yaml.safe_load(run.record["staged"])
    documents = [Document(copy.deepcopy(run.config) | {"params": each}, dict(origin)) for each in staged]
    for document, secrets in reversed(
        list(itertools.zip_longest(documents, run.record.get("secrets", []), fillvalue=[]))
    ):
        layers.override(document, overrides)
        _resolve_secrets(document, [tuple(key) for key in secrets if key[0] == "params"])
    staged, values, created = [each.value["params"] for each in documents], document.value, datetime.now()
    try:
        settings = SCHEMA.validate_python(values)
    except ValidationError as error:
        raise validation.explain(error, Settings, document.place) from None
    for launch in _launches(run):
        file = Path(os.path.abspath(launch / source["config"]))
        config = Config(settings, staged, run.record["identity"], document, file, file.parent, launch, created)
        if launch.is_dir() and not targets.check_main(config.main, config.home, config.folders):
            return config
    raise ConfigError(
        f"Cannot find '{values['main']}', the code of run '{run.name}', beside {source['config']}. "
        "Run this command from the folder where the run was started."
    )


def _resolve_secrets(document: Document, keys: list[Key]) -> None:
    """The run has these as they were written. Every other value is final, even one that holds a ${."""
    tree = copy.deepcopy(document.value)
    for key, value in list(leaves(tree, lists=True)):
        if isinstance(value, str) and key not in keys:
            fetch(tree, key[:-1])[key[-1]] = value.replace("${", "\\${").replace("???", "?")
    resolved = resolve(tree, document.place).values if keys else {}
    for key in keys:
        fetch(document.value, key[:-1])[key[-1]] = fetch(resolved, key)
