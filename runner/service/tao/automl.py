"""TAO's AutoML fields of a model, and the sweep that they amount to."""

import ast
import re
from typing import Any

from runner.service.errors import Refused
from runner.service.tao import ssd, ssd_space
from runner.service.tao.specs import Values, nested

DEFAULTS = {
    "automl_enabled": False,
    "automl_algorithm": "Bayesian",
    "automl_max_recommendations": 20,
    "automl_R": 27,
    "automl_nu": 3,
    "epoch_multiplier": 1,
    "automl_delete_intermediate_ckpt": True,
    "automl_add_hyperparameters": "",
    "automl_remove_hyperparameters": "",
    "metric": "kpi",
}
_KPI = ("kpi", "map", ssd.KPI)
_LISTS = ("automl_add_hyperparameters", "automl_remove_hyperparameters")
Model = dict[str, Any]
Rungs = list[tuple[int, int]]  # how many experiments train, and up to which epoch


def check(model: Model) -> None:
    """What only matters to a search is checked once AutoML is on."""
    for field in _LISTS:
        _listed(model, field)
    if not model["automl_enabled"]:
        return
    if model["network_arch"] != ssd.ARCH:
        raise Refused(f"automl_enabled cannot be True for unsupported network. Only {ssd.ARCH} has AutoML.")
    if not re.fullmatch(r"[\w/.@ -]{1,100}", model["metric"]):
        raise Refused("metric: expected loss, kpi or the name of a logged value, such as val/map50.")
    if model["automl_algorithm"] == "HyperBand" and model["automl_R"] < model["automl_nu"]:
        raise Refused(f"automl_R is {model['automl_R']}, and HyperBand needs at least automl_nu, {model['automl_nu']}.")
    parameters(model)


def parameters(model: Model) -> list[str]:
    """The spec's fields to search."""
    added, removed = (_listed(model, field) for field in _LISTS)
    for field, names in zip(_LISTS, (added, removed), strict=True):
        for name in names:
            if name not in ssd_space.SETTINGS:
                raise Refused(
                    f"{field}: {name[:200]!r} cannot be searched. These can: {', '.join(ssd_space.SETTINGS)}."
                )
    chosen = [name for name in dict.fromkeys([*ssd.SEARCHED, *added]) if name not in removed]
    if not chosen:
        raise Refused("automl_remove_hyperparameters leaves nothing to search.")
    return chosen


def brackets(most: int, factor: int, multiplier: int) -> list[Rungs]:
    """HyperBand's budgets for TAO's R, nu and epoch_multiplier. As in TAO, no bracket has just one rung."""
    deepest = 0
    while factor ** (deepest + 1) <= most:  # a logarithm may fall just short of a whole number
        deepest += 1
    found = []
    for depth in range(deepest, 0, -1):
        finalists = (deepest + 1) // (depth + 1)
        found.append([(finalists * factor**left, most // factor**left * multiplier) for left in range(depth, -1, -1)])
    return found


def plan(model: Model, values: Values, overrides: Values) -> tuple[dict[str, Any], Values]:
    """What a job's order says of its search, and the overrides of every experiment. `values` are the train spec's."""
    names = parameters(model)
    space = ssd_space.of(names, values)
    overrides = {key: value for key, value in overrides.items() if key not in space}
    metric = model["metric"]
    if metric in _KPI:
        metric = ssd.KPI
    else:
        overrides |= {"validate.metric": metric, "validate.mode": None}
    if model["automl_algorithm"] == "HyperBand":
        every = model["epoch_multiplier"]
        budgets = brackets(model["automl_R"], model["automl_nu"], every)
        epochs = model["automl_R"] * every
        values = values | {ssd.EPOCHS: epochs, ssd.VALIDATION_PERIOD: every}
        overrides |= {"train.length": f"{epochs}ep", "validate.every": f"{every}ep"}
    else:
        budgets = [[(model["automl_max_recommendations"], values[ssd.EPOCHS])]]
    if metric != ssd.KPI:  # a training value is its mean since the last row, which should be the last validation's
        overrides["log.every"] = overrides["validate.every"]
    search = {
        "algorithm": model["automl_algorithm"],
        "brackets": budgets,
        "space": space,
        "keep_best": 1 if model["automl_delete_intermediate_ckpt"] else None,
        "metric": metric,
        "spec": nested(values),
    }
    return search, overrides


def _listed(model: Model, field: str) -> list[str]:
    text = model[field].strip()
    try:
        names = ast.literal_eval(text or "[]")
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        names = None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise Refused(f"{field}: expected a Python list of a spec's dotted keys, as text: \"['{ssd.CROP}']\".")
    return names
