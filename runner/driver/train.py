"""`runner train`: start or continue a run."""

import atexit
import contextlib
import dataclasses
import tempfile
import time
from functools import partial
from typing import Any

from runner.cluster import connection
from runner.common import arguments, log
from runner.common.errors import ConfigError, RunFailed, RunnerError, Stopped, StorageError
from runner.common.format import duration
from runner.common.log import say
from runner.config import identity, placement, sources
from runner.config.load import Config
from runner.config.merge import Overrides
from runner.device import installed, torch_version
from runner.driver import in_process, preflight
from runner.driver.signals import Stopper, ask_to_save
from runner.driver.supervisor import Supervisor
from runner.driver.trackers import TrackerProcess
from runner.lifecycle import admission, functions, hangs, node_checks, predecessors, provenance
from runner.lifecycle.job import Job
from runner.lifecycle.restarts import Restarts
from runner.records import lease, manifests
from runner.records.attempts import AttemptFailed, Failure
from runner.records.run import RunDir
from runner.records.stored import write_status
from runner.storage import Store, open_store
from runner.tracking.terminal.run import Console
from runner.tracking.terminal.tables import best_text

_DEBUG_LENGTH = {"steps": 10, "ep": 2}


def train(
    config: sources.Source,
    overrides: Overrides = (),
    *,
    fresh: bool = False,
    debug: bool = False,
    profile: bool = False,
    quiet: bool = False,
) -> RunDir:
    """Start or continue a run, as `runner train` does, and return it.

    - `config` is a file, a mapping of settings, a function of `(run, cfg)`, or what `load` returns.
    - `overrides` are `key=value` strings, or a mapping from dotted keys to values. For a function, they are all of its
      settings.
    - `fresh` starts over. The earlier run is renamed, and not deleted.
    - `debug` trains a few steps in one process, with anomaly detection, and saves nothing.
    - `profile` records a few steps with torch's profiler.
    - `quiet` prints only warnings and errors.

    Raises ConfigError or RunFailed. After Ctrl-C, SIGTERM or SIGHUP it saves, and then raises KeyboardInterrupt or
    SystemExit.
    """
    arguments.check_flags(fresh=fresh, debug=debug, profile=profile, quiet=quiet)
    return train_under(None, config, overrides, fresh=fresh, debug=debug, profile=profile, quiet=quiet)


def train_under(
    supervisor: Supervisor | None,
    config: sources.Source,
    overrides: Overrides = (),
    *,
    fresh: bool = False,
    debug: bool = False,
    profile: bool = False,
    quiet: bool = False,
) -> RunDir:
    """`train` for our own commands. A single worker runs in the supervisor's child, or without one in this process."""
    with log.scope(), log.unbreakable(), log.quiet(quiet):
        config = sources.load(config, overrides)
        torch_version.warn_if_untested()
        if profile and not config.log.profile:
            config = config.replace(log={"profile": {}})
        if debug:
            return _debug(config)
        if not fresh:
            config = _named_as_before(config)
        config = _named_for_its_code(config)
        return Launch(config, supervisor=supervisor, quiet=quiet).run(fresh)


def _named_as_before(config: Config) -> Config:
    earlier = predecessors.of_run(config)
    return config.replace(name=earlier.name) if earlier else config


def _named_for_its_code(config: Config) -> Config:
    if not config.captured or config.name != identity.derived_name(config.file.stem, config.identity):
        return config
    first = RunDir(open_store(config.location))
    return config.replace(name=functions.choose(first, config.captured, partial(admission.is_complete, config)).name)


def _debug(config: Config) -> RunDir:
    folder = tempfile.TemporaryDirectory(prefix="runner-debug-")
    atexit.register(folder.cleanup)  # until then, the caller can read the run
    say("Debugging: one process, short epochs, anomaly detection, and nothing saved.")
    return Launch(_for_debugging(config, folder.name), debug=True).run()


