"""Putting a process back as it was, so that it can serve the next trial as a new one would."""

import contextlib
import ctypes
import functools
import gc
import multiprocessing
import os
import sys
import threading
import warnings
from collections.abc import Container, Iterator
from pathlib import Path

import psutil

from runner.common import collector
from runner.config import targets
from runner.device import gpu_in_use

# Under torch.backends. Each older switch comes before the precisions that it also sets.
_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "opt_einsum.enabled",
    "fp32_precision",
    "cudnn.fp32_precision",
    "mkldnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
)
_ATTENTION = ("flash", "mem_efficient", "math", "cudnn")
_SHARED_HELPERS = ("multiprocessing.resource_tracker", "multiprocessing.forkserver", "runner.watchdog.monitor_trials")
_frozen_modules = 0


@contextlib.contextmanager
def torch_restored() -> Iterator[None]:
    """torch's switches and global hooks. What is local to a thread ends with the trial's own thread."""
    import torch

    from runner.device import private

    flags = []
    for flag in _FLAGS:
        *path, name = flag.split(".")
        owner = functools.reduce(getattr, path, torch.backends)
        flags.append((owner, name, getattr(owner, name)))
    matmul = torch.get_float32_matmul_precision()
    attention = {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION}
    try:
        with private.global_hooks_restored():
            yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        for owner, name, value in flags:
            setattr(owner, name, value)
        for name, enabled in attention.items():
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(enabled)


@contextlib.contextmanager
def cleared() -> Iterator[None]:
    """The environment, child processes and memory."""
    variables = dict(os.environ)
    children = _children()
    collecting = gc.isenabled()
    start_method = multiprocessing.get_start_method(allow_none=True)
    try:
        with warnings.catch_warnings():
            yield
    finally:
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in variables.items() if os.environ.get(name) != value})
        multiprocessing.set_start_method(start_method, force=True)
        if collecting:
            gc.enable()
        else:
            gc.disable()
        _end(_children() - children)
        _free_memory()


def is_fit() -> bool:
    """Whether nothing is left that only a new process would be rid of. Call it from the thread that trained."""
    ours = (threading.main_thread(), threading.current_thread())
    return device_is_sound() and all(thread in ours or _is_a_librarys(thread) for thread in threading.enumerate())


def _is_a_librarys(thread: threading.Thread) -> bool:
    work = getattr(thread, "_target", None) or thread.run
    file = getattr(getattr(work, "__code__", None), "co_filename", threading.__file__)
    return thread.daemon and not targets.is_users(Path(file), [Path(os.sep)])


def device_is_sound() -> bool:
    gpu = gpu_in_use()
    return gpu is None or gpu.is_sound()


def _children() -> set[psutil.Process]:
    """psutil reads every process of the machine to find them. Linux can list each thread's."""
    try:
        lists = [Path(f"/proc/self/task/{thread}/children").read_bytes() for thread in os.listdir("/proc/self/task")]
        return {psutil.Process(int(pid)) for pids in lists for pid in pids.split()}
    except (OSError, psutil.Error):  # another system, or a thread or a child that has just ended
        return set(psutil.Process().children())


def _end(children: set[psutil.Process]) -> None:
    for child in children:
        with contextlib.suppress(psutil.Error):
            if not any(name in " ".join(child.cmdline()) for name in _SHARED_HELPERS):
                for process in [*child.children(recursive=True), child]:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                child.wait(5)


def _free_memory() -> None:
    global _frozen_modules
    gc.collect()
    if len(sys.modules) > _frozen_modules:
        # Otherwise every later collection would walk all of torch, which takes longer than a small trial.
        collector.freeze()
        _frozen_modules = len(sys.modules)
    gpu = gpu_in_use()
    if gpu and gpu.is_sound():
        gpu.release_cached_memory()
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def live_parameters() -> Container[object]:
    """All that this process has now, such as those of a model that a script or a notebook has built."""
    import torch

    from runner.device import private

    return private.weak_identity_set(each for each in gc.get_objects() if issubclass(type(each), torch.nn.Parameter))
