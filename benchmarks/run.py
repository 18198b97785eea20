"""The runner beside its peers, on the same work in one run. Each row is a ratio, with its range over the rounds."""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import stock

HERE = Path(__file__).parent
WORK = HERE / "work"
CPU = {"model": "mlp", "width": 384, "batch": 256, "samples": 25_600, "steps": 401, "device": "cpu"}
CNN = {"model": "cnn", "width": 1024, "batch": 128, "samples": 60_032, "steps": 1101, "device": "cuda"}
GPT = {"model": "gpt", "width": 384, "batch": 64, "samples": 12_800, "steps": 301, "device": "cuda"}
CNN["graph_steps"], GPT["graph_steps"] = 6001, 301
DEFAULTS = {"lr": 1e-3, "loaders": 0, "ballast": 0}
GRAPH, COMPILE = "train.graph=true", "train.compile=true"
# On the tests' emulated GPU a row can show only that it works, so it gets little work.
EMULATED = "EMULATED_GPUS" in os.environ
if EMULATED:
    CNN, GPT = (
        each | {"width": 12, "batch": 2, "samples": 256, "steps": 110, "graph_steps": 110} for each in (CNN, GPT)
    )


def compare(title, unit, ours, peers, rounds):
    results = in_rounds({"runner": ours} | peers, rounds)
    for name in peers:
        report(title, unit, results["runner"], name, results[name])


def in_rounds(measures, rounds):
    """Each measure runs in a folder of its own. They take turns, so that a slow minute hits them alike."""
    results = {name: [] for name in measures}
    for _ in range(rounds):
        for name, measure in measures.items():
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                results[name].append(measure())
    return results


def report(title, unit, ours, name, theirs):
    ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
    print(
        f"{title}: {statistics.median(ours):.4g} {unit}, and {statistics.median(theirs):.4g} for {name}. "
        f"Ratio {statistics.median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f}, {len(ratios)} rounds)",
        flush=True,
    )


def config(main, work, **sections):
    on_gpu = work.get("device") == "cuda"
    train = {"length": f"{work['steps']}steps", "batch_size": work["batch"], "precision": "bf16" if on_gpu else "fp32"}
    settings = {"main": f"{WORK}/{main}", "name": "run", "params": DEFAULTS | work, "workers": {"gpus": int(on_gpu)}}
    Path("config.yaml").write_text(json.dumps(settings | {"train": train} | sections))
    return "config.yaml"


def train(main, work, *overrides):
    return stock.timed(
        "-m", "runner", "train", config(main, work), *overrides, env=os.environ | {"PYTHONPATH": _path()}
    )


def peer(function, work):
    with stock.environment() as env:
        return stock.timed(WORK / "models.py", function, json.dumps(DEFAULTS | work), env=env)


def stock_train(steps, kill_at):
    with stock.environment() as env:
        return stock.timed(WORK / "fragile.py", steps, kill_at, env=env)


def step_ms(_seconds):
    """The mean after the first hundred steps, with everything that happens between steps."""
    times = json.loads(Path("times-0.json").read_text())[100:]
    return (times[-1] - times[0]) / (len(times) - 1) * 1e3


def _path():
    return os.pathsep.join(filter(None, [str(WORK), os.environ.get("PYTHONPATH")]))


def gap(_seconds):
    return float(Path("again").read_text()) - float(Path("killed").read_text())


def recovery(rounds):
    job = {"steps": 4, "batch": 32, "kill_at": 2}
    compare(
        "From a worker's death to the next step",
        "s",
        lambda: gap(train("fragile.py:main", job, "workers.count=2", "checkpoint.every=1steps")),
        {"stock Ray Train": lambda: gap(stock_train(4, 2))},
        rounds,
    )


def cluster_recovery(rounds):
    job = {"steps": 4, "batch": 32, "kill_at": 2}
    with stock.cluster(cpus=2) as env:

        def ours(**variables):
            command = ["train", config("fragile.py:main", job), "workers.count=2", "checkpoint.every=1steps"]
            return gap(stock.timed("-m", "runner", *command, env=env | variables))

        compare(
            "From a worker's death to the next step, on a node from ray start",
            "s",
            ours,
            {
                "stock Ray Train": lambda: gap(stock.timed(WORK / "fragile.py", 4, 2, env=env)),
                "workers that are not forked": lambda: ours(RUNNER_FORK_WORKERS="0"),
            },
            rounds,
        )


def in_turns(title, work, *options):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        train("models.py:in_turns", work | {"steps": 1001}, *options)
        spans = [b - a for a, b in itertools.pairwise(json.loads(Path("times-0.json").read_text()))][4:]
    ratios = [ours / bare for bare, ours in zip(spans[::2], spans[1::2], strict=False)]
    low, middle, high = statistics.quantiles(ratios)
    print(f"{title}, taking turns in one process: ratio {middle:.3f} (quartiles {low:.3f} and {high:.3f})", flush=True)


def virtual(rounds):
    """As many virtual workers as real ones. Two ranks add with an all-reduce, so only more of them use the tree."""
    for ranks in (2, 4):
        work = CPU | {"batch": CPU["batch"] * ranks, "samples": CPU["samples"] * ranks}
        plain = [f"workers.count={ranks}"]
        sliced = [*plain, f"train.virtual_workers={ranks}"]
        in_turns(f"A step on {ranks} virtual workers, and a bare loop's with DDP", work, *sliced)
        in_turns(f"The runner's own DDP step on {ranks} workers, and the same", work, *plain)
    work = CPU | {"batch": 2 * CPU["batch"], "samples": 2 * CPU["samples"]}
    compare(
        "A Lightning step on 2 virtual workers",
        "ms",
        lambda: step_ms(train("models.py:through_runner", work, "workers.count=2", "train.virtual_workers=2")),
        {"the runner's DDP": lambda: step_ms(train("models.py:through_runner", work, "workers.count=2"))},
        rounds,
    )


