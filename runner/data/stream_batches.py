"""What a stream's batches do when a later epoch puts another loader around the same stream."""

from runner.common.log import warn
from runner.config.schema import Settings
from runner.data import notices
from runner.data.batch_source import BatchSource, batch_size
from runner.data.cursor import Cursor
from runner.data.source import Source
from runner.distributed.group import Group


class StreamBatches(BatchSource):
    """Of data that can only be read from its start. It reads ahead, so it serves each epoch that has the same data."""

    def __init__(self, source: Source, cursor: Cursor, settings: Settings, group: Group) -> None:
        super().__init__(source, cursor, settings, group)
        self._settle_size()

    def can_serve(self, source: Source) -> bool:
        """Whether the source has this stream, and takes its items for the same kind of thing."""
        old = self.source
        is_alike = (old.batched, old.per_rank, old.replay) == (source.batched, source.per_rank, source.replay)
        return is_alike and old.dataset is source.dataset and not self.abandoned

    def adopt(self, source: Source, settings: Settings) -> None:
        """Go on with the options of a later epoch's loader."""
        notices.on_later_loader(self.source, source, self.cursor)
        self._take_options(source, settings)
        self._settle_size()

    def _settle_size(self) -> None:
        """A resume finds its place by counting batches, so a lap keeps the size that it began with."""
        cursor = self.cursor
        asked = batch_size(self.source, self.settings) or 0
        if not (cursor.offset and cursor.batch_size and asked):
            cursor.batch_size = asked
        elif asked != cursor.batch_size:
            warn(
                f"The loader's global batch is now {asked}, but this lap of {self.source.name} began with "
                f"{cursor.batch_size}, and keeps that until the stream ends. To change the size at once, read the data "
                "with runner.Shards."
            )
        self.batch_size = cursor.batch_size
