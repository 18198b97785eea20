"""Each reach of runner/sweeps/private.py, against the Tune that is installed. None starts Ray."""

import importlib
import inspect
import signal
from types import SimpleNamespace

import pytest
from ray import tune
from ray.train._internal.session import _TrainingResult
from ray.train._internal.storage import StorageContext
from ray.tune import PlacementGroupFactory
from ray.tune.execution import class_cache
from ray.tune.execution.tune_controller import TrialRunnerWrapper, TuneController
from ray.tune.experiment.trial import Trial, _TemporaryTrialState
from ray.tune.search import Searcher, SearchGenerator
from ray.tune.utils.object_cache import _ObjectCache

from runner.sweeps import private

CHANGED = "Tune has changed: see runner/sweeps/private.py"


def test_as_a_guest_tune_takes_no_signal_and_gives_its_actors_our_environment():
    tune = importlib.import_module("ray.tune.tune")
    before = signal.getsignal(signal.SIGUSR1)
    with private.as_a_guest({"env_vars": {"OURS": "1"}, "py_executable": "ours"}):
        assert not tune._setup_signal_catching().is_set() and signal.getsignal(signal.SIGUSR1) == before, CHANGED
        given = class_cache._ActorClassCache().get(type("Actor", (), {}))._default_options["runtime_env"]
    assert given["py_executable"] == "ours" and {"OURS", "PL_DISABLE_FORK"} <= given["env_vars"].keys(), CHANGED
    assert "_setup_signal_catching()" in inspect.getsource(tune.run), CHANGED


def test_the_newest_of_each_of_tunes_files_makes_the_snapshot(tmp_path):
    templates = [each.CKPT_FILE_TMPL for each in (TuneController, SearchGenerator, Searcher)]
    for template in templates:
        for time in (1, 2):
            (tmp_path / template.format(time)).touch()
    assert [file.name for file in private.snapshot_files(tmp_path)] == [each.format(2) for each in templates], CHANGED


def test_a_trial_has_an_actor_and_an_error(tmp_path):
    assert private.actor_of(SimpleNamespace(temporary_state=_TemporaryTrialState())) is None, CHANGED
    assert "self.temporary_state = _TemporaryTrialState()" in inspect.getsource(Trial), CHANGED
    metadata = SimpleNamespace(num_failures=0, invalidate_cache=lambda: None)
    trial = SimpleNamespace(is_restoring=False, local_path="here", run_metadata=metadata, error_file=tmp_path / "error")
    Trial.handle_error(trial, ValueError("the cause"))
    assert private.error_of(trial) == "the cause" and hasattr(Trial, "error_file"), CHANGED


def test_an_open_ended_search_ends_when_it_is_told():
    assert [private.OpenEndedSearch(Searcher(), lambda: over).is_finished() for over in (False, True)] == [False, True]
    assert "self._search_alg.is_finished()" in inspect.getsource(TuneController.is_finished), CHANGED


def test_the_pool_keeps_as_many_idle_actors_as_it_is_told():
    cache = _ObjectCache()
    pool = private.ActorPool(PlacementGroupFactory([{"CPU": 1}]))
    pool.attach(TrialRunnerWrapper(SimpleNamespace(_actor_cache=cache), trial_executor=None))
    pool.keep_warm(2)
    assert [cache.cache_object(pool._key, actor) for actor in "abc"] == [True, True, False], CHANGED
    pool.keep_warm(0)
    assert sorted(cache.flush_cached_objects()) == ["a", "b"], CHANGED


@pytest.mark.parametrize(
    "use", ["self._actor_cache = _ObjectCache", "self._reuse_actors", "self._actor_manager.cleanup"]
)
def test_tunes_controller_has_the_members_that_the_pool_uses(use):
    assert use in inspect.getsource(TuneController), CHANGED


def test_tune_starts_ray_through_the_function_that_a_trainable_replaces():
    assert "_ray_auto_init(entrypoint=" in inspect.getsource(tune.run), CHANGED
    assert "TUNE_DISABLE_AUTO_INIT" in inspect.getsource(private._tunes_start), CHANGED


def test_a_trainable_knows_its_experiment_and_whether_a_checkpoint_is_gone(tmp_path):
    storage = StorageContext(str(tmp_path), "search")
    assert private.experiment_of(SimpleNamespace(_storage=storage)) == ("search", f"{tmp_path}/search"), CHANGED
    assert "self._storage = storage" in inspect.getsource(tune.Trainable.__init__), CHANGED
    saved = [_TrainingResult(tune.Checkpoint(str(tmp_path / name)), {"step": 1}) for name in ("search", "gone")]
    assert list(map(private.result_of_deleted, saved)) == [None, {"step": 1}], CHANGED
