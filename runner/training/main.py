"""One attempt on one worker, wherever it was launched. torch is imported only once the watchdog is up."""

import contextlib
import gc
import time
from typing import TYPE_CHECKING, Any

from runner.common import collector, hashing, log, processes
from runner.config import imports, params
from runner.device import process_reset
from runner.lifecycle import admission, failures
from runner.lifecycle.job import Job
from runner.lifecycle.placement import Placement
from runner.records.attempts import Attempt, AttemptFailed, Failure
from runner.records.run import RunDir
from runner.storage import on_progress, open_store
from runner.training.observers import Observer
from runner.watchdog.client import watched
from runner.watchdog.heartbeat import Heartbeat
from runner.watchdog.recorder import Recorder

if TYPE_CHECKING:
    from runner.training.assembly import Parts

_SET_UP_THRESHOLD = 100_000


def begin_attempt(job: Job) -> Attempt:
    """Called by rank 0 alone."""
    store = open_store(job.location)
    provenance = dict(job.provenance)
    diff = provenance.pop("diff", "")
    record = {"started": time.time(), "claim": job.lease, "hashing": hashing.fingerprint(), **provenance}
    attempt = Attempt.begin(store, record | {"run": store.get_record("run.json")})
    if diff:
        attempt.store.put("changes.diff", diff.encode())
    return attempt


