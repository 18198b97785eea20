"""Skipping bad steps, with all ranks in agreement, and failing when there are too many."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from runner.core import settings
from runner.core.errors import Diverged, RunnerError
from runner.core.messages import say
from runner.worker import dtensors
from runner.worker.buffers import Rollback
from runner.worker.group import Group
from runner.worker.meter import to_numbers

FREE_TO_READ = {"cpu"}  # where reading a number is cheaper than the arithmetic on tensors that would avoid it


@dataclass
class Tally:
    streak: int = 0  # non-finite steps in a row
    skipped: int = 0
    applied: int = 0
    bad_batches: int = 0  # in `bad_epoch`
    bad_epoch: int = 0


class StepVerdict(NamedTuple):
    bad: Any  # a tensor, unless it costs nothing to know
    counted: Any  # towards guards.nonfinite: True, or a tensor


class Guards:
    """A bad step on one rank turns every rank's averaged gradient to NaN, so they agree with no message."""

    def __init__(self, limits: settings.Guards, group: Group, graphed: bool) -> None:
        self.limits, self.group = limits, group
        self.reads_freely = group.device.type in FREE_TO_READ and group.mesh is None and not graphed
        self.tally = Tally()
        self.spoiled = False  # this rank's current batch failed
        self._step = self._epoch = 0
        self._verdicts: list[tuple[int, torch.Tensor, torch.Tensor | bool]] = []  # step, skipped, and counted
        self._faults: list[tuple[int, int, str]] = []
        self._armed: list[torch.optim.Optimizer] = []
        self.stepped: set[torch.optim.Optimizer] = set()  # on the current batch
        self._rollback = Rollback(group.device)

    def watch(self, modules: Iterable[nn.Module]) -> None:
        self._rollback.watch(modules)

    @property
    def memory(self) -> int | None:
        """Where `judge` finds the buffers as they were before the step."""
        return None if self._rollback.before is None else self._rollback.before.data_ptr()

    def begin_step(self, step: int, epoch: int, fault: str | None) -> None:
        self._step, self._epoch, self.spoiled = step, epoch, False
        self.stepped.clear()
        self._rollback.remember()
        if fault:
            self.spoil(fault)

    def end_step(self) -> None:
        for optimizer in self._armed:
            vars(optimizer).pop("found_inf", None)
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
            or self.group.mesh is not None
            or not self.limits.bad_batches
            or "deterministic implementation" in str(error)
        ):
            return False
        self.spoil(f"{type(error).__name__}: {error}")
        return True

    def has_own_verdict(self, optimizer: torch.optim.Optimizer) -> bool:
        """A user's GradScaler has already told a fused optimizer whether to step."""
        return hasattr(optimizer, "found_inf") and optimizer not in self._armed

    def screen(
        self, optimizers: Sequence[torch.optim.Optimizer], scale: torch.Tensor | None = None, *, act: bool = True
    ) -> None:
        """Make the optimizers' next step do nothing if a gradient is not finite."""
        self.note(optimizers, verdict := self.judge(optimizers, scale)[1])
        if act:
            self.enforce(optimizers, verdict)

    def judge(
        self, optimizers: Sequence[torch.optim.Optimizer], scale: torch.Tensor | None, clips: bool = False
    ) -> tuple[torch.Tensor | float, StepVerdict | None]:
        """The gradients' norm, and a verdict unless there are none. It never waits for a GPU.

        `scale` is fp16's loss scale: an overflow that lowering it may cure is skipped, but not counted.
        """
        grads = [
            p.grad.coalesce().values() if p.grad.is_sparse else p.grad
            for p in _parameters(optimizers)
            if p.grad is not None
        ]
        if not grads:  # an optimizer that this step's loss does not reach
            return torch.zeros(()), None
        norm: Any
        if self.reads_freely and not clips:  # a clip needs torch's own bits
            norm = math.sqrt(sum(map(_square, grads)))
            bad: Any = self.spoiled or not math.isfinite(norm)
        else:
            norm = dtensors.whole(
                nn.utils.get_total_norm([g.float() if g.dtype == torch.float16 else g for g in grads])
            )
            bad = ~(norm * math.nan if self.spoiled else norm).isfinite()
        if bad is not False:
            self._rollback.undo_if(torch.as_tensor(bad))
        return norm, StepVerdict(bad, True if scale is None else scale <= 1)

    def note(self, optimizers: Sequence[torch.optim.Optimizer], verdict: StepVerdict | None) -> None:
        self.stepped.update(optimizers)
        if verdict:
            self._verdicts.append((self._step, *verdict))

    def enforce(self, optimizers: Sequence[torch.optim.Optimizer], verdict: StepVerdict | None) -> None:
        if verdict and not self.reads_freely and self.group.mesh is None and all(map(skips_on_device, optimizers)):
            for optimizer in optimizers:
                optimizer.found_inf = verdict.bad.float()  # type: ignore[attr-defined]
            self._armed += optimizers
        elif verdict and verdict.bad:
            for parameter in _parameters(optimizers):
                parameter.grad = None

    def settle(self) -> list[int]:
        """Read back the verdicts since the last call, and return the steps that were skipped."""
        flags = to_numbers([flag for _, bad, counted in self._verdicts for flag in (bad, counted)])
        steps: dict[int, tuple[bool, bool]] = {}
        for (step, _, _), bad, counted in zip(self._verdicts, flags[::2], flags[1::2], strict=True):
            was_bad, was_counted = steps.get(step, (False, False))
            steps[step] = was_bad or bad, was_counted or (bad and counted)
        faults = self._settle_faults()
        self._verdicts.clear()
        for step, (bad, counted) in steps.items():
            self.tally.skipped += bad
            self.tally.applied += not bad
            if not bad:
                self.tally.streak = 0
            elif counted and step not in faults:
                self._count_nonfinite(step)
        return [step for step, (bad, _) in steps.items() if bad]

    def check_loss(self, key: str, value: float, step: int) -> None:
        limit = self.limits.max_loss
        if limit is not None and "loss" in key.lower() and value > limit:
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
        ranks = self.group.exchange("counting bad batches", self._faults)
        faults = {step: (epoch, text) for each in reversed(ranks) for step, epoch, text in each}
        self._faults = []
        for step, (epoch, text) in sorted(faults.items()):
            self.tally.bad_batches = 1 + self.tally.bad_batches * (epoch == self.tally.bad_epoch)
            self.tally.bad_epoch = epoch
            if self.tally.bad_batches > self.limits.bad_batches:
                raise RunnerError(
                    f"{self.tally.bad_batches} batches failed in epoch {epoch}, and guards.bad_batches allows "
                    f"{self.limits.bad_batches}. The last, at step {step} on {text}"
                )
            say(f"Skipped step {step}: its batch failed on {text}")
        return set(faults)


def _square(gradient: torch.Tensor) -> float:
    """A dot product is several times as fast as torch's norm."""
    flat = gradient.reshape(-1)
    flat = flat.float() if flat.element_size() < 4 else flat
    return torch.vdot(flat, flat).item().real


def _parameters(optimizers: Sequence[torch.optim.Optimizer]) -> list[nn.Parameter]:
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


def skips_on_device(optimizer: torch.optim.Optimizer) -> bool:
    # Fused SGD leaves its momentum uninitialised when it skips its first step.
    unready = not optimizer.state and any(group.get("momentum") for group in optimizer.param_groups)
    return all(group.get("fused") for group in optimizer.param_groups) and not unready
