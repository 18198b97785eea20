"""Choosing a worker's device and torch's global settings, and putting the settings back afterwards."""

import contextlib
import os
import platform
import socket
from collections.abc import Iterator
from typing import Any

import torch

from runner.core.errors import ConfigError
from runner.core.settings import Settings
from runner.worker.place import Place


def choose_device(place: Place, gpus: float | str) -> torch.device:
    index = place.gpu
    if not place.node and gpus != 0:
        if torch.cuda.is_available():
            index = 0
        elif gpus != "auto":
            raise ConfigError(f"'workers.gpus' is {gpus}, but torch sees no GPU. Set workers.gpus=auto or 0.")
    if index is None:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ConfigError("This worker was given a GPU, but its build of torch cannot use it. Set workers.gpus=0.")
    torch.cuda.set_device(index)
    torch.cuda.init()
    return torch.device("cuda", index)


@contextlib.contextmanager
def configured(settings: Settings, *, lenient: bool, debug: bool) -> Iterator[None]:
    """`lenient` once an operation has turned out to have no deterministic form.

    Until then the mode is strict, because attention kernels take their deterministic path only in that mode.
    """
    fill = torch.utils.deterministic
    threads, mode, dtype = (
        torch.get_num_threads(),
        torch.get_deterministic_debug_mode(),
        torch.get_default_dtype(),
    )
    filling, benchmark = fill.fill_uninitialized_memory, torch.backends.cudnn.benchmark  # type: ignore[attr-defined]
    # The thread count changes the bits, so it follows the config and not the machine.
    torch.set_num_threads(max(1, int(settings.workers.cpus)))
    if settings.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.set_deterministic_debug_mode("warn" if lenient else "error")
        fill.fill_uninitialized_memory = torch.backends.cudnn.benchmark = False  # type: ignore[attr-defined]
    try:
        with torch.autograd.set_detect_anomaly(debug, check_nan=debug), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_deterministic_debug_mode(mode)
        torch.set_default_dtype(dtype)
        fill.fill_uninitialized_memory, torch.backends.cudnn.benchmark = filling, benchmark  # type: ignore[attr-defined]


def autocast(device: torch.device, precision: str) -> contextlib.AbstractContextManager[Any]:
    if precision == "fp32":
        return contextlib.nullcontext()
    return torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16)


def hardware(device: torch.device) -> dict[str, Any]:
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "host": socket.gethostname(),
        "platform": platform.platform(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({cpu})",
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }
