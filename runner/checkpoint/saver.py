"""Where a checkpoint is written: `files.write`, then the manifest that commits it, then retention."""

import contextlib
import functools
import math

from runner.checkpoint import files, staging
from runner.checkpoint.bases import Bases
from runner.checkpoint.files import Item
from runner.common.errors import StorageError
from runner.config.schema import Settings
from runner.device import serialization
from runner.distributed.background import Background
from runner.distributed.group import Group
from runner.records import manifests
from runner.records.attempts import Attempt
from runner.records.manifests import Manifest
from runner.storage import is_uri
from runner.watchdog.heartbeat import Phase
from runner.watchdog.recorder import Recorder

BACKGROUND_BYTES = 4 << 20  # a smaller local checkpoint is written in a few milliseconds
_SALVAGE_SECONDS = 10.0
_AFTER_ANY_STEP = 2**62


class Saver:
    """Saves one attempt's checkpoints, one at a time, and knows which of the run's are retained."""

    def __init__(
        self, attempt: Attempt, settings: Settings, group: Group, recorder: Recorder, resumed: Manifest | None
    ) -> None:
        self.attempt = attempt
        self.settings = settings
        self.group = group
        self.recorder = recorder
        self.store = attempt.run
        # Every rank follows the same list, so that all agree on what is worth saving without asking.
        found = manifests.catalogue(self.store) if group.is_main and resumed else []
        up_to_resumed = found[: found.index(resumed) + 1] if resumed in found else []
        self.kept = group.from_main("listing checkpoints", up_to_resumed)
        self._last_step = -1
        self._repeat = 0
        self._staging = staging.Staging(group.device, group.world_size)
        self._flight: Background | None = None
        self._bases = Bases(self.store, resumed, group) if settings.checkpoint.frozen == "once" else None

    @property
    def ranked(self) -> list[Manifest]:
        return manifests.ranked(self.kept, self.settings.validate.metric, self.settings.validate.mode)

    def is_among_best(self, score: float) -> bool:
        validate = self.settings.validate
        count = self.settings.checkpoint.keep_best
        candidate = Manifest("", _AFTER_ANY_STEP, 0, 0, {validate.metric or "": score})
        return candidate in manifests.ranked([*self.kept, candidate], validate.metric, validate.mode)[:count]

    def save(
        self, step: int, items: dict[str, Item], scores: dict[str, float], *, pinned: bool, doubtful: bool, last: bool
    ) -> None:
        """`doubtful` while steps are being skipped, which this very state may be the cause of.

        Unless it is the `last`, a large checkpoint is written while training goes on.
        """
        self.wait()
        self._repeat = self._repeat + 1 if step == self._last_step else 0
        self._last_step = step
        name = manifests.folder_name(step, self.attempt.number, self._repeat)
        finite = {key: value for key, value in scores.items() if math.isfinite(value)}
        manifest = Manifest(name, step, self.attempt.number, self.group.world_size, finite, pinned)
        intact = self.kept[-1].step if self.kept else None
        self.kept = [*self.kept, manifest]
        if not doubtful:
            self._retain()
        commit = functools.partial(self._commit, manifest, intact, None if doubtful else self.kept)
        with self.group.heartbeat.during(Phase.SAVING):
            items = {
                name: Item(each.kind, serialization.encode(each.state, name), each.replicated)
                for name, each in items.items()
            }
            if not last and self._is_worth_a_copy(items):
                copies = self._staging.copy(items)
                self._flight = Background(self.group, Phase.SAVING, functools.partial(commit, copies))
            else:
                commit(items, self.group)

    def poll(self) -> None:
        if self._flight and self._flight.done:
            self.wait()

    def wait(self, patience: float = math.inf) -> None:
        """For the checkpoint in flight, whose error is raised here."""
        flight = self._flight
        self._flight = None
        if flight:
            flight.wait(patience)

    def salvage(self) -> None:
        """An error is ending the attempt. It matters more than any of the checkpoint's."""
        with contextlib.suppress(Exception):
            self.wait(_SALVAGE_SECONDS)

    def _is_worth_a_copy(self, items: dict[str, Item]) -> bool:
        if self.group.mesh is not None:
            return False
        size = staging.size(items)
        worth = (size >= BACKGROUND_BYTES or is_uri(self.store.location)) and self._staging.has_room(items)
        return self.group.decide("about to save", worth, all)

    def _commit(
        self, manifest: Manifest, intact: int | None, kept: list[Manifest] | None, items: dict[str, Item], group: Group
    ) -> None:
        try:
            places = self._bases.store_frozen(manifest, items, group) if self._bases else {}
            files.write(self.store, manifest, items, group, places)
            if group.is_main:
                self.recorder.flush_history()
                self.recorder.check_current()
                manifests.commit(self.store, manifest)
        except StorageError as error:
            manifests.discard(self.store, manifest, with_base=bool(self._bases))
            last = "" if intact is None else f"The checkpoint of step {intact} is intact. "
            raise StorageError(
                f"{error} {last}Once that is mended, the same command continues, without --fresh.", error.may_pass
            ) from None
        if self._bases:
            self._bases.mend(self.kept, group)
        if group.is_main and kept:
            manifests.prune(self.store, kept, self.attempt.number)

    def _retain(self) -> None:
        policy = self.settings.checkpoint
        wanted = [*self.kept[-policy.keep_last :], *self.ranked[: policy.keep_best]]
        self.kept = [each for each in self.kept if each.pinned or each in wanted]
