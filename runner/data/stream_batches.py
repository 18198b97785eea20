"""What a stream's batches do when a later epoch brings another loader."""

from runner.config.schema import Settings
from runner.data import notices
from runner.data.batch_source import BatchSource
from runner.data.cursor import Cursor
from runner.data.source import Source
from runner.distributed.group import Group


class StreamBatches(BatchSource):
    """Of data that can only be read from its start. It reads ahead, so it serves each epoch that has the same data."""

    def __init__(self, source: Source, cursor: Cursor, settings: Settings, group: Group) -> None:
        super().__init__(source, cursor, settings, group)
        self._note_size()

    @property
    def _batches_ahead(self) -> int:
        """How many have been formed already, and so keep their size."""
        return 0

    def can_serve(self, source: Source) -> bool:
        """Whether the source has this stream, and takes its items for the same kind of thing."""
        old = self.source
        is_alike = (old.batched, old.per_rank, old.replay) == (source.batched, source.per_rank, source.replay)
        return is_alike and old.dataset is source.dataset and not self.abandoned

    def adopt(self, source: Source, settings: Settings) -> None:
        """Go on with the options of a later epoch's loader."""
        notices.on_later_loader(self.source, source, self.cursor)
        self._take_options(source, settings)
        self._note_size()

    def _note_size(self) -> None:
        """A resume finds its place by reading the lap's batches again, each at the size that it had."""
        cursor = self.cursor
        before = cursor.latest_size
        if not (cursor.offset and before and self.batch_size):
            cursor.sizes = [[0, self.batch_size]]
        elif self.batch_size != before:
            self._refuse_small(self.batch_size)
            cursor.sizes = [*cursor.sizes, [cursor.offset + self._batches_ahead, self.batch_size]]
            notices.on_new_size(before, self.batch_size, cursor, is_late=bool(self._batches_ahead))
