"""The folder of each attempt: one start of the workers, with its logs, heartbeats and ending."""

import time
from dataclasses import asdict, dataclass
from typing import Any

from runner.common.masking import masked
from runner.storage import Store


@dataclass(frozen=True)
class Failure:
    """Why an attempt ended early."""

    # usage, unscored, storage, diverged, oom and bug end the run; lost, peer, transient and hang are retried
    # on the budget; preempted, resized, memory, nondeterministic, nonfinite and reentrant are retried for free.
    kind: str
    message: str
    rank: int | None = None
    step: int | None = None
    detail: str = ""  # the user's traceback, or the stuck rank's stack
    micro_batch: int | None = None  # the size to try next, after running out of memory
    final: bool = False  # the run ended with it
    delay: float = 0  # seconds until the next attempt
    stopped: bool = False  # a hang of a run that was asked to stop, and so neither restarts nor fails

    def __post_init__(self) -> None:
        # It is stored and shown, and the user's error may quote a secret.
        object.__setattr__(self, "message", masked(self.message))
        object.__setattr__(self, "detail", masked(self.detail))

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.message, self.detail.rstrip()]))


class AttemptFailed(Exception):
    """Carries a `Failure` from a worker to whoever decides on a restart."""

    @property
    def failure(self) -> Failure:
        return self.args[0]


class Attempt:
    """One start of a run's workers, and its folder."""

    def __init__(self, run: Store, number: int) -> None:
        self.run = run
        self.number = number
        self.store = run.child(f"attempts/{number:04d}")

    @classmethod
    def all(cls, run: Store) -> list["Attempt"]:
        return [cls(run, number) for number in sorted(int(n) for n in run.names("attempts") if n.isdecimal())]

    @classmethod
    def latest(cls, run: Store) -> "Attempt | None":
        return next(reversed(cls.all(run)), None)

    @classmethod
    def begin(cls, run: Store, record: dict[str, Any]) -> "Attempt":
        last = cls.latest(run)
        if last and not last.store.exists("attempt.json"):  # it died as it began, and `successor` needs a whole chain
            last.store.put_record("attempt.json", {})
        attempt = cls(run, last.number + 1 if last else 1)
        attempt.store.put_record("attempt.json", record)
        return attempt

    def successor(self) -> "Attempt | None":
        """The next attempt, once it has begun. It is asked for by name, since the list of attempts grows."""
        following = Attempt(self.run, self.number + 1)
        return following if following.store.exists("attempt.json") else None

    def newest(self) -> "Attempt":
        """This one, or the last of those that have followed it."""
        attempt = self
        while following := attempt.successor():
            attempt = following
        return attempt

    @property
    def record(self) -> dict[str, Any]:
        return self.store.get_record("attempt.json") or {}

    @property
    def lease(self) -> str | None:
        """That of the command which began it."""
        return self.record.get("claim")

    def is_anothers(self, lease: str | None) -> bool:
        """Whether the run was deleted and begun again, so that this folder is now another command's attempt."""
        return lease is not None and self.lease not in (None, lease)

    def is_replaced(self, lease: str) -> bool:
        """By a later attempt, by another command's run, or by nothing, if the run was deleted."""
        record = self.store.get_record("attempt.json", unreadable={})
        return record is None or record.get("claim") not in (None, lease) or self.successor() is not None

    @property
    def progress(self) -> dict[str, Any]:
        return self.store.get_record("progress.json") or {}

    @property
    def may_have_trained(self) -> bool:
        """Whether there may be steps to save. A record that cannot be read does not say that there are none."""
        progress = self.store.get_record("progress.json", unreadable={})
        return progress is not None and progress.get("training", True)

    def record_progress(self, progress: dict[str, Any]) -> None:
        self.store.put_record("progress.json", progress, durable=False)

    @property
    def failure(self) -> Failure | None:
        return self._failure("failure.json")

    def record_failure(self, failure: Failure) -> None:
        self.store.put_record("failure.json", asdict(failure))

    @property
    def hang(self) -> Failure | None:
        names = [name for name in self.store.names() if name.startswith("hang-")]
        return self._failure(names[0]) if names else None

    def record_hang(self, failure: Failure, reporter: int) -> None:
        self.store.put_record(f"hang-{reporter}.json", asdict(failure))

    def heartbeats(self) -> dict[int, dict[str, Any]]:
        """What each rank's watchdog last reported."""
        return {record["rank"]: record for record in self._of_each_rank("pulse-")}

    def heartbeat(self, rank: int) -> dict[str, Any] | None:
        return self.store.get_record(f"pulse-{rank}.json")

    def world_size(self) -> int | None:
        """None until rank 0's watchdog has reported."""
        return (self.heartbeat(0) or {}).get("world_size")

    def record_heartbeat(self, rank: int, record: dict[str, Any]) -> None:
        self.store.put_record(f"pulse-{rank}.json", record, durable=False)

    def times(self) -> list[dict[str, Any]]:
        """What each rank has noted of its time and memory, in the order of the ranks."""
        return self._of_each_rank("time-")

    def record_time(self, rank: int, record: dict[str, Any]) -> None:
        self.store.put_record(f"time-{rank}.json", record, durable=False)

    def stacks(self, rank: int) -> str:
        return (self.store.get(f"stacks-{rank}.txt") or b"").decode(errors="replace")

    def record_stacks(self, rank: int, text: str) -> None:
        self.store.put(f"stacks-{rank}.txt", text.encode(), durable=False)

    def ask(self, what: str, token: str) -> None:
        """Ask the workers to `save`, or for their `stacks`. Each new token is one request."""
        self.store.put(f"request-{what}", token.encode(), durable=False)

    def asked(self, what: str) -> str | None:
        token = self.store.get(f"request-{what}")
        return token.decode() if token else None

    def _of_each_rank(self, prefix: str) -> list[dict[str, Any]]:
        records = [self.store.get_record(name) for name in self.store.names() if name.startswith(prefix)]
        return sorted(filter(None, records), key=lambda record: record["rank"])

    def _failure(self, name: str) -> Failure | None:
        record = self.store.get_record(name)
        return Failure(**record) if record else None


def age_of(heartbeat: dict[str, Any]) -> float:
    """A rank's seconds without progress. Its watchdog's silence counts once the next report is overdue."""
    silence = time.time() - heartbeat["time"] - heartbeat.get("every", 0)
    return round(heartbeat["age"] + max(0.0, silence), 1)


class OwnAttempts:
    """Follows the attempts that are begun under one lease. It lists the run's attempts only once."""

    def __init__(self, run: Store, lease: str) -> None:
        self._run = run
        self._lease = lease
        self._newest: Attempt | None = None
        self._is_own = False

    def latest(self) -> Attempt | None:
        """The same object for as long as it is the same attempt. None until the first has begun."""
        if self._newest is None:
            # From the one before the last, whose folder may be there a moment before its record.
            last = Attempt.latest(self._run)
            self._newest = Attempt(self._run, last.number - 1 if last else 0)
        newest = self._newest.newest()
        if newest is not self._newest:
            self._is_own = newest.lease == self._lease
            self._newest = newest
        return newest if self._is_own else None
