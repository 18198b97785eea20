"""What rank 0 says and records as an attempt begins: the hardware, and where training starts."""

from typing import Any

from runner.common.format import plural
from runner.common.log import say, warn
from runner.config.schema import Settings
from runner.device import setup
from runner.records.attempts import Attempt
from runner.records.manifests import Manifest
from runner.training import gpu_notes
from runner.training.context import Context
from runner.training.fork import Fork


def announce(context: Context, resumed: Manifest | None, *, forks: bool = False) -> None:
    group, validate = context.group, context.settings.validate
    hardware = _hardware(context)
    context.attempt.store.put_record("hardware.json", hardware)
    workers = plural(group.world_size, "worker")
    say(f"Training on {workers}: {hardware['device']}, {plural(hardware['threads'], 'thread')} each.")
    gpu_notes.announce(context.job, group)
    if context.attempt.number == 1:
        _suggest_virtual_workers(context.settings)
    if validate.metric:
        extreme = "lowest" if validate.mode == "min" else "highest"
        say(f"The best checkpoint is the one with the {extreme} {validate.metric}.")
    if resumed:
        say(f"Resuming from step {resumed.step} ({resumed.folder}).")
        before = Attempt(context.attempt.run, resumed.attempt).store.get_record("hardware.json")
        _warn_of_other_bits(context, before or hardware, hardware)
    elif context.attempt.number > 1 and not forks:
        say("There is no checkpoint to continue from, so training starts at step 0.")


def announce_fork(context: Context, fork: Fork) -> None:
    changes = "".join(f"\n  {line}" for line in fork.changes)
    say(f"Forking {fork.parent.title} at step {fork.step}{', with:' if changes else '.'}{changes}")
    if fork.parent.hardware and context.trains and not fork.changes:
        _warn_of_other_bits(context, fork.parent.hardware, _hardware(context))


def _hardware(context: Context) -> dict[str, Any]:
    group = context.group
    return setup.hardware(group.device) | {"workers": group.world_size, "backend": group.backend}


def _suggest_virtual_workers(settings: Settings) -> None:
    train, workers = settings.train, settings.workers
    is_ruled_out = train.shard or train.graph or train.micro_batch == "auto"
    if workers.fewest < workers.most and not train.virtual_workers and not is_ruled_out:
        say(
            "This run's bits will depend on when its workers come and go. In a new run, "
            f"train.virtual_workers={workers.most} would keep them the same, except with Ray Data or per-rank data."
        )


def _warn_of_other_bits(context: Context, before: dict[str, Any], now: dict[str, Any]) -> None:
    is_virtual = bool(context.settings.train.virtual_workers)
    keys = [key for key in ("workers", "device", "threads", "torch") if before[key] != now[key]]
    if is_virtual:
        keys = [key for key in keys if key != "workers"]
    elif not keys and before.get("backend", now["backend"]) != now["backend"]:
        keys = ["backend"]
    if keys:
        changes = "; ".join(f"{key}: {before[key]} -> {now[key]}" for key in keys)
        message = f"The bits will differ from an undisturbed run's ({changes})."
        if "workers" in keys:
            message += " The batches stay the same, except with Ray Data or per-rank data."
            message += " Every rank takes rank 0's own state."
        warn(message)
    elif "backend" not in before and context.device.is_gpu and context.settings.train.deterministic:
        warn(
            "This checkpoint is from a release that set CUBLAS_WORKSPACE_CONFIG=:4096:8, so the bits may differ "
            "from an undisturbed run's unless you set that too."
        )
