"""`train.micro_batch` inside one of Lightning 2.6's optimizer steps."""

import contextlib
import copy
from typing import Any

from torch.optim import Optimizer

from runner.common.log import say_once
from runner.lightning.private import api
from runner.lightning.private.mixins import Mixin, mix_in
from runner.lightning.update import Backward
from runner.training.context import Context
from runner.training.loop import Loop


def take_over(trainer: Any, *, context: Context, loop: Loop, backward: Backward) -> None:
    optimization = trainer.fit_loop.epoch_loop.automatic_optimization
    mix_in(optimization, _MicroBatches, context=context, loop=loop, backward=backward)


class _MicroBatches(Mixin):
    """One of Lightning's batches is one global step, so its counters and schedulers never see the split."""

    context: Context
    loop: Loop
    backward: Backward

    def _make_closure(self, kwargs: dict[str, Any], optimizer: Optimizer, batch_idx: int) -> Any:
        closure = super()._make_closure(kwargs, optimizer, batch_idx)
        step = self.loop.step
        assert step
        parts = step.cut(kwargs["batch"])
        if self.context.group.mesh is not None and step.is_split:
            parts = self._with_idle_passes(parts)
        if len(parts) == 1:
            return closure
        say_once(
            "train.micro_batch weighs the parts of a batch by their samples. A loss that is a mean over tokens then "
            "differs from the whole batch's, unless every sample has as many tokens."
        )
        zero_grad, closure._zero_grad_fn = closure._zero_grad_fn, None
        logged = self.trainer._results

        def accumulate() -> Any:
            zero_grad()
            total = 0.0
            for part in step.accumulate(parts):
                self.backward.weigh(part)
                logged.batch = part.batch
                logged.batch_size = None
                with contextlib.nullcontext() if part.size else api.uncounted(self.trainer):
                    result = self._training_step(kwargs | {"batch": part.batch})
                total = total + result.loss * part.weight
                if not part.is_last:
                    closure._backward_fn(result.closure_loss)
                if part.size and not part.is_last:
                    # Or a second micro-batch of an epoch's first step would clear the running sums.
                    self.trainer._logger_connector._first_loop_iter = False
            result.loss = total
            return result

        closure._step_fn = accumulate
        return closure

    def _with_idle_passes(self, parts: list[tuple[Any, int]]) -> list[tuple[Any, int]]:
        """Each sharded pass is a collective, so a rank with a smaller share repeats a part with no weight.

        That comes first, since the last pass gives the step its output and joins the ranks' logged values.
        """
        missing = max(self.context.group.exchange("counting micro-batches", len(parts))) - len(parts)
        # training_step may change its batch.
        return [(copy.deepcopy(parts[0][0]), 0) for _ in range(missing)] + parts
