"""Which runs the chaos benchmark makes, and which faults each of them gets."""

import itertools
import random
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

KILL_WORKER = "SIGKILL of a worker"
KILL_DRIVER = "SIGKILL of the driver"
KILL_IN_SAVE = "SIGKILL during a save"
KILL_IN_START_UP = "SIGKILL during start-up"
FREEZE = "SIGSTOP"
SLEEP = "a sleeping rank"
TERMINATE = "SIGTERM"
DAMAGE = "a damaged checkpoint"
CRASH = "a segmentation fault"
HANG_UP = "SIGHUP to every process"
ASK_TO_SAVE = "SIGUSR1 to every process"
KILL_WATCHDOG = "SIGKILL of a watchdog"
KILL_TRACKER = "SIGKILL of the tracker"
DELETE = "a deleted run directory"
DAMAGE_SNAPSHOT = "a damaged snapshot of Tune"
RESIZE = "another number of workers"
KILL_AT_THE_END = "SIGKILL as the run ends"

WITHIN_THE_COMMAND = [KILL_WORKER, KILL_IN_SAVE, CRASH, FREEZE, SLEEP, KILL_WATCHDOG, ASK_TO_SAVE]
OF_THE_COMMAND = [KILL_DRIVER, KILL_IN_START_UP, TERMINATE, HANG_UP, DAMAGE]
KINDS = [*WITHIN_THE_COMMAND, KILL_TRACKER, *OF_THE_COMMAND, DELETE]
ALL_KINDS = [*KINDS, DAMAGE_SNAPSHOT, RESIZE, KILL_AT_THE_END]

# The kinds are dealt from a shuffled deck for each place. Every command on Ray starts a Ray, which costs as much as
# ten faults on one worker, so the faults that the command survives come twice there.
DECKS = {
    "process": KINDS,
    "ray": KINDS + WITHIN_THE_COMMAND,
    "resized": [KILL_WORKER, KILL_IN_SAVE, CRASH, FREEZE, SLEEP, KILL_WATCHDOG],
    "sweep": [*WITHIN_THE_COMMAND * 3, KILL_TRACKER, *OF_THE_COMMAND, DAMAGE_SNAPSHOT],
}
TRAINERS = ["raw", "lightning"]
DATA = ["indexed", "stream", "replay", "shards"]  # see tests/lab/chaos_kit.py
VIRTUAL_WORKERS = 4
# Only with one trial at a time does the manual promise the same decisions of a searcher that learns, or of ASHA.
SWEEPS = {
    "asha": {"search": "optuna", "scheduler": {"kind": "asha", "factor": 2}, "concurrency": 1, "trials": 14},
    "pbt": {"search": "random", "scheduler": {"kind": "pbt"}, "concurrency": 2, "trials": 4},
    "random": {"search": "random", "concurrency": 2, "trials": 6},
}


@dataclass(frozen=True)
class Setting:
    trainer: str
    data: str
    place: str  # a key of DECKS. A resized run has virtual workers, and begins on one real one.
    workers: int = 1
    sweep: str = ""  # a key of SWEEPS

    @property
    def name(self) -> str:
        return "-".join(filter(None, [self.trainer, self.data, self.place, self.sweep]))

    @property
    def tags(self) -> list[str]:
        return [self.trainer, self.data, self.place]


@dataclass(frozen=True)
class Run:
    setting: Setting
    name: str
    seed: int  # of its training, its search, and its faults' instants and targets
    faults: list[str]  # before the one at its end
    is_spare: bool  # made only if so many faults have missed that the soak would fall short


TAGS = [*DECKS, *TRAINERS, *DATA]
LEAST_FAULTS = 1000
ONE_WORKER = [Setting(trainer, data, "process") for data in DATA for trainer in TRAINERS]
# Each entry is a run's setting, and how many faults it gets before the one at its end. Long runs come first.
FULL = [
    (Setting("lightning", "indexed", "sweep", sweep="pbt"), 18),
    (Setting("raw", "shards", "ray", workers=3), 14),
    (Setting("raw", "indexed", "sweep", sweep="asha"), 20),
    (Setting("lightning", "stream", "ray", workers=2), 14),
    (Setting("lightning", "shards", "resized"), 8),
    (Setting("raw", "shards", "sweep", sweep="random"), 18),
    (Setting("raw", "indexed", "resized"), 8),
    (Setting("lightning", "indexed", "ray", workers=3), 10),
    *((setting, 28) for setting in ONE_WORKER * 4),
]
SPARE = [(setting, 13) for setting in ONE_WORKER]
SHORT = [
    (Setting("raw", "indexed", "ray", workers=2), 3),
    (Setting("raw", "shards", "process"), 8),
    (Setting("lightning", "stream", "process"), 6),
]
SHORT_DECKS = {"process": KINDS, "ray": [CRASH, ASK_TO_SAVE, KILL_DRIVER]}


def runs(seed: int, short: bool, kinds: Sequence[str] | None) -> list[Run]:
    """`kinds` takes the place of every deck."""
    rng = random.Random(seed)
    decks = {place: _dealt(rng, kinds or deck) for place, deck in (SHORT_DECKS if short else DECKS).items()}
    planned: list[Run] = []
    for at, (setting, count) in enumerate(SHORT if short else FULL + SPARE):
        deck = decks[setting.place]
        faults: list[str] = []
        while len(faults) < count:
            kind = RESIZE if setting.place == "resized" and len(faults) % 2 == 0 else next(deck)
            if kind != DELETE:
                faults.append(kind)
            elif DELETE not in faults or kinds:
                faults.insert(0, kind)  # or it would wipe out whatever harm the faults before it have done
        name = f"{setting.name}-{sum(each.setting == setting for each in planned) + 1}"
        own_seed = zlib.crc32(f"{seed} {name}".encode()) % 1_000_000
        planned.append(Run(setting, name, own_seed, faults, is_spare=at >= len(FULL)))
    return planned


def needs_a_tracker(coming: Sequence[str]) -> bool:
    """Whether a command that starts before these faults will live to see its tracker killed."""
    survived = [*WITHIN_THE_COMMAND, KILL_TRACKER]
    return KILL_TRACKER in itertools.takewhile(lambda kind: kind in survived, coming)


def _dealt(rng: random.Random, kinds: Sequence[str]) -> Iterator[str]:
    while True:
        yield from rng.sample(kinds, len(kinds))
