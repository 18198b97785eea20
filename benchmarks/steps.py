"""What the runner adds to a step of a raw loop. Each ratio is a median over rounds, with its quartiles."""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

import stock

WORK = Path(__file__).resolve().parent / "work"
ROUND = 100  # steps, as in work/turns.py
WALL, CPU = range(2)


def measure(function, steps, batch, params, *overrides):
    settings = {
        "main": f"{WORK}/turns.py:{function}",
        "name": "run",
        "params": params | {"batch": batch, "root": os.getpid()},
        "workers": {"gpus": 0},
        "train": {"length": f"{steps}steps", "batch_size": batch},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yaml").write_text(json.dumps(settings))
        stock.timed("-m", "runner", "train", "config.yaml", *overrides, cwd=folder)
        return json.loads(Path(folder, "result.json").read_text())


def spread(values):
    low, middle, high = statistics.quantiles(values)
    return f"{middle:.3f} ({low:.3f} to {high:.3f})"


def against_bare(options, ranks, peer):
    steps = (options.rounds + 1) * ROUND
    result = measure("against_bare", steps, options.batch * ranks, {"width": options.width}, f"workers.count={ranks}")
    rounds = result["rounds"]
    print(f"A step on {ranks} worker{'s' * (ranks > 1)}, against {peer}, in {len(rounds)} rounds:")
    for label, clock in (("wall time", WALL), ("CPU time", CPU)):
        ms = statistics.median(each["bare"][clock] for each in rounds) / ROUND * 1e3
        ours = [2 * each["runner"][clock] / (each["bare"][clock] + each["again"][clock]) for each in rounds]
        null = [each["again"][clock] / each["bare"][clock] for each in rounds]
        print(f"  {label}: {spread(ours)} of {ms:.2f} ms. The peer against itself: {spread(null)}")
    print(f"  Beside both, the run's other threads and processes took {result['background']:.1%} of one core.")


def one(options):
    against_bare(options, 1, "a bare loop")


def two(options):
    against_bare(options, 2, "a bare loop with DDP")


def keys(options):
    ways = {
        "numbers, through run.log": ({"tensors": False, "returned": False}, []),
        "tensors, through run.log": ({"tensors": True, "returned": False}, []),
        "tensors, returned by loss_fn": ({"tensors": True, "returned": True}, []),
        "numbers, with a row of the history at every step": (
            {"tensors": False, "returned": False},
            ["log.every=1steps"],
        ),
    }
    for way, (params, overrides) in ways.items():
        params |= {"width": options.width, "count": 2000}
        seconds = measure("many_keys", 9 * ROUND, options.batch, params, *overrides)
        ratios = [many / none for none, many in zip(seconds[::2], seconds[1::2], strict=True)]
        print(f"The CPU time of a step that logs 2,000 {way}, against one with none: {spread(ratios)}")


def buffers(options):
    common = ["checkpoint.every=never", f"workers.gpus={int(options.gpu)}"]
    for way, overrides in (("", []), (", with train.clip", ["train.clip=1"])):
        seconds = measure("buffers", 24, 4, {}, *common, *overrides)
        print(f"The host's time for undoing ResNet-50's buffers{way}: {spread([1e3 * each for each in seconds])} ms")


ROWS = {each.__name__: each for each in (one, two, keys, buffers)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)}; by default, all")
    parser.add_argument("--rounds", type=int, default=10, help=f"of {ROUND} steps, for the rows one and two")
    parser.add_argument("--width", type=int, default=384, help="of the network's four hidden layers")
    parser.add_argument("--batch", type=int, default=256, help="of each worker")
    parser.add_argument("--gpu", action="store_true", help="for the row buffers")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    for row in options.rows or ROWS:
        ROWS[row](options)
