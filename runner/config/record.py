"""The draft of a stored run, from its record alone: its files may have been edited since, or be gone."""

import itertools
import os
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from runner.common.nested import Key, leaves
from runner.config import targets
from runner.config.foreign import Foreign
from runner.config.interpolation import needs_resolving
from runner.config.load import Draft, Recorded
from runner.config.yaml_file import Document, Origin


def draft(record: dict[str, Any], label: str, launch: Path, is_needed: Callable[[Key], bool]) -> Draft:
    """`record` is run.json. It has its secrets as they were written, and only the needed ones will be resolved."""
    documents = []
    for params, secrets in itertools.zip_longest(yaml.safe_load(record["staged"]), record.get("secrets", [])):
        values = record["config"] | {"params": params}
        unresolved = {key for key in map(tuple, secrets or ()) if is_needed(key)}
        texts = [(key, value) for key, value in leaves(values, lists=True) if needs_resolving(value)]
        final = frozenset((key, text) for key, text in texts if key not in unresolved)
        documents.append(Document(values, {(): Origin(label)}, final=final))
    source = record["source"]
    file = Path(os.path.abspath(launch / source["config"]))
    if targets.script(record["config"]["main"], file.parent):
        home = file.parent  # a script's path is stored from the config's own folder
    else:
        home = Path(os.path.abspath(file.parent / source.get("home", ".")))
    # With the same time, admission keeps these values. Resolving them again would cut derived values off the stages.
    created = datetime.fromisoformat(record["created"])
    recorded = Recorded(record["identity"], documents[1:], Foreign(**record.get("foreign", {})))
    return Draft(documents[0], file, home, launch, created, recorded)