def _plain_lightning(work, loaders):
    return lambda: step_ms(peer("plain_lightning", work | {"loaders": loaders}))


def length(rounds):
    """Every step is logged, so that the history grows as fast as it can."""
    figures = {}

    def measure(count):
        work = CPU | {"width": 8, "batch": 8, "steps": count}
        options = ["workers.launcher=ray", "log.every=1steps", "checkpoint.every=500steps"]
        command = [sys.executable, "-m", "runner", "train", config("models.py:raw", work), *options, "--quiet"]
        driver, peak = psutil.Popen(command), 0
        while driver.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, driver.memory_info().rss)
            time.sleep(0.1)
        assert driver.returncode == 0
        figures.setdefault(count, []).append(train("models.py:raw", work, f"train.length={count + 1}steps"))
        return peak / 2**20

    compare("Driver memory at 30,000 steps", "MiB", lambda: measure(30_000), {"3,000": lambda: measure(3000)}, rounds)
    compare("Resuming for one more step", "s", figures[30_000].pop, {"3,000": figures[3000].pop}, rounds)


def stall(rounds, work=CPU | {"width": 8, "ballast": 500}):
    def ours():
        """The second save's, since the first also allocates. The run waits in between, as a longer period would."""
        train("models.py:raw", work | {"steps": 32, "pause_at": 15}, "checkpoint.every=10steps", "log.every=1steps")
        times = json.loads(Path("times-0.json").read_text())
        return (times[20] - times[19]) * 1e3

    def theirs():
        peer("stall", work)
        first, second = json.loads(Path("times-0.json").read_text())
        return (second - first) * 1e3

    compare(f"The stall for a checkpoint of {work['ballast']} MiB", "ms", ours, {"torch.save": theirs}, rounds)


def gpu_step(name, work):
    """Determinism is weighed with graphs, so that the kernels set the pace and not the host."""

    def row(rounds):
        stock_trainers = {f"a stock Trainer with {count} loaders": _plain_lightning(work, count) for count in (0, 4)}
        long = work | {"steps": work["graph_steps"]}  # or a fast way would be timed only in the run's first second
        measures = stock_trainers | {
            "a bare loop": lambda: step_ms(peer("bare", work)),
            "a bare loop's own graph": lambda: step_ms(peer("bare_graph", long)),
            "eager": _ours("raw", work),
            "graphed": _ours("raw", long, GRAPH),
            "graphed, not deterministic": _ours("raw", long, GRAPH, "train.deterministic=false"),
            "Lightning, eager": _ours("through_runner", work),
            "Lightning, graphed": _ours("through_runner", work, GRAPH),
        }
        if not EMULATED:
            measures["compiled and graphed"] = _ours("raw", long, GRAPH, COMPILE)
        results = in_rounds(measures, rounds)
        best = min(stock_trainers, key=lambda each: statistics.median(results[each]))
        pairs = [(way, best) for way in measures if way != best]
        pairs += [("eager", "a bare loop"), ("graphed", "graphed, not deterministic")]
        pairs += [(way, "a bare loop's own graph") for way in ("graphed", "graphed, not deterministic")]
        for way, other in pairs:
            report(f"A {name} step, {way}", "ms", results[way], other, results[other])

    return row


def _ours(function, work, *options):
    return lambda: step_ms(train(f"models.py:{function}", work, *options))


def gpu_stall(rounds):
    stall(rounds, CNN | {"ballast": 16 if EMULATED else 1432})


def script(name, *arguments):
    return lambda rounds: subprocess.run([sys.executable, HERE / name, *arguments], check=True)


ON_CPU = {each.__name__: each for each in (recovery, cluster_recovery, length, stall)}
ON_CPU |= {
    "start_up": script("start_up.py", "--ray-train"),
    "steps": script("steps.py"),
    "lightning": script("lightning_step.py"),
    "samples": script("samples.py"),
    "ranks": script("ranks.py"),
    "virtual": virtual,
    "sweep": script("sweep.py"),
    "tracking": script("tracking.py"),
    "service": script("service.py"),
    "page": script("page.py"),
    "validation": script("validation.py"),
    "streams": script("streams.py", "--rounds=3"),
    "order": script("order.py"),
}
ON_GPU = {
    "gpu_cnn": gpu_step("CNN", CNN),
    "gpu_gpt": gpu_step("GPT", GPT),
    "gpu_stall": gpu_stall,
    "gpu_sweep": script("sweep.py", "--gpu", "--only=peers"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ON_CPU | ON_GPU)}; by default, all for a CPU")
    parser.add_argument("--gpu", action="store_true", help="all the rows for a GPU")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ON_CPU | ON_GPU):
        parser.error(f"there is no row {min(unknown)}")
    if EMULATED:
        print("The GPU is emulated, so these figures mean nothing.", flush=True)
    for row in options.rows or (ON_GPU if options.gpu else ON_CPU):
        (ON_CPU | ON_GPU)[row](options.rounds)
