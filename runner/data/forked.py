"""Whether a fork's data can go on from its parent's place, and what to say where it goes on otherwise."""

from dataclasses import dataclass

from runner.common.clock import Clock
from runner.common.errors import ConfigError
from runner.common.log import say, warn
from runner.data.cursor import Cursor

REMEDY = "Keep the parent's, fork from the end of an epoch, or leave out init.state=all to take only the weights."


@dataclass(frozen=True)
class ParentData:
    """What is known of the parent's data besides its cursor."""

    title: str
    is_stock: bool  # a stock Trainer, which had its own order of the samples
    epoch_steps: int | None
    reorderings: list[str]  # the changed settings on which the order depends

    def fit_batch_size(self, cursor: Cursor, before: int, now: int | None, *, may_skip_to_next_lap: bool) -> None:
        """The place in a lap is a count of batches, which means other samples at another size."""
        if not (cursor.offset and before and now and before != now):
            return
        change = f"The global batch is {now} here, and was {before} in {self.title}"
        if not may_skip_to_next_lap:
            raise ConfigError(f"{change}, which had read {cursor.offset} batches of this lap of the data. {REMEDY}")
        say(f"{change}, so the fork begins a new lap of the data.")
        cursor.next_lap()

    def note_order(self, cursor: Cursor) -> None:
        if not cursor.offset:
            return
        if self.is_stock:
            warn(
                f"{self.title} was saved inside an epoch, and does not hold its order of the samples. The rest of "
                "the epoch may repeat some and miss others, as under a stock Trainer."
            )
        elif self.reorderings and cursor.draw is None:
            warn(
                f"The fork begins inside a lap of the data, in another order ({'; '.join(self.reorderings)}). The "
                "rest of the lap repeats some samples and misses others. A fork from the end of a lap does not."
            )

    def check_epoch(self, clock: Clock, saved: int | None, steps: int | None) -> None:
        """`saved` and `steps` are the length of the epoch there and here."""
        if self.is_stock:
            self._check_stock_epoch(clock, steps)
        elif clock.offset and steps != saved:
            raise ConfigError(
                f"An epoch has {steps or 'an unknown number of'} steps here, and had {saved or 'an unknown number'} in "
                f"{self.title}, which was {clock.offset} steps into one. The data or its batches differ. {REMEDY}"
            )
        elif steps and saved and steps != saved:
            say(f"An epoch has {steps} steps here, and had {saved} in {self.title}.")

    def _check_stock_epoch(self, clock: Clock, steps: int | None) -> None:
        advice = (
            "The stock Trainer's global batch was its loader's size times its devices and its accumulation: set "
            "train.batch_size to that, and train.drop_last as its loader had it."
        )
        if steps and clock.offset >= steps:
            raise ConfigError(
                f"An epoch has {steps} steps here, and {self.title} was {clock.offset} into one. {advice}"
            )
        if steps and self.epoch_steps and steps != self.epoch_steps:
            warn(f"An epoch has {steps} steps here, and had {self.epoch_steps} in {self.title}. {advice}")