class Worker(Observer):
    """Sets this process up for training, runs `main`, and says what a failure was."""

    def __init__(self, job: Job, placement: Placement, attempt: Attempt) -> None:
        self.job = job
        self.placement = placement
        self.attempt = attempt
        self.recorder = Recorder(job, attempt, placement.rank, alone=bool(placement.node))
        self.heartbeat = Heartbeat()  # until there is a watchdog to share one with
        self._parts: Parts | None = None
        self._is_lenient = False  # about operations with no deterministic form
        self._set_up_ended = 0.0
        self._usual_threshold = gc.get_threshold()

    def run_attempt(self) -> dict[str, Any]:
        """Returns the state and the seconds since set-up after training, or what `eval` and `build` found."""
        with contextlib.ExitStack() as stack:
            if self.job.has_attempts:
                self.heartbeat = self._start_watching(stack)
            stack.enter_context(log.scope(silent=self.placement.rank != 0))
            # Importing torch and Lightning spends a sixth of its time in the garbage collector.
            stack.callback(gc.set_threshold, *self._usual_threshold)
            gc.set_threshold(_SET_UP_THRESHOLD)
            try:
                stack.enter_context(imports.importable(self.job.config))
                outcome = self._work(self.heartbeat, stack)
            except (Exception, SystemExit) as error:
                failure = self._classify(error)
                self.recorder.log.note(str(failure))
                raise AttemptFailed(failure) from None
            if self.job.mode == "train":
                outcome["seconds"] = time.monotonic() - self._set_up_ended
            return outcome

    def request_stop(self) -> bool:
        """For the driver that this worker runs in. Returns whether there may be work to save."""
        self.recorder.request_stop()
        return self._has_started()

    def _has_started(self) -> bool:
        return self._parts is not None and self._parts.progress.is_started

    def request_save(self, token: str) -> None:
        """Likewise. `token` is the one in the attempt's folder, which would be read only a moment later."""
        self.recorder.request_save(token)

    def after_set_up(self) -> None:
        collector.age_live_objects()
        gc.set_threshold(*self._usual_threshold)
        self._set_up_ended = time.monotonic()

    @property
    def _restarts_in_a_new_process(self) -> bool:
        return bool(self.placement.node) or self.placement.supervised

    def _start_watching(self, stack: contextlib.ExitStack) -> Heartbeat:
        heartbeat = stack.enter_context(
            watched(self.attempt, self.job.config.guards, self.placement, self.recorder.log)
        )
        self.recorder.measure(heartbeat)
        stack.enter_context(self.recorder.running())
        stack.callback(on_progress.reset, on_progress.set(heartbeat.tick))
        return heartbeat

    def _work(self, heartbeat: Heartbeat, stack: contextlib.ExitStack) -> dict[str, Any]:
        from runner.device import setup
        from runner.device.rng import seed_all
        from runner.distributed import torchrun
        from runner.distributed.group import Group
        from runner.training import compile, foreign_trainer
        from runner.training.assembly import assemble
        from runner.training.attempt import run_main
        from runner.training.context import Context

        job, config, placement = self.job, self.job.config, self.placement
        earlier = list(filter(None, (each.failure for each in Attempt.all(self.attempt.run))))
        self._report_other_hashing()
        self._report_edited_code()
        self._is_lenient = job.mode != "train" or any(each.kind == "nondeterministic" for each in earlier)
        if placement.reused:
            stack.enter_context(process_reset.torch_restored())
        stack.enter_context(setup.configured(config.settings, lenient=self._is_lenient, debug=job.debug))
        if config.train.compile and not job.debug:
            stack.enter_context(compile.configured(config.train.deterministic))

        device = setup.choose_device(placement, config.workers.gpus)
        group = Group(placement, device, heartbeat, shard=config.train.shard, predicts=bool(job.predicts_from))
        variables = torchrun.variables(group, str(config.name), len(earlier), config.workers.restarts)
        stack.enter_context(processes.environment(variables))
        stack.enter_context(foreign_trainer.refused(self._has_started))
        seed_all(device, config.seed, "import")
        may_restart_here = placement.reused or not self._restarts_in_a_new_process
        older = process_reset.live_parameters() if device.is_gpu and may_restart_here else ()
        main = imports.import_main(config)

        # The user's code sees the run that it predicts from as in `eval`. Only the recorder has our own attempt.
        attempt = Attempt(open_store(job.predicts_from), 0) if job.predicts_from else self.attempt
        context = Context(job, config.settings, group, device, heartbeat, attempt, self.recorder, earlier, older)
        self._parts = assemble(context, params.declared_class(main))
        self._parts.observers.add(self)
        stack.enter_context(self._parts.parallelism.noticing_wrappers())
        return run_main(main, self._parts, stack)

    def _report_edited_code(self) -> None:
        """A restart imports the code again. For a command's first attempt, the driver has said so."""
        if self.placement.rank != 0 or self.attempt.number < 2:
            return
        if Attempt(self.attempt.run, self.attempt.number - 1).lease == self.job.lease:
            admission.report_code_changes(self.job.config, RunDir(self.attempt.run))

    def _report_other_hashing(self) -> None:
        """A script's own process keeps the hashing that it started with. Most programs do not depend on it."""
        if self.placement.rank != 0:
            return
        trained = (each for each in reversed(Attempt.all(self.attempt.run)) if each.progress.get("step"))
        last = next(trained, None)
        if last and last.record.get("hashing") not in (None, hashing.fingerprint()):
            log.say(
                "Python hashes strings otherwise than when this run last trained, so a set of them has another order. "
                f"If the experiment depends on it, use sorted(), or always start Python with {hashing.VARIABLE}=0."
            )

    def _classify(self, error: BaseException) -> Failure:
        parts, train = self._parts, self.job.config.train
        step, where = 0, "during set-up"
        if parts and parts.progress.is_started:
            step = parts.progress.attempted_step
            where = "while predicting" if self.job.predicts_from else f"at step {step}"
        scene = failures.Scene(
            self.placement.rank,
            step,
            where,
            has_peers=self.placement.world_size > 1,
            new_process=self._restarts_in_a_new_process,
            micro_size=parts.loop.micro_size if parts else 0,
            may_halve=train.micro_batch == "auto",
            may_relax=train.deterministic and not self._is_lenient,
            deterministic=train.deterministic,
            expects_reentry=not parts or parts.context.has_met("reentrant"),
        )
        return failures.classify(error, scene)
