"""What the page asks about one run, sweep, trial or job. Each answer has only what its client lacks."""

import hashlib
from typing import Any

from runner.common.errors import RunnerError
from runner.records import media
from runner.service.errors import missing
from runner.service.page import listing, log, standing
from runner.service.page.subjects import Memory, Subject, Subjects
from runner.tracking.report import facts
from runner.tracking.report.facts import Facts
from runner.tracking.report.followed import FollowedRun, FollowedSweep

_NO_KEYS: Facts = {"curves": [], "once": {}, "media": {}}


class Views:
    """Its methods take the user who asks, and a subject's path."""

    def __init__(self, subjects: Subjects) -> None:
        self._subjects = subjects
        self._records = subjects.records

    def facts(self, user: str, path: str, cursor: str | None) -> dict[str, Any]:
        """A sweep's trials are entries of their own, so that only those that have moved are sent."""
        subject = self._subjects.find(user, path)
        trial = self._trial(subject)
        with self._subjects.opened(subject) as memory:
            found = self._stored_facts(memory) | self._heading(user, subject, memory, trial)
            return memory.ledgers[f"facts of {user}"].news(found, cursor)

    def standing(self, user: str, subject: Subject, memory: Memory, trial: Facts | None = None) -> standing.Standing:
        stored = memory.stored
        if subject.job:
            return standing.of_job(subject.job, stored)
        if trial:
            return standing.of_trial(trial, stored if isinstance(stored, FollowedRun) else None)
        if not stored:
            raise missing("run")
        return standing.of_shared(self._records, user, stored)

    def history(self, user: str, path: str, wanted: Facts, most: int) -> dict[str, Any] | None:
        """`wanted` has the client's cursors in the `index` and in each of the `curves`, and `spans` to detail.

        None for a run that is gone or cannot be read, which must not fail the request for those beside it.
        """
        try:
            with self._subjects.opened(self._subjects.find(user, path)) as memory:
                return _history(memory, wanted, most)
        except RunnerError:
            return None

    def medium(self, user: str, path: str, key: str, at: int) -> Facts:
        with self._subjects.opened(self._subjects.find(user, path)) as memory:
            found = _run(memory).series.medium(key, at)
        if not found:
            raise missing("picture, video or text")
        return found

    def file(self, user: str, path: str, name: str) -> bytes:
        content = media.read(self._subjects.find(user, path).store, {"path": name})
        if content is None:
            raise missing("file")
        return content

    def usage(self, user: str, path: str, cursor: str | None) -> dict[str, Any]:
        with self._subjects.opened(self._subjects.find(user, path)) as memory:
            found = facts.usage(memory.stored) if isinstance(memory.stored, FollowedRun) else {}
            return memory.ledgers["usage"].news(found, cursor)

    def checkpoints(self, user: str, path: str, cursor: str | None) -> dict[str, Any]:
        with self._subjects.opened(self._subjects.find(user, path)) as memory:
            found = facts.checkpoints(memory.stored) if isinstance(memory.stored, FollowedRun) else []
            return memory.ledgers["checkpoints"].news({each["name"]: each for each in found}, cursor)

    def diff(self, user: str, path: str) -> str:
        with self._subjects.opened(self._subjects.find(user, path)) as memory:
            return facts.diff(_run(memory))

    def _stored_facts(self, memory: Memory) -> Facts:
        stored = memory.stored
        if isinstance(stored, FollowedRun):
            found = facts.of_run(stored)
            del found["values"], found["checkpoints"]  # which may be thousands, and change at each poll
            return found | {"stuck": found["state"] == "running" and standing.is_stuck(stored.store)}
        if not stored:
            return {"kind": "job"}
        found, trials = facts.of_sweep(stored)
        endings = stored.endings()
        for trial in trials:
            trial["endings"] = endings[trial["name"]]
            trial["stuck"] = trial["state"] == "running" and standing.is_stuck(stored.store.child(trial["name"]))
        found |= {"order": [each["name"] for each in trials], "stuck": any(each["stuck"] for each in trials)}
        return found | {f"trial {each['name']}": each for each in trials}

    def _heading(self, user: str, subject: Subject, memory: Memory, trial: Facts | None) -> Facts:
        state, reason = self.standing(user, subject, memory, trial)
        top = subject.sweep or subject
        title = self._title(user, top)
        heading: Facts = {
            "name": subject.path,
            "title": subject.store.name if subject.sweep else title,
            "state": state,
            "reason": reason,
            "error": None,  # the reason has it
            "identity": str(memory.identity[1:]) if isinstance(memory.identity, tuple) else None,
            "owner": None if top.job else listing.owner(top.store),
            "logs": log.choices(subject),
        }
        if subject.sweep:
            heading["sweep"] = {"name": top.path, "title": title}
        if subject.job:
            heading |= {"created": subject.job.created_on, "scores": listing.job_scores(subject.job)}
        return heading

    def _title(self, user: str, subject: Subject) -> str:
        if not subject.job:
            return subject.path
        kind, _, id = subject.job.owner.partition("/")
        owner = self._records.get(user, kind, id)
        return listing.job_title(listing.title(owner) if kind == "model" else owner["name"] or kind, subject.job)

    def _trial(self, subject: Subject) -> Facts | None:
        if not subject.sweep:
            return None
        with self._subjects.opened(subject.sweep) as memory:
            return memory.stored.trial(subject.store.name) if isinstance(memory.stored, FollowedSweep) else None


def _history(memory: Memory, wanted: Facts, most: int) -> dict[str, Any]:
    keys = memory.ledgers["index"]
    if not isinstance(memory.stored, FollowedRun):
        return {"index": keys.news(_NO_KEYS, wanted["index"]), "curves": {}, "spans": {}}
    series = memory.stored.series
    edition = hashlib.sha256(repr((memory.identity, series.starts)).encode()).hexdigest()[:16]
    curves = {key: series.curve(key, most, cursor) for key, cursor in wanted["curves"].items()}
    return {
        "index": keys.news(series.index() | {"edition": edition}, wanted["index"]),
        "curves": {key: curve for key, curve in curves.items() if curve},
        "spans": {key: series.detail(key, most, span) for key, span in wanted["spans"].items()},
    }


def _run(memory: Memory) -> FollowedRun:
    if not isinstance(memory.stored, FollowedRun):
        raise missing("run")
    return memory.stored
