"""The `tune.Trainable` that `runner.trainable` returns a subclass of."""

import asyncio
import os
from fractions import Fraction
from typing import Any, ClassVar

import ray
from ray import tune

from runner.cluster import connection, worker
from runner.cluster.nodes import Need
from runner.common.errors import ConfigError, RunFailed
from runner.config.load import Config
from runner.lifecycle import node_checks
from runner.lifecycle.placement import Placement
from runner.lifecycle.trial import LEASE_PREFIX, Outcome, TrialSegment
from runner.records import lease
from runner.records.reports import Referee, Report
from runner.records.run import RunDir
from runner.storage import open_store
from runner.sweeps import private, trial
from runner.sweeps.tuner import checkpoints
from runner.sweeps.tuner.segment import Segment
from runner.sweeps.tuner.template import Template, point


class RunTrainable(tune.Trainable):
    """Each of Tune's iterations is one validation of the trial's run."""

    template: ClassVar[Template]

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return cls.template.reservation(config)

    def setup(self, config: dict[str, Any], **parameters: object) -> None:
        if parameters:
            raise ConfigError(
                "tune.with_parameters cannot pass objects to a run. "
                "Give runner.trainable a function that uses them, or load them in main."
            )
        self._segment: Segment | None = None
        self._heard: int | None = None  # the step of Tune's last result, once the run has been brought to it
        self._is_used = False  # this process has trained before
        self._group = ray.util.get_current_placement_group()
        self._placement = Placement(node=ray.get_runtime_context().get_node_id(), gpu=worker.own_gpu(), reused=True)

    def reset(self, *arguments: Any, **options: Any) -> bool:
        self.cleanup()  # before Tune swaps the streams that the run has wrapped
        return super().reset(*arguments, **options)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._heard = None
        return True

    async def train(self) -> dict[str, Any]:
        """An actor with a coroutine takes other calls meanwhile. So `cleanup` can stop a run between reports."""
        return await asyncio.to_thread(super().train)

    async def train_buffered(self, *limits: float) -> list[dict[str, Any]]:
        """Each result has a checkpoint, at which Tune's own buffering stops too."""
        return [await self.train()]

    def step(self) -> dict[str, Any]:
        if not self._segment:
            self._segment = self._start()
        segment = self._segment
        message = segment.next()
        if isinstance(message, Report):
            return self._result(message.values, message.step, message.epoch)
        if segment.is_ending:
            return {}  # Tune no longer waits for it
        if message.state != "finished":
            raise self._error(message)
        progress = self._run().progress
        return self._result(progress["values"], progress["step"], float(Fraction(progress["epochs"]))) | {"done": True}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        checkpoints.hand_over(self._run(), point(self.config), open_store(checkpoint_dir))

    def load_checkpoint(self, checkpoint: Any) -> None:
        self.cleanup()
        saved = RunDir(open_store(checkpoint))
        self._heard = checkpoints.resume(self._run(), self._config(), point(self.config), saved)

    def restore(self, checkpoint_path: Any) -> None:
        """Under `num_to_keep`, Tune may have deleted the checkpoint that it last recorded. The run has its own."""
        try:
            super().restore(checkpoint_path)
        except ValueError:
            result = private.result_of_deleted(checkpoint_path)
            if not result or result["trial_id"] != self.trial_id or not self._run().exists:
                raise
            self._heard = result["step"]

    def cleanup(self) -> None:
        segment, self._segment = self._segment, None
        if segment:
            segment.end()

    def _run(self) -> RunDir:
        store = self.template.store(*private.experiment_of(self))
        return RunDir(store.child(f"trial-{self.trial_id}"))

    def _config(self) -> Config:
        run = self._run()
        return self.template.config(self.config, run.name, run.store.parent)

    def _start(self) -> Segment:
        config = self._config()
        run = self._run()
        where = self._placement if config.workers.most == 1 else self._each_worker(config)
        if self._heard is None:
            checkpoints.begin(run, config)
        segment = TrialSegment(
            config,
            lease.new_id(LEASE_PREFIX),
            self.template.provenance,
            reports=True,
            saves_reports=True,
            lineage=[],  # the run has taken any donor's checkpoint already
            paths=node_checks.data_paths(config),
            feeds_trackers=True,
        )
        used, self._is_used = self._is_used, True

        def work(referee: Referee) -> Outcome:
            return trial.run(segment, where, referee, used=used, reserved=self._group)

        return Segment(run.store, segment.lease, self._heard or 0, work)

    def _each_worker(self, config: Config) -> Need:
        """Ray Train starts the workers in what Tune has reserved."""
        reserved = self.trial_resources
        bundles = reserved.bundles if reserved and reserved.head_bundle_is_empty else []
        if len(bundles) != config.workers.most or any(each != bundles[0] for each in bundles):
            raise ConfigError(
                f"Tune's resources for this trial are not those of its {config.workers.most} workers. Leave out "
                "tune.with_resources and ResourceChangingScheduler, and set workers.cpus and workers.gpus instead."
            )
        for name, value in connection.train_variables(config.settings).items():
            os.environ.setdefault(name, value)
        return Need(dict(bundles[0]), config.workers.labels)

    def _result(self, values: dict[str, float], step: int, epoch: float) -> dict[str, Any]:
        place = {"step": step, "epoch": int(epoch) if epoch.is_integer() else epoch, "run": self._run().store.location}
        return values | place | {"done": False, "should_checkpoint": True}

    def _error(self, outcome: Outcome) -> Exception:
        if outcome.state == "again":
            return RunFailed("The experiment does something that a process may do only once. Set reuse_actors=False.")
        if outcome.state == "stopped":
            return RunFailed(
                f"{self._run().name} was stopped, but not by Tune, and has saved. "
                "FailureConfig(max_failures=...) or Tuner.restore(..., resume_errored=True) continues it."
            )
        is_usage = outcome.state == "unfit" or outcome.cause in ("usage", "unscored")
        return (ConfigError if is_usage else RunFailed)(outcome.error)
