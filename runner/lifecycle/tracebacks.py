"""The user's part of a traceback."""

import traceback
from pathlib import Path

from runner.common.installed import is_installed

_OURS = f"{Path(__file__).parents[1]}/"
_STANDARD = str(Path(traceback.__file__).parent)


def users_part(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    frames = []
    called_by_us = True
    for frame in report.stack:
        # What lies between the runner and the user's next frame is plumbing: Lightning's loops, say.
        called_by_us = frame.filename.startswith(_OURS) or (called_by_us and _is_library(frame.filename))
        if not called_by_us:
            frames.append(frame)
    # An error that was raised in our own code, or that no code of the user's led to, needs every frame.
    raiser = report.stack[-1].filename
    if frames and (not called_by_us or raiser.endswith("params.py")):
        report.stack = traceback.StackSummary.from_list(frames)
    elif frames and not raiser.startswith(_OURS):
        report.stack = traceback.StackSummary.from_list([*frames, report.stack[-1]])
    return "".join(report.format())


def _is_library(file: str) -> bool:
    return file.startswith(("<frozen", _STANDARD)) or is_installed(file)


def call_site(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not frame.filename.startswith(_OURS) and not _is_library(frame.filename)]
    return f"(at {Path(users[-1].filename).name}:{users[-1].lineno})" if users else ""
