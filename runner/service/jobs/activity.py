"""What a live job is doing or waiting for, in words."""

import time

from runner.records.attempts import Attempt
from runner.records.run import RunDir
from runner.service.store.paths import STACK
from runner.storage import Store

STUCK_SECONDS = 20.0


def doing(run: RunDir, log: str) -> str:
    """What a live run is at, or waits for. `log` is the end of its command's output."""
    last_line = log.rpartition("\n")[2]
    summary = run.summary()
    if not summary["ranks"]:
        return f"Starting its workers. {last_line}".strip()
    # The ranks that wait in a collective are not the cause.
    rank = max(summary["ranks"], key=lambda each: (each["age"] >= STUCK_SECONDS, each["phase"] != "collective"))
    restarts = f" It has restarted: {summary['failures'][-1]['message'].splitlines()[0]}" if summary["failures"] else ""
    if rank["age"] < STUCK_SECONDS:
        where = f"At step {summary['step']} ({summary['progress']:.0%}), in the phase '{rank['phase']}'."
        return where + restarts
    attempt = Attempt.all(run.store)[-1]
    token = f"stuck {rank['step']} {rank['phase']} {int(rank['age'] // 60)}"
    if attempt.asked("stacks") != token:
        attempt.ask("stacks", token)
    limit = summary["config"]["guards"]["startup" if rank["phase"] == "start-up" else "hang"]
    return (
        f"Rank {rank['rank']} has made no progress for {rank['age']:.0f} s, in the phase '{rank['phase']}' after step "
        f"{rank['step']}. Its limit is {limit}.{restarts}\n{attempt.stacks(rank['rank'])[-4000:]}"
    )


def calling(job: Store, log: str) -> str:
    """The same for a job that trains nothing, and so has no watchdog."""
    seen = job.get_record(STACK)
    age = time.time() - seen["since"] if seen else 0
    if seen and age >= STUCK_SECONDS:
        return f"It has been in one call for {age:.0f} s:\n{seen['stack'][-4000:]}"
    return "Running. " + log.rpartition("\n")[2]
