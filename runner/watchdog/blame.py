"""Telling the rank that is stuck from those that wait for it."""

from dataclasses import dataclass

# How long a waiting rank leaves the verdict to the stuck rank's own watchdog.
GRACE_SECONDS = 4.0


@dataclass(frozen=True)
class Sighting:
    """One rank, as its watchdog saw it."""

    rank: int
    phase: str
    age: float  # seconds without progress
    overdue: float  # seconds past its limit; negative while within it
    collectives: int  # how many it has entered
    waiting: bool  # for other ranks
    frozen: bool = False


def is_held_up(me: Sighting, others: list[Sighting], silent: list[int]) -> bool:
    """Whether it is for another rank that this one makes no progress."""
    if me.waiting and (others or silent):
        return True
    # NCCL calls return at once, so a waiting rank may block anywhere. It has entered more of them, though.
    return any(other.collectives < me.collectives for other in others)


def is_anyone_at_work(me: Sighting, others: list[Sighting]) -> bool:
    """Whether there is a rank that this one may be waiting for in some way of the user's own, as through a file."""
    return any(each.overdue < 0 and not each.waiting and each.collectives <= me.collectives for each in others)


def verdict(me: Sighting, others: list[Sighting], silent: list[int]) -> tuple[int | None, str] | None:
    """The rank to blame and what it did, once `me` is overdue. None means that it is too early to tell.

    `silent` are the ranks whose watchdogs have stopped reporting, as on a frozen machine.
    """
    if me.frozen:
        return me.rank, f"was frozen for {me.age:.0f} s, in the phase '{me.phase}'"
    if not is_held_up(me, others, silent):
        return _stuck(me)
    if me.overdue < GRACE_SECONDS:
        return None
    if silent:
        return silent[0], "stopped reporting, so its machine may be frozen or cut off"
    if any(other.overdue < GRACE_SECONDS for other in others):
        return None
    everyone = sorted([me, *others], key=lambda each: (each.waiting, each.collectives, each.rank))
    if not everyone[0].waiting:
        return _stuck(everyone[0])
    counts = ", ".join(f"rank {each.rank} in its collective {each.collectives}" for each in everyone)
    return None, f"waited for the others for {me.age:.0f} s ({counts}). Every rank must make the same calls"


def _stuck(sighting: Sighting) -> tuple[int, str]:
    return sighting.rank, f"made no progress for {sighting.age:.0f} s, in the phase '{sighting.phase}'"
