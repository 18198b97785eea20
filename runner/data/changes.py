"""Noticing on a resume that a data set with a length is no longer the one that was saved."""

from runner.common.errors import ConfigError
from runner.common.log import say, warn
from runner.data import contents, forked
from runner.data.cursor import Cursor
from runner.data.forked import ParentData
from runner.data.source import Source
from runner.distributed.group import Group

_REMEDY = "Put the earlier data back, or start a new run from these weights with init.from."


def begin_epoch(source: Source, cursor: Cursor) -> None:
    cursor.lengths = [len(source.dataset)]
    now = _rows(source)
    first = cursor.columns[0] if cursor.columns else now
    cursor.columns = [first, now]


def before_save(source: Source, cursor: Cursor) -> None:
    """The run's own code may change the data, and a resume may find it as it was at any of these times."""
    cursor.lengths = [*cursor.lengths[:1], len(source.dataset)]
    cursor.columns = [*cursor.columns[:2], _rows(source)]


def _rows(source: Source) -> int:
    data = source.contents["data"]
    return contents.fingerprint(contents.columns(data, len(source.dataset)), folders=False)


def check(source: Source, cursor: Cursor, group: Group, *, mid_epoch: bool, parent: ParentData | None = None) -> None:
    when = f"in {parent.title}" if parent else "when the run was saved"
    remedy = forked.REMEDY if parent else _REMEDY
    length = len(source.dataset)
    change = None
    if cursor.lengths and length not in cursor.lengths:
        change = f"The training set had {cursor.lengths[0]} samples {when}, and now has {length}."
    # The order of a lap depends on the length, unless a sampler has drawn it.
    is_fatal = bool(change) and mid_epoch and cursor.draw is None
    is_comparable = bool(cursor.columns) and (mid_epoch or len(set(cursor.columns)) == 1)
    if not change and is_comparable and _rows(source) not in cursor.columns:
        change = f"The training set holds other values than {when}."
    ranks = group.exchange("comparing the data with the checkpoint's", (is_fatal, change or ""))
    is_fatal, change = max(ranks)
    if is_fatal:
        raise ConfigError(f"{change} This epoch would repeat some and miss others. Has the data changed? {remedy}")
    if change and mid_epoch:
        warn(f"{change} Has the data changed? {remedy}")
    elif change:  # which the code at the top of this epoch may have done
        say(f"{change} Has the data changed? The run goes on with it as it is now.")
