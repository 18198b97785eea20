"""`run.fit`: a real Trainer, put on the runner's loop."""

import functools
from types import ModuleType
from typing import Any

from runner.common.errors import ConfigError
from runner.common.periods import Period
from runner.lightning import arguments
from runner.lightning.bridge import Bridge, Split
from runner.lightning.graphed import GraphedSteps
from runner.lightning.loaders import Loaders
from runner.lightning.logger import LoggerRun, make_logger
from runner.lightning.private import (
    api,
    connector,
    division,
    evaluation,
    loops,
    micro_batches,
    prediction,
    results,
    slices,
)
from runner.lightning.private.quiet import quiet
from runner.lightning.private.ray_data import accept_ray_data
from runner.lightning.scoring import Scoring
from runner.lightning.strategy import Delegates, make_strategy
from runner.lightning.trainer_state import TrainerState
from runner.lightning.update import Backward, guard_callback
from runner.training.assembly import Parts
from runner.training.callbacks.debug import Histograms
from runner.training.prediction import Predictions


def fit(parts: Parts, module: Any, data: Any, given: dict[str, Any], predictions: Predictions) -> None:
    context, progress = parts.context, parts.progress
    pl = api.package_of(module)
    if pl is None:
        raise ConfigError(f"run.fit takes a LightningModule, not a {type(module).__name__}.")
    held_out: dict[Split, Any] = {
        "val": given.pop("val_dataloaders", None),
        "test": given.pop("test_dataloaders", None),
        "predict": given.pop("predict_dataloaders", None),
    }
    given = arguments.without_taken(context.job.config, module, given)
    arguments.check(pl, context.settings.train, module, given)
    logger = LoggerRun(context, module, parts.loop.log, functools.partial(_watch, parts))
    trainer = _make_trainer(pl, parts, logger, given)

    bridge = Bridge(pl, trainer, module, data, held_out)
    state = TrainerState(bridge, parts.state, progress, context.job.config.secret_values)
    scoring = Scoring(bridge, context, parts.validation)
    loaders = Loaders(parts.data, parts.state, progress)
    backward = Backward(parts.parallelism)
    graphed = GraphedSteps(parts, bridge, backward) if context.settings.train.graph else None
    delegates = Delegates(bridge, state, scoring, loaders, backward, parts.guard, parts.parallelism, graphed)
    trainer.strategy.delegate_to(delegates)
    loops.take_over(
        trainer,
        context=context,
        loop=parts.loop,
        progress=progress,
        resume=parts.resume,
        between_steps=parts.between_steps,
        loaders=loaders,
        backward=backward,
    )
    evaluation.take_over(trainer, context=context)
    division.take_over(trainer, context=context, pl=pl)
    results.take_over(trainer, context=context, loop=parts.loop)
    connector.take_over(trainer, context=context, loop=parts.loop, add_scores=scoring.add, own_logger=logger)
    if slicing := parts.slicing:
        slices.take_over(trainer, context=context, loop=parts.loop, slicing=slicing, parallelism=parts.parallelism)
    else:
        micro_batches.take_over(trainer, context=context, loop=parts.loop, backward=backward)
    if predictions.are_wanted and bridge.has_data("predict"):
        prediction.take_over(trainer, context=context, pl=pl, predictions=predictions)
        predictions.add("Lightning's own", bridge.predict)
    accept_ray_data(trainer)
    api.leave_signals_alone(trainer)
    # Only some ranks prepare data, and only once, so a random split in `setup` must not depend on it.
    api.call_after_prepare_data(trainer, lambda: context.seed("lightning set-up"))
    api.call_before_sanity_check(trainer, state.attributes.mark)

    with results.numbers_logged_without_a_wait(pl):
        bridge.fit(resumes=state.is_saved)


def _make_trainer(pl: ModuleType, parts: Parts, logger: LoggerRun, given: dict[str, Any]) -> Any:
    with quiet(pl):
        completed = arguments.complete(
            pl,
            parts.context,
            given,
            saved_step=parts.progress.clock.step if parts.resume.is_replaying else None,
            strategy=make_strategy(pl, parts.context.group),
            callback=guard_callback(pl, parts.guard),
            logger=make_logger(pl, logger),
        )
        return pl.Trainer(**completed)


def _watch(parts: Parts, period: Period) -> None:
    """For `logger.watch`. The config's `log.watch` comes first."""
    if not parts.observers.count(Histograms):
        parts.observers.add(Histograms(parts.state, parts.logbook, period), first=True)
