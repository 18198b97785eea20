"""`runner compare`, and the columns of `runner ls`: the settings in which runs differ, and their scores."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from runner.common.errors import ConfigError
from runner.common.format import mean_and_std, number
from runner.common.nested import dotted, leaves
from runner.records.run import RunDir
from runner.records.sweep import SweepDir
from runner.tracking.terminal.tables import table, text

_OF_THE_EXPERIMENT = ("params.", "seed.", "train.")
_MOST_COLUMNS = 5


def compare(stored: Sequence[RunDir | SweepDir]) -> dict[str, Any]:
    """A sweep stands for its best trial. `settings` and `scores` have a value for each run, or None.

    The stored config has each secret as it was written, and nothing here resolves it.
    """
    runs = [each.best_run if isinstance(each, SweepDir) else each for each in stored]
    summaries = [run.summary() for run in runs]
    configs = [_flat(_with_defaults(each["config"])) for each in summaries]
    settings = {}
    for key in dict.fromkeys(key for config in configs for key in config):
        values = [config.get(key) for config in configs]
        if key != "name" and len(set(map(_canonical, values))) > 1:
            settings[key] = values
    logged = dict.fromkeys(key for each in summaries for key in each["values"])
    facts = []
    for given, run, summary in zip(stored, runs, summaries, strict=True):
        best = summary["best"]
        if best and isinstance(given, SweepDir):  # where points are repeated, the trial's own value is the luckiest
            best = given.brief()["best"]
        own = {key: summary[key] for key in ("name", "state", "step", "commit")}
        facts.append(own | {"dir": run.store.label, "best": best})
    scores = {key: [each["values"].get(key) for each in summaries] for key in logged}
    return {"runs": facts, "settings": settings, "scores": scores}


def describe(compared: dict[str, Any]) -> str:
    runs = compared["runs"]
    names = [each["name"] for each in runs]
    header = ["", *map(text, names if len(set(names)) == len(names) else [each["dir"] for each in runs])]
    settings = [
        [text(key), *("-" if each is None else text(each) for each in values)]
        for key, values in compared["settings"].items()
    ]
    if len({each["commit"] for each in runs}) > 1:
        settings.append(["commit", *(str(each["commit"] or "-")[:12] for each in runs)])
    outcome = [[key, *(each[key] for each in runs)] for key in ("state", "step")]
    for metric in dict.fromkeys(each["best"]["metric"] for each in runs if each["best"]):
        outcome.append([f"best {text(metric)}", *(_best(each["best"], metric) for each in runs)])
    for key, values in compared["scores"].items():
        outcome.append([f"latest {text(key)}", *("-" if each is None else text(number(each)) for each in values)])
    gap = [[""] * len(header)] if settings else []
    note = "" if compared["settings"] else "\n\nTheir settings are the same."
    return table(header, [*settings, *gap, *outcome]) + note


def _best(best: dict[str, Any] | None, metric: str) -> str:
    if not best or best["metric"] != metric:
        return "-"
    if "mean" in best:
        return f"{mean_and_std(best['mean'], best['std'])} (mean)"
    return f"{number(best['value'])} at step {best['step']}"


def telling_keys(briefs: list[dict[str, Any]]) -> tuple[list[str], int]:
    """The few parameters that best tell these runs apart, and how many more differ.

    A key that some lack counts only among the others, or two unrelated experiments would differ in everything.
    """
    columns: dict[str, dict[int, str]] = {}
    for at, brief in enumerate(briefs):
        for key, value in of_the_experiment(brief.get("config", {})).items():
            columns.setdefault(key, {})[at] = _canonical(value)
    differing = [key for key, column in columns.items() if len(set(column.values())) > 1]
    # A value that ${...} copies to other keys is shown once, under the shortest.
    originals: dict[object, str] = {}
    for key in sorted(differing, key=len):
        originals.setdefault((key.rpartition(".")[2], *columns[key].items()), key)
    keys = [key for key in differing if key in originals.values()]
    chosen = sorted(keys, key=lambda key: (-len(columns[key]), -len(set(columns[key].values()))))[:_MOST_COLUMNS]
    return [key for key in keys if key in chosen], len(keys) - len(chosen)


def of_the_experiment(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that decide a result, by their dotted keys."""
    return {key: value for key, value in _flat(config).items() if f"{key}.".startswith(_OF_THE_EXPERIMENT)}


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """An earlier release stored no key that was added since, which is no difference."""
    from runner.config import errors
    from runner.config.config import as_dict
    from runner.config.schema import Settings

    with contextlib.suppress(ConfigError):
        return as_dict(errors.validate(Settings, config, dotted))
    return config


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    return {dotted(key): value for key, value in leaves(config) if value != {}}


def _canonical(value: object) -> str:
    """The same for 1 and 1.0, and for any order of keys."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, sort_keys=True)
