"""The chaos benchmark's tables."""

import collections
import statistics

import chaos_plan as plan
from chaos_run import Result

from runner.tracking.terminal.tables import table

HANG_TARGET_SECONDS = 20


def landed(results: list[Result]) -> int:
    return sum(result.landed.total() for result in results)


def by_kind(results: list[Result]) -> str:
    """Each fault counts in three columns: those of its run's place, trainer and data."""
    columns = collections.defaultdict(collections.Counter)
    missed = collections.Counter()
    for result in results:
        missed += result.missed
        for tag in [*result.run.setting.tags, "all"]:
            columns[tag] += result.landed
    shown = {tag: columns[tag] for tag in [*plan.TAGS, "all"] if tag in columns} | {"(missed)": missed}
    rows = [(kind, *(counts[kind] for counts in shown.values())) for kind in plan.ALL_KINDS]
    return table(("fault", *shown), [*rows, ("all", *(counts.total() for counts in shown.values()))])


def by_setting(results: list[Result]) -> str:
    groups = collections.defaultdict(list)
    for result in sorted(results, key=lambda each: (plan.TAGS.index(each.run.setting.place), each.run.name)):
        groups[result.run.setting.name].append(result)
    rows = []
    for name, group in groups.items():
        costs = [cost for result in group for cost in result.hang_costs]
        hangs = (f"{statistics.median(costs):.1f} s", f"{max(costs):.1f} s") if costs else ("", "")
        equal = sum(not result.error for result in group)
        rows.append((name, len(group), equal, landed(group), len(costs), *hangs))
    return table(("setting", "runs", "equal", "faults", "hangs", "median", "worst"), rows)


def of_hangs(results: list[Result]) -> str:
    worst = max((cost for result in results for cost in result.hang_costs), default=0)
    verdict = "met" if worst <= HANG_TARGET_SECONDS else "MISSED"
    lines = [
        "A hang's time is that until the next step, less guards.hang. "
        f"The target of {HANG_TARGET_SECONDS} s is {verdict}."
    ]
    for result in results:
        lines += [f"{result.run.name} also had a hang that was not planned: {each}" for each in result.unplanned_hangs]
    return "\n".join(lines)
