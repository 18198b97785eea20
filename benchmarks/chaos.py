"""Injects faults into real commands at seeded random instants, and compares each run with an undisturbed twin.

python benchmarks/chaos.py [--short | --hangs] [--only process|ray|resized] [--kind FAULT] [--seed N]
"""

import argparse
import collections
import contextlib
import itertools
import json
import os
import random
import resource
import shutil
import signal
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil

sys.path[:0] = [str(Path(__file__).parents[1] / "tests" / folder) for folder in ("support", "lab")]
from harness import LAB, Lab, assert_same_run, wait_for

from runner.records.attempts import Attempt
from runner.tracking.terminal.tables import table

HANG_SECONDS = 3
# More than a restarted run can take before its progress shows here, or the run would end before its faults do.
STEPS_A_FAULT = 24
KINDS = [
    "SIGKILL of a worker",
    "SIGKILL of the driver",
    "SIGKILL during a save",
    "SIGKILL during start-up",
    "SIGSTOP",
    "a sleeping rank",
    "SIGTERM",
    "a damaged checkpoint",
    "a segmentation fault",
    "SIGHUP to every process",
    "SIGUSR1 to every process",
    "SIGKILL of a watchdog",
    "SIGKILL of the tracker",
    "a deleted run directory",
]
RESIZE = "another number of workers"
VIRTUAL_WORKERS = 4
AT_THE_END = "SIGKILL as the run ends"
MISSED = "SIGKILL that missed its save or checkpoint"
HANG_TARGET_SECONDS = 20
# Each entry is a trainer, a worker count, how many runs, and how many faults in each before the one at its end.
FULL = [("raw", 1, 5, 15), ("lightning", 1, 5, 14), ("raw", 3, 2, 12), ("lightning", 3, 2, 12)]
# These have virtual workers, and begin on one real worker. Every second fault changes the number.
FULL += [("raw", "resized", 1, 12), ("lightning", "resized", 1, 12)]
SHORT = [("raw", 1, 1, 8), ("lightning", 1, 1, 4), ("raw", 2, 1, 3)]


