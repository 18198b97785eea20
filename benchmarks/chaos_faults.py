"""The chaos benchmark's faults, and what must follow each of them."""

import contextlib
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import chaos_plan as plan
import psutil
from chaos_victim import HANG_SECONDS, Step, Victim, is_alive

from runner.records.journal import Journal

_SAVES_TO_TRY = 5
_TRACKERS_REPLACED = 3  # by one command


class Missed(Exception):
    """The fault did not land as its kind says. The run is training, or on its way back to that."""


class Faults:
    """Injects faults into one victim."""

    def __init__(self, victim: Victim, rng: random.Random) -> None:
        self.victim = victim
        self.rng = rng
        self.hang_costs: list[float] = []
        self.hung: set[tuple[str, int]] = set()  # the attempts that were made to hang

    def inject(self, kind: str, position: int) -> None:
        """At a random instant, soon after the run has come so far."""
        rank = self.rng.randrange(self.victim.workers)
        step = self.victim.train_to(position, 0 if kind == plan.KILL_IN_SAVE else rank)
        time.sleep(self.rng.uniform(0, 0.02))
        actions = {
            plan.KILL_WORKER: lambda step: self._end_worker(step, signal.SIGKILL),
            plan.CRASH: lambda step: self._end_worker(step, signal.SIGSEGV),
            plan.KILL_IN_SAVE: self._kill_in_save,
            plan.FREEZE: self._freeze,
            plan.SLEEP: lambda step: self._recover_from_hang(self._put_to_sleep(step.rank)),
            plan.KILL_WATCHDOG: self._kill_watchdog,
            plan.ASK_TO_SAVE: self._ask_to_save,
            plan.KILL_TRACKER: self._kill_tracker,
            plan.KILL_DRIVER: lambda _: self._restart(signal.SIGKILL),
            plan.TERMINATE: lambda _: self._restart(signal.SIGTERM),
            plan.HANG_UP: lambda _: self._restart(signal.SIGHUP),
            plan.RESIZE: self._resize,
            plan.KILL_IN_START_UP: self._kill_in_start_up,
            plan.DAMAGE: self._damage_checkpoint,
            plan.DAMAGE_SNAPSHOT: self._damage_snapshot,
            plan.DELETE: self._delete,
        }
        try:
            actions[kind](step)
        except psutil.NoSuchProcess as error:  # such as a sweep's actor, once it is not needed
            raise Missed from error

    def kill_at_the_end(self, position: int) -> None:
        """Aims at the last validation, the last save and the status."""
        victim = self.victim
        victim.note_descendants()
        victim.wait_until(lambda: victim.steps.position >= position, going=True)
        victim.let_go_for_good()
        time.sleep(self.rng.uniform(0, 0.1))
        victim.driver.kill()
        if victim.driver.wait() != -signal.SIGKILL:
            raise Missed
        victim.ended(-signal.SIGKILL)
        victim.start()

    def _end_worker(self, step: Step, number: int) -> None:
        worker = self._worker(step)
        worker.rlimit(resource.RLIMIT_CORE, (0, 0))
        worker.send_signal(number)
        self.victim.wait_until(lambda: not is_alive(worker))
        self._wait_for_restart(step)

    def _kill_in_save(self, step: Step) -> None:
        """The worker is stopped first, to see whether the save is still under way. If not, the next is tried."""
        victim = self.victim
        worker = self._worker(step)
        folder = victim.run_named(step.run).dir / "checkpoints"
        for tried in range(_SAVES_TO_TRY):
            checkpoint = self._next_checkpoint(folder)
            time.sleep(self.rng.uniform(0, 0.004) / 2**tried)
            worker.suspend()
            victim.wait_until(lambda: worker.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE), pause=0.001)
            is_unfinished = checkpoint.exists() and not (checkpoint / "manifest.json").exists()
            if is_unfinished and not victim.attempt_of(step).successor():  # whose save that would be
                return self._end_worker(step, signal.SIGKILL)
            worker.resume()
        raise Missed

    def _next_checkpoint(self, folder: Path) -> Path:
        """Nothing of a save can be seen sooner than its folder."""
        before = set(folder.glob("*"))
        deadline = time.monotonic() + HANG_SECONDS
        while time.monotonic() < deadline:
            if new := set(folder.glob("*")) - before:
                return new.pop()
            time.sleep(0.002)
        raise Missed  # its trial has ended

    def _freeze(self, step: Step) -> None:
        if self.victim.setting.sweep:  # an actor has no time limit between trials, or while it awaits a verdict
            step = self._put_to_sleep(step.rank)
        self._worker(step).suspend()
        self._recover_from_hang(step)

    def _kill_watchdog(self, step: Step) -> None:
        """A hang follows, which only its replacement can notice."""
        self._helper(self._worker(step), "runner.watchdog.monitor").kill()
        sleeper = self._put_to_sleep(step.rank)
        self._recover_from_hang(sleeper)
        if sleeper.pid != step.pid:
            raise Missed

    def _put_to_sleep(self, rank: int) -> Step:
        victim = self.victim
        victim.lab.write(f"sleep-{rank}", "")
        (answer,) = victim.wait_until(lambda: list(victim.lab.folder.glob("asleep-*")))
        answer.unlink()
        pid = int(answer.name.removeprefix("asleep-"))
        victim.steps.read()
        return next(step for step in reversed(victim.steps.all) if step.pid == pid)

    def _recover_from_hang(self, step: Step) -> None:
        began = time.monotonic()
        attempt = self.victim.attempt_of(step)
        self.hung.add((step.run, step.attempt))
        failure = self.victim.wait_until(lambda: attempt.failure, pause=0.1)
        assert (failure.kind, failure.rank) == ("hang", step.rank), f"Rank {step.rank} hung, but: {failure}"
        self._wait_for_restart(step)
        self.hang_costs.append(time.monotonic() - began - HANG_SECONDS)

    def _ask_to_save(self, step: Step) -> None:
        attempt = self.victim.attempt_of(step)
        request = attempt.asked("save")
        self._signal_all(signal.SIGUSR1)
        self.victim.wait_until(lambda: attempt.asked("save") != request or self._is_over(step))
        self._go_on(step)
        if attempt.asked("save") == request:
            raise Missed

    def _kill_tracker(self, step: Step) -> None:
        driver = self.victim.driver
        replaced = driver.output().count("a new one takes over")
        if not self.victim.has_tracker or replaced >= _TRACKERS_REPLACED:
            raise Missed
        self._helper(psutil.Process(driver.pid), "runner.tracking.trackers.process").kill()
        self.victim.wait_until(lambda: driver.output().count("a new one takes over") > replaced)
        self._go_on(step)

    def _go_on(self, step: Step) -> None:
        """The fault must cost no restart. A hang can come of a busy machine, and is reported as unplanned."""
        self.victim.train_to(self.victim.steps.position + 3, step.rank)
        failure = self.victim.attempt_of(step).failure
        assert not failure or failure.kind == "hang", f"The attempt should have gone on, but: {failure}"

    def _restart(self, number: int) -> None:
        self._end_command(number)
        self.victim.start_and_train()

    def _resize(self, _: Step) -> None:
        counts = range(1, plan.VIRTUAL_WORKERS + 1)
        self.victim.workers = self.rng.choice([each for each in counts if each != self.victim.workers])
        self._restart(self.rng.choice([signal.SIGTERM, signal.SIGKILL]))

    def _kill_in_start_up(self, _: Step) -> None:
        """Within the time that the last start took. If this one is quicker, that is a miss."""
        victim = self.victim
        self._end_command(signal.SIGKILL)
        begun = len(victim.steps.all)
        deadline = time.monotonic() + self.rng.uniform(0, 0.9 * victim.start_up_seconds)
        victim.start()
        victim.wait_until(lambda: time.monotonic() > deadline or len(victim.steps.all) > begun)
        self._end_command(signal.SIGKILL)
        had_started = len(victim.steps.all) > begun
        victim.start_and_train()
        if had_started:
            raise Missed

    def _damage_checkpoint(self, step: Step) -> None:
        self._end_command(signal.SIGKILL)
        run = self.victim.run_named(step.run)
        files = []
        if run.checkpoints and self._can_be_done_again(step.run):
            newest = run.checkpoints[-1]
            files = [run.dir / newest.folder / name for name in [*newest.files, "manifest.json"]]
        self._damage_and_restart(files)

    def _can_be_done_again(self, name: str) -> bool:
        """A trial that the sweep has ended or paused keeps its damage, as a finished run would."""
        if not self.victim.setting.sweep:
            return True
        trial = Journal(self.victim.stored.store).trials[name]
        return not trial.end and trial.order == "continue"

    def _damage_snapshot(self, _: Step) -> None:
        self._end_command(self.rng.choice([signal.SIGTERM, signal.SIGKILL]))
        self._damage_and_restart(list(self.victim.stored.dir.glob("tune.zip")))

    def _damage_and_restart(self, files: list[Path]) -> None:
        """One of the files is cut short, has a byte changed, or is deleted."""
        if files:
            file = self.rng.choice(files)
            data = file.read_bytes()
            at = self.rng.randrange(len(data) - 3)
            harm = self.rng.choice([data[:at], data[:at] + bytes([data[at] ^ 255]) + data[at + 1 :], None])
            if harm is None:
                file.unlink()
            else:
                file.write_bytes(harm)
        self.victim.start_and_train()
        if not files:
            raise Missed

    def _delete(self, _: Step) -> None:
        """As `rm -rf` does, while the run writes. The same command then starts from the beginning."""
        victim = self.victim
        victim.note_descendants()
        shutil.rmtree(victim.stored.dir, ignore_errors=True)
        victim.ended(1)
        assert "deleted" in victim.driver.output(), victim.driver.output()
        victim.steps.forget()
        victim.start_and_train()

    def _end_command(self, number: int) -> None:
        self.victim.note_descendants()
        if number == signal.SIGHUP:
            self._signal_all(number)
        else:
            self.victim.driver.send_signal(number)
        self.victim.ended(-number if number == signal.SIGKILL else 128 + number)

    def _signal_all(self, number: int) -> None:
        for process in self.victim.lab.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _worker(self, step: Step) -> psutil.Process:
        worker = psutil.Process(step.pid)
        if not is_alive(worker):
            raise Missed
        return worker

    def _helper(self, parent: psutil.Process, module: str) -> psutil.Process:
        """The child process that runs one of the runner's modules."""
        for child in parent.children():
            with contextlib.suppress(psutil.Error):
                if module in " ".join(child.cmdline()):
                    return child
        raise Missed

    def _wait_for_restart(self, step: Step) -> None:
        """In a sweep, the trial may have ended just before its actor did. Another's step will then do."""
        victim = self.victim
        victim.steps.read()
        if victim.setting.sweep:
            seen = len(victim.steps.all)
            victim.wait_until(lambda: len(victim.steps.all) > seen and self._is_over(step))
        else:
            victim.wait_until(lambda: victim.steps.all[-1].attempt > step.attempt)

    def _is_over(self, step: Step) -> bool:
        """Whether the step's attempt has been followed by another, or its trial has left its actor."""
        victim = self.victim
        if any(run == step.run and attempt > step.attempt for run, attempt in victim.steps.counts):
            return True
        if not victim.setting.sweep:
            return False
        trial = Journal(victim.stored.store).trials[step.run]
        return bool(trial.end) or trial.order == "pause"
