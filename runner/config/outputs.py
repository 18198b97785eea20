"""The folder that `${hydra:runtime.output_dir}` names.

A config holds only a mark, which each worker fills in. So the folder follows a run that is renamed, moved, debugged or
one trial of many, and it is no part of the identity.
"""

from pathlib import Path
from typing import Any

from runner.common.log import warn
from runner.common.nested import leaves
from runner.storage import Store, is_uri

MARK = "<run>/outputs"


def is_in(value: object) -> bool:
    return any(isinstance(leaf, str) and MARK in leaf for _, leaf in leaves(value, lists=True))


def folder(run: Store, launch: Path) -> Path:
    """It exists, as Hydra's does. Code that was written for Hydra takes it for a local one."""
    if is_uri(run.location):
        path = launch / "outputs" / run.parent.name / run.name
        warn(f"The run is in {run.label}, so Hydra's output folder is {path} on each node, and is not uploaded.")
    else:
        path = Path(run.location).absolute() / "outputs"
    path.mkdir(parents=True, exist_ok=True)
    return path


def filled(value: Any, path: Path) -> Any:
    if isinstance(value, dict):
        return {name: filled(inner, path) for name, inner in value.items()}
    if isinstance(value, list):
        return [filled(inner, path) for inner in value]
    return value.replace(MARK, str(path)) if isinstance(value, str) else value
