"""A model of 2 GB through real commands: built, trained, resumed at another worker count, scored and exported.

python benchmarks/large.py [raw] [lightning] [--optimizer AdamW] [--depth N]
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch

import runner
from runner.config import yaml_file
from runner.tracking.terminal.tables import table

WORK = Path(__file__).parent / "work"
sys.path.insert(0, str(WORK))
MOST = 0.5  # of the model's size
STATE = {"SGD": 0, "AdamW": 2}  # an optimizer's, in models
EXPORT = """
import sys, wide
from runner.driver import actions
actions.export(*sys.argv[1:])
wide.note_growth()
"""


def measured(folder, *words):
    """The largest growth of any of a command's workers, in bytes, with its seconds and its output."""
    for note in folder.glob("grown-*"):
        note.unlink()
    began = time.monotonic()
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return max(int(note.read_text()) for note in folder.glob("grown-*")), time.monotonic() - began, done.stdout


def exported_loss(file, depth):
    """Of the exported file in a plain process, which is the proof that its weights are the run's."""
    import wide

    if file.suffix == ".ckpt":
        net = wide.Model.load_from_checkpoint(file).net
    else:
        net = wide.network(depth)
        net.load_state_dict(safetensors.torch.load_file(file))
    with torch.no_grad():
        return wide.loss(net, wide.data(4).tensors).item()


def one_trainer(trainer, options, folder):
    """Yields each command's name, growth and seconds, and the size of the optimizer's state on a rank, in models."""
    config = {
        "main": f"wide.py:{trainer}",
        "name": "run",
        "params": {"depth": options.depth, "optimizer": options.optimizer, "scoring": False},
        "train": {"length": "1steps", "batch_size": 12, "shard": True},
        "checkpoint": {"keep_last": 1},
        "workers": {"count": 4, "gpus": 0},
    }
    (folder / "config.yaml").write_text(yaml_file.dump(config))
    (folder / "wide.py").write_text((WORK / "wide.py").read_text())
    train = ["-m", "runner", "train", "config.yaml"]
    state = STATE[options.optimizer]
    file, only = ("model.ckpt", []) if trainer == "lightning" else ("model.safetensors", ["net"])

    yield "built on 4 ranks", *measured(folder, *train)[:2], 0
    yield "resumed on 3", *measured(folder, *train, "train.length=2steps", "workers.count=3")[:2], state / 3
    grown, seconds, output = measured(folder, "-m", "runner", "eval", "runs/run", "params.scoring=true", "--json")
    yield "eval on 3", grown, seconds, 0
    yield f"export to {file}", *measured(folder, "-c", EXPORT, "runs/run", file, *only)[:2], 0
    warm = [f"init.from={file}", "name=warm", "checkpoint.every=never"]
    yield "init.from that, on 4", *measured(folder, *train, *warm)[:2], 0

    losses = [row["val/loss"] for row in runner.RunDir.open(folder / "runs/run").metrics() if "val/loss" in row]
    others = [json.loads(output)["val/loss"], exported_loss(folder / file, options.depth)]
    if not all(math.isclose(each, losses[-1], rel_tol=1e-5) for each in others) or losses[-1] == losses[0]:
        sys.exit(f"The run scored {losses}, and eval and the exported file {others}.")


def main():
    import wide

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainers", nargs="*", default=["raw", "lightning"])
    parser.add_argument("--optimizer", choices=list(STATE), default="SGD")
    parser.add_argument("--depth", type=int, default=32)
    options = parser.parse_args()
    with torch.device("meta"):
        size = sum(each.nbytes for each in wide.network(options.depth).parameters())
    rows = []
    for trainer in options.trainers:
        with tempfile.TemporaryDirectory(prefix="runner-large-") as folder:
            for name, grown, seconds, state in one_trainer(trainer, options, Path(folder)):
                verdict = "met" if grown / size <= MOST + state else "MISSED"
                figures = f"{grown / 1e6:.0f} MB", f"{grown / size:.2f}", f"{MOST + state:.2f}", f"{seconds:.0f} s"
                rows.append((trainer, name, *figures, verdict))
                print(*rows[-1], sep="  ", file=sys.stderr)
    print(f"The model has {size / 1e6:.0f} MB, and trains with {options.optimizer}.")
    print(table(("trainer", "command", "growth", "of the model", "aim", "time", ""), rows))
    sys.exit(any(row[-1] == "MISSED" for row in rows))


if __name__ == "__main__":
    main()
