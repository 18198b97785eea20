"""Calling the user's `main` for one attempt, and seeing how it ends."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from runner.common.errors import ConfigError, Stopped
from runner.data import loader_workers
from runner.training.assembly import Parts
from runner.training.callbacks import debug
from runner.training.callbacks.profiler import Profiler
from runner.training.loop import FirstBatch
from runner.training.prediction import Predictions
from runner.training.run import Run


def run_main(main: Callable[..., object], parts: Parts, cleanup: contextlib.ExitStack) -> dict[str, Any]:
    """Returns the state in which training ended, or what `eval` and `build` found."""
    context = parts.context
    cleanup.callback(loader_workers.stop_persistent)
    cleanup.callback(parts.data.close)
    parts.between_steps.publish()
    context.heartbeat.reach(parts.progress.clock.step, warm=False)
    if context.recorder.usage:
        context.recorder.usage.watch(context.device, parts.progress.clock.step)
    context.recorder.sampler.watch(context.device)
    _add_debugging(parts)
    profiler = None
    if context.settings.log.profile and context.trains:
        profiler = Profiler(context, context.settings.log.profile)
        parts.observers.add(profiler)
        cleanup.callback(profiler.abandon)
    predictions = Predictions(parts)
    run = Run(parts, cleanup, predictions)
    context.seed("set-up")

    ending = "finished"
    try:
        main(run, parts.stages.cfg)
        if not parts.progress.is_started:
            raise ConfigError(
                f"'{context.settings.main}' returned without training: loop over run.batches(...), or call "
                "run.fit(...)."
            )
        parts.loop.finish()
    except FirstBatch as reached:
        if context.job.exporter:
            return context.job.exporter(parts.state.modules, reached.__traceback__)
        if not predictions.are_wanted:
            return _evaluate(parts) if context.only_evaluates else _describe(parts)
    except Stopped:
        if not parts.between_steps.halt:
            raise
        ending = parts.between_steps.halt
    except Exception:
        parts.checkpoints.saver.salvage()
        raise

    if predictions.are_wanted:  # outside the handler, or the user's error would be shown as one in handling ours
        ending = predictions.run()
    if profiler:
        profiler.finish()
    context.recorder.flush_usage()
    context.recorder.flush_history()
    context.recorder.flush_progress()
    context.group.close()
    return {"state": ending}


def _add_debugging(parts: Parts) -> None:
    job, clock = parts.context.job, parts.progress.clock
    if job.debug:
        parts.observers.add(debug.Norms(parts.state, clock))
    if job.config.log.watch:
        parts.observers.add(debug.Histograms(parts.state, parts.logbook, job.config.log.watch), first=True)
    if job.trace:
        parts.observers.add(debug.Checksums(parts.state, clock, job.trace, job.die_at))


def _evaluate(parts: Parts) -> dict[str, float]:
    validation = parts.validation
    if not (validation.validations or validation.tests):
        raise ConfigError("There is nothing to evaluate: main declares no validation or test before its first batch.")
    return validation.score(validation.validations) | validation.score(validation.tests)


def _describe(parts: Parts) -> dict[str, Any]:
    modules = {
        name: {
            "parameters": sum(p.numel() for p in module.parameters() if not torch.nn.parameter.is_lazy(p)),
            "frozen": sum(p.numel() for p in module.parameters() if not p.requires_grad),
        }
        for name, module in parts.state.modules.items()
    }
    return {"modules": modules, "epoch_steps": parts.progress.clock.epoch_steps, "batch_size": parts.data.batch_size}
