"""What this package relies on that torch, CPython, Linux and the C library do not promise."""

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import ctypes
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# A thread whose innermost frame is in one of these is waiting for other ranks.
COLLECTIVE_CODE = ("torch/distributed/", "torch/nn/parallel/")
# These are on the stack while torch.compile works, but not while its result runs.
COMPILER_CODE = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py", "torch/utils/cpp_extension.py")
# The file and the function in which a DataLoader waits for its processes.
AWAITING_A_BATCH = ("torch/utils/data/dataloader.py", "_get_data")
# A loader process runs this function, and has nothing to load while that calls into one of these files.
LOADER_LOOP = ("torch/utils/data/_utils/worker.py", "_worker_loop")
IDLE_LOADER_CODE = ("multiprocessing/queues.py", LOADER_LOOP[0])
# Linux shows one of these as the `wchan` of a thread that waits to receive from a Unix or a UDP socket.
RECEIVING = ("unix_stream_read_generic", "unix_stream_data_wait", "__skb_wait_for_more_packets")
FORK_SERVER_CODE = "from multiprocessing.forkserver import main;"  # how its `python -c` begins
_PR_SET_NAME = 15
# DDP's reducer advises, from C++, against an argument that the runner chooses and the user cannot change.
NOISE = b"Warning: find_unused_parameters=True was specified in DDP constructor"


def without_noise(output: bytes) -> bytes:
    if NOISE not in output:
        return output
    return b"".join(line for line in output.splitlines(keepends=True) if NOISE not in line)


def frames_by_thread() -> dict[int, FrameType]:
    return sys._current_frames()


def awaited_loaders(frame: FrameType) -> list[int]:
    """The ids of the processes that a call of `AWAITING_A_BATCH` waits for. Batches are handed out in their order."""
    batches = frame.f_locals["self"]
    if frame.f_back and frame.f_back.f_code.co_name == "_reset":  # each has to answer before another epoch
        return [each.pid for each in batches._workers]
    return [batches._workers[batches._task_info[batches._rcvd_idx][0]].pid]


def start_unlisted_thread(function: Callable[..., object], *arguments: object) -> None:
    """A daemon that `threading.enumerate` does not give, unless it asks for `threading.current_thread`."""
    _thread.start_new_thread(function, arguments)


def handler_of(number: int) -> object:
    """`signal.getsignal` takes the handler's `repr`, which may be slow."""
    return _signal.getsignal(number)


@contextlib.contextmanager
def file_moved(file: io.FileIO, descriptor: int) -> Iterator[None]:
    """Make an open file write to another descriptor, under every stream that wraps it, by initializing it again."""
    original = file.fileno()
    name = file.name
    owned = file.closefd  # if so, this closes the descriptor, which the caller is about to replace
    io.FileIO.__init__(file, descriptor, file.mode, closefd=False)
    file.name = name
    try:
        yield
    finally:
        if not file.closed:
            io.FileIO.__init__(file, original, file.mode, closefd=owned)
            file.name = name


def stream_handlers() -> "set[logging.StreamHandler[Any]]":
    """Those of all loggers that hold a stream of their own, and do not look it up for each message."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {handler for logger in loggers if isinstance(logger, logging.Logger) for handler in logger.handlers}
    return {each for each in handlers if isinstance(each, logging.StreamHandler) and "stream" in vars(each)}


def flush_c_stdout_by_line() -> None:
    """C holds back output to a file until its buffer is full, and a crash would lose it."""
    libc = ctypes.CDLL(None)
    libc.setlinebuf(_c_stdout(libc))


def flush_c_stdout() -> None:
    libc = ctypes.CDLL(None)
    libc.fflush(_c_stdout(libc))


def _c_stdout(libc: ctypes.CDLL) -> ctypes.c_void_p:
    return ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")


def handle_by_doing_nothing(number: int) -> None:
    """From any thread, where Python sets handlers only on the main one. Unlike SIG_IGN, no program inherits this.

    `getpid` serves as the handler: it is safe in one, has no effect, and ignores its argument.
    """
    libc = ctypes.CDLL(None)
    libc.signal(number, libc.getpid)


def name_thread(name: str) -> None:
    """The calling one, as Linux shows it to other processes. It keeps 15 bytes."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


def can_signal_threads() -> bool:
    return hasattr(ctypes.CDLL(None), "tgkill")


def signal_thread(pid: int, native_id: int, number: int) -> None:
    """Signal one thread of another process, so that no other thread's system call is cut short."""
    if can_signal_threads():
        ctypes.CDLL(None).tgkill(pid, native_id, number)
    else:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
