"""What a step and a save cost each rank as their number grows, in terms that do not depend on the number of cores.

The ranks are forked, as in the tests, with real gloo and watchdogs. It needs Linux.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path += [str(HERE / "work"), *(str(HERE.parent / "tests" / each) for each in ("support", "lab"))]
UNITS = {"ms": "ms of CPU time", "packets": "packets", "bytes": "bytes sent"}


def measure(ranks, turns):
    import crowd
    from harness import Lab

    from runner.common import log

    batch = 4 * ranks
    periods = f"train.length={(turns + 1) * crowd.TURN}steps checkpoint.every={crowd.TURN}steps log.every=20steps"
    with tempfile.TemporaryDirectory() as folder, log.quiet(True):
        run = Lab(folder).train(crowd.main, f"{periods} train.batch_size={batch}", ranks=ranks, params={"batch": batch})
        accounts = [json.loads(Path(folder, f"rank-{rank}.json").read_text()) for rank in range(ranks)]
        return accounts, run.checkpoints[-2].files  # the last has rank 0's buffers alone


def usual(accounts, kind, key):
    """The mean over these ranks of the median over the turns. The first turn warms up."""
    return statistics.mean(statistics.median(turn[key] for turn in each[kind][1:]) for each in accounts)


def describe(accounts, kind, less=None):
    amounts = {key: usual(accounts, kind, key) - (usual(accounts, less, key) if less else 0) for key in UNITS}
    return ", ".join(f"{amount:,.{0 if key == 'bytes' else 2}f} {UNITS[key]}" for key, amount in amounts.items())


def report(ranks, turns):
    accounts, files = measure(ranks, turns)
    stored = sum(each["bytes"] for each in files.values())
    print(f"On {ranks} ranks:")
    print(f"  A bare step with DDP, on any rank: {describe(accounts, 'bare')}")
    print(f"  The runner's step, with {usual(accounts, 'step', 'collectives'):.2f} collectives, takes so much more:")
    print(f"    rank 0: {describe(accounts[:1], 'step', 'bare')}")
    print(f"    another: {describe(accounts[1:], 'step', 'bare')}")
    collectives = usual(accounts, "save", "collectives")
    print(f"  A save, with {collectives:.0f} collectives and {len(files)} files of {stored:,} bytes in all:")
    print(f"    rank 0: {describe(accounts[:1], 'save')}")
    print(f"    another: {describe(accounts[1:], 'save')}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[2, 8, 32])
    parser.add_argument("--turns", type=int, default=3, help="of 20 steps and a save")
    options = parser.parse_args()
    for count in options.ranks:
        report(count, options.turns)
