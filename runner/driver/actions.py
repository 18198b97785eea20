"""Commands that act on a stored run: eval, export, stop and live stacks."""

import os
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.common.errors import ConfigError
from runner.common.log import say
from runner.config.config import Config
from runner.config.merge import Overrides, parse_overrides
from runner.device import torch_version
from runner.lifecycle import admission, hangs, recall
from runner.lifecycle.job import Job
from runner.lifecycle.trial import LEASE_PREFIX
from runner.records import lease, references
from runner.records.attempts import Attempt, AttemptFailed
from runner.records.manifests import Manifest
from runner.records.run import RunDir
from runner.records.sweep import SweepDir
from runner.storage import open_store

if TYPE_CHECKING:
    from runner.checkpoint.pretrained import FolderExport

_EXPORTS = (".safetensors", ".pt", ".pth", ".ckpt")
_STACKS_SECONDS = 5.0
_REMINDER_SECONDS = 10.0


def evaluate(reference: str, overrides: Overrides = ()) -> dict[str, Any]:
    """The validations and tests of a checkpoint, in this process or on sharded workers. The run is left as it is."""
    from runner.driver import in_process
    from runner.driver.train import as_error

    run, manifest = references.open_checkpoint(reference)
    overrides = overrides if isinstance(overrides, Mapping) else list(overrides)
    config = recall.to_evaluate(run, overrides)
    torch_version.warn_if_untested()
    admission.report_code_changes(config, run)
    count = _workers_to_score(config, overrides, run, manifest)
    try:
        if count == 1:
            config = config.replace(workers={"gpus": 0 if config.workers.gpus == 0 else "auto"})
            scores = in_process.inspect(Job(config, run.store.location, "eval", checkpoint=manifest))
        else:
            config = config.replace(workers={"count": count})
            scores = _score_on_ray(Job(config, run.store.location, "eval", checkpoint=manifest))
    except AttemptFailed as error:
        raise as_error(error.failure) from None
    return {"step": manifest.step} | scores


def _workers_to_score(config: Config, overrides: Overrides, run: RunDir, manifest: Manifest) -> int:
    """A model that was built on the meta device may fit in no one process."""
    from runner.checkpoint.state import was_on_meta

    if not config.train.shard:
        return 1
    named = [(name.lstrip("+"), document.value) for name, document in parse_overrides(overrides)]
    if any(name == "workers.count" or (name == "workers" and "count" in value) for name, value in named):
        return config.workers.fewest
    if manifest.world_size == 1 or not was_on_meta(run.store, manifest):
        return 1
    say(f"Scoring on {manifest.world_size} workers, as the run trained. workers.count=N chooses another number.")
    return manifest.world_size


def _score_on_ray(job: Job) -> dict[str, Any]:
    from runner.cluster import connection

    with connection.connected(job.config) as embedded:
        from runner.cluster import resources, train

        return train.evaluate(job, resources.need(job.config.workers, embedded))


def export(reference: str, output: str, only: str | None = None, *, merge: bool = False, adapter: bool = False) -> int:
    """Returns the step of the checkpoint that was exported."""
    target = open_store(output)
    is_file = target.name.endswith(_EXPORTS) and not str(output).endswith("/")
    is_folder = str(output).endswith("/") or os.path.isdir(output) or not Path(target.name).suffix[1:].isalpha()
    if not is_file and not is_folder:
        raise ConfigError(
            f"Cannot tell a format from '{target.name}'. End the name with {', '.join(_EXPORTS)}. "
            "For a folder, end it with /."
        )
    if merge and adapter:
        raise ConfigError("--merge leaves no adapters for --adapter to write. Give one of them.")
    if is_file and (merge or adapter):
        raise ConfigError(f"--merge and --adapter are for a folder, and '{target.name}' names a file.")
    if is_file and os.path.isdir(output):
        raise ConfigError(f"{target.label} is a folder. Give another name for the file.")
    run, manifest = references.open_checkpoint(reference)
    if is_file:
        from runner.checkpoint.export import export as write_weights

        write_weights(run.store, manifest, target, only)
    else:
        from runner.checkpoint.pretrained import FolderExport

        _export_folder(run, FolderExport(run.name, manifest, target, only, merge, adapter))
    return manifest.step


