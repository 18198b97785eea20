"""The arguments of Lightning's Trainer that a setting of ours takes the place of."""

ACCUMULATION = "accumulate_grad_batches"
# The others that a Trainer of Lightning 2.6 takes. A test compares the two lists with its signature.
PASSED_ON = frozenset(
    {
        *("logger", "callbacks", "min_epochs", "min_steps", "num_sanity_val_steps", "default_root_dir"),
        *("limit_val_batches", "limit_test_batches", "limit_predict_batches", "reload_dataloaders_every_n_epochs"),
        *("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "enable_autolog_hparams"),
        *("gradient_clip_val", "gradient_clip_algorithm", "benchmark", "inference_mode", "profiler"),
        *("detect_anomaly", "sync_batchnorm", "model_registry"),
    }
)
_OWNED = {
    "devices": "workers.count",
    "num_nodes": "workers.count",
    "strategy": "workers.count",
    "accelerator": "workers.gpus",
    "precision": "train.precision",
    "plugins": "train.precision",
    "max_epochs": "train.length",
    "max_steps": "train.length",
    "max_time": "train.length, in steps or epochs. For a limit in time, start the command with `timeout`",
    "accumulate_grad_batches": "train.micro_batch, and set train.batch_size to the samples of a whole step",
    "limit_train_batches": "train.epoch_steps",
    "overfit_batches": "train.epoch_steps",
    "use_distributed_sampler": "train.batch_size",
    "deterministic": "train.deterministic",
    "check_val_every_n_epoch": "validate.every",
    "val_check_interval": "validate.every",
    "log_every_n_steps": "log.every",
    "ckpt_path": "init.from, with init.state=all",
    "fast_dev_run": "runner train --debug",
    "barebones": "runner train --quiet",
}
OWNED = frozenset(_OWNED)


def refusal(name: str) -> str | None:
    return f"The trainer argument '{name}' is the runner's to set. Use {_OWNED[name]}." if name in _OWNED else None


def instead(name: str) -> str:
    return _OWNED[name]
