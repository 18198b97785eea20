"""Each thing that runner/watchdog/private.py relies on is still so."""

import logging
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from runner.watchdog import helpers, private

TORCH = Path(torch.__file__).parent


@pytest.mark.parametrize(
    "path", [*private.COLLECTIVE_CODE, *private.COMPILER_CODE, private.AWAITING_A_BATCH[0], private.LOADER_LOOP[0]]
)
def test_torch_has_its_code_where_stacks_are_searched_for_it(path):
    assert (TORCH.parent / path).exists(), f"torch has moved {path}"


def test_the_compiler_is_on_the_stack_while_it_compiles_and_not_afterwards():
    compiling = []

    def note():
        frame = private.frames_by_thread()[threading.get_ident()]
        files = []
        while frame:
            files.append(frame.f_code.co_filename)
            frame = frame.f_back
        compiling.append(any(file.endswith(private.COMPILER_CODE) for file in files))

    def backend(graph, inputs):
        note()
        return lambda *values: note() or graph(*values)

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert compiling == [True, False], "torch.compile does its work in other files than COMPILER_CODE"


def test_ddp_still_words_its_advice_so():
    (library,) = TORCH.glob("lib/libtorch_cpu.*")
    text = private.NOISE.removeprefix(b"Warning: ")
    assert subprocess.run(["grep", "-qF", text, library]).returncode == 0, "DDP's reducer has reworded its warning"
    assert private.without_noise(b"a\n[W reducer.cpp:1] " + private.NOISE + b", but\nb") == b"a\nb"


def test_an_open_file_can_be_moved_to_another_descriptor_and_back(tmp_path):
    descriptor = os.open(tmp_path / "first", os.O_WRONLY | os.O_CREAT)
    with open(descriptor, "w", closefd=False) as stream, open(tmp_path / "second", "w") as second:
        with private.file_moved(stream.buffer.raw, second.fileno()):
            print("moved", file=stream, flush=True)
        print("back", file=stream)
    os.close(descriptor)
    found = [(tmp_path / name).read_text() for name in ("first", "second")]
    assert found == ["back\n", "moved\n"], "io.FileIO can no longer be initialized twice"


def test_every_loggers_stream_handlers_are_found(monkeypatch):
    handler = logging.StreamHandler()
    monkeypatch.setattr(logging.getLogger("some.library"), "handlers", [handler, logging.lastResort])
    found = private.stream_handlers()
    assert handler in found and logging.lastResort not in found, "logging keeps its loggers or streams otherwise"


def test_the_c_library_serves_as_a_signal_handler_that_no_program_inherits():
    script = """
import os, signal, subprocess, threading
from runner.watchdog import helpers, private
private.handle_by_doing_nothing(signal.SIGTERM)
private.signal_thread(os.getpid(), threading.get_native_id(), signal.SIGTERM)
assert subprocess.run("kill $$; sleep 5", shell=True).returncode == -signal.SIGTERM
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0, "libc's getpid no longer does as a handler"


def test_a_named_thread_is_found_from_outside_with_what_it_has_used():
    worked, done = threading.Event(), threading.Event()

    def work():
        helpers.name_this_thread("test")
        Path(os.devnull).write_bytes(bytes(1 << 20))
        while time.thread_time() < 0.1:
            pass
        worked.set()
        done.wait()

    before = helpers.used(os.getpid())
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    worked.wait()
    found, after = dict(helpers.of(os.getpid())), helpers.used(os.getpid())
    done.set()
    assert found[thread.native_id] == "test" and threading.get_native_id() not in found
    assert after[0] - before[0] > 0.05 and after[1] - before[1] >= 1 << 20
