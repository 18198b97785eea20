"""A sweep on Ray Tune. Tune starts the actors and saves the state, and the sweep's own controller decides the rest.

Each of Tune's trials is one actor's work for as long as it has any: segments of our trials, one after another.
The classes here are Tune's hooks, which all lead to `Slots`.
"""

import contextlib
import pickle
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from runner.cluster.private import startup
from runner.cluster.warm import environment
from runner.lifecycle.trial import Outcome
from runner.search.controller import SweepController
from runner.sweeps import private
from runner.sweeps.actor import TrialActor
from runner.sweeps.slots import Slots
from runner.sweeps.tune_state import Snapshots

# Tune pickles its searcher, scheduler, stopper and callbacks. So those hold nothing, and find the live sweep here.
_slots: ContextVar[Slots] = ContextVar("slots")
_OLD_NAME = "runner.cluster.tune"  # of this module


def run_trials(sweep: SweepController, embedded: bool, tick: Callable[[], bool]) -> None:
    """Returns when the sweep is over. `tick` is called several times a second, and returns whether to leave now."""
    snapshots = Snapshots(sweep)
    slots = Slots(sweep, snapshots, embedded, tick)
    with contextlib.ExitStack() as stack:
        scratch = tempfile.TemporaryDirectory(prefix="runner-tune-", dir=startup.scratch(), ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(scratch), "tune")
        stack.enter_context(private.as_a_guest(environment.for_actors(sweep.plan.example, trials=True)))
        stack.enter_context(_old_name())
        stack.callback(_slots.reset, _slots.set(slots))
        stack.callback(slots.leave)
        _tuner(folder, snapshots).fit()
    if slots.error:
        raise slots.error
    snapshots.tend()


def _tuner(folder: Path, snapshots: Snapshots) -> tune.Tuner:
    """A restore brings back the searcher and the scheduler. The journal then tells them what has happened since."""
    # Making it also writes the settings that a restore reads, which are then always today's.
    new = tune.Tuner(
        TrialActor,
        tune_config=tune.TuneConfig(
            search_alg=private.OpenEndedSearch(_NextSegment(), _is_over),
            scheduler=_PoolHook(),
            num_samples=-1,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            name=folder.name,
            storage_path=str(folder.parent),
            callbacks=[_Events()],
            stop=_WhenOver(),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    )
    if snapshots.fetch(folder):
        with snapshots.or_warning():
            # The segments that were under way have ended with their actors. Their trials get new ones.
            return tune.Tuner.restore(str(folder), TrialActor, resume_unfinished=False)
    return new


@contextlib.contextmanager
def _old_name() -> Iterator[None]:
    """Tune unpickles its stopper by itself, and older snapshots name the module that the class was in then."""
    module = types.ModuleType(_OLD_NAME)
    vars(module)["_WhenOver"] = _WhenOver
    sys.modules[_OLD_NAME] = module
    try:
        yield
    finally:
        sys.modules.pop(_OLD_NAME, None)


def _is_over() -> bool:
    return _slots.get().is_over


class _NextSegment(Searcher):
    """Tune's searcher. The user's belongs to the sweep's controller, and is saved as this one's state."""

    def set_search_properties(self, *arguments: object, **spec: object) -> bool:
        return True

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        return _slots.get().suggest(trial_id)

    def on_trial_complete(self, trial_id: str, result: object = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        slots = _slots.get()
        if not slots.error:
            slots.snapshots.save_algorithm(Path(checkpoint_path))

    def restore(self, checkpoint_path: str) -> None:
        _slots.get().snapshots.restore_algorithm(Path(checkpoint_path))


class _WhenOver(tune.Stopper):
    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return _is_over()


class _PoolHook(FIFOScheduler):
    """Tune's scheduler. The user's belongs to the sweep's controller, and this one only manages Tune's actors."""

    def choose_trial_to_run(self, tune_controller: object) -> None:
        _slots.get().pool.attach(tune_controller)

    def on_trial_result(self, tune_controller: object, trial: Trial, result: dict[str, Any]) -> str:
        slots = _slots.get()
        message = pickle.loads(result["message"])
        slots.receive(trial, message)
        is_idle = isinstance(message, Outcome) and trial.trial_id not in slots.slots
        return self.STOP if is_idle else self.CONTINUE


class _Events(tune.Callback):
    def on_step_begin(self, **info: object) -> None:  # type: ignore[override]
        _slots.get().tick()

    def on_trial_start(self, trial: Trial, **info: object) -> None:  # type: ignore[override]
        _slots.get().start(trial)

    def on_trial_result(self, trial: Trial, result: dict[str, Any], **info: object) -> None:  # type: ignore[override]
        del result["message"]  # the scheduler has passed it on, and Tune would keep it

    def on_trial_error(self, trial: Trial, **info: object) -> None:  # type: ignore[override]
        _slots.get().lose(trial)
