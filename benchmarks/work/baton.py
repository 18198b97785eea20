"""Forked processes that take strict turns on one core, so that a machine's drift hits them alike."""

import contextlib
import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import time

WARM_TURNS = 4
_conductor = None
_began = 0.0


def hand_over():
    """A contender calls this after each turn's work. It returns when the next turn begins."""
    global _began
    _conductor.send(time.process_time() - _began)
    _conductor.recv()
    _began = time.process_time()


def _contend(work, connection):
    global _conductor
    _conductor = connection
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), open("output", "w+") as output:
        errors = os.fdopen(os.dup(2), "w")
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        try:
            work()
        finally:
            if sys.exception():
                output.seek(0)
                print(output.read()[-2000:], repr(sys.exception()), file=errors, flush=True)


def race(contenders, turns):
    """The CPU seconds of each turn, by contender, with all its threads. Each must call `hand_over` `turns` times.

    What a thread does by the clock during the others' turns is left out, or it would count once for each contender.
    """
    gc.freeze()  # as the runner's command does. One walk through the imports would outweigh all that is measured.
    forking = multiprocessing.get_context("fork")
    core = max(os.sched_getaffinity(0))
    processes, connections, seconds = [], {}, {}
    try:
        for name, work in contenders.items():
            connections[name], theirs = forking.Pipe()
            processes.append(forking.Process(target=_contend, args=(work, theirs)))
            processes[-1].start()
            theirs.close()
            seconds[name] = [connections[name].recv()]
            os.sched_setaffinity(processes[-1].pid, {core})
        for _ in range(turns - 1):
            for name, connection in connections.items():
                connection.send(None)
                seconds[name].append(connection.recv())
    except BaseException:
        for process in processes:
            process.kill()
        raise
    for connection, process in zip(connections.values(), processes, strict=True):
        connection.send(None)
        process.join()
    return {name: each[WARM_TURNS:] for name, each in seconds.items()}


def report(title, races, ours, theirs, unit, scale):
    """A race's ratio is that of the sums, so work that is done only now and then counts. `scale` gives the unit."""
    ratios = sorted(sum(each[ours]) / sum(each[theirs]) for each in races)
    mine, other = (statistics.median(statistics.mean(each[name]) for each in races) * scale for name in (ours, theirs))
    print(
        f"{title}: {mine:.4g} {unit}, and {other:.4g} for {theirs}. "
        f"Ratio {statistics.median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f}, {len(ratios)} rounds)",
        flush=True,
    )
