"""A worker that moves data is at work, by whichever way the data comes. One that sleeps or polls is not."""

import contextlib
import mmap
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

from runner.watchdog import sockets
from runner.watchdog.family import Idleness

# A watchdog leaves its own children out, so the work is done in a grandchild.
WORKER = """
import mmap, os, select, socket, sys, time
if os.fork():
    sys.exit(os.wait()[1])
place = sys.argv[1]
connect = lambda: socket.create_connection(("127.0.0.1", int(place)), timeout=60)
{before}
print(flush=True)
while True:
    {again}
"""


def is_working(before, again, place):
    """Over what the watchdog takes for two seconds. They are shorter, so the rates must be ample."""
    command = [sys.executable, "-S", "-c", WORKER.format(before=before, again=again), str(place)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as process:
        try:
            assert process.stdout.readline()
            time.sleep(0.05)
            idleness = Idleness()
            idleness.look(psutil.Process(process.pid), now=0, age=10)
            time.sleep(0.4)
            idleness.look(psutil.Process(process.pid), now=2, age=12)
            assert process.poll() is None
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    assert idleness.seconds == (0 if idleness.is_working else 2)
    return idleness.is_working


@contextlib.contextmanager
def serving(talk, address=("127.0.0.1", 0), family=socket.AF_INET):
    """Yields the address. `talk` has each connection in turn."""

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    talk(connection)

    with socket.create_server(address, family=family) as listener:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        yield listener.getsockname()
        listener.shutdown(socket.SHUT_RDWR)
        thread.join(10)


def sending(size, times=10**9):
    def talk(connection):
        for _ in range(times):
            time.sleep(0.02)
            connection.sendall(bytes(size))

    return talk


def receiving(connection):
    while connection.recv(1 << 20):
        pass


@pytest.mark.parametrize(
    ("talk", "again", "expected"),
    [
        pytest.param(sending(100_000), "line.recv(1 << 20)", True, id="download"),
        pytest.param(receiving, "line.sendall(bytes(100_000)); time.sleep(0.02)", True, id="upload"),
        pytest.param(sending(100_000, 1), "if not line.recv(1 << 20): line = connect()", True, id="many connections"),
        pytest.param(sending(100), "line.recv(1 << 20)", False, id="keep-alive"),
        pytest.param(receiving, "line.recv(1)", False, id="silent server"),
        pytest.param(receiving, "select.select([line], [], [], 0.02)", False, id="poll"),
        pytest.param(receiving, "time.sleep(0.02)", False, id="sleep"),
    ],
)
def test_a_transfer_over_tcp_is_work_and_a_wait_is_not(talk, again, expected):
    with serving(talk) as (_, port):
        assert is_working("line = connect()", again, port) == expected


@pytest.mark.parametrize(("talk", "expected"), [(sending(100_000), True), (receiving, False)], ids=["data", "silence"])
def test_a_transfer_over_a_unix_socket_is_work(tmp_path, monkeypatch, talk, expected):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with serving(talk, "socket", socket.AF_UNIX) as path:
        before = "line = socket.socket(socket.AF_UNIX); line.connect(place)"
        assert is_working(before, "line.recv(1 << 20)", path) == expected


def test_the_traffic_of_other_processes_does_not_make_a_hung_worker_look_busy():
    def download():
        with socket.create_connection(busy) as line:
            while not done.is_set():
                line.recv(1 << 20)

    done = threading.Event()
    with serving(sending(100_000)) as busy, serving(receiving) as (_, port):
        threading.Thread(target=download, daemon=True).start()
        try:
            assert not is_working("line = connect()", "line.recv(1)", port)
        finally:
            done.set()


def test_a_connection_that_someone_has_half_closed_does_not_hide_the_others():
    """The kernel keeps no counts for it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        socket.create_connection(listener.getsockname()).close()
        with listener.accept()[0] as other_end:
            assert other_end.recv(1) == b""
            time.sleep(0.1)
            assert os.fstat(other_end.fileno()).st_ino in (sockets.traffic([os.getpid()]).connections or {})


def test_where_connections_are_not_listed_the_machines_traffic_counts():
    assert sockets.Traffic(None, 700, {}).bytes_since(sockets.Traffic(None, 200, {})) == 500


def test_a_mapped_file_that_comes_in_page_by_page_is_work(tmp_path):
    path = tmp_path / "samples"
    with path.open("w+b") as file:
        file.write(os.urandom(1 << 22))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_majflt
        with mmap.mmap(file.fileno(), 0) as pages:
            pages.madvise(mmap.MADV_RANDOM)
            pages[-1]
        if resource.getrusage(resource.RUSAGE_SELF).ru_majflt == faults:
            pytest.skip("The temporary folder is in memory.")
    before = "pages = mmap.mmap(os.open(place, os.O_RDWR), 0); pages.madvise(mmap.MADV_RANDOM); at = 0"
    assert is_working(before, "pages[at]; at += mmap.PAGESIZE; time.sleep(0.02)", path)
