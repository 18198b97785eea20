"""One program, its settings, and what happens to its run."""

from dataclasses import dataclass

SAMPLES = 38  # four batches, and a short one that two workers can share evenly
BATCH = 8


@dataclass(frozen=True)
class Trial:
    trainer: str
    habits: tuple[str, ...]
    seed: int = 0
    length: str = "3ep"
    shuffle: bool = True
    drop_last: bool = True
    micro_batch: int | None = None
    clip: float | None = None
    precision: str = "fp32"
    validate_every: str = "1ep"
    log_every: str = "1steps"
    save_every: str = "1ep"
    workers: int = 1
    gpus: int = 0
    kills: tuple[tuple[str, int, int], ...] = ()  # where, after how many steps, and which rank
    fault: str = "kill"  # a real SIGKILL, or "network": an error after which the same process starts again
    evaluate: bool = False  # `runner eval` afterwards

    @property
    def overrides(self):
        settings = {
            "seed": self.seed,
            "train.length": self.length,
            "train.shuffle": self.shuffle,
            "train.drop_last": self.drop_last,
            "train.micro_batch": self.micro_batch or "null",
            "train.clip": self.clip or "null",
            "train.precision": self.precision,
            "validate.every": self.validate_every,
            "validate.metric": "val/loss",
            "log.every": self.log_every,
            "checkpoint.every": self.save_every,
            "workers.gpus": self.gpus,
        }
        return " ".join(f"{key}={value}" for key, value in settings.items())


def period(text):
    """ "3ep" is (3, "ep")."""
    unit = text.lstrip("0123456789")
    return int(text.removesuffix(unit)), unit
