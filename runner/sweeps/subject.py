"""What `runner.sweep` was given to sweep: a file, a Config, a mapping or a function."""

import os
from collections.abc import Mapping
from typing import Any

from runner.common.log import say
from runner.common.nested import dotted, leaves
from runner.config import merge, sources
from runner.config.load import Config, Draft
from runner.config.merge import Overrides
from runner.config.schema import outline
from runner.search.schema import SweepSettings

_USUAL_METRIC = "val/loss"


def split(config: sources.Source, overrides: Overrides) -> tuple[Config | Draft | str | os.PathLike[str], Overrides]:
    """The file or the draft to sweep, and the overrides that are left to apply."""
    settings: Mapping[str, Any] = {}
    if isinstance(overrides, Mapping):
        own = outline(SweepSettings) or {}
        if callable(config):
            settings = {key: value for key, value in overrides.items() if key.partition(".")[0] not in own}
        elif callable(overrides.get("main")):
            settings = {"main": overrides["main"]}
        overrides = {key: value for key, value in overrides.items() if key not in settings}
    if isinstance(config, Config | str | os.PathLike) and not settings:
        return config, overrides
    draft = sources.draft(config, settings)
    if draft.in_python and not _has_metric(draft, overrides):
        say(f"Trials are ranked by {_USUAL_METRIC}. validate.metric names another score.")
        draft = draft.under(merge.parse_overrides({"validate.metric": _USUAL_METRIC}))
    return draft, overrides


def _has_metric(draft: Draft, overrides: Overrides) -> bool:
    keys = [dotted(key) for key, _ in leaves(draft.document.value)]
    for name, layer in merge.parse_overrides(overrides):
        keys += [dotted(key) for key, _ in leaves(layer.value, (name,))]
    return "validate.metric" in keys
