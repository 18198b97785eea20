"""Deciding what a command means for a run directory: start, continue, leave alone or refuse."""

import dataclasses
import os
import re
import shlex
import uuid
from datetime import datetime
from fractions import Fraction
from pathlib import Path
from typing import Any

from runner.common.errors import ConfigError
from runner.common.log import say, warn
from runner.common.periods import Position
from runner.config import identity, imports, targets, yaml_file
from runner.config.config import Config
from runner.config.foreign import Foreign
from runner.config.load import at_time
from runner.records import history
from runner.records.attempts import Attempt
from runner.records.run import RunDir
from runner.storage import is_uri


def check(config: Config, run: RunDir) -> Config:
    """Refuse other settings under the same name. Returns the config with its time fixed at the run's start."""
    if not run.exists:
        if run.is_taken:
            raise ConfigError(f"{run.store.label} holds files that are not a run. Choose another name or storage.")
        return config
    if changes := identity.difference(run.record["identity"], config.identity, exempt(config)):
        if _never_trained(run):
            return config
        lines = "".join(f"  {line}\n" for line in changes)
        raise ConfigError(f"Run '{run.name}' was started with other settings:\n{lines}{_how_to_differ(config, run)}")
    if not _never_trained(run):
        refuse_other_code(config, run, f"Run '{run.name}'")
    return at_time(config, datetime.fromisoformat(run.record["created"]))


def _how_to_differ(config: Config, run: RunDir) -> str:
    if not run.checkpoints:
        return "Give it a new name, or use --fresh."
    if config.init.source and config.init.source != run.config["init"]["from"]:
        return "Give it a new name, with name=NAME. A branch needs one too."
    return f"Give it a new name, or branch from it with init.from={run.store.quoted}@last."


def exempt(config: Config) -> list[str]:
    """The keys of the identity that may change under one name."""
    return [*config.per_machine, identity.MICRO_BATCH, *config.foreign.outside_identity(config.params)]


def refuse_other_code(config: Config, run: RunDir, title: str) -> None:
    """The identity leaves out the config's folder, so that a project can move. Two experiments may then share one."""
    written = Path(run.record["source"]["config"])
    folders = [(launch / written).parent for launch in launches(run) if (launch / written).is_file()]
    if not folders or config.file.parent.resolve() in map(Path.resolve, folders):
        return
    if edited := _edited(config, run):
        raise ConfigError(
            f"{title} belongs to {written}, which has the same settings but other code: {', '.join(edited)}. "
            "Give this one a name of its own, with name=NAME."
        )


def _never_trained(run: RunDir) -> bool:
    """Correcting the value that made set-up fail should not cost the name."""
    return run.state == "failed" and not run.has_stepped and not run.checkpoints and not history.read(run.store)


def is_complete(config: Config, run: RunDir) -> bool:
    if not run.exists or run.state != "finished":
        return False
    length = config.train.length
    if length.reached(Position(run.step, Fraction(run.progress.get("epochs", 0)))):
        return True
    return run.record["lengths"][-1]["length"] == str(length) and not _has_more_patience(config, run)


def _has_more_patience(config: Config, run: RunDir) -> bool:
    before = run.config["guards"]["patience"]
    now = config.guards.patience
    return _lost_patience(run) and (now is None or now > (before or 0))


def _lost_patience(run: RunDir) -> bool:
    return "guards.patience" in (run.progress.get("ended") or "")


def how_to_go_on(config: Config, run: RunDir) -> str:
    """For a run that is complete."""
    if not run.checkpoints:
        return "It has no checkpoint to go on from. To train it again, use --fresh."
    setting = "guards.patience" if _lost_patience(run) and not _has_more_patience(config, run) else "train.length"
    taken = config.foreign.taken(config.params)
    for name in ("max_epochs", "max_steps"):
        if setting == "train.length" and taken.get(name) not in (None, -1):
            setting = f"params.trainer.{name}"
    return f"Raise {setting} to go on, or use --fresh."


def command_to_continue(name: str, written_name: object, fresh: bool) -> str:
    """Words for the command that continues a stopped run or sweep. `written_name` is as its file has it."""
    if re.search(r"\$\{\s*now\s*:", str(written_name)):
        named = f"the same command with name={shlex.quote(name)}"
        return f"{named} and without --fresh" if fresh else named
    return "the same command without --fresh" if fresh else "the same command"


def report_changes(config: Config, run: RunDir) -> None:
    """Warn of what differs from the last start without making it another run."""
    if not run.exists or _never_trained(run):
        return
    before, now = (identity.of(values | {"main": ""}, {}) for values in (run.config, config.to_record()[0]))
    if changes := identity.difference(before, now, exempt(config)):
        warn(f"Values from the environment have changed since this run last started: {'; '.join(changes)}.")
    report_code_changes(config, run)


def report_code_changes(config: Config, run: RunDir) -> None:
    if edited := _edited(config, run):
        warn(f"The code has changed since this run last started: {', '.join(edited)}.")


def _edited(config: Config, run: RunDir) -> list[str]:
    records = (attempt.store.get_record("code.json") for attempt in reversed(Attempt.all(run.store)))
    files = next(filter(None, records), {}).get("files", {})
    return [name for name, old in files.items() if imports.checksum(config.file.parent / name) != old]


def launches(run: RunDir) -> list[Path]:
    """Where the run's launch folder may be now: where it was, where it is from the run, or here."""
    source = run.record["source"]
    launches = [Path(source["launch"]), Path.cwd()]
    if source["launch_from_run"] and not is_uri(run.store.location):
        launches.insert(1, Path(os.path.abspath(Path(run.store.location) / source["launch_from_run"])))
    return launches


def register(config: Config, run: RunDir, lineage: list[dict[str, Any]] | None = None) -> None:
    """Write the run's record and its resolved config."""
    earlier = run.record if run.exists else {}
    lengths = earlier.get("lengths", [])
    if not lengths or lengths[-1]["length"] != str(config.train.length):
        if lengths:
            say(f"train.length changes from {lengths[-1]['length']} to {config.train.length} at step {run.step}.")
        lengths = [*lengths, {"step": run.step, "length": str(config.train.length)}]
    values, staged = config.to_record()
    if run.exists and run.step:
        _report_micro_batch(run, values["train"]["micro_batch"])
    del values["storage"]  # the run may be moved
    values["main"] = targets.relative_main(config.main, config.home, config.file.parent)
    record = {
        "id": earlier.get("id") or uuid.uuid4().hex[:16],
        "created": config.now.isoformat(),
        "identity": config.identity,
        "config": values,
        "lengths": lengths,
        "lineage": lineage or earlier.get("lineage", []),
        # As YAML, because JSON would turn integer keys into text.
        "staged": yaml_file.dump(staged),
        "secrets": [list(map(list, each)) for each in config.secrets],
        "source": {
            "config": os.path.relpath(config.file, config.launch),
            "home": os.path.relpath(config.home, config.file.parent),
            "launch": str(config.launch),
            "launch_from_run": None if is_uri(config.location) else os.path.relpath(config.launch, config.location),
        },
    }
    if config.foreign != Foreign():
        record["foreign"] = dataclasses.asdict(config.foreign)
    if config.taken:
        say(config.taken)
    run.write_record(record)
    run.store.put("config.yaml", yaml_file.dump(values).encode())


def _report_micro_batch(run: RunDir, now: int | str | None) -> None:
    before = run.config["train"]["micro_batch"]
    if before != now:
        say(
            f"train.micro_batch changes from {before or 'none'} to {now or 'none'} at step {run.step}. "
            "Rounding, dropout and BatchNorm's statistics depend on it."
        )
