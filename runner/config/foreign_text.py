"""Rewriting the ${...} of a file that was not written for the runner, so that they mean the same at its new place."""

import re
from typing import Any

from runner.common.nested import Key, dotted

_START = r"(?<!\\)((?:\\\\)*\$\{)\s*"
_ABSOLUTE_KEY = re.compile(_START + r"(?![\s.]|[\w.-]+\s*:)")
_KEY_AS_ARGUMENT = re.compile(_START + r"(oc\.(?:select|deprecated|dict\.keys|dict\.values)\s*:\s*['\"]?)(?![\s.'\"])")
_ENVIRONMENT = re.compile(_START + r"oc\.env\s*:")


def moved(value: Any, under: Key) -> Any:
    """A copy of `value`, whose references began at its own top, for the place `under`."""
    if isinstance(value, dict):
        return {name: moved(inner, under) for name, inner in value.items()}
    if isinstance(value, list):
        return [moved(inner, under) for inner in value]
    if not isinstance(value, str):
        return value
    prefix = f"{dotted(under)}."
    value = _ABSOLUTE_KEY.sub(lambda found: found[1] + prefix, value)
    value = _KEY_AS_ARGUMENT.sub(lambda found: found[1] + found[2] + prefix, value)
    # OmegaConf's own gives text, where ours would make a number of it.
    return _ENVIRONMENT.sub(r"\1env.text:", value)
