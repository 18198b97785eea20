"""Committing checkpoints and applying their retention."""

import math

from runner.core import checkpoints
from runner.core.attempts import Attempt
from runner.core.checkpoints import Manifest
from runner.core.errors import StorageError
from runner.core.settings import Settings
from runner.watchdog.pulse import Phase
from runner.worker import checkpoint_files
from runner.worker.checkpoint_files import Item
from runner.worker.group import Group
from runner.worker.recorder import Recorder


class Saver:
    def __init__(
        self, attempt: Attempt, settings: Settings, group: Group, recorder: Recorder, resumed: Manifest | None
    ) -> None:
        self.attempt, self.settings, self.group, self.recorder = attempt, settings, group, recorder
        self.store = attempt.run
        # Every rank follows the same list, so that all agree on what is worth saving without asking.
        found = checkpoints.catalogue(self.store) if group.is_main and resumed else []
        self.kept = group.from_main(
            "listing checkpoints", found[: found.index(resumed) + 1] if resumed in found else []
        )
        self._last_step, self._repeat = -1, 0

    @property
    def ranked(self) -> list[Manifest]:
        return checkpoints.ranked(self.kept, self.settings.validate.metric, self.settings.validate.mode)

    def is_among_best(self, score: float) -> bool:
        validate, count = self.settings.validate, self.settings.checkpoint.keep_best
        candidate = Manifest("", 2**62, 0, 0, {validate.metric or "": score})
        return candidate in checkpoints.ranked([*self.kept, candidate], validate.metric, validate.mode)[:count]

    def save(self, step: int, items: dict[str, Item], scores: dict[str, float], pinned: bool, doubtful: bool) -> None:
        """`doubtful` while steps are being skipped, which this very state may be the cause of."""
        self._repeat = self._repeat + 1 if step == self._last_step else 0
        self._last_step = step
        name = checkpoints.folder_name(step, self.attempt.number, self._repeat)
        finite = {key: value for key, value in scores.items() if math.isfinite(value)}
        manifest = Manifest(name, step, self.attempt.number, self.group.world_size, finite, pinned)
        with self.group.pulse.during(Phase.SAVING):
            try:
                checkpoint_files.write(self.store, manifest, items, self.group)
                if self.group.is_main:
                    self.recorder.flush_history()
                    self.recorder.check_current()
                    checkpoints.commit(self.store, manifest)
            except StorageError as error:
                self.store.delete(manifest.folder)
                last = f"The checkpoint of step {self.kept[-1].step} is intact. " if self.kept else ""
                raise StorageError(
                    f"{error} {last}Once that is mended, the same command continues.", error.may_pass
                ) from None
            self.kept.append(manifest)
            if not doubtful:
                self._retain()

    def _retain(self) -> None:
        policy = self.settings.checkpoint
        wanted = [*self.kept[-policy.keep_last :], *self.ranked[: policy.keep_best]]
        self.kept = [each for each in self.kept if each.pinned or each in wanted]
        if self.group.is_main:
            checkpoints.prune(self.store, self.kept, self.attempt.number)
