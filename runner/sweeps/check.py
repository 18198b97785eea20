"""`runner check` of a sweep's file: all that `runner sweep` checks before it starts Ray."""

from runner.common.format import plural
from runner.config import yaml_file
from runner.config.merge import Overrides
from runner.search import load
from runner.search.plan import Plan


def planned(file: str, overrides: Overrides) -> Plan:
    plan = Plan(load.read(file, overrides, {}))
    from runner.search import schedulers, searchers  # they import Ray, which a fault above need not wait for

    searchers.build(plan)
    schedulers.build(plan)
    return plan


def describe(plan: Plan) -> str:
    """The sweep with its defaults filled in, as YAML."""
    settings = plan.settings
    values = {
        "config": settings.config,
        "overrides": settings.overrides | {key: layer.value for key, layer in plan.spec.typed},
        "name": plan.store.name,
        "space": plan.space.describe(),
        "start": plan.start,
        "trials": plan.trials,
        "search": settings.search,
        "scheduler": settings.scheduler.identity if settings.scheduler else None,
        "seed": settings.seed,
        "repeats": plan.repeats.identity,
        "metrics": settings.metrics,
        "concurrency": settings.concurrency,
        "time_budget": str(settings.time_budget) if settings.time_budget else None,
        "keep_best": settings.keep_best,
    }
    size = "Trials until the time_budget is spent"
    if plan.trials:
        size = f"{plural(plan.trials, 'point')} in {plural(plan.trials * plan.repeats.count, 'trial')}"
    order = "highest" if plan.mode == "max" else "lowest"
    return f"{yaml_file.dump(values)}# {size}, ranked by the {order} {plan.metric!r}.\n"
