"""Which of the processes and threads that load data a thread waits for. Only its own process can tell."""

import contextlib
import threading
from types import FrameType

from runner.watchdog import places, private


def loaders(innermost: FrameType | None) -> list[int]:
    """Their process ids."""
    call = _call_of(innermost, *private.AWAITING_A_BATCH)
    with contextlib.suppress(LookupError, AttributeError):  # the batch has come meanwhile
        return private.awaited_loaders(call) if call else []
    return []


def reader(innermost: FrameType | None) -> threading.Thread | None:
    """The thread that runs the `read` of a `runner.Shards`."""
    call = _call_of(innermost, places.LANE_CODE, "peek")
    return getattr(call.f_locals.get("self"), "thread", None) if call else None


def _call_of(frame: FrameType | None, file: str, function: str) -> FrameType | None:
    while frame and not (frame.f_code.co_name == function and frame.f_code.co_filename.endswith(file)):
        frame = frame.f_back
    return frame
