"""Everything that reaches into Tune's controller, its trials and its files. Written for Ray 2.61."""

import contextlib
import importlib
import logging
import os
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from pyarrow import fs
from ray._private import services
from ray.tune import PlacementGroupFactory, Trainable
from ray.tune.experiment import Trial
from ray.tune.search import Searcher, SearchGenerator

_SNAPSHOT_FILES = ("experiment_state-*.json", "search_gen_state-*.json", "searcher-state-*.pkl")
_tune_module: Any = importlib.import_module("ray.tune.tune")
_tunes_start = _tune_module._ray_auto_init


@contextlib.contextmanager
def as_a_guest(actors_environment: dict[str, Any]) -> Iterator[None]:
    """For `Tuner.fit`, inside a program that keeps its own terminal and signals."""

    def remote(runtime_env: dict[str, Any]) -> Any:
        variables = actors_environment["env_vars"] | runtime_env["env_vars"]
        return ray.remote(runtime_env=actors_environment | {"env_vars": variables})

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # To tell which callbacks are its own, Tune imports every tracker that it knows.
        stack.enter_context(mock.patch("ray.air._internal.usage.tag_callbacks"))
        # It has no setting for its actors' runtime environment.
        stack.enter_context(mock.patch("ray.tune.execution.class_cache.ray", types.SimpleNamespace(remote=remote)))
        # It would end the experiment on SIGUSR1, which asks us only to save.
        stack.enter_context(mock.patch("ray.tune.tune._setup_signal_catching", threading.Event))
        # In a notebook it would clear the cell's output, whatever its verbosity.
        stack.enter_context(mock.patch("ray.tune.progress_reporter.IS_NOTEBOOK", False))
        # It would log pages for each lost actor.
        for logger in map(logging.getLogger, ("ray.tune", "ray.air", "ray.train")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


def before_tune_starts_ray(start: Callable[[], None]) -> None:
    """From now on, `start` is called where `Tuner.fit` would start a new Ray, and not where it would join one."""

    def start_or_join(entrypoint: str) -> None:
        is_left_to_the_user = ray.is_initialized() or os.environ.get("TUNE_DISABLE_AUTO_INIT") == "1"
        no_address: Any = None
        if not is_left_to_the_user and not services.canonicalize_bootstrap_address(no_address):
            start()
        _tunes_start(entrypoint)

    _tune_module._ray_auto_init = start_or_join


def experiment_of(trainable: Trainable) -> tuple[str, str | None]:
    """Its name, and its folder unless that is in an object store."""
    storage: Any = trainable._storage
    is_folder = isinstance(storage.storage_filesystem, fs.LocalFileSystem)
    return storage.experiment_dir_name, storage.experiment_fs_path if is_folder else None


def result_of_deleted(saved: Any) -> dict[str, Any] | None:
    """For what Tune gives to `Trainable.restore`: the checkpoint's result, if the checkpoint is gone."""
    checkpoint = getattr(saved, "checkpoint", None)
    is_gone = checkpoint and checkpoint.filesystem.get_file_info(checkpoint.path).type == fs.FileType.NotFound
    return saved.metrics if is_gone else None


def snapshot_files(folder: Path) -> list[Path]:
    """The newest of each kind of file that a restore reads, other than its settings. Their names hold the time."""
    kinds = [list(folder.glob(pattern)) for pattern in _SNAPSHOT_FILES]
    return [max(files) for files in kinds if files]


def actor_of(trial: Trial) -> Any:
    return trial.temporary_state.ray_actor


def error_of(trial: Trial) -> str:
    """Tune's own getters look in its storage, to which it copies this file only later."""
    if not trial.error_file:
        return ""
    _heading, _, error = Path(trial.error_file).read_text(errors="replace").partition("\n")
    return error.strip()


class OpenEndedSearch(SearchGenerator):
    """Asks its searcher for trials until `is_over`, and not up to a count, which a restore could not raise."""

    def __init__(self, searcher: Searcher, is_over: Callable[[], bool]) -> None:
        super().__init__(searcher)
        self._is_over = is_over

    def is_finished(self) -> bool:
        return self._is_over()


class ActorPool:
    """Which of Tune's actors are kept between trials."""

    def __init__(self, reservation: PlacementGroupFactory) -> None:
        self._key = reservation
        self._tune_controller: Any = None
        self._spare = 0

    def attach(self, wrapped_controller: Any) -> None:
        """Tune shows its controller only to a scheduler, and only in a wrapper."""
        self._tune_controller = wrapped_controller._tune_controller

    def keep_warm(self, count: int) -> None:
        """Tune keeps one idle actor. Trials that wait for each other, as under PBT, would start the rest anew."""
        if self._tune_controller:
            self._tune_controller._actor_cache.increase_max(self._key, max(count, 0) - self._spare)
            self._tune_controller._actor_cache._may_keep_one = count > 0
            self._spare = max(count, 0)

    def reuse_next(self, reuse: bool) -> None:
        """Whether the actor whose trial is ending serves another."""
        if self._tune_controller:
            self._tune_controller._reuse_actors = reuse

    def close(self) -> None:
        """Tune does this itself, unless it is interrupted."""
        if self._tune_controller:
            self._tune_controller._actor_manager.cleanup()
