"""A trainer block's `accumulate_grad_batches`, as a global batch and a micro-batch."""

from runner.common.errors import ConfigError
from runner.common.log import say_once
from runner.config.schema import Train
from runner.data.batch_source import length_of
from runner.data.source import Source


def sizes(source: Source, train: Train, batches: int) -> tuple[int, int]:
    """The global batch and the micro-batch, for a step of that many of the loader's batches."""
    if source.batched or source.batch_sampler is not None or not source.batch_size:
        raise refusal(batches, "a loader that has no batch_size of its own")
    step = source.batch_size * batches
    # A multiple is what Lightning trained with on several devices.
    if train.batch_size and train.batch_size % step:
        raise ConfigError(
            f"The trainer accumulates {batches} batches of {source.batch_size}, which is {step} samples on a device, "
            f"but train.batch_size is {train.batch_size}. Leave that out or make it a multiple of {step}, or set "
            "params.trainer.accumulate_grad_batches=null."
        )
    return train.batch_size or step, source.batch_size


def tell_of_last_step(source: Source, train: Train) -> None:
    """A loader's own drop_last drops less than a batch, and Lightning steps with the whole batches that remain."""
    if not (source.drops_last and train.drop_last and train.batch_size and source.batch_size):
        return
    samples = length_of(source.dataset if source.sampler is None else source.sampler)
    if samples is None or samples % train.batch_size >= source.batch_size:
        say_once(
            "Lightning makes a last step of the batches that are left over in an epoch, but train.drop_last decides "
            "and is on. To keep that step, set train.drop_last=false in a new run."
        )


def refusal(batches: int, case: str) -> ConfigError:
    return ConfigError(
        f"The trainer's 'accumulate_grad_batches' is {batches}, which cannot apply with {case}. "
        "Set params.trainer.accumulate_grad_batches=null, and make the batches that much larger."
    )