class Victim:
    """One run, and the command that is training it."""

    def __init__(self, lab, trainer, workers, steps, rng, tracker=False):
        self.lab = lab
        self.is_resized = workers == "resized"
        self.workers = 1 if self.is_resized else workers
        self.steps = steps
        self.rng = rng
        self.options = [
            *(f"train.length={steps}steps", f"guards.hang={HANG_SECONDS}s"),
            *("params.size=84", "params.loaders=1", "params.delay=0.02", "train.batch_size=11"),
            *("checkpoint.every=0.15s", "validate.every=5steps", f"log.tensorboard={json.dumps(tracker)}"),
        ]
        if self.is_resized:
            self.options.append(f"train.virtual_workers={VIRTUAL_WORKERS}")
        self.command = ["train", LAB / f"{trainer}.yaml", *self.options]
        self.hang_costs = []
        self.driver = None
        self.start_up_seconds = 0

    def start(self):
        self.driver = self.lab.start(*self.command, f"workers.count={self.workers}")

    def begin(self):
        began = time.monotonic()
        self.start()
        self.wait_for_new_attempt(0)
        self.start_up_seconds = time.monotonic() - began

    def steps_begun(self):
        """The number of each step that rank 0 has begun, in order. A line may still be half written."""
        with contextlib.suppress(json.JSONDecodeError):
            steps = [step for step, _, _ in self.lab.notes("batch", 0)]
            return [step for step, _ in itertools.groupby(steps)] if self.is_resized else steps  # each slice notes it
        return self.steps_begun()

    def wait_until(self, condition):
        wait_for(lambda: condition() or self.driver.poll() is not None, 300)
        assert self.driver.poll() is None, f"The command ended with {self.driver.poll()}:\n{self.driver.output()}"

    def wait_for_new_attempt(self, after):
        def stepping():
            attempt = Attempt.latest(self.lab.run.store) if (self.lab.folder / "runs/run/run.json").exists() else None
            return attempt and attempt.number > after and attempt.progress.get("training")

        self.wait_until(stepping)
        begun = len(self.steps_begun())
        self.wait_until(lambda: len(self.steps_begun()) > begun + 1)

    def inject(self, kind, step):
        """Returns whether the fault landed as its kind says."""
        self.wait_until(lambda: self.steps_begun()[-1] >= step)
        time.sleep(self.rng.uniform(0, 0.04))
        attempt = Attempt.latest(self.lab.run.store)
        rank = self.rng.randrange(self.workers)
        landed = True
        worker = psutil.Process(wait_for(lambda: attempt.heartbeats().get(rank))["pid"])
        if kind in ("SIGSTOP", "a sleeping rank", "SIGKILL of a watchdog"):
            self.hang(kind, worker, rank, attempt)
            return True
        if kind in ("SIGUSR1 to every process", "SIGKILL of the tracker"):
            self.go_on_through(kind, attempt)
            return True
        if kind == "a deleted run directory":
            self.delete()
            return True
        if kind == RESIZE:
            self.workers = self.rng.choice([each for each in range(1, VIRTUAL_WORKERS + 1) if each != self.workers])
            kind = self.rng.choice(["SIGTERM", "SIGKILL of the driver"])
        if kind == "SIGTERM":
            self.driver.terminate()
            self.ended(143)
        elif kind == "SIGHUP to every process":
            self.signal_all(signal.SIGHUP)
            self.ended(129)
        elif kind == "a segmentation fault":
            worker.rlimit(resource.RLIMIT_CORE, (0, 0))
            worker.send_signal(signal.SIGSEGV)
        elif kind == "SIGKILL during a save":
            landed = self.kill_in_save(psutil.Process(attempt.heartbeats()[0]["pid"]))
        elif kind == "SIGKILL of a worker":
            worker.kill()
        else:
            self.kill_driver()
        if kind == "a damaged checkpoint":
            landed = self.damage()
        if kind == "SIGKILL during start-up":
            self.kill_in_start_up()
            attempt = Attempt.latest(self.lab.run.store)
        if self.driver.poll() is not None:
            self.start()
        self.wait_for_new_attempt(attempt.number)
        return landed

    def kill_in_start_up(self):
        """Within the time that the first start took, and at the first step if this one is quicker."""
        begun = len(self.steps_begun())
        deadline = time.monotonic() + self.rng.uniform(0, self.start_up_seconds)
        self.start()
        self.wait_until(lambda: time.monotonic() > deadline or len(self.steps_begun()) > begun)
        self.kill_driver()

    def kill_at_the_end(self):
        """Aims at the last validation, the last save and the status. Returns whether the command was still there."""
        wait_for(lambda: self.steps_begun()[-1] == self.steps, 300)
        time.sleep(self.rng.uniform(0, 0.1))
        self.driver.kill()
        killed = self.driver.wait() == -signal.SIGKILL
        self.ended(-signal.SIGKILL if killed else 0)
        self.start()
        return killed

    def hang(self, kind, worker, rank, attempt):
        """A killed watchdog is followed by a hang, which only its replacement can notice."""
        if kind == "SIGKILL of a watchdog":
            helper(worker, "runner.watchdog.monitor").kill()
        if kind == "SIGSTOP":
            worker.suspend()
        else:
            self.lab.plan("sleep", step=self.steps_begun()[-1] + 3, rank=rank)
            self.wait_until(lambda: not list(self.lab.folder.glob("fault-*")))
        began = time.monotonic()
        self.wait_for_new_attempt(attempt.number)
        self.hang_costs.append(time.monotonic() - began - HANG_SECONDS)
        assert (attempt.failure.kind, attempt.failure.rank) == ("hang", rank), attempt.failure

    def go_on_through(self, kind, attempt):
        """These cost no restart."""
        if kind == "SIGKILL of the tracker":
            replaced = self.driver.output().count("a new one takes over")
            helper(psutil.Process(self.driver.pid), "runner.tracking.trackers.process").kill()
            self.wait_until(lambda: self.driver.output().count("a new one takes over") > replaced)
        else:
            request = attempt.asked("save")
            self.signal_all(signal.SIGUSR1)
            self.wait_until(lambda: attempt.asked("save") != request)
        begun = len(self.steps_begun())
        self.wait_until(lambda: len(self.steps_begun()) > begun + 2)
        assert Attempt.latest(self.lab.run.store).number == attempt.number and not attempt.failure, attempt.failure

    def delete(self):
        """As `rm -rf` does, while the run writes. The same command then starts from the beginning."""
        shutil.rmtree(self.lab.run.dir, ignore_errors=True)
        self.ended(1)
        assert "deleted" in self.driver.output(), self.driver.output()
        self.start()
        self.wait_for_new_attempt(0)

    def signal_all(self, number):
        for process in self.lab.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill_driver(self):
        self.driver.kill()
        self.ended(-signal.SIGKILL)

    def kill_in_save(self, process):
        folder = self.lab.folder / "runs/run/checkpoints"
        before = set(os.listdir(folder)) if folder.exists() else set()
        while not (new := set(os.listdir(folder) if folder.exists() else ()) - before):
            assert self.driver.poll() is None
        process.kill()
        return not (folder / new.pop() / "manifest.json").exists()

    def damage(self):
        for newest in self.lab.run.checkpoints[-1:]:
            file = self.lab.run.dir / newest.folder / self.rng.choice([*newest.files, "manifest.json"])
            data = file.read_bytes()
            at = self.rng.randrange(len(data) - 3)
            harm = self.rng.choice([data[:at], data[:at] + bytes([data[at] ^ 255]) + data[at + 1 :], None])
            if harm is None:
                file.unlink()
            else:
                file.write_bytes(harm)
            return True
        return False

    def ended(self, status):
        assert self.driver.wait(300) == status, f"{self.driver.output()}\nIt ended with {self.driver.poll()}."
        wait_for(lambda: not self.lab.processes(), 30)


