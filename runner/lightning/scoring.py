"""A LightningModule's validation and test, as the runner's scorers."""

import functools

from runner.common.log import warn
from runner.lightning.bridge import Bridge, Split
from runner.training.context import Context
from runner.training.validation import Validation

_NAME = "lightning"


class Scoring:
    """Lightning's own loop scores, on every rank as if it were alone, and hands in what was logged."""

    def __init__(self, bridge: Bridge, context: Context, validation: Validation) -> None:
        self._bridge = bridge
        self._context = context
        self._validation = validation
        self._scores: dict[str, float] = {}  # of the evaluation under way

    def declare(self) -> None:
        bridge = self._bridge
        if bridge.overrides(bridge.module, "validation_step"):
            if bridge.has_data("val"):
                self._validation.declare(_NAME, functools.partial(self._score, "val"), is_test=False)
                self._note_if_undivided()
            else:
                warn("The module has a validation_step but no validation data. Pass val_dataloaders= to run.fit.")
        if bridge.overrides(bridge.module, "test_step") and bridge.has_data("test"):
            self._validation.declare(_NAME, functools.partial(self._score, "test"), is_test=True)

    def _note_if_undivided(self) -> None:
        """For the advice of `runner show`, which cannot tell from a config that the run is Lightning's."""
        context = self._context
        could_divide = not (context.settings.validate.divide or context.settings.train.shard)
        if could_divide and context.group.world_size > 1 and context.recorder.usage:
            context.recorder.usage.note_undivided_validation()

    def add(self, scores: dict[str, float]) -> None:
        self._scores |= scores

    def _score(self, split: Split) -> dict[str, float]:
        self._scores = {}
        self._context.seed("evaluation", split)
        self._bridge.evaluate(split)
        return self._scores
