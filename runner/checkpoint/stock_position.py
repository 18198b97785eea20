"""Where a stock Trainer stood when it saved, in the runner's steps and epochs.

Lightning saves from inside its hooks, with some counters moved and others not yet, and sorts that out as it restarts.
The runner begins only from counters at rest, so they are put at rest here.
"""

from typing import Any, NamedTuple

from runner.common.clock import Clock
from runner.common.errors import ConfigError
from runner.config.schema import Train

_BATCHES = "epoch_loop.batch_progress"


class Standing(NamedTuple):
    """`epoch_steps` is the length of the file's epochs, where it tells."""

    clock: Clock
    epoch_steps: int | None


def settle(checkpoint: dict[str, Any], label: str, train: Train) -> Standing:
    """Changes the checkpoint's counters."""
    try:
        loop = checkpoint["loops"]["fit_loop"]
        standing = _standing(loop, len(checkpoint["optimizer_states"]), train)
    except (KeyError, TypeError):
        raise ConfigError(
            f"{label} does not say how far its training had come, as a checkpoint of Lightning 1.6 or later does. "
            "Leave out init.state=all to start from its weights."
        ) from None
    clock = standing.clock
    # Under accumulation Lightning counted micro-batches. Here a batch is a step.
    loop[_BATCHES] = {"total": _at_rest(clock.step), "current": _at_rest(clock.offset), "is_last_batch": False}
    loop["epoch_progress"] = {"total": _at_rest(clock.epoch), "current": _at_rest(clock.epoch)}
    loop["epoch_loop.state_dict"] = {"_batches_that_stepped": clock.step}
    loop["state_dict"] = {}  # a stateful loader's place, which is one in Lightning's order of the samples
    return standing


def _standing(loop: dict[str, Any], optimizers: int, train: Train) -> Standing:
    batches = loop[_BATCHES]
    epochs = loop["epoch_progress"]["current"]
    step, in_epoch = _steps(loop, optimizers)
    # Lightning 1 does not mark the last batch where limit_train_batches ends an epoch.
    is_as_long_as_the_others = epochs["started"] > 1 and in_epoch * epochs["started"] == step
    is_last = batches["is_last_batch"] or is_as_long_as_the_others or in_epoch == train.epoch_steps
    has_read_all = is_last and batches["current"]["processed"] == batches["current"]["ready"]
    epoch = epochs["processed"]
    has_ended = epochs["started"] == epoch
    if has_read_all:
        return Standing(Clock(step, epoch if has_ended else epoch + 1), in_epoch or None)
    # max_steps has ended it early. A Trainer that counts steps goes on at that batch, and any other at the first.
    if not in_epoch or (has_ended and train.length.unit != "steps"):
        return Standing(Clock(step, epoch), None)
    earlier = step - in_epoch
    is_countable = not has_ended and epoch and earlier % epoch == 0
    return Standing(Clock(step, epoch, in_epoch, in_epoch=True), earlier // epoch if is_countable else None)


def _steps(loop: dict[str, Any], optimizers: int) -> tuple[int, int]:
    """In all, and in the last epoch. Under manual optimization a step is a batch, however many optimizers step."""
    automatic = [each["optimizer"]["step"] for key, each in loop.items() if key.endswith(".optim_progress")]
    if optimizers == 1 and automatic and automatic[0]["total"]["completed"]:
        return automatic[0]["total"]["completed"], automatic[0]["current"]["completed"]
    return loop[_BATCHES]["total"]["processed"], loop[_BATCHES]["current"]["processed"]


def _at_rest(count: int) -> dict[str, int]:
    return dict.fromkeys(("ready", "started", "processed", "completed"), count)
