"""Injects faults into real commands at seeded random instants, and compares each run with an undisturbed twin.

With no argument it lands at least 1,000 faults. It fails on any difference, and on any process that is left.
"""

import argparse
import contextlib
import dataclasses
import functools
import multiprocessing
import os
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1] / "tests" / folder) for folder in ("support", "lab")]
import warm

warm._server()  # one for all the runs, whose imports go on beside ours

import chaos_plan as plan
import chaos_report as report
from chaos_run import Result, time_hangs, torment

from runner.common.processes import cores

JOBS_A_CORE = 2.5  # much of a run is waiting


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="one fault of each kind, as in CI")
    parser.add_argument("--hangs", action="store_true", help="only time four hangs, in the slowest setting")
    parser.add_argument("--only", action="append", choices=plan.TAGS, help="only such runs; repeat it to narrow them")
    parser.add_argument("--run", action="append", metavar="NAME", help="only this run; may be repeated")
    parser.add_argument("--kind", action="append", choices=plan.KINDS, help="only this fault; may be repeated")
    parser.add_argument("--faults", type=int, metavar="N", help="only the first N faults of each run, and its last")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=min(8, round(JOBS_A_CORE * cores())), help="runs side by side")
    return parser.parse_args()


def chosen(arguments: argparse.Namespace) -> list[plan.Run]:
    runs = plan.runs(arguments.seed, arguments.short, arguments.kind)
    if arguments.run:
        if unknown := set(arguments.run) - {run.name for run in runs}:
            sys.exit(f"There is no run {', '.join(unknown)}. There are: {', '.join(run.name for run in runs)}.")
        runs = [dataclasses.replace(run, is_spare=False) for run in runs if run.name in arguments.run]
    runs = [run for run in runs if set(arguments.only or ()) <= set(run.setting.tags)]
    if not runs:
        sys.exit("No run has all of those settings.")
    return [dataclasses.replace(run, faults=run.faults[: arguments.faults]) for run in runs]


def command_to_repeat(run: plan.Run, arguments: argparse.Namespace) -> str:
    words = ["python", sys.argv[0], "--seed", str(arguments.seed), "--run", run.name]
    if arguments.short:
        words.append("--short")
    if arguments.faults is not None:
        words += ["--faults", str(arguments.faults)]
    for kind in arguments.kind or ():
        words += ["--kind", kind]
    return shlex.join(words)


def become_a_job() -> None:
    """The pool ends its processes with SIGTERM, and each must then clear away its run's."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))


def make(runs: list[plan.Run], root: Path, arguments: argparse.Namespace) -> list[Result]:
    results = []
    with multiprocessing.get_context("fork").Pool(min(arguments.jobs, len(runs)), become_a_job) as pool:
        for result in pool.imap_unordered(functools.partial(torment, root), runs):
            results.append(result)
            title = f"[{len(results)}/{len(runs)}] {result.run.name}"
            faults = f"{result.landed.total()} faults, in {result.seconds:.0f} s"
            if result.error:
                print(f"{title} WENT WRONG after {faults}:\n{result.error}", flush=True)
            else:
                print(f"{title} equals its twin after {faults}", flush=True)
        # Leaving the block sends SIGTERM, which a process misses if it is just about to wait for the pool's lock.
        pool.close()
        pool.join()
    return results


def soak(root: Path, arguments: argparse.Namespace) -> list[str]:
    """Returns what is wrong."""
    began = time.monotonic()
    runs = chosen(arguments)
    is_whole = not (arguments.short or arguments.only or arguments.run or arguments.kind) and arguments.faults is None
    least = plan.LEAST_FAULTS if is_whole else 0
    results = make([run for run in runs if not run.is_spare], root, arguments)
    for spare in (run for run in runs if run.is_spare):
        if report.landed(results) < least:
            results += make([spare], root, arguments)
    print()
    print(report.by_kind(results), report.by_setting(results), report.of_hangs(results), sep="\n\n")
    failed = [result for result in results if result.error]
    print(
        f"{len(results) - len(failed)} of {len(results)} runs equal their twins and left no process, after "
        f"{report.landed(results):,} faults, in {time.monotonic() - began:.0f} s with --jobs {arguments.jobs}.",
        flush=True,
    )
    wrong = [
        f"{each.run.name} went wrong, and is kept in {each.folder}. To repeat it: "
        + command_to_repeat(each.run, arguments)
        for each in failed
    ]
    if report.landed(results) < least:
        wrong.append(f"Fewer than {least:,} faults landed.")
    return wrong


def main() -> None:
    arguments = parse()
    os.environ.pop("RAY_ADDRESS", None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    root = Path(tempfile.mkdtemp(prefix="chaos-"))
    try:
        if arguments.hangs:
            time_hangs(root, arguments.seed)
        elif wrong := soak(root, arguments):
            sys.exit("\n".join(wrong))
    finally:
        with contextlib.suppress(OSError):  # it holds the runs that went wrong, or were interrupted
            root.rmdir()


if __name__ == "__main__":
    main()
