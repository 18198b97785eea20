"""What a set of 10^9 indices costs beside one of a thousand: seconds to the first step, and peak memory."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import run

SMALL, LARGE = 1000, 10**9
MOST_SECONDS, MOST_MB = 5, 200
WORK = {"batch": 16, "steps": 6}
CASES = {
    "A data set": ("raw", "set", []),
    "Per rank, not shuffled": ("raw", "per_rank", ["train.shuffle=false"]),
    "Lightning, a shuffling DataLoader": ("lightning", "loader", []),
}


def cost(trainer, form, overrides, samples):
    """Of three epochs of two steps, and a save. Seconds count from the end of set-up."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        run.train(f"indices.py:{trainer}", WORK | {"form": form, "samples": samples}, "train.epoch_steps=2", *overrides)
        return json.loads(Path("cost.json").read_text())


def main():
    missed = []
    for title, case in CASES.items():
        small, large = cost(*case, SMALL), cost(*case, LARGE)
        first, last = (large[key] - small[key] for key in ("first", "last"))
        megabytes = (large["bytes"] - small["bytes"]) / 1e6
        print(
            f"{title}: the first step after {large['first']:.2f} s ({first:+.2f}), the third epoch's last after "
            f"{large['last']:.2f} s ({last:+.2f}), in {large['bytes'] / 1e6:.0f} MB ({megabytes:+.0f})",
            flush=True,
        )
        if max(first, last) > MOST_SECONDS or megabytes > MOST_MB:
            missed.append(title)
    if missed:
        sys.exit(f"More than {MOST_SECONDS} s or {MOST_MB} MB above a small set: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