def _export_folder(run: RunDir, order: "FolderExport") -> None:
    """As for `eval`, `main` runs up to its first batch."""
    from runner.driver import in_process
    from runner.driver.train import as_error

    order.check()
    config = recall.to_evaluate(run, ())
    admission.report_code_changes(config, run)
    config = config.replace(workers={"gpus": 0 if config.workers.gpus == 0 else "auto"})
    try:
        in_process.inspect(Job(config, run.store.location, "eval", checkpoint=order.manifest, exporter=order.write))
    except AttemptFailed as error:
        raise as_error(error.failure) from None


def stop(run: RunDir | SweepDir, *, force: bool = False) -> None:
    """Ask a live run or sweep to save and stop, and wait until it has. With `force`, not for a rank that is stuck."""
    title = f"{'Run' if isinstance(run, RunDir) else 'Sweep'} '{run.name}'"
    holder = lease.holder(run.store)
    if not holder:
        say(f"{title} is not running: it is {run.state}.")
        return
    if holder.startswith(LEASE_PREFIX):
        raise ConfigError(f"{title} is a trial, which its sweep would start again. Stop {run.store.parent.quoted}.")
    if force:
        hangs.give_up(run.store)
    reminded = time.monotonic()
    while holder:
        if not lease.stop_requested(run.store, holder):  # another command may have taken over
            lease.request_stop(run.store, holder)
        time.sleep(run.store.poll_seconds)
        holder = lease.holder(run.store)
        if time.monotonic() - reminded > _REMINDER_SECONDS:
            reminded = time.monotonic()
            say(f"Waiting for the next step and its save ({_busy(run.summary()) or 'no worker is running'}).")
    status = run.status
    if status["state"] == "stopped" and status.get("reason"):
        saved = f" {hangs.what_is_saved(run.store)}." if isinstance(run, RunDir) else ""
        say(f"{title} is stopped, because {status['reason']}.{saved}")
        return
    where = f" at step {run.step}" if isinstance(run, RunDir) else ""
    say(f"{title} is {run.state}{where}.")


def _busy(summary: dict[str, Any]) -> str:
    ranks = [f"rank {each['rank']}: {each['phase']} for {each['age']:.0f} s" for each in summary.get("ranks", [])]
    return ", ".join(ranks + [each["name"] for each in summary.get("trials", []) if each["state"] == "running"])


def stacks(run: RunDir) -> dict[int, str]:
    """Each rank's stacks now. For a run that is not live, those that its last hang or crash left."""
    attempts = Attempt.all(run.store)
    if attempts and run.state == "running":
        return _live_stacks(attempts[-1])
    for attempt in reversed(attempts):
        texts = {rank: attempt.stacks(rank) for rank in attempt.heartbeats()}
        if any(texts.values()):
            return {rank: text for rank, text in texts.items() if text}
    return {}


def _live_stacks(attempt: Attempt) -> dict[int, str]:
    token = uuid.uuid4().hex
    attempt.ask("stacks", token)
    period = max((each.get("every", 0) for each in attempt.heartbeats().values()), default=0)
    deadline = time.monotonic() + _STACKS_SECONDS + attempt.store.poll_seconds + period
    while time.monotonic() < deadline and any(each["answered"] != token for each in attempt.heartbeats().values()):
        time.sleep(attempt.store.poll_seconds)
    silent = "Its watchdog does not answer.\n"
    return {
        rank: attempt.stacks(rank) if each["answered"] == token else silent
        for rank, each in attempt.heartbeats().items()
    }
