"""Connecting the user's training data to the loop, at each epoch and after a restore."""

from typing import TYPE_CHECKING, Any

from runner.core.errors import ConfigError
from runner.core.messages import warn
from runner.worker import feed
from runner.worker.feed import Cursor, IndexedFeed
from runner.worker.iterable_feed import IterableFeed
from runner.worker.source import Source

if TYPE_CHECKING:
    from runner.worker.loop import Loop

DEBUG_STEPS = 5


def connect(loop: "Loop", data: Any) -> None:
    source, clock = Source.of(data, loop.residence), loop.clock
    source.settle_state(kept=loop.state.holds(source.dataset))
    if not (source.iterable and loop.feed and loop.feed.source.dataset is source.dataset):
        if loop.feed and not loop.cursor.offset:
            loop.cursor.state = None
        loop.close()
        loop.feed = (IterableFeed if source.iterable else IndexedFeed)(source, loop.cursor, loop.settings, loop.group)
    steps = loop.settings.train.epoch_steps or loop.feed.steps
    if loop.job.debug:
        steps = min(steps or DEBUG_STEPS, DEBUG_STEPS)
    if clock.offset and steps != clock.epoch_steps and loop.job.mode == "train":
        raise ConfigError(
            f"This epoch had {clock.epoch_steps} steps when it was saved, and now has {steps}. Has the data changed?"
        )
    clock.epoch_steps, loop.batch_size = steps, loop.feed.batch_size


def end_epoch(loop: "Loop") -> None:
    assert loop.feed
    if not loop.settings.train.epoch_steps and loop.cursor.offset:
        if not loop.feed.spent:  # the user left the epoch early
            loop.cursor.state = None
            loop.close()
        loop.cursor.next_lap()


def fit_cursor_to_workers(loop: "Loop") -> None:
    resized = loop.session.resumed and loop.session.resumed.world_size != loop.group.world_size
    if resized and loop.cursor.sharded and loop.job.mode == "train":
        warn("The data set shards itself by rank, so at another worker count it starts its lap again.")
        loop.cursor = Cursor(loop.cursor.lap)
    elif resized and not loop.cursor.sharded:
        loop.cursor.sharded = None


def steps_in_epoch(loop: "Loop", data: Any) -> int | None:
    """Before any data is read, where that can be known."""
    return feed.expected_steps(Source.of(data), loop.settings)


def cursor_to_save(loop: "Loop") -> dict[str, Any]:
    return dict(vars(loop.cursor))