def _for_debugging(config: Config, folder: str) -> Config:
    length = config.train.length
    return config.replace(
        storage=folder,
        train={"length": f"{min(float(length.amount), _DEBUG_LENGTH[length.unit]):g}{length.unit}"},
        checkpoint={"every": "never"},
        guards={"hang": "never", "startup": "never", "bad_batches": 0},
        workers={"count": 1, "restarts": 0},
        log={"every": "1steps", "wandb": None, "tensorboard": False},
    )


class Launch:
    """One command's work on a run: admit it, hold its lease, run its attempts, and record how it ended."""

    def __init__(
        self,
        config: Config,
        *,
        in_process: bool = False,
        supervisor: Supervisor | None = None,
        quiet: bool = False,
        **job_options: Any,
    ) -> None:
        """`job_options` are further fields of the `Job`."""
        self.config = config
        self.quiet = quiet
        self.job_options = job_options
        workers = config.workers
        wants_ray = workers.most > 1 or workers.launcher == "ray" or connection.names_cluster()
        self.on_ray = wants_ray and not in_process and not job_options.get("debug")
        if supervisor and self.on_ray:
            supervisor.close()
        self.supervisor = None if self.on_ray else supervisor
        self.store = open_store(self.config.location)
        self.lease = lease.Lease(self.store)

    def run(self, fresh: bool = False) -> RunDir:
        if fresh and RunDir(self.store).exists:
            preflight.check(self.config, typed=self.on_ray, resuming=False)
            functions.check(self.config, travels=self.on_ray, resuming=False)
            set_aside(self.store)
        if self._admit():
            return RunDir(self.store)
        self._check()
        with contextlib.ExitStack() as stack:
            held = take(self.lease, stack)
            if self._admit():  # another command may have changed the run while we waited for its lease
                return RunDir(self.store)
            admission.report_changes(self.config, RunDir(self.store))
            admission.register(self.config, RunDir(self.store))
            self._store_function()
            self._start_trackers(stack)
            stopper = stack.enter_context(Stopper(held).listening())
            self._train(stopper, fresh)
        stored = RunDir(self.store)
        if stored.state == "stopped":
            stopper.pass_on()
        return stored

    def _check(self) -> None:
        resuming = bool(manifests.catalogue(self.store))
        preflight.check(self.config, typed=self.on_ray, resuming=resuming)
        functions.check(self.config, travels=self.on_ray, resuming=resuming)

    def _store_function(self) -> None:
        """For `eval` and `predict`, which will have no script or notebook to take it from."""
        code = self.config.captured
        if not code:
            return
        if RunDir(self.store).step:
            functions.report_changes(code, self.store)
        code.write(self.store)

    def _start_trackers(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(TrackerProcess(self.config.log, self.store).running()).follow(self.store)

    def _provenance(self) -> dict[str, Any]:
        return provenance.collect(self.config.file.parent)

    def _showing(self, stopper: Stopper) -> contextlib.AbstractContextManager[None]:
        if self.supervisor:
            return contextlib.nullcontext()  # its child has the bar, above which the user's own output must go
        return Console(self.store, relay=self.on_ray).showing(stopper.poll)

    def _admit(self) -> bool:
        """Whether there is nothing left to do."""
        stored = RunDir(self.store)
        self.config = admission.check(self.config, stored)
        complete = admission.is_complete(self.config, stored)
        if complete:
            admission.report_changes(self.config, stored)
            functions.report_changes(self.config.captured, self.store)
            advice = admission.how_to_go_on(self.config, stored)
            say(f"Run '{stored.name}' already finished at step {stored.step}. {advice}")
        return complete

    def _train(self, stopper: Stopper, fresh: bool) -> None:
        started = time.monotonic()
        status: dict[str, Any] = {"state": "failed", "error": "The driver ended in an error."}
        job = Job(
            self.config,
            self.store.location,
            lease=stopper.lease.id,
            provenance=self._provenance(),
            **self.job_options,
        )
        try:
            self._write_status({"state": "pending" if self.on_ray else "running"}, stopper)
            say(f"Run '{self.store.name}' is in {self.store.label}.")
            with RunDir(self.store).guarded(), self._showing(stopper):
                status = self._attempts(job, stopper)
        except Stopped:
            status = {"state": "stopped"}
        except AttemptFailed as error:
            if not error.failure.stopped:
                status = {"state": "failed", "cause": error.failure.kind, "error": str(error.failure)}
                raise as_error(error.failure) from None
            status = {"state": "stopped"}
        except RunnerError as error:
            status = {"state": "failed", "error": str(error)}
            raise
        finally:
            stopper.note(None)  # a signal must not interrupt the last records
            self._write_status(status | {"reason": self._reason(status["state"])}, stopper)
        self._report(status["state"], time.monotonic() - started, fresh)

    def _reason(self, state: str) -> str | None:
        if state == "stopped":
            return hangs.reason_of_stop(self.store, self.lease.id)
        return RunDir(self.store).progress.get("ended") if state == "finished" else None

    def _attempts(self, job: Job, stopper: Stopper) -> dict[str, Any]:
        restarts = Restarts(job.location, self.config.workers.restarts, job.lease)
        if self.on_ray:
            return self._on_ray(job, restarts, stopper)
        placement.say_unused(self.config.workers.placed_by)
        if self.supervisor:
            return self.supervisor.train(job, restarts, stopper, self.quiet)
        return in_process.train(job, restarts, stopper)

    def _on_ray(self, job: Job, restarts: Restarts, stopper: Stopper) -> dict[str, Any]:
        # It never leaves at once: a Ray that is half started would leave its processes behind.
        stopper.tell(lambda: True, lambda: ask_to_save(self.store))
        with connection.connected(self.config) as embedded:
            from runner.cluster import resources
            from runner.cluster.train import train as train_on_ray

            stopper.enter_ray()
            each_needs = resources.need(self.config.workers, embedded)
            self._write_status({"state": "running"}, stopper)
            job = dataclasses.replace(
                job,
                paths=node_checks.data_paths(self.config, on_cluster=not embedded),
                gpus=installed.names(resources.gpu_count()) if embedded else [],
            )
            return train_on_ray(job, restarts, each_needs, stopper.look)

    def _write_status(self, status: dict[str, Any], stopper: Stopper) -> None:
        try:
            if not stopper.lease.lost:
                write_status(self.store, status)
        except StorageError:
            if status["state"] != "failed":  # which has a better cause to report
                raise

    def _report(self, state: str, seconds: float, fresh: bool) -> None:
        stored = RunDir(self.store)
        reason = f", because {stored.status['reason']}" if stored.status.get("reason") else ""
        if state != "finished":
            command = admission.command_to_continue(stored.name, self.config.document.value.get("name"), fresh)
            say(f"{state.capitalize()}{reason}. {hangs.what_is_saved(self.store)}; {command} continues.")
            return
        best = f" Best: {best_text(stored.best)}." if stored.best else ""
        say(f"Finished at step {stored.step} in {duration(seconds)}{reason}.{best}")


def take(wanted: lease.Lease, stack: contextlib.ExitStack) -> lease.Lease:
    try:
        return stack.enter_context(wanted.held())
    except StorageError as error:
        raise ConfigError(f"The storage is not writable, so nothing was started. {error}") from None


def set_aside(store: Store, kind: str = "run") -> None:
    with lease.Lease(store).held():
        pass  # refuses one that is live
    say(f"The earlier {kind} is now {store.move_aside('old').label}.")


def as_error(failure: Failure) -> RunnerError:
    if failure.kind in ("usage", "unscored"):
        return ConfigError(str(failure))
    return RunFailed(str(failure))
