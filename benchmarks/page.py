"""What a poll of the live page costs the server, for a live run of a million rows and for one of a thousand.

The storage holds 1,000 more runs. All are copies of one real run. This process holds the two live ones' leases, and
writes their histories: 100 rows to a segment, and 20 more rows before each poll. The two are polled in turns.
"""

import contextlib
import http.client
import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import runner
from runner.records import history
from runner.records.attempts import Attempt
from runner.records.lease import Lease
from runner.records.stored import write_status
from runner.storage import open_store

STORED, SEGMENT_ROWS, NEW_ROWS, ROUNDS, POLLS = 1000, 100, 20, 9, 60
ROWS = {"thousand": 1000, "million": 1_000_000}
KEYS = ("loss", "lr", "grad_norm")
MOST = 1200  # points of a curve, as the page asks
KEY = "a-key-for-the-benchmark"


class Client:
    def __init__(self, port):
        self.connection = http.client.HTTPConnection("127.0.0.1", port)
        self.bytes, self.headers, self.base = 0, {}, "/api/v1"
        user, token = self.ask(f"login/{KEY}").values()
        self.headers, self.base = {"Authorization": f"Bearer {token}"}, f"/api/v1/user/{user}/page"

    def ask(self, path, body=None):
        self.connection.request(
            "POST" if body else "GET", f"{self.base}/{path}", body and json.dumps(body), self.headers
        )
        reply = self.connection.getresponse()
        data = reply.read()
        assert reply.status == 200, data
        self.bytes += len(data)
        return json.loads(data)


class LiveRun:
    """A run that is being written, and a page that has its three charts open."""

    def __init__(self, name, stack):
        self.name, self.store = name, open_store(shutil.copytree("runs/tiny", f"runs/{name}"))
        lease = stack.enter_context(Lease(self.store).held())
        attempt = Attempt.begin(self.store, {"claim": lease.id, "started": time.time()})
        self.writer, self.step = history.Writer(self.store, attempt.number, None), 0
        write_status(self.store, {"state": "running"})
        for _ in range(ROWS[name] // SEGMENT_ROWS):
            self.write(SEGMENT_ROWS)
        self.cursor, self.index = "", None
        self.curves, self.points = dict.fromkeys(KEYS), dict.fromkeys(KEYS, 0)

    def write(self, count):
        for _ in range(count):
            self.step += 1
            values = {key: math.sin(self.step * at) / self.step**0.1 for at, key in enumerate(KEYS, 1)}
            self.writer.add(self.step, values, count=(self.step, self.step / 5000))
        self.writer.flush()

    def poll(self, client):
        """The page's two requests. Like the page, it fetches a curve whole again once that has grown long."""
        self.cursor = client.ask(f"facts?run={self.name}&cursor={self.cursor}")["cursor"]
        cursors = {key: cursor if self.points[key] < 2 * MOST else None for key, cursor in self.curves.items()}
        held = {"run": self.name, "index": self.index, "curves": cursors}
        (news,) = client.ask("histories", {"runs": [held], "most": MOST})
        self.index = news["index"]["cursor"]
        for key, curve in news["curves"].items():
            assert curve["step"][-1] == self.step
            self.curves[key] = curve["cursor"]
            self.points[key] = len(curve["step"]) + (0 if curve["whole"] else self.points[key])


def cost(server, client, act, count):
    """The server's CPU milliseconds and the bytes that it sends, for one act."""
    began, client.bytes = sum(server.cpu_times()[:2]), 0
    for _ in range(count):
        act()
    return (sum(server.cpu_times()[:2]) - began) * 1e3 / count, client.bytes / count


def measure(server, port, runs):
    client = Client(port)
    for run in runs:
        first, sent = cost(server, client, lambda run=run: run.poll(client), 1)
        print(f"The first look at a {run.name} rows: {first:.0f} ms, {sent / 1e3:.0f} kB")
    costs = {run.name: [] for run in runs}
    for _ in range(ROUNDS):
        for run in runs:
            costs[run.name].append(cost(server, client, lambda run=run: (run.write(NEW_ROWS), run.poll(client)), POLLS))
    for name, found in costs.items():
        milliseconds, sent = map(statistics.fmean, zip(*found, strict=True))
        print(f"A poll at a {name} rows: {milliseconds:.1f} ms, {sent / 1e3:.1f} kB")
    ratios = [long[0] / short[0] for short, long in zip(*costs.values(), strict=True)]
    print(f"Their ratio: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")

    table = {"cursor": ""}

    def poll_the_table():
        table.update(client.ask(f"runs?cursor={table['cursor']}"))

    for title, count in (("The first look at", 1), ("A poll of", POLLS)):
        milliseconds, sent = cost(server, client, poll_the_table, count)
        print(f"{title} the table of {STORED:,} runs: {milliseconds:.0f} ms, {sent / 1e3:.1f} kB")


if __name__ == "__main__":
    config = Path(__file__).absolute().with_name("work") / "tiny.yaml"
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.chdir(folder)
        runner.train(config, ["name=tiny"], quiet=True)
        for number in range(STORED - 1):
            shutil.copytree("runs/tiny", f"runs/stored-{number}")
        runs = [LiveRun(name, stack) for name in ROWS]
        command = [sys.executable, "-m", "runner", "serve", "--port=0"]
        variables = os.environ | {"RUNNER_API_KEY": KEY}
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables))
        stack.callback(server.terminate)
        port = next(found for line in server.stdout if (found := re.search(r":(\d+)/", line)))[1]
        measure(psutil.Process(server.pid), int(port), runs)
