"""A Trainer's arguments: checking the user's, and making the rest from the config."""

import importlib
import inspect
from types import ModuleType
from typing import Any

from runner.common.errors import ConfigError, nearest
from runner.common.log import warn
from runner.common.periods import Period
from runner.config import calls, trainer_args
from runner.config.config import Config
from runner.config.schema import Train
from runner.lightning import accumulation
from runner.lightning.private import api
from runner.training.context import Context


def without_taken(config: Config, module: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Without what the config's own trainer block has turned into settings, or leaves at null."""
    if not config.foreign.lightning:
        return given
    if config.foreign.accumulation(config.params) > 1 and not module.automatic_optimization:
        raise accumulation.refusal(config.foreign.accumulation(config.params), "manual optimization")
    taken = config.foreign.taken(config.params)

    def is_taken(name: str, value: object) -> bool:
        return name in taken and (value == taken[name] or calls.name_of(taken[name]) is not None)

    return {
        name: value
        for name, value in given.items()
        if value is not None and name not in calls.OPTIONS and not is_taken(name, value)
    }


def check(pl: ModuleType, train: Train, module: Any, arguments: dict[str, Any]) -> None:
    known = inspect.signature(pl.Trainer).parameters
    for name in arguments:
        if problem := trainer_args.refusal(name):
            raise ConfigError(problem)
        if name in ("datamodule", "train_dataloaders"):
            raise ConfigError(f"run.fit has no '{name}'. Give it as the second argument: run.fit(module, data).")
        if name not in known:
            free = [each for each in known if not trainer_args.refusal(each)]
            raise ConfigError(f"Lightning's Trainer has no argument '{name}'.{nearest(name, free)}")
    if train.shard:
        _check_for_sharding(pl, arguments)
    if train.graph and not module.automatic_optimization:
        warn("train.graph is off, because it does not apply to manual optimization.")
    if train.clip and arguments.get("gradient_clip_val"):
        raise ConfigError("Both train.clip and the trainer argument 'gradient_clip_val' are set. Keep one.")
    if arguments.get("reload_dataloaders_every_n_epochs", 0) > 1:
        raise ConfigError(
            "'reload_dataloaders_every_n_epochs' must be 0 or 1: a resume could not rebuild an older loader."
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise ConfigError(
            "A training_step that takes 'dataloader_iter' is not supported: the runner hands out the batches."
        )
    for name in ("clip", "micro_batch", "shard"):
        if getattr(train, name) and not module.automatic_optimization:
            raise ConfigError(
                f"train.{name} cannot apply under manual optimization, where training_step steps the optimizers."
            )


def _check_for_sharding(pl: ModuleType, arguments: dict[str, Any]) -> None:
    if arguments.get("sync_batchnorm"):
        raise ConfigError(
            "The trainer argument 'sync_batchnorm' would replace layers that train.shard has split. "
            "Call nn.SyncBatchNorm.convert_sync_batchnorm on the module before run.fit."
        )
    for callback in _listed(arguments.get("callbacks")):
        if isinstance(callback, pl.callbacks.WeightAveraging):
            raise ConfigError(
                f"The callback {type(callback).__name__} cannot be used with train.shard: it keeps a whole copy of "
                "the model on every worker."
            )


def complete(
    pl: ModuleType,
    context: Context,
    given: dict[str, Any],
    *,
    saved_step: int | None,
    strategy: object,
    callback: object,
    logger: object,
) -> dict[str, Any]:
    """`saved_step` is that of the checkpoint, if there is one. The callback and the logger come after the user's."""
    settings = context.settings
    device = context.device.torch
    callbacks = _listed(given.get("callbacks"))
    loggers = _listed(given.get("logger"))
    log_every = settings.log.every
    folder = f"lightning/eval-{saved_step or 0}" if context.only_evaluates else "lightning"
    defaults = {
        "default_root_dir": context.attempt.run.child(folder).location,
        "enable_progress_bar": any(isinstance(each, pl.callbacks.ProgressBar) for each in callbacks),
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks),
        "gradient_clip_val": settings.train.clip,
        "detect_anomaly": context.job.debug,
    }
    ours = {
        "accelerator": device.type,
        "devices": [device.index] if device.type == "cuda" else 1,
        "strategy": strategy,
        "plugins": _plugins(pl, settings.train.precision, device.type),
        "use_distributed_sampler": False,
        "callbacks": [*callbacks, callback],
        "logger": [*loggers, logger],
        "log_every_n_steps": int(log_every.amount) if log_every and log_every.unit == "steps" else 50,
        **_length(settings.train.length),
        **_validation_period(settings.validate.every),
    }
    if saved_step is not None or not context.trains or not settings.validate.every:
        ours["num_sanity_val_steps"] = 0
    if context.group.mesh is not None:
        ours["inference_mode"] = False  # FSDP changes the gathered weights in place
    if context.job.debug:
        ours["limit_val_batches"] = ours["limit_test_batches"] = 2
    return defaults | given | ours


def _listed(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [each for each in value.values() if each is not None]  # null takes one out of a mapping
    if isinstance(value, list | tuple):
        return list(value)
    return [] if isinstance(value, bool | None) else [value]


def _plugins(pl: ModuleType, precision: str, device: str) -> list[Any]:
    # Named, so that Lightning does not take a SLURM or torchrun environment for its own.
    plugins = [importlib.import_module(f"{pl.__name__}.plugins.environments").LightningEnvironment()]
    if precision != "fp32":
        plugins.append(_mixed_precision(pl)("bf16-mixed" if precision == "bf16" else "16-mixed", device))
    return plugins


def _mixed_precision(pl: ModuleType) -> type:
    class MixedPrecision(pl.plugins.MixedPrecision):  # type: ignore[name-defined]
        """Lightning refuses to clip for a fused optimizer, whose gradients it leaves scaled."""

        def clip_gradients(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            clips = args[0] if args else kwargs.get("clip_val")
            if clips and self.scaler and any(group.get("fused") for group in optimizer.param_groups):
                self.scaler.unscale_(optimizer)
            pl.plugins.Precision.clip_gradients(self, optimizer, *args, **kwargs)

    api.save_under_the_stock_name(MixedPrecision)
    return MixedPrecision


def _length(length: Period) -> dict[str, int]:
    """The runner decides when to stop. These are for `estimated_stepping_batches` and whoever else reads them."""
    if length.unit == "steps":
        return {"max_steps": int(length.amount), "max_epochs": -1}
    return {"max_epochs": -(-length.amount // 1)}


def _validation_period(every: Period | None) -> dict[str, int | None]:
    """The runner decides when to validate. From these, EarlyStopping and ModelCheckpoint choose their hook."""
    if every and every.unit == "ep" and every.amount.denominator == 1:
        return {"check_val_every_n_epoch": int(every.amount)}
    return {
        "check_val_every_n_epoch": None,
        "val_check_interval": int(every.amount) if every and every.unit == "steps" else 1,
    }
