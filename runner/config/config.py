"""`Config`: what loading gives, and all that the rest of the runner knows of a config."""

import copy
import dataclasses
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.common import job_folder
from runner.common.nested import Key, assign, fetch, leaves
from runner.config import errors, merge, outputs, targets
from runner.config.captured import Captured
from runner.config.foreign import Foreign
from runner.config.schema import Settings
from runner.config.yaml_file import Document
from runner.storage import Store, is_uri, open_store


def as_dict(settings: Settings) -> dict[str, Any]:
    return errors.adapter(Settings).dump_python(settings, by_alias=True)


@dataclasses.dataclass(frozen=True)
class Config:
    """A checked, resolved config. Settings read as attributes: `config.train.length`, `config.params`."""

    settings: Settings
    staged: list[dict[Any, Any]]  # `params` before any stage, then after each
    identity: dict[str, Any]
    document: Document
    file: Path
    home: Path  # the folder that `main` is relative to
    launch: Path  # the folder where the command was typed
    now: datetime
    # For each of `staged`: the text, as written, of every value that a secret environment variable decided.
    secrets: list[dict[Key, str]]
    variables: frozenset[str]  # that it reads from the environment
    foreign: Foreign
    taken: str  # a line that says which settings came from `params.trainer`, if any did
    captured: Captured | None = None  # what it names in a script or a notebook

    def __getattr__(self, name: str) -> Any:
        if name not in Settings.__dataclass_fields__:
            raise AttributeError(name)
        return getattr(self.settings, name)

    def to_dict(self) -> dict[str, Any]:
        """Return every setting, as nested dicts."""
        return as_dict(self.settings)

    def to_record(self) -> tuple[dict[str, Any], list[dict[Any, Any]]]:
        """The settings and the staged params as they may be stored or shown: each secret as it was written."""
        staged = [
            _put_back({"params": params}, secrets)["params"]
            for params, secrets in zip(self.staged, self.secrets, strict=True)
        ]
        return _put_back(self.to_dict(), self.secrets[0]), staged

    @property
    def secret_values(self) -> set[str]:
        values = []
        for params, secrets in zip(self.staged, self.secrets, strict=True):
            values += [fetch(params, key[1:]) for key in secrets if key[0] == "params"]
        return {leaf for _, leaf in leaves(values, lists=True) if isinstance(leaf, str) and leaf}

    def on_this_node(self) -> "Config":
        return dataclasses.replace(
            self, file=job_folder.here(self.file), home=job_folder.here(self.home), launch=job_folder.here(self.launch)
        )

    def staged_for(self, run: Store) -> list[dict[Any, Any]]:
        """`staged` as a worker of that run reads it."""
        if not outputs.is_in(self.staged):
            return self.staged
        return outputs.filled(self.staged, outputs.folder(run, self.launch))

    def vanishing_storage(self) -> str:
        return (
            f"{self.document.place(('storage',))}: 'storage' is {self.settings.storage}, "
            "inside the job's unpacked folder, which Ray deletes when the job ends. "
            "Give storage=s3://BUCKET/runs, or a folder that every node mounts."
        )

    @property
    def storage_location(self) -> str:
        storage = self.settings.storage
        return storage if is_uri(storage) else str(self.launch / Path(storage).expanduser())

    @property
    def location(self) -> str:
        """The run's directory or URI."""
        return open_store(self.storage_location).child(str(self.settings.name)).location

    @property
    def folders(self) -> list[Path]:
        """Where the user's modules are looked for, in order."""
        folders = [self.home, self.file.parent, self.launch]
        if script := targets.script(self.settings.main, self.home):
            folders.insert(0, script.parent)
        return list(dict.fromkeys(folders))

    def replace(self, **settings: object) -> "Config":
        """A copy with some settings changed. A section takes a dict of the keys to change."""
        values = merge.merge(self.to_dict(), settings)
        return dataclasses.replace(self, settings=errors.validate(Settings, values, self.document.place))


def _put_back(values: dict[str, Any], secrets: dict[Key, str]) -> dict[str, Any]:
    """A copy with each secret as it was written."""
    values = copy.deepcopy(values)
    for key, text in secrets.items():
        if key[0] in values and isinstance(fetch(values, key[:-1]), dict | list):
            assign(values, key, text)
    return values
