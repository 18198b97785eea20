"""Taking an epoch's and an evaluation's values from Lightning 2.6's logger connector."""

from collections.abc import Callable
from typing import Any

from runner.lightning.held_out import WholeSet
from runner.lightning.logger import LoggerRun
from runner.lightning.private.mixins import Mixin, mix_in
from runner.training.context import Context
from runner.training.loop import Loop
from runner.training.metrics import mean_of, to_numbers

AddScores = Callable[[dict[str, float]], None]


def take_over(trainer: Any, *, context: Context, loop: Loop, add_scores: AddScores, own_logger: LoggerRun) -> None:
    mix_in(
        trainer._logger_connector, _Connector, context=context, loop=loop, add_scores=add_scores, own_logger=own_logger
    )


class _Connector(Mixin):
    context: Context
    loop: Loop
    add_scores: AddScores
    own_logger: LoggerRun

    def on_batch_start(self, batch: Any, dataloader_idx: int | None = None) -> None:
        super().on_batch_start(batch, dataloader_idx)
        results = self.trainer._results
        if not results.training:
            loop = self.trainer._evaluation_loop
            loader = loop._combined_loader.flattened[dataloader_idx or 0]
            is_known = loop._is_sequential and isinstance(loader, WholeSet) and loader.sizes
            results.samples = loader.sizes.popleft() if is_known else None

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        if self._first_loop_iter is None:  # an epoch's or an evaluation's values; a step's come through _Results
            values = {key: value for key, value in metrics.items() if key != "step" and value.numel() == 1}
            if self.context.group.is_alone:
                numbers = to_numbers([value.reshape(()) for value in values.values()])
                self.add_scores(dict(zip(values, numbers, strict=True)))
            else:
                self.loop.log(values)
        if len(self.trainer.loggers) > 1:
            with self.own_logger.muted():
                super().log_metrics(metrics, step)

    def log_eval_end_metrics(self, metrics: dict[str, Any]) -> None:
        """The ranking metric is needed even if it was logged with `logger=False`."""
        goal = self.context.settings.validate.metric or ""
        hidden = self.trainer._results.metrics(on_step=False)["callback"]
        if goal in hidden and goal not in metrics:
            metrics = metrics | {goal: hidden[goal]}
        super().log_eval_end_metrics(metrics)

    def update_eval_epoch_metrics(self) -> Any:
        """Ranks that evaluate the same samples normally agree. Where they do not, all see the mean."""
        results, group = self.trainer._results, self.context.group
        if group.world_size > 1 and not self.trainer.sanity_checking:
            results.metrics(on_step=False)
            entries = {
                key: each for key, each in results.valid_items() if each.is_tensor and each._computed is not None
            }
            ranks = group.exchange("joining scores", {key: float(each._computed) for key, each in entries.items()})
            for key, entry in entries.items():
                entry._computed = entry._computed.new_tensor(mean_of(rank[key] for rank in ranks if key in rank))
        return super().update_eval_epoch_metrics()
