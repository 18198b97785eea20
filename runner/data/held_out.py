"""A validation, test or prediction set, which is put back as it was after each pass."""

import contextlib
import copy
from collections.abc import Iterator

from propcache.api import cached_property

from runner.common.errors import ConfigError
from runner.common.log import say_once
from runner.data import (
    contents,
    division,
    notices,
    private,
    shard_feed,
)
from runner.data.ray_splits import Pipeline
from runner.data.shards import Shards
from runner.data.source import Source
from runner.data.training_data import TrainingData
from runner.introspection.walk import Part
from runner.lifecycle.pipelines import is_ray_dataset


class HeldOut:
    """A set that is scored again and again, and what it was like when it was declared."""

    def __init__(self, source: Source, training: TrainingData) -> None:
        self.source = source
        self.training = training
        self._is_checked = False
        self.pipeline = Pipeline(source, training.settings, training.group) if is_ray_dataset(source.dataset) else None
        self._beginning = source.state_before_reading() if source.iterable and source.stateful else None
        if isinstance(source.dataset, Shards):
            shard_feed.refuse_shares(source)
        if source.per_rank:
            self.check_shares_are_allowed()

    def renew(self) -> Source:
        """The set as it is now."""
        source = self.source.renewed()
        if source is not self.source:
            self.source = source
            self.note_users_change()
        return source

    def note_users_change(self) -> None:
        notices.on_followed_change("a validation or test set", self.training.cursor)

    def check_shares_are_allowed(self) -> None:
        if self.training.settings.train.virtual_workers:
            raise ConfigError(
                f"'train.virtual_workers' cannot score {self.source.name}, a per-rank stream, whose batches depend on "
                "the number of workers. Give every rank the whole set."
            )

    @cached_property
    def may_have_own_seeds(self) -> bool:
        """Asked once, before reading has left traces that differ between ranks."""
        return division.may_have_own_seeds(self.source, self.training.group)

    def check_once(self) -> None:
        """That the ranks have the same indexed set, or say that they have shares."""
        if not self._is_checked:
            is_new = not (self.source.stateful and self.training.clock.step)
            division.check_indexed(self.source, self.training.group, is_new=is_new)
            self._is_checked = True

    @contextlib.contextmanager
    def from_its_beginning(self) -> Iterator[None]:
        """Afterwards the set is as it was, however much of it was read."""
        if self._beginning is None:
            yield
            return
        dataset = self.source.dataset
        before = copy.deepcopy(dataset.state_dict())
        dataset.load_state_dict(copy.deepcopy(self._beginning))
        try:
            yield
        finally:
            has_moved = contents.fingerprint(dataset.state_dict()) != contents.fingerprint(self._beginning)
            if has_moved and not private.is_hugging_face(dataset):
                self._note_change()
            dataset.load_state_dict(before)

    def unsaved_generators(self) -> dict[str, Part]:
        """Those that are kept, or that training shares, go on from one use to the next, since a resume can follow."""
        trained_on = self.training.source
        shared = {id(part.value) for part in trained_on.generators.values()} if trained_on else set()
        found = {
            name: part
            for name, part in self.source.generators.items()
            if id(part.value) not in shared and not self.training.kept.holds(part.value)
        }
        if found and not self.source.workers:
            self._note_change()
        return found

    def _note_change(self) -> None:
        if self.training.cursor.has_first_rules:
            say_once(
                f"{self.source.name} now starts from its beginning whenever it is scored, so its scores may differ "
                "from those of the release that began this run."
            )
