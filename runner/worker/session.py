"""What one attempt works with, and the checkpoint that it begins from."""

from dataclasses import dataclass

from runner.core import checkpoints, history
from runner.core.attempts import Attempt, Failure
from runner.core.checkpoints import Manifest
from runner.core.job import Job
from runner.core.messages import say, warn
from runner.worker import checkpoint_files, torch_setup
from runner.worker.checkpoint_files import Item
from runner.worker.group import Group
from runner.worker.recorder import Recorder


@dataclass
class Session:
    job: Job
    group: Group
    attempt: Attempt
    recorder: Recorder
    lessons: list[Failure]  # why earlier attempts ended
    resumed: Manifest | None = None

    def open(self) -> dict[str, Item]:
        """Choose the checkpoint to begin from, and read this rank's part of it."""
        store, group = self.attempt.run, self.group
        if self.job.mode == "train":
            found = checkpoints.newest_sound(store, group.pulse.tick) if group.is_main else None
            self.resumed = group.from_main("choosing a checkpoint", found)
            if group.is_main:
                self._announce()
                checkpoints.clear_partial(store, self.attempt.number)
        else:
            self.resumed = self.job.checkpoint
        return self.read(self.resumed) if self.resumed else {}

    def read(self, manifest: Manifest) -> dict[str, Item]:
        same_ranks = manifest.world_size == self.group.world_size
        return checkpoint_files.read(
            self.attempt.run, manifest, self.group.rank if same_ranks else 0, self.group.device, mesh=self.group.mesh
        )

    def _announce(self) -> None:
        resumed, store = self.resumed, self.attempt.run
        self.recorder.history = history.Writer(store, self.attempt.number, resumed.step if resumed else None)
        hardware = torch_setup.hardware(self.group.device) | {"workers": self.group.world_size}
        self.attempt.store.put_record("hardware.json", hardware)
        workers = f"{hardware['workers']} worker{'s' * (hardware['workers'] > 1)}"
        say(
            f"Training on {workers}: {hardware['device']}, {hardware['threads']} "
            f"thread{'s' * (hardware['threads'] > 1)} each."
        )
        if metric := self.job.config.validate.metric:
            say(
                "The best checkpoint is the one with the "
                f"{'lowest' if self.job.config.validate.mode == 'min' else 'highest'} {metric}."
            )
        if not resumed:
            if self.attempt.number > 1:
                say("There is no checkpoint to continue from, so training starts at step 0.")
            return
        say(f"Resuming from step {resumed.step} ({resumed.folder}).")
        before = Attempt(store, resumed.attempt).store.get_record("hardware.json") or hardware
        keys = [key for key in ("workers", "device", "threads", "torch") if before[key] != hardware[key]]
        if keys:
            changes = "; ".join(f"{key}: {before[key]} -> {hardware[key]}" for key in keys)
            per_rank = " Every rank takes rank 0's own state." * ("workers" in keys)
            warn(
                f"The batches stay the same, but the bits will differ from an undisturbed run's ({changes}).{per_rank}"
            )
