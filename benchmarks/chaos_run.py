"""One run of the chaos benchmark: its undisturbed twin, its faults, and the comparison of the two."""

import collections
import random
import shutil
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import chaos_plan as plan
import torch
from chaos_faults import Faults, Missed
from chaos_victim import LAST_STEPS, Victim
from harness import assert_same_run, weights

from runner.records.attempts import Attempt
from runner.records.sweep import SweepDir


@dataclass
class Result:
    run: plan.Run
    folder: Path  # which stays only if the run went wrong
    landed: collections.Counter[str] = field(default_factory=collections.Counter)
    missed: collections.Counter[str] = field(default_factory=collections.Counter)
    hang_costs: list[float] = field(default_factory=list)
    unplanned_hangs: list[str] = field(default_factory=list)
    seconds: float = 0
    error: str | None = None


def torment(root: Path, run: plan.Run) -> Result:
    began = time.monotonic()
    result = Result(run, root / run.name)
    result.folder.mkdir()
    twin = Victim(result.folder / "twin", run)
    victim = Victim(result.folder / "victim", run)
    try:
        twin.start()
        twin.ended(0)
        _inject_all(victim, twin.steps.position, result)
        victim.ended(0)
        (_assert_same_sweep if run.setting.sweep else assert_same_run)(victim.stored, twin.stored)
    except Exception:
        result.error = traceback.format_exc()
    finally:
        twin.clear_away()
        victim.clear_away()
    if not result.error:
        shutil.rmtree(result.folder)
    result.seconds = time.monotonic() - began
    return result


def _inject_all(victim: Victim, end: int, result: Result) -> None:
    """The faults are spread over the steps. `faults.txt` says what happened, for whoever looks into a failure."""
    run = result.run
    faults = Faults(victim, random.Random(run.seed))
    result.hang_costs = faults.hang_costs
    stretch = (end - LAST_STEPS) / (len(run.faults) + 1)
    positions = [round(stretch * (at + faults.rng.random())) for at in range(len(run.faults))]
    victim.coming = run.faults
    victim.let_go()
    victim.start_and_train()
    with (result.folder / "faults.txt").open("w", buffering=1) as diary:
        for at, (kind, position) in enumerate([*zip(run.faults, positions, strict=True), (plan.KILL_AT_THE_END, end)]):
            victim.coming = run.faults[at + 1 :]
            print(f"{time.time():.2f} {kind}, from step {max(position, victim.steps.position)}", file=diary)
            try:
                if kind == plan.KILL_AT_THE_END:
                    faults.kill_at_the_end(end)
                elif victim.steps.position < end - LAST_STEPS:
                    faults.inject(kind, position)
                else:
                    raise Missed
                result.landed[kind] += 1
            except Missed:
                print("  It missed.", file=diary)
                result.missed[kind] += 1
    for name in victim.steps.reached:
        for attempt in Attempt.all(victim.run_named(name).store):
            if attempt.hang and (name, attempt.number) not in faults.hung:
                result.unplanned_hangs.append(attempt.hang.message)


def _assert_same_sweep(sweep: SweepDir, twin: SweepDir) -> None:
    """Every decision, and every trial's history and last weights, whether it finished or was pruned."""
    assert sweep.state == twin.state == "finished"
    assert sweep.best["name"] == twin.best["name"]
    for ours, theirs in zip(sweep.trials, twin.trials, strict=True):
        name = ours["name"]
        assert ours["state"] in ("finished", "pruned"), ours
        for key in ("name", "state", "params", "step", "lineage"):
            assert ours[key] == theirs[key], f"{name} has {key} {ours[key]}, and its twin {theirs[key]}."
        for key in ("step", "value"):
            assert ours["best"][key] == theirs["best"][key], f"{name} has another best {key}."
        run, other = sweep.run(name), twin.run(name)
        assert run.metrics() and repr(run.metrics()) == repr(other.metrics()), f"{name} has another history."
        assert weights(run), f"{name} has no weights."
        torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=0, msg=f"{name} has other weights.")


def time_hangs(root: Path, seed: int) -> None:
    """Four hangs in the slowest setting, with nothing beside them."""
    kinds = [plan.FREEZE, plan.SLEEP] * 2
    setting = plan.Setting("lightning", "indexed", "ray", workers=3)
    victim = Victim(root / "hangs", plan.Run(setting, "hangs", seed, kinds * 5, is_spare=False))
    faults = Faults(victim, random.Random(seed))
    try:
        victim.let_go()
        victim.start_and_train()
        for kind in kinds:
            faults.inject(kind, victim.steps.position + 10)
            print(f"{kind}: {faults.hang_costs[-1]:.1f} s beyond guards.hang", flush=True)
    finally:
        victim.clear_away()
        shutil.rmtree(victim.lab.folder, ignore_errors=True)
