"""What a run says where its training data behaves otherwise than a plain DataLoader would."""

import numpy as np
import torch

from runner.common.log import say, say_once, warn
from runner.config.load import Config
from runner.data import loader, private
from runner.data.batch_source import length_of
from runner.data.cursor import Cursor
from runner.data.source import Source
from runner.device.private import pytree


def on_order(source: Source, batch_size: int, config: Config) -> None:
    """Where the loader asks for another order than the defaults of the config give."""
    written = config.document.value.get("train") or {}
    if source.asks_for_its_order and source.sampler is None and config.train.shuffle and "shuffle" not in written:
        say_once(
            "The loader does not shuffle, but train.shuffle decides and is on. "
            "For its order, set train.shuffle=false in a new run."
        )
    if source.loader is None or not batch_size or source.drops_last:
        return
    length = length_of(source.dataset if source.sampler is None else source.sampler)
    may_end_short = length is None or length % batch_size or source.per_rank
    if config.train.drop_last and "drop_last" not in written and may_end_short:
        say_once(
            "The loader keeps a short last batch, but train.drop_last decides and is on. "
            "To keep it, set train.drop_last=false in a new run."
        )


def on_generators(source: Source, cursor: Cursor) -> None:
    if not source.workers or source.iterable:
        return
    has_own = any("samplers" not in name for name in source.generators)
    if cursor.has_first_rules:
        if has_own or getattr(source.loader, "worker_init_fn", None):
            say_once(
                "This run keeps the seeds of the release that began it, so its loader processes start alike in every "
                "epoch. A new run, with init.from, gets fresh ones."
            )
    elif has_own:
        say_once(f"In loader processes, the generators that {source.name} owns are set from `seed` for each sample.")


def on_stream(source: Source, first_sample: object, batch_size: int) -> None:
    if not source.stateful:
        say_once(f"A resume reads {source.name} again from the start of its lap.")
        if loader.stays(source):
            say_once(f"The loader processes of {source.name} start again in each lap, each with a fresh copy of it.")
    if source.loader is None and not source.stated and not source.batched:
        _warn_if_batched(source, first_sample, batch_size)


def on_processes(source: Source, cursor: Cursor) -> None:
    """On a resume inside a stream's lap."""
    if cursor.processes not in (None, source.workers):
        say_once(
            f"The order of {source.name} depends on its loader processes, so this lap goes on with the "
            f"{cursor.processes} that it began with."
        )


def _warn_if_batched(source: Source, sample: object, size: int) -> None:
    shapes = [each.shape for each in pytree.tree_leaves(sample) if isinstance(each, torch.Tensor | np.ndarray)]
    if size > 1 and any(len(shape) > 1 for shape in shapes) and all(shape[:1] == (size,) for shape in shapes):
        evidence = f"has {size} rows, as a batch would"
    elif private.is_batched_hugging_face(source.dataset) or private.is_batched_pipeline(source.dataset):
        evidence = "was batched by its library"
    else:
        return
    warn(
        f"Each sample of {source.name} {evidence}, and {size} of them are stacked into one batch. If they are ready "
        "batches, wrap it in runner.Stream(data, batched=True). If they are samples, wrap it in runner.Stream(data)."
    )


def on_count(source: Source, expected: int | None, steps: int) -> None:
    """A schedule may have been built on the stream's length, before the stream was found to be a share."""
    if expected and steps > expected + 1:
        say_once(
            f"The length of {source.name} is that of one rank's share, so an epoch was counted as {expected} steps "
            f"and had {steps}. If a schedule uses that count, wrap the data in runner.Stream(data, per_rank=True)."
        )


def on_later_loader(before: Source, now: Source, cursor: Cursor) -> None:
    """Of two epochs that have the same stream."""
    if not cursor.mistook_later_loaders or now.loader is before.loader:
        return
    is_collated_alike = getattr(before.loader, "collate_fn", None) is getattr(now.loader, "collate_fn", None)
    if not is_collated_alike or (before.batch_size, before.workers) != (now.batch_size, now.workers):
        say_once(
            f"The release that began this run ignored a later epoch's loader around the same {now.name}. Its "
            "collate_fn, batch_size and num_workers now apply, so where they differ, the bits differ from that "
            "release's."
        )


def on_new_lap(before: int, now: int, cursor: Cursor) -> None:
    say(f"The global batch changes from {before} to {now}, so a new lap of the data begins.{_on_place(cursor)}")


def on_new_size(before: int, now: int, cursor: Cursor, *, is_late: bool) -> None:
    """Inside a stream's lap."""
    when = ", after one batch that has been read ahead" if is_late else ""
    say(f"The global batch changes from {before} to {now}{when}.{_on_place(cursor)}")


def _on_place(cursor: Cursor) -> str:
    return " The bits differ from those of the release that began this run." if cursor.mistook_later_loaders else ""


def on_stale_copies(source: Source) -> None:
    warn(
        f"{source.name} has changed inside its lap, but its loader processes keep their copies until the lap ends. A "
        "resume would give them the change at once, and so would not be exact. Let an epoch be a whole lap, without "
        "train.epoch_steps, or make the change in the loader's collate_fn."
    )


def on_other_stream(source: Source) -> None:
    warn(
        f"This epoch's {source.name} is not the last epoch's data. Under train.epoch_steps the lap goes on all the "
        "same, so the batches up to its place are skipped, and a resume may not be exact. To read each epoch's stream "
        "from its start, leave train.epoch_steps unset, and let the stream end."
    )


def on_followed_change(name: str, cursor: Cursor) -> None:
    """Of something that the user's code has changed between epochs."""
    if cursor.mistook_later_loaders:
        say_once(
            f"The release that began this run ignored this change to {name}. It now applies, so the bits may differ "
            "from that release's."
        )
