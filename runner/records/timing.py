"""Where a run's time went, from what each rank noted in each attempt."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from runner.records.attempts import Attempt

PARTS = ("start-up", "data", "steps", "waiting", "validating", "saving", "recovering", "other")
_PHASES = {
    "start-up": "start-up",
    "loading data": "data",
    "step": "steps",
    "collective": "waiting",
    "validation": "validating",
    "saving": "saving",
}
_OUTSIDE_THE_LOOP = ("start-up", "finishing", "debugger")
_DATA_SHARE = 0.3
_WAIT_SHARE = 0.25
_VALIDATION_SHARE = 0.3
_SLOWER = 1.3
_ENOUGH_SECONDS = 0.5

Seconds = defaultdict[str, float]
Ranks = list[dict[str, Any]]  # what each rank noted in one attempt


def account(attempts: list[Attempt]) -> dict[str, Any] | None:
    """The seconds are the mean over the ranks. None where no worker has noted any."""
    times = {attempt: attempt.times() for attempt in attempts}
    attempts = [attempt for attempt in attempts if times[attempt]]
    if not attempts:
        return None
    noted = [times[attempt] for attempt in attempts]
    each_attempts = [_mean(ranks) for ranks in noted]
    for index, own in enumerate(each_attempts):
        failure = attempts[index - 1].failure if index else None
        if failure and not failure.final:
            gap = max(0.0, noted[index][0]["began"] - noted[index - 1][0]["time"])
            own["recovering"] += gap + own.pop("start-up", 0)
        repeated = _share_done_again(noted[index], noted[index + 1 :])
        for part in ("data", "steps", "waiting"):
            own["recovering"] += repeated * own[part]
            own[part] *= 1 - repeated
    seconds = _sum(pair for own in each_attempts for pair in own.items())
    total = sum(seconds.values())
    training = sum(_training_seconds(ranks) for ranks in noted)
    steps = sum(_steps(ranks) for ranks in noted)
    records = [each for ranks in noted for each in ranks]
    return {
        "seconds": total,
        "shares": {part: seconds[part] / total if total else 0.0 for part in PARTS},
        "steps_per_second": steps / training if steps else None,
        "samples_per_second": sum(each["samples"] for each in records) / training if steps else None,
        **{key: max(each[key] for each in records) or None for key in ("peak_memory", "peak_gpu_memory")},
        "advice": _advice(max(noted, key=lambda ranks: _working(_mean(ranks)))) + _validation_advice(noted),
    }


def _steps(ranks: Ranks) -> int:
    return ranks[0]["last_step"] - ranks[0]["first_step"]


def _share_done_again(ranks: Ranks, later: list[Ranks]) -> float:
    """Of an attempt's steps, by the later attempts."""
    restarts = [each[0]["first_step"] for each in later if each[0].get("restored")]
    if not restarts or not _steps(ranks):
        return 0.0
    return min(1, max(0, ranks[0]["last_step"] - min(restarts)) / _steps(ranks))


def _sum(pairs: Iterable[tuple[str, float]]) -> Seconds:
    parts: Seconds = defaultdict(float)
    for part, seconds in pairs:
        parts[part] += seconds
    return parts


def _mean(ranks: Ranks) -> Seconds:
    phases = (pair for record in ranks for pair in record["seconds"].items())
    return _sum((_PHASES.get(phase, "other"), seconds / len(ranks)) for phase, seconds in phases)


def _training_seconds(ranks: Ranks) -> float:
    """All the time of the training loop, with its logging, validations and saves."""
    phases = (pair for record in ranks for pair in record["seconds"].items())
    return sum(seconds for phase, seconds in phases if phase not in _OUTSIDE_THE_LOOP) / len(ranks)


def _working(parts: Seconds) -> float:
    return parts["data"] + parts["steps"] + parts["waiting"]


def _advice(ranks: Ranks) -> list[str]:
    mean = _mean(ranks)
    working = _working(mean)
    if working < _ENOUGH_SECONDS:
        return []
    advice = []
    if mean["data"] > _DATA_SHARE * working:
        advice.append(
            f"Loading data takes {mean['data'] / working:.0%} of each step. "
            "Give the DataLoader more num_workers, or do less for each sample."
        )
    own = sorted((_own_seconds(record), record["rank"], record["host"]) for record in ranks)
    usual = own[(len(own) - 1) // 2][0]
    slowest, rank, host = own[-1]
    if slowest > _SLOWER * usual and slowest - usual > _WAIT_SHARE * working:
        advice.append(
            f"Rank {rank} on {host} takes {slowest / usual:.1f} times as long as the others, which wait for it."
        )
    return advice


def _validation_advice(noted: list[Ranks]) -> list[str]:
    """From the attempts in which every rank scored the whole set, unless the run has been changed since."""
    whole = [ranks for ranks in noted if ranks[0].get("could_divide")]
    validating = sum(_mean(ranks)["validating"] for ranks in whole)
    training = sum(map(_training_seconds, whole))
    if not noted[-1][0].get("could_divide") or validating < max(_ENOUGH_SECONDS, _VALIDATION_SHARE * training):
        return []
    return [
        f"Validation takes {validating / training:.0%} of the training time, and every worker scores the whole set. "
        "Set validate.divide=true to divide it among them."
    ]


def _own_seconds(record: dict[str, Any]) -> float:
    """Those of a rank's steps in which it waited for no other."""
    parts = _mean([record])
    return parts["data"] + parts["steps"]
