"""What `runner.trainable` was given, from which each of Tune's trials gets its config and its resources."""

import atexit
import contextlib
import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ray.tune import PlacementGroupFactory

from runner.cluster import connection, resources
from runner.cluster.nodes import Need
from runner.common import job_folder
from runner.common.errors import ConfigError
from runner.common.nested import dotted, leaves
from runner.config import merge
from runner.config.load import Config, Draft
from runner.config.schema import outline
from runner.config.yaml_file import Document, Origin
from runner.driver import preflight
from runner.lifecycle import node_checks, provenance
from runner.records import lease
from runner.storage import Store, is_uri, open_store

Point = dict[str, Any]  # by dotted keys
_SHARED = ("name", "storage", "workers")
_REPEAT = "__trial_index__"  # Tune's Repeater adds it
_TUNES_OWN = (_REPEAT, "log_sys_usage")
_PROBES = ".tuners"
# By a template's id. Tune unpickles its trainable anew for each trial, so the template cannot hold it.
_needs: dict[str, Need] = {}


@dataclass(frozen=True)
class Template:
    """It is made in the user's script, and pickled for each of Tune's actors."""

    id: str
    draft: Draft
    example: Config
    provenance: dict[str, Any]
    storage: str | None  # None where the runs go with Tune's own files
    has_probe: bool  # a file in the storage, which a node sees only if it shares that

    @classmethod
    def of(cls, draft: Draft) -> "Template":
        """Makes every check that needs neither Ray nor a point of the space."""
        if draft.captured and draft.captured.problem:
            raise ConfigError(draft.captured.problem)
        unset = [key for key, value in leaves(draft.document.value) if key[0] == "params" and value == "???"]
        example = draft.under(_layers(dict.fromkeys(map(dotted, unset)))).build()  # the space will set them
        _refuse_what_tune_cannot_run(example)
        # The default, `runs`, would be deleted with a Ray job's folder.
        goes_with_tunes = "storage" not in draft.document.value and job_folder.root(example.storage_location)
        preflight.check(example.replace(storage=os.sep) if goes_with_tunes else example, typed=False, resuming=False)
        storage = None if goes_with_tunes else example.storage_location
        name = lease.new_id()
        has_probe = storage is not None and _leave_probe(storage, name)
        return cls(name, draft, example, provenance.collect(draft.file.parent), storage, has_probe)

    def reservation(self, suggested: Mapping[str, Any]) -> PlacementGroupFactory:
        """For Tune's driver. A fault in the first point ends the experiment, and a later one only its trial."""
        if self.id not in _needs:
            self._with(self.draft, suggested).build()
            _needs[self.id] = resources.need(self.example.workers, resources.is_embedded())
        need = _needs[self.id]
        count = self.example.workers.most
        # With several workers, the trial's own actor only looks on. An empty first bundle is Tune's way to say so.
        bundles = [need.resources] if count == 1 else [{}, *[need.resources] * count]
        selectors = [need.labels] * count if need.labels else None
        return PlacementGroupFactory(list(map(dict, bundles)), bundle_label_selector=selectors)

    def config(self, suggested: Mapping[str, Any], name: str, store: Store) -> Config:
        """For the trial's actor, which Tune starts in a folder of its own."""
        draft = _on_this_node(self.draft)
        # Hydra's tree and a computed layer are made again here. The run itself reports a missing folder.
        with contextlib.chdir(draft.launch if draft.launch.is_dir() else os.curdir):
            config = self._with(draft, suggested).under(_layers({"name": name, "storage": store.location})).build()
        _refuse_what_tune_cannot_run(config)
        return config

    def store(self, experiment: str, tunes_folder: str | None) -> Store:
        """Where an experiment's runs go. `tunes_folder` is None where Tune's own files are not in a folder."""
        if self.storage:
            if self.has_probe:
                node_checks.check_storage(open_store(self.storage).child(_PROBES), self.id)
            return open_store(self.storage).child(experiment)
        if not tunes_folder:
            raise ConfigError(self.example.vanishing_storage())
        return open_store(tunes_folder).child("runs")

    def _with(self, draft: Draft, suggested: Mapping[str, Any]) -> Draft:
        values = point(suggested)
        for key in values:
            if key.lstrip("+").partition(".")[0] in _SHARED:
                raise ConfigError(
                    f"param_space: '{key}' cannot be searched, since all the trials share it. "
                    "Set it in the config, or in runner.trainable's overrides."
                )
            if "." not in key and key not in (outline() or {}) and not draft.document.is_from_hydra:
                raise ConfigError(
                    f"param_space: '{key}' is not a key of the config. For main's cfg.{key}, write 'params.{key}'."
                )
        if suggested.get(_REPEAT):
            values["seed"] = values.get("seed", self.example.seed) + suggested[_REPEAT]
        return draft.under(_layers(values))


def point(suggested: Mapping[str, Any]) -> Point:
    """Tune's config for a trial, as plain values. A mapping within a section stays whole, for its `_target_`."""
    values: Point = {}
    for name, value in suggested.items():
        if name in _TUNES_OWN:
            continue
        if isinstance(value, Mapping) and "." not in str(name):
            values |= {f"{name}.{inner}": each for inner, each in value.items()}
        else:
            values[str(name)] = value
    return {key: merge.plain(value, key) for key, value in values.items()}


def _on_this_node(draft: Draft) -> Draft:
    """Each node unpacks a job's folder in a place of its own."""
    here = job_folder.here
    document = draft.document
    if recipe := document.recipe:
        hydra_folder = here(recipe.hydra_folder) if recipe.hydra_folder else None
        recipe = dataclasses.replace(recipe, folder=here(recipe.folder), hydra_folder=hydra_folder)
        document = dataclasses.replace(document, recipe=recipe)
    return dataclasses.replace(
        draft, document=document, file=here(draft.file), home=here(draft.home), launch=here(draft.launch)
    )


def _layers(values: Point) -> list[tuple[str, Document]]:
    return [(key, Document(value, {(): Origin("param_space")})) for key, value in values.items()]


def _refuse_what_tune_cannot_run(config: Config) -> None:
    place = config.document.place
    if config.workers.fewest != config.workers.most:
        raise ConfigError(
            f"{place(('workers', 'count'))}: Tune reserves a fixed number of workers for a trial, so 'workers.count' "
            "cannot be a range. Give one number, or use runner.sweep."
        )
    if not config.checkpoint.every:
        raise ConfigError(
            f"{place(('checkpoint', 'every'))}: Tune pauses and restores a trial through its checkpoints, "
            "so 'checkpoint.every' cannot be never."
        )
    if not config.validate.every:
        raise ConfigError(
            f"{place(('validate', 'every'))}: a trial reports to Tune when it validates, "
            "so 'validate.every' cannot be never."
        )


def _leave_probe(storage: str, name: str) -> bool:
    """Where trials may run on other machines, whose folder of the same name may be another."""
    if is_uri(storage) or not (connection.names_cluster() or connection.is_connected()):
        return False
    store = open_store(storage).child(_PROBES)
    store.put(f"claims/{name}.json", b"{}", durable=False)
    atexit.register(_remove_probe, store, name)
    return True


def _remove_probe(store: Store, name: str) -> None:
    store.delete(f"claims/{name}.json")
    if not store.names("claims"):
        store.parent.delete(store.name)
