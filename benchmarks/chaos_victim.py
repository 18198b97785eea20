"""A run or a sweep of the chaos benchmark: its commands, and what can be seen of them from outside."""

import collections
import contextlib
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import chaos_plan as plan
import psutil
from harness import LAB, Lab

from runner.config import yaml_file
from runner.records.attempts import Attempt
from runner.records.run import RunDir
from runner.records.sweep import SweepDir
from runner.storage import open_store

HANG_SECONDS = 3
STEPS_A_FAULT = 12
LAST_STEPS = 30  # which only the fault at the end is aimed at, so that no other meets a run that is over
PATIENCE_SECONDS = 300
_LEAVING_SECONDS = 30  # Ray's agents, if nothing ends them, stay for a minute
_LOOK_SECONDS = 0.03
_GOING_LOOK_SECONDS = 0.01
T = TypeVar("T")


class Step(NamedTuple):
    """A step that a rank has begun, as tests/lab/chaos_kit.py notes it."""

    run: str
    attempt: int
    rank: int
    pid: int
    number: int


class Steps:
    """Follows the experiment's notes."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.forget()

    def forget(self) -> None:
        self.file.write_bytes(b"")
        self.all: list[Step] = []
        self.reached: dict[str, int] = {}  # the latest step of each run
        self.counts: collections.Counter[tuple[str, int]] = collections.Counter()  # of each attempt's steps
        self._offset = 0

    def read(self) -> None:
        with self.file.open("rb") as file:
            file.seek(self._offset)
            whole_lines = file.read().rpartition(b"\n")[0]
        for line in whole_lines.decode().splitlines():
            self._offset += len(line) + 1
            run, *numbers = line.split()
            step = Step(run, *map(int, numbers))
            self.all.append(step)
            if step.rank == 0:
                self.reached[run] = step.number
                self.counts[run, step.attempt] += 1

    @property
    def position(self) -> int:
        """How far the run is, or all of the sweep's trials together."""
        return sum(self.reached.values())


class Victim:
    """One run or sweep, and the command that is training it."""

    def __init__(self, folder: Path, run: plan.Run) -> None:
        self.lab = Lab(folder)
        self.setting = run.setting
        self.workers = run.setting.workers
        self.steps = Steps(folder / "steps")
        self.coming: list[str] = []  # the faults after the one under way
        self.driver = None
        self.has_tracker = False
        self.start_up_seconds = 0.0
        self._go = folder / "go"
        self._command = self._prepare(run)
        self._descendants: list[psutil.Process] = []

    @property
    def stored(self) -> RunDir | SweepDir:
        return (SweepDir if self.setting.sweep else RunDir)(open_store(self.lab.folder / "runs/run"))

    def run_named(self, name: str) -> RunDir:
        store = self.stored.store
        return RunDir(store.child(name) if self.setting.sweep else store)

    def attempt_of(self, step: Step) -> Attempt:
        return Attempt(self.run_named(step.run).store, step.attempt)

    def start(self) -> None:
        self.has_tracker = plan.needs_a_tracker(self.coming)
        options = [f"workers.count={self.workers}", f"log.tensorboard={json.dumps(self.has_tracker)}"]
        self.driver = self.lab.start(*self._command, *options)

    def start_and_train(self) -> None:
        """Returns at the command's first step."""
        began = time.monotonic()
        self.steps.read()
        known = len(self.steps.counts)
        self.start()
        self.wait_until(lambda: len(self.steps.counts) > known)
        self.start_up_seconds = time.monotonic() - began

    def let_go(self) -> None:
        """For a moment. From the first call on, steps are slow without it."""
        self._go.touch()

    def let_go_for_good(self) -> None:
        self._go.unlink()

    def wait_until(self, condition: Callable[[], T], *, going: bool = False, pause: float = _LOOK_SECONDS) -> T:
        """The command must live so long. `going` lets it train at full speed."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            status = self.driver.poll()
            self.steps.read()
            if result := condition():
                return result
            assert status is None, f"The command ended with {status}:\n{self.driver.output()}"
            assert time.monotonic() < deadline, f"The command stands still:\n{self.driver.output()}"
            if going:
                self.let_go()
            time.sleep(_GOING_LOOK_SECONDS if going else pause)

    def train_to(self, position: int, rank: int) -> Step:
        """Returns a step that this rank has just begun, there or later, and not among its attempt's first two."""
        self.steps.read()
        seen = len(self.steps.all)

        def newest() -> Step | None:
            if self.steps.position < position:
                return None
            for step in reversed(self.steps.all[seen:]):
                if step.rank == rank and self.steps.counts[step.run, step.attempt] > 2:
                    return step
            return None

        return self.wait_until(newest, going=True)

    def note_descendants(self) -> None:
        """Call it before the command is ended. The lab finds processes by their marks, which one may have dropped."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._descendants = psutil.Process(self.driver.pid).children(recursive=True)

    def ended(self, status: int) -> None:
        """The command must end so, and leave no process."""
        ending = self.driver.wait(PATIENCE_SECONDS)
        assert ending == status, f"The command ended with {ending}, and not with {status}:\n{self.driver.output()}"
        deadline = time.monotonic() + _LEAVING_SECONDS
        # The search of the whole machine is costly, so it waits until the known ones have gone.
        while left := list(filter(is_alive, self._descendants)) or self.lab.processes():
            assert time.monotonic() < deadline, f"Processes are left: {[_describe(each) for each in left]}"
            time.sleep(_LOOK_SECONDS)
        self.steps.read()

    def clear_away(self) -> None:
        for process in [*self.lab.processes(), *self._descendants]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _prepare(self, run: plan.Run) -> list[str | Path]:
        setting = run.setting
        steps = STEPS_A_FAULT * (len(run.faults) + 1) + LAST_STEPS
        options = [f"params.trainer={setting.trainer}", f"params.data={setting.data}", f"guards.hang={HANG_SECONDS}s"]
        if setting.place == "resized":
            options.append(f"train.virtual_workers={plan.VIRTUAL_WORKERS}")
        if not setting.sweep:
            return ["train", LAB / "chaos.yaml", *options, f"seed={run.seed}", f"train.length={steps}steps"]
        keys = plan.SWEEPS[setting.sweep]
        # While one trial restarts the other trains on, and ASHA ends most trials early.
        round_steps = max(5, math.ceil(2 * steps / keys["trials"] / 4))
        overrides = {"seed": run.seed, "train.length": f"{4 * round_steps}steps"}
        overrides["validate.every"] = f"{round_steps}steps"
        sweep = {"config": str(LAB / "chaos.yaml"), "name": "run", "seed": run.seed, "overrides": overrides}
        sweep["space"] = {"params.lr": {"loguniform": [1e-3, 1e-1]}}
        return ["sweep", self.lab.write("sweep.yaml", yaml_file.dump(sweep | keys)), *options]


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _describe(process: psutil.Process) -> str:
    try:
        return f"{process.pid} {' '.join(process.cmdline())[:200]}"
    except psutil.Error:
        return str(process.pid)
