"""Skipping bad steps, with all ranks in agreement, and failing when there are too many."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from runner.common.errors import Diverged, RunnerError
from runner.common.log import say, say_once
from runner.config.schema import Settings
from runner.distributed.group import Group
from runner.lifecycle import failures
from runner.training import gradients, private
from runner.training.buffers import Rollback
from runner.training.metrics import to_numbers

_BUILT_OUTSIDE = "the model was built outside main, so until its first checkpoint a step cannot be taken back"


@dataclass
class Tally:
    """Its fields are stored in each checkpoint."""

    streak: int = 0  # non-finite steps in a row
    skipped: int = 0
    applied: int = 0
    bad_batches: int = 0  # in `bad_epoch`
    bad_epoch: int = 0


class StepVerdict(NamedTuple):
    """Whether an optimizer's step is to be skipped."""

    bad: Any  # a tensor, unless it costs nothing to know
    counted: Any  # towards guards.nonfinite: True, or a tensor


class StepGuard:
    """A bad step on one rank turns every rank's averaged gradient to NaN, so they agree with no message."""

    def __init__(self, settings: Settings, group: Group, *, had_bad_step: bool) -> None:
        self.limits = settings.guards
        self.group = group
        self._is_sharded = group.mesh is not None
        # On a CPU, reading a number is cheaper than the arithmetic on tensors that would avoid it.
        self.reads_freely = not group.device.is_gpu and not self._is_sharded and not settings.train.graph
        self._reason_to_wait = _reason_to_wait(settings, had_bad_step)
        self._needs_a_checkpoint = False
        self._unseen: set[int] = set()  # steps that were taken before their verdict was read
        self.tally = Tally()
        self.spoiled = False  # this rank's current batch failed
        self._step = self._epoch = 0
        self._verdicts: list[tuple[int, torch.Tensor, torch.Tensor | bool]] = []  # step, skipped, and counted
        self._faults: list[tuple[int, int, str]] = []
        self._armed: list[Optimizer] = []
        self._rollback = Rollback(group.device.torch)

    def watch(self, modules: Iterable[nn.Module]) -> None:
        self._rollback.watch(modules)

    @property
    def memory(self) -> int | None:
        """Where `judge` finds the buffers as they were before the step."""
        return self._rollback.memory

    def wait_for_a_checkpoint(self) -> None:
        """A restart would not build the weights anew, so until the first save no step can be taken on trust."""
        self._needs_a_checkpoint = True

    def note_checkpoint(self) -> None:
        self._needs_a_checkpoint = False

    def begin_step(self, step: int, epoch: int, fault: str | None) -> None:
        self._step = step
        self._epoch = epoch
        self.spoiled = False
        self._rollback.remember()
        if fault:
            self.spoil(fault)

    def end_step(self) -> None:
        for optimizer in self._armed:
            private.stop_skipping(optimizer)
        self._armed.clear()

    def spoil(self, fault: str) -> None:
        self.spoiled = True
        self._faults.append((self._step, self._epoch, f"rank {self.group.rank}: {fault}"))

    def tolerates(self, error: Exception) -> bool:
        """Whether an error in the user's loss is charged to `guards.bad_batches`."""
        ours = isinstance(error, RunnerError | torch.OutOfMemoryError | torch.distributed.DistError)
        # A rank that leaves a sharded forward pass has left the others inside its collectives.
        if (
            ours
            or self._is_sharded
            or not self.limits.bad_batches
            or failures.lacks_a_deterministic_form(error)
            or failures.spoils_the_gpu(error)
        ):
            return False
        self.spoil(f"{type(error).__name__}: {error}")
        return True

    def has_own_verdict(self, optimizer: Optimizer) -> bool:
        """A user's GradScaler has already told a fused optimizer whether to step."""
        return private.is_told_whether_to_skip(optimizer) and optimizer not in self._armed

    def screen(self, optimizers: Sequence[Optimizer], scaler: torch.amp.GradScaler | None = None) -> None:
        """Make the optimizers' next step do nothing if a gradient is not finite. A `scaler` sees to that itself."""
        _, verdict = self.judge(optimizers, gradients.loss_scale(scaler, self.group.device.torch))
        self.note(verdict)
        if scaler is None:
            self.enforce(optimizers, verdict)
        elif self.group.device.is_gpu and not all(map(gradients.is_fused, optimizers)):
            self._say_why_it_waits(self._reason_to_wait)

    def judge(
        self,
        optimizers: Sequence[Optimizer],
        scale: torch.Tensor | None,
        clips: bool = False,
        empty: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor | float, StepVerdict | None]:
        """The gradients' norm, and a verdict unless there are none. It never waits for a GPU.

        `scale` is fp16's loss scale: an overflow that lowering it may cure is skipped, but not counted. So is a step
        that is `empty`, because its loss counted nothing.
        """
        dense = gradients.dense_values(optimizers)
        if not dense:  # an optimizer that this step's loss does not reach
            return torch.zeros(()), None
        norm: torch.Tensor | float
        bad: Any
        if self.reads_freely:
            norm = gradients.total_norm(dense) if clips else gradients.quick_norm(dense)  # a clip needs torch's bits
            bad = self.spoiled or not math.isfinite(norm)
        else:
            norm = gradients.total_norm(dense)
            bad = ~((norm * math.nan if self.spoiled else norm) < math.inf)  # `isfinite` is four kernels
        counted: Any = True if scale is None else scale <= 1
        if empty is not None:
            self._reason_to_wait = self._reason_to_wait or "a (sum, count) loss skips a step whose count is zero"
            counted = ~empty & counted
            bad = bad | (empty if torch.is_tensor(bad) else bool(empty))
        if bad is not False:
            self._rollback.undo_if(torch.as_tensor(bad))
        return norm, StepVerdict(bad, counted)

    def note(self, verdict: StepVerdict | None) -> None:
        if verdict:
            self._verdicts.append((self._step, *verdict))

    def enforce(self, optimizers: Sequence[Optimizer], verdict: StepVerdict | None) -> None:
        if not verdict:
            return
        if not self.reads_freely and not self._is_sharded and all(map(gradients.skips_on_device, optimizers)):
            for optimizer in optimizers:
                private.skip_step_if(optimizer, verdict.bad)
            self._armed += optimizers
            return
        if self.group.device.is_gpu and self._step_on_trust(optimizers, verdict):
            return
        if verdict.bad:
            for parameter in gradients.parameters_of(optimizers):
                parameter.grad = None

    def _step_on_trust(self, optimizers: Sequence[Optimizer], verdict: StepVerdict) -> bool:
        """Such an optimizer counts its steps on the host, so only a host that waits can make it skip one.

        Most runs never have a bad step. So it steps regardless, and `settle` sends the run back to its checkpoint
        if that was wrong. Zero gradients keep the weights finite until then.
        """
        if not self._is_sharded and all(map(gradients.is_fused, optimizers)):  # it is not ready for one step only
            return False
        present = [p.grad for p in gradients.parameters_of(optimizers) if p.grad is not None]
        if cause := gradients.why_a_step_waits(optimizers, present):
            say_once(f"Each step waits for the GPU, because {cause}.")
            return False
        if self._reason_to_wait or self._needs_a_checkpoint:
            self._say_why_it_waits(self._reason_to_wait or _BUILT_OUTSIDE)
            return False
        gradients.zero_if(verdict.bad, present)
        self._unseen.add(self._step)
        return True

    def _say_why_it_waits(self, reason: str | None) -> None:
        remedy = "" if self._is_sharded else " With fused=True, the optimizer would need no such wait."
        say_once(f"Each step waits for the GPU to learn whether its gradients are finite, because {reason}.{remedy}")

    def settle(self) -> list[int]:
        """Read back the verdicts since the last call, and return the steps that were skipped."""
        flags = to_numbers([flag for _, bad, counted in self._verdicts for flag in (bad, counted)])
        steps: dict[int, tuple[bool, bool]] = {}
        for (step, _, _), bad, counted in zip(self._verdicts, flags[::2], flags[1::2], strict=True):
            was_bad, was_counted = steps.get(step, (False, False))
            steps[step] = was_bad or bad, was_counted or (bad and counted)
        faults = self._settle_faults()
        unseen, self._unseen = self._unseen, set()
        self._verdicts.clear()
        if wrong := [step for step in sorted(unseen) if steps[step][0]]:
            raise failures.StepNotSkipped(wrong[0])
        for step, (bad, counted) in steps.items():
            if bad:
                self.tally.skipped += 1
                if counted and step not in faults:
                    self._count_nonfinite(step)
            else:
                self.tally.applied += 1
                self.tally.streak = 0
        return [step for step, (bad, _) in steps.items() if bad]

    def check_losses(self, row: Mapping[str, Any], step: int) -> None:
        limit = self.limits.max_loss
        if limit is None:
            return
        for key, value in row.items():
            if "loss" in key.lower() and not isinstance(value, dict) and value > limit:
                raise Diverged(
                    f"Training diverged: '{key}' is {value:.4g} at step {step}, above guards.max_loss ({limit:g})."
                )

    def check_learned(self) -> None:
        if self.tally.skipped and not self.tally.applied:
            raise Diverged(f"Training diverged: all {self.tally.skipped} steps were skipped, so nothing was learned.")

    def state_dict(self) -> dict[str, int]:
        return asdict(self.tally)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.tally = Tally(**state)

    def _count_nonfinite(self, step: int) -> None:
        self.tally.streak += 1
        if self.tally.streak > self.limits.nonfinite:
            raise Diverged(
                f"Training diverged: at step {step}, the loss or its gradient was non-finite or absent for "
                f"{self.tally.streak} steps in a row, and guards.nonfinite allows {self.limits.nonfinite}."
            )
        say(f"Skipped step {step}: its loss or gradient is non-finite or absent.")

    def _settle_faults(self) -> set[int]:
        if not self.limits.bad_batches:
            return set()
        faults = self.group.decide("counting bad batches", self._faults, _first_faults)
        self._faults = []
        for step, (epoch, text) in sorted(faults.items()):
            if epoch != self.tally.bad_epoch:
                self.tally.bad_epoch = epoch
                self.tally.bad_batches = 0
            self.tally.bad_batches += 1
            if self.tally.bad_batches > self.limits.bad_batches:
                raise RunnerError(
                    f"{self.tally.bad_batches} batches failed in epoch {epoch}, and guards.bad_batches allows "
                    f"{self.limits.bad_batches}. The last, at step {step} on {text}"
                )
            say(f"Skipped step {step}: its batch failed on {text}")
        return set(faults)


def _first_faults(ranks: list[list[tuple[int, int, str]]]) -> dict[int, tuple[int, str]]:
    """For each step that had any, the epoch and the fault of the lowest rank."""
    return {step: (epoch, text) for each in reversed(ranks) for step, epoch, text in each}


def _reason_to_wait(settings: Settings, had_bad_step: bool) -> str | None:
    """Why an optimizer that cannot skip a step on the device may not take it on trust either."""
    if settings.train.precision == "fp16":
        return "fp16 skips steps as a matter of course"
    if settings.guards.bad_batches:
        return "guards.bad_batches expects steps to be skipped"
    if not settings.checkpoint.every:
        return "there would be no checkpoint to return to"
    return "this run has had a bad step" if had_bad_step else None