def helper(parent, module):
    """The child process that runs one of the runner's modules."""

    def find():
        for child in parent.children():
            with contextlib.suppress(psutil.Error):
                if module in " ".join(child.cmdline()):
                    return child
        return None

    return wait_for(find)


def kinds_in_turn(rng, kinds):
    while True:
        yield from rng.sample(kinds, len(kinds))


def torment(folder, trainer, workers, runs, faults, rng, kinds):
    """Returns the kinds of the faults that landed, what each hang cost, and how many runs went wrong."""
    steps = STEPS_A_FAULT * (faults + 2)
    landed = []
    costs = []
    failed = 0
    twin = Victim(Lab(folder / "twin"), trainer, workers, steps, rng)
    twin.start()
    twin.ended(0)
    for number in range(runs):
        planned = [RESIZE if twin.is_resized and at % 2 == 0 else next(kinds) for at in range(faults)]
        tracker = "SIGKILL of the tracker" in planned
        victim = Victim(Lab(folder / f"run-{number}"), trainer, workers, steps, rng, tracker)
        try:
            victim.begin()
            for fault, kind in enumerate(planned):
                step = STEPS_A_FAULT * fault + rng.randrange(2, STEPS_A_FAULT)
                landed.append(kind if victim.inject(kind, step) else MISSED)
            if victim.kill_at_the_end():
                landed.append(AT_THE_END)
            victim.ended(0)
            assert_same_run(victim.lab.run, twin.lab.run)
            print(f"{trainer} on {workers}: run {number + 1} of {runs} equals its twin", flush=True)
        except AssertionError:
            traceback.print_exc()
            failed += 1
        finally:
            for process in victim.lab.processes():
                process.kill()
        costs += victim.hang_costs
    return landed, costs, failed


def time_hangs(folder, rng):
    victim = Victim(Lab(folder), "lightning", 3, 1000, rng)
    try:
        victim.begin()
        for kind in ["SIGSTOP", "a sleeping rank"] * 2:
            victim.inject(kind, victim.steps_begun()[-1] + 10)
            print(f"{kind}: {victim.hang_costs[-1]:.1f} s beyond guards.hang", flush=True)
    finally:
        victim.kill_driver()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="a few faults of each kind, as in CI")
    parser.add_argument("--hangs", action="store_true", help="only time four hangs, in the slowest setting")
    parser.add_argument("--only", choices=["process", "ray", "resized"], help="only such runs")
    parser.add_argument("--kind", action="append", choices=KINDS, help="only this fault; may be repeated")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ.pop("RAY_ADDRESS", None)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the commands would rightly ignore it
    rng = random.Random(arguments.seed)
    kinds = kinds_in_turn(rng, arguments.kind or KINDS)
    counts = {}
    hangs = []
    worst = 0
    failures = 0
    with tempfile.TemporaryDirectory(prefix="chaos-") as root:
        if arguments.hangs:
            return time_hangs(root, rng)
        for trainer, workers, runs, faults in SHORT if arguments.short else FULL:
            setting = {1: "process", "resized": "resized"}.get(workers, "ray")
            if arguments.only not in (None, setting):
                continue
            name = f"{trainer}, " + {"process": "one worker", "ray": f"{workers} on Ray"}.get(setting, setting)
            folder = Path(root, f"{trainer}-{workers}")
            folder.mkdir()
            landed, costs, failed = torment(folder, trainer, workers, runs, faults, rng, kinds)
            failures += failed
            counts[name] = collections.Counter(landed)
            worst = max([worst, *costs])
            if costs:
                hangs.append((name, len(costs), f"{statistics.median(costs):.1f} s", f"{max(costs):.1f} s"))
    rows = [(kind, *(each[kind] for each in counts.values())) for kind in (*KINDS, RESIZE, AT_THE_END, MISSED)]
    print(table(("fault", *counts), [*rows, ("all", *(each.total() for each in counts.values()))]), end="\n\n")
    print(table(("from a hang to the next step, less guards.hang", "hangs", "median", "worst"), hangs))
    print(f"The target of {HANG_TARGET_SECONDS} s is {'met' if worst <= HANG_TARGET_SECONDS else 'MISSED'}.")
    sys.exit(f"{failures} runs went wrong." if failures else 0)


if __name__ == "__main__":
    main()
