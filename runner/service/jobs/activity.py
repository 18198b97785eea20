"""What a live job is doing or waiting for, in words."""

import time
from typing import Any

from runner.lifecycle.hangs import STUCK_SECONDS
from runner.records import lease
from runner.records.attempts import Attempt, age_of
from runner.records.run import RunDir
from runner.service.store.paths import STACK
from runner.storage import Store
from runner.watchdog import places


def doing(run: RunDir, log: str) -> str:
    """What a live run is at, or waits for. `log` is the end of its command's output."""
    attempt = Attempt.latest(run.store)
    ranks = list(attempt.heartbeats().values()) if attempt else []
    # Until this command's workers have started, the heartbeats are an earlier command's.
    if not attempt or not ranks or attempt.lease != lease.holder(run.store):
        last_line = log.rpartition("\n")[2]
        return f"Starting its workers. {last_line}".strip()
    # The ranks that wait for another are not the cause. On NCCL, they are known by having entered more collectives.
    rank = min(ranks, key=lambda each: (each["waiting"], each["collectives"], age_of(each) < STUCK_SECONDS))
    if age_of(rank) >= STUCK_SECONDS:
        return "\n".join(filter(None, [_stuck(run, rank), _stack(attempt, rank), _restart(attempt)]))
    progress = attempt.progress or run.progress
    where = f"At step {progress.get('step', 0)} ({progress.get('progress', 0):.0%}), in the phase '{rank['phase']}'."
    return f"{where} {_restart(attempt)}".strip()


def calling(job: Store, log: str) -> str:
    """The same for a job that trains nothing, and so has no watchdog."""
    seen = job.get_record(STACK)
    age = time.time() - seen["since"] if seen else 0
    if seen and age >= STUCK_SECONDS:
        thread = places.as_text("Its stack", places.frames(seen["stack"]))
        stacks = places.arranged([thread], seen.get("loaders", []))
        return f"It has been in one call for {age:.0f} s.\n{places.brief(stacks)}"
    return "Running. " + log.rpartition("\n")[2]


def _stuck(run: RunDir, rank: dict[str, Any]) -> str:
    limit = run.config["guards"]["startup" if rank["phase"] in ("start-up", "finishing") else "hang"]
    return (
        f"Rank {rank['rank']} has made no progress for {age_of(rank):.0f} s, in the phase '{rank['phase']}' after step "
        f"{rank['step']} (its limit is {limit or 'never'})."
    )


def _stack(attempt: Attempt, rank: dict[str, Any]) -> str:
    """Empty until the watchdog has answered. It is asked again each minute."""
    token = f"stuck {rank['rank']} {rank.get('ticks', rank['step'])} {int(age_of(rank) // 60)}"
    if rank["answered"] != token and attempt.asked("stacks") in (None, rank["answered"]):
        attempt.ask("stacks", token)
    is_of_this_wait = rank.get("answered_at") == rank.get("ticks")
    return places.brief(attempt.stacks(rank["rank"])) if is_of_this_wait else ""


def _restart(attempt: Attempt) -> str:
    failure = attempt.failure or Attempt(attempt.run, attempt.number - 1).failure
    return f"It has restarted: {failure.message.splitlines()[0]}" if failure and not failure.final else ""
