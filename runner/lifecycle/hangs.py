"""Stopping a run that hangs: giving up its save, and the words for it afterwards."""

from runner.records import manifests
from runner.records.attempts import Attempt, Failure
from runner.records.journal import Journal
from runner.records.lease import holder
from runner.storage import Store

STUCK_SECONDS = 20.0  # without progress
WHERE_STACKS_ARE = ". All stacks are in "  # which ends the message of each hang


def give_up(stored: Store) -> None:
    """Let a stop end each rank of a run, or of a sweep's trials, that is stuck, whatever it is doing."""
    for run in [stored, *map(stored.child, Journal(stored).unended)]:
        attempt = Attempt.latest(run)
        if attempt and attempt.lease and attempt.lease == holder(run):
            attempt.ask("end", "now")


def reason(hang: Failure, who: str = "it") -> str:
    """For a status. It reads on after "because"."""
    deed = hang.message.partition(WHERE_STACKS_ARE)[0]
    return f"{who} hung: {deed[:1].lower()}{deed[1:]}"


def reason_of_stop(run: Store, lease: str, who: str = "it") -> str | None:
    """None unless the last attempt under this lease hung."""
    attempt = Attempt.latest(run)
    hang = attempt.hang if attempt else None
    return reason(hang, who) if attempt and hang and attempt.lease == lease else None


def among_trials(sweep: Store, leases: dict[str, str]) -> str | None:
    """The same for a sweep, given the lease of each trial that it has stopped."""
    reasons = (reason_of_stop(sweep.child(name), lease, name) for name, lease in leases.items())
    return "; ".join(filter(None, reasons)) or None


def what_is_saved(run: Store) -> str:
    checkpoints = manifests.catalogue(run)
    return f"Saved at step {checkpoints[-1].step}" if checkpoints else "Nothing is saved yet"
