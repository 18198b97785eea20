"""What stacks show: which thread the work waits for, and the user's own line in it.

Stacks are text, with an empty line between two threads.
"""

import linecache
import re
import sysconfig
from pathlib import Path
from typing import NamedTuple

from runner.watchdog import private

_FRAME = re.compile(r'^  File "(.*)", line (\d+),? in (.*)(?:\n    (.*))?$', re.MULTILINE)
_AWAITING = re.compile(r"^\(waiting for (.*)\)$", re.MULTILINE)
_INNERMOST_FIRST = "most recent call first"
_DEBUGGER_CODE = ("/bdb.py", "/pydevd.py")
_OURS = f"{Path(__file__).parents[1]}/"
LANE_CODE = "runner/data/shard_lane.py"
_STORAGE_CODE = f"{_OURS}storage/"
_SAVING_THREAD = "Thread runner-background "
_BRIEF_CHARACTERS = 4000


class Frame(NamedTuple):
    """One call in a stack."""

    file: str
    line: str
    function: str
    source: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"

    def is_in(self, file: str, function: str) -> bool:
        return self.file.endswith(file) and self.function == function


def frames(thread: str) -> list[Frame]:
    """The innermost comes last."""
    found = [Frame(*each) for each in _FRAME.findall(thread)]
    return found[::-1] if _INNERMOST_FIRST in thread else found


def as_text(title: str, calls: list[Frame]) -> str:
    """As Python prints a stack. faulthandler gives no source lines, so they are looked up."""
    lines = [f"{title} (most recent call last):"]
    for call in calls:
        lines.append(f'  File "{call.file}", line {call.line}, in {call.function}')
        source = call.source or linecache.getline(call.file, int(call.line)).strip()
        if source:
            lines.append(f"    {source}")
    return "\n".join(lines)


def arranged(threads: list[str], loaders: list[str]) -> str:
    """The user's own line, the stack that it is in, and then the others.

    The first of `threads` is the one that trains, and `loaders` are the loader processes that are at work.
    """
    training = threads[0]
    first = next(filter(_users_frame, _awaited(threads, loaders)), training)
    others = [each for each in (training, *loaders, *threads[1:]) if each is not first]
    if frame := _users_frame(first):
        lead = f"{frame}\n    {frame.source}" if frame.source else str(frame)
        first = f"{lead}\n{first}"
    return "\n\n".join(each.rstrip() for each in (first, *others)) + "\n"


def _awaited(threads: list[str], loaders: list[str]) -> list[str]:
    training = threads[0]
    if titles := _AWAITING.findall(training):
        return [each for each in (*loaders, *threads) if each.partition(" (")[0].lower() in titles]
    if waits_for_a_loader(training):
        return loaders
    if _is_in(training, LANE_CODE, "peek"):
        return [each for each in threads if _is_in(each, LANE_CODE, "_read_item")]
    return []


def loader_title(pid: int) -> str:
    return f"Loader process {pid}"


def awaiting(title: str) -> str:
    """The line under a stack that says which other stack it waits for."""
    return f"(waiting for {title.lower()})\n"


def first_thread(stacks: str) -> str:
    return stacks.split("\n\n")[0]


def brief(stacks: str) -> str:
    """The user's own line, and as many of the innermost calls around it as a message has room for."""
    head, *calls = re.split(r"\n(?=  File )", first_thread(stacks).rstrip())
    room = _BRIEF_CHARACTERS - len(head)
    kept: list[str] = []
    while calls and len(calls[-1]) < room:
        kept.insert(0, calls.pop())
        room -= len(kept[0]) + 1
    gap = ["  ..."] if calls else []
    return "\n".join([head, *gap, *kept])


def users_place(stacks: str) -> str | None:
    frame = _users_frame(first_thread(stacks))
    return str(frame) if frame else None


def waits_for_a_loader(thread: str) -> bool:
    return _is_in(thread, *private.AWAITING_A_BATCH)


def is_compiling_or_debugging(stacks: str) -> bool:
    thread = first_thread(stacks)
    return any(file in thread for file in (*private.COMPILER_CODE, *_DEBUGGER_CODE))


def is_storing(stacks: str) -> bool:
    """Whether a checkpoint is on its way, or the storage is being waited for, which has a limit of its own."""
    return _SAVING_THREAD in stacks or _STORAGE_CODE in first_thread(stacks)


def _is_in(thread: str, file: str, function: str) -> bool:
    return any(each.is_in(file, function) for each in frames(thread))


def _users_frame(thread: str) -> Frame | None:
    """The innermost frame of the user's own code, or else of a library, where the experiment is an installed one."""
    calls = frames(thread)
    # Further out than our first frame is only what launched it.
    start = next((index for index, each in enumerate(calls) if each.file.startswith(_OURS)), 0)
    calls = [each for each in calls[start:] if not each.file.startswith(_OURS)]
    python = (sysconfig.get_path("stdlib"), "<frozen")
    installed = [each for each in calls if "-packages/" in each.file]
    own = [each for each in calls if each not in installed and not each.file.startswith(python)]
    return next(reversed(own or installed), None)
