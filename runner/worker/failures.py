"""Telling a bug from the faults that a restart may cure, and from the echoes of another rank's death."""

import re
import traceback
from pathlib import Path

from runner.core.attempts import Failure
from runner.core.errors import ConfigError, Diverged, RunnerError, StorageError

_OURS = f"{Path(__file__).parents[1]}/"
_STANDARD = str(Path(traceback.__file__).parent)
_ECHO = re.compile(r"gloo|NCCL|Connection (closed|reset) by (remote )?peer|ProcessGroup|TCPStore", re.IGNORECASE)
_MEMORY = re.compile(r"out of memory|can't allocate memory|CUBLAS_STATUS_ALLOC_FAILED", re.IGNORECASE)
_PASSING = re.compile(r"DataLoader (worker|timed out)|CUDA error: (?!device-side assert)")
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError)


def classify(error: BaseException, rank: int, step: int, where: str, micro_size: int, auto: bool) -> Failure:
    """`micro_size` is that of the update under way, if any; `auto` whether it may be halved."""
    if isinstance(error, RunnerError):
        kinds = {ConfigError: "usage", StorageError: "storage", Diverged: "diverged"}
        kind = next((name for cls, name in kinds.items() if isinstance(error, cls)), "bug")
        return Failure(kind, str(error), rank, step, _call_site(error) if kind == "usage" else "")
    text, at, trace = str(error), f"on rank {rank} {where}", _users_traceback(error)
    runtime = isinstance(error, RuntimeError)
    if (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or (runtime and _MEMORY.search(text))
    ):
        if auto and micro_size > 1:
            half = -(-micro_size // 2)
            message = f"Out of memory {at} with micro-batches of {micro_size}. From this step on they hold {half}."
            return Failure("memory", message, rank, step, micro_batch=half)
        hint = (
            "Even one sample at a time does not fit"
            if micro_size == 1
            else "Set train.micro_batch=auto"
            if micro_size
            else "For validation, lower validate.batch_size"
        )
        return Failure("bug", f"Out of memory {at}. {hint}.", rank, step, trace)
    if runtime and "does not have a deterministic implementation" in text:
        operation = text.partition(" does not have")[0]
        return Failure(
            "nondeterministic",
            f"{operation} has no deterministic form, so a resume may not be exact.",
            rank,
            step,
        )
    if runtime and (type(error).__name__.startswith("Dist") or _ECHO.search(text)):
        return Failure("peer", f"Rank {rank} lost touch with another {where}: {_gist(text)}", rank, step)
    passing = (isinstance(error, OSError) and not isinstance(error, _LASTING)) or (runtime and _PASSING.search(text))
    return Failure("transient" if passing else "bug", f"{type(error).__name__} {at}:", rank, step, trace)


def _gist(text: str) -> str:
    """gloo's first sentence, without the source line that it comes from."""
    return re.sub(r"^\[.*?\] ", "", text.splitlines()[0]).partition(". ")[0].rstrip(".")[:300] + "."


def _users_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    frames, called_by_us = [], True
    for frame in report.stack:
        # What lies between the runner and the user's next frame is plumbing: Lightning's loops, say.
        called_by_us = frame.filename.startswith(_OURS) or (called_by_us and _is_library(frame.filename))
        frames += [] if called_by_us else [frame]
    # An error that was raised in our own code, or that no code of the user's led to, needs every frame.
    raiser = report.stack[-1].filename
    if frames and (not called_by_us or raiser.endswith("params.py")):
        report.stack = traceback.StackSummary.from_list(frames)
    elif frames and not raiser.startswith(_OURS):
        report.stack = traceback.StackSummary.from_list([*frames, report.stack[-1]])
    return "".join(report.format())


def _is_library(file: str) -> bool:
    return file.startswith(("<frozen", _STANDARD)) or "site-packages" in file


def _call_site(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not frame.filename.startswith(_OURS) and not _is_library(frame.filename)]
    return f"(at {Path(users[-1].filename).name}:{users[-1].lineno})" if users else ""
