"""`runner predict`: start or continue a folder of predictions."""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any

from runner.common import log
from runner.common.errors import ConfigError, RunFailed, Stopped
from runner.common.format import listing, plural
from runner.common.log import say, warn
from runner.config import identity, imports
from runner.config.config import Config
from runner.config.merge import parse_overrides
from runner.device import torch_version
from runner.driver.signals import Stopper
from runner.driver.supervisor import Supervisor
from runner.driver.train import Launch, as_error, take
from runner.lifecycle import admission, recall
from runner.lifecycle.job import Job
from runner.records import lease, references
from runner.records.attempts import Attempt, AttemptFailed
from runner.records.manifests import Manifest
from runner.records.predictions import START_AGAIN, PredictionDir
from runner.records.run import RunDir
from runner.storage import is_uri, open_store


class Prediction(Launch):
    """Its attempts are started, watched and restarted as a run's are, in the work folder of its output."""

    def __init__(
        self, reference: str, overrides: Sequence[str], output: str, supervisor: Supervisor | None = None
    ) -> None:
        self.source, self.manifest = references.open_checkpoint(reference)
        self.folder = PredictionDir(open_store(output))
        super().__init__(_config(self.source, self.manifest, overrides), supervisor=supervisor)
        self.store = self.folder.work
        self.lease = lease.Lease(self.store)
        self.origin = _origin(self.source, self.manifest, self.config)

    def predict(self) -> bool:
        """Returns whether every row is stored. After a signal it raises as `train` does."""
        with log.scope(), log.unbreakable(), contextlib.ExitStack() as stack:
            torch_version.warn_if_untested()
            if self._is_done():
                return True
            stopper = stack.enter_context(Stopper(self._take_lease(stack)).listening())
            if self._is_done():  # another command may have finished while we waited for its lease
                return True
            admission.report_code_changes(self.config, self.source)
            self._report_edited_code()
            self.folder.begin(self.origin)
            workers = plural(self.config.workers.most, "worker")
            say(f"Predicting with step {self.manifest.step} of run '{self.source.name}', on {workers}.")
            is_finished = self._work(stopper)
            if is_finished:
                self.folder.finish()
                say(f"Wrote {self._contents()}.")
            else:
                say(f"Stopped with {self._contents() or 'nothing stored'}. The same command continues.")
        if not is_finished:
            stopper.pass_on()
        return is_finished

    def _work(self, stopper: Stopper) -> bool:
        job = Job(
            self.config,
            self.store.location,
            "eval",
            lease=self.lease.id,
            checkpoint=self.manifest,
            predicts_from=self.source.store.location,
        )
        try:
            with self._showing(stopper):
                state = self._attempts(job, stopper)["state"]
        except Stopped:
            state = "stopped"
        except AttemptFailed as error:
            if not error.failure.stopped:
                self._check_lease()
                raise as_error(error.failure) from None
            warn(error.failure.message)
            state = "stopped"
        finally:
            stopper.note(None)  # a signal must not interrupt the last records
        self._check_lease()
        return state == "finished"

    def _check_lease(self) -> None:
        if self.lease.lost:
            raise RunFailed(f"{self.folder.store.label} was deleted, moved or taken by another command.") from None

    def _take_lease(self, stack: contextlib.ExitStack) -> lease.Lease:
        try:
            return take(self.lease, stack)
        except lease.LeaseHeld:
            raise ConfigError(
                f"Another command is predicting into {self.folder.store.label}. Wait for it, or give another folder."
            ) from None

    def _is_done(self) -> bool:
        """Refuses a folder whose files would be mixed with ours."""
        folder, label = self.folder, self.folder.store.label
        if not is_uri(folder.store.location) and os.path.isfile(folder.store.location):
            raise ConfigError(f"{label} is a file. Give a new or empty folder with -o.")
        if folder.is_taken:
            raise ConfigError(f"{label} holds files that are not predictions. Give a new or empty folder with -o.")
        earlier = folder.origin
        if earlier and any(each.batches for each in folder.sets().values()):
            self._refuse_another(earlier)
            folder.check_parts()
        if folder.is_finished:
            self._report_edited_code()
            say(f"These predictions are finished already: {self._contents()}.")
        return folder.is_finished

    def _refuse_another(self, earlier: dict[str, Any]) -> None:
        label = self.folder.store.label
        if earlier["checkpoint"] != self.origin["checkpoint"]:
            is_same_run = earlier["id"] == self.origin["id"] and earlier["step"] != self.manifest.step
            named = f" To go on with them, name {self.source.store.quoted}@{earlier['step']}." if is_same_run else ""
            raise ConfigError(
                f"{label} holds the predictions of other weights, those of step {earlier['step']} of run "
                f"'{earlier['run']}'. {START_AGAIN}{named}"
            )
        if changes := identity.difference(earlier["settings"], self.origin["settings"]):
            lines = "".join(f"  {line}\n" for line in changes)
            raise ConfigError(f"{label} holds predictions that were made with other settings:\n{lines}{START_AGAIN}")

    def _report_edited_code(self) -> None:
        if not any(each.batches for each in self.folder.sets().values()):
            return
        records = (attempt.store.get_record("code.json") for attempt in reversed(Attempt.all(self.store)))
        files = next(filter(None, records), {}).get("files", {})
        home = self.config.file.parent
        if edited := [name for name, old in files.items() if imports.checksum(home / name) != old]:
            warn(f"The rows in {self.folder.store.label} were made before {listing(edited)} changed, and stay.")

    def _contents(self) -> str:
        sets = self.folder.sets().items()
        return listing([f"{plural(each.rows, 'row')} in {self.folder.store.child(name).label}" for name, each in sets])


def _config(run: RunDir, manifest: Manifest, overrides: Sequence[str]) -> Config:
    """One worker, as for `eval`, unless the command asks for more or the model may fit in no one process."""
    config = recall.to_evaluate(run, overrides)
    named = [(name.lstrip("+"), document.value) for name, document in parse_overrides(overrides)]
    keys = {name for name, _ in named}
    keys |= {f"workers.{key}" for name, value in named if name == "workers" for key in value}
    workers: dict[str, Any] = {"count": 1}
    if "workers.count" in keys:
        workers["count"] = config.workers.fewest
    elif config.train.shard and _was_on_meta(run, manifest):
        workers["count"] = manifest.world_size
    if "workers.gpus" not in keys and config.workers.gpus != 0 and workers["count"] == 1:
        workers["gpus"] = "auto"
    return config.replace(workers=workers)


def _was_on_meta(run: RunDir, manifest: Manifest) -> bool:
    from runner.checkpoint.state import was_on_meta

    return was_on_meta(run.store, manifest)


def _origin(run: RunDir, manifest: Manifest, config: Config) -> dict[str, Any]:
    """`per_machine` excuses nothing here, since such a key may name the very data to predict on."""
    values = config.to_record()[0]
    settings = identity.of(values | {"main": run.config["main"], "per_machine": []}, {})
    settings["validate.batch_size"] = config.validate.batch_size
    files = json.dumps([each.files for each in manifest.holders], sort_keys=True)
    return {
        "run": run.name,
        "id": run.record["id"],
        "step": manifest.step,
        "checkpoint": hashlib.sha256(files.encode()).hexdigest(),
        "settings": settings,
    }
