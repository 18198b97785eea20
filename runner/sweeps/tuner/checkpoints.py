"""Between a trial's run and Tune's checkpoints of it.

Each of Tune's is a small run directory with a copy of one checkpoint, so every command that takes a run takes it too.
Tune's record of an experiment may be seconds behind the runs. Its checkpoint then counts, and the run goes back to it,
so that the scheduler hears of every validation.
"""

import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from runner.common.errors import ConfigError, StorageError
from runner.config import captured, identity
from runner.config.load import Config, at_time
from runner.lifecycle import admission
from runner.lifecycle.trial import LEASE_PREFIX
from runner.records import history, lease, manifests
from runner.records.attempts import Attempt
from runner.records.manifests import Manifest
from runner.records.run import RunDir
from runner.records.stored import write_status
from runner.storage import Store
from runner.sweeps.tuner.template import Point

_ORIGIN = "trial.json"  # in one of Tune's checkpoints: whose it is
_PASSED = "tune.json"  # in a run: the last validation that Tune has let it go on from


def hand_over(run: RunDir, point: Point, target: Store) -> None:
    """Copy the run's newest checkpoint, while the run waits or has ended."""
    manifest = run.checkpoints[-1]
    # Under a name that no restart changes, since a restored Tune may write to the same folder again.
    copy = dataclasses.replace(manifest, name=manifests.folder_name(manifest.step, 1), attempt=1)
    manifests.copy(run.store, manifest, target, copy)
    for name in (RunDir.RECORD, "config.yaml"):
        run.store.copy_to(target, name)
    with contextlib.suppress(ConfigError):  # a function that could not be stored with the run
        if code := captured.stored(run.store):
            code.write(target)
    write_status(target, {"state": "stopped", "reason": f"it is Tune's copy of a checkpoint of {run.name}"})
    target.put_record(_ORIGIN, {"run": run.name, "point": point, "checkpoint": copy.name})


def note_passed(run: Store, step: int) -> None:
    run.put_record(_PASSED, {"passed": step})


def begin(run: RunDir, config: Config) -> None:
    """For a trial of which Tune has no checkpoint. After a restore, Tune may even give its id to another point."""
    with _taken(run):
        if run.exists and (_passed(run) or _differences(run, config)):
            _go_back(run, config, [], None)


def resume(run: RunDir, config: Config, point: Point, saved: RunDir) -> int:
    """Make the run continue from one of Tune's checkpoints, its own or another trial's. Returns that one's step."""
    origin = saved.store.get_record(_ORIGIN) or {}
    manifest = manifests.read(saved.store, origin["checkpoint"]) if origin else None
    if not manifest:
        raise StorageError(f"Tune's checkpoint for {run.name} is damaged, or is not one of runner.trainable's.")
    with _taken(run):
        lineage = run.record.get("lineage", []) if run.exists else []
        if (origin["run"], origin["point"]) != (run.name, json.loads(json.dumps(point))):
            taken = {"step": manifest.step, "donor": origin["run"], "params": point}
            # With no scores: this run's history has those of its own weights at that step.
            inherited = dataclasses.replace(manifest, scores={}, pinned=False, donor=origin["run"])
            earlier = [each for each in lineage if each != taken]
            _go_back(run, config, [*earlier, taken], (saved.store, inherited))
            return manifest.step
        if changes := _differences(saved, config):
            raise ConfigError(
                f"The config has changed since Tune saved {run.name}: {'; '.join(changes)}. "
                "Restore with the config as it was, or start a new experiment."
            )
        has_it = run.exists and any(each.step >= manifest.step for each in run.checkpoints)
        if not has_it or _passed(run) > manifest.step or lineage != saved.record["lineage"]:
            config = at_time(config, datetime.fromisoformat(saved.record["created"]))
            _go_back(run, config, saved.record["lineage"], (saved.store, manifest))
    return manifest.step


@contextlib.contextmanager
def _taken(run: RunDir) -> Iterator[None]:
    """An actor that Tune has paused the trial in may still hold it. It would be ended if its lease were revoked."""
    deadline = time.monotonic() + lease.EXPIRY_SECONDS
    while (holder := lease.holder(run.store)) and holder.startswith(LEASE_PREFIX) and time.monotonic() < deadline:
        lease.request_stop(run.store, holder)
        time.sleep(run.store.poll_seconds)
    lease.revoke(run.store, LEASE_PREFIX)
    with lease.Lease(run.store, lease.new_id(LEASE_PREFIX)).held():
        yield


def _passed(run: RunDir) -> int:
    return (run.store.get_record(_PASSED) or {}).get("passed", 0)


def _differences(run: RunDir, config: Config) -> list[str]:
    return identity.difference(run.record["identity"], config.identity, admission.exempt(config))


def _go_back(run: RunDir, config: Config, lineage: list[dict[str, Any]], to: tuple[Store, Manifest] | None) -> None:
    """To a checkpoint, or to the start. What made this necessary is changed last, in case of a kill."""
    if to and (problem := manifests.damage(*to)):
        raise StorageError(f"Tune's checkpoint of step {to[1].step} for {run.name} is damaged: {problem}.")
    if not run.exists:
        admission.register(config, run)
    write_status(run.store, {"state": "stopped"})
    attempt = Attempt.begin(run.store, {"started": time.time(), "donor": to[1].donor if to else None})
    attempt.store.put_record("progress.json", {"step": to[1].step if to else 0, "best": None})
    history.Writer(run.store, attempt.number, to[1].step if to else None)
    if to:
        source, manifest = to
        name = manifests.folder_name(manifest.step, attempt.number)
        manifests.copy(source, manifest, run.store, dataclasses.replace(manifest, name=name, attempt=attempt.number))
    admission.register(config, run)
    run.write_record(run.record | {"lineage": lineage})
    run.store.delete(_PASSED)
