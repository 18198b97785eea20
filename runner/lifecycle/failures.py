"""Telling a bug from the faults that a restart may cure, and from errors that only follow another rank's death."""

from dataclasses import dataclass

from runner.common.errors import ConfigError, Diverged, RunnerError, StorageError, Unscored, may_pass
from runner.lifecycle import private, tracebacks
from runner.lifecycle.pipelines import PipelineFailed
from runner.records.attempts import Failure

_ASSERT_HINT = (
    "A kernel on the GPU met a bad value, most often a label or an index that is out of range. The GPU works behind "
    "the host, so the cause may lie before this line. To find it, run with CUDA_LAUNCH_BLOCKING=1 or workers.gpus=0."
)
_SIGNAL_HINT = "On Ray, main runs in another thread, so it cannot handle signals. The runner saves on SIGTERM itself."


class StepNotSkipped(RunnerError):
    """The optimizer took a step on trust, and its gradients have turned out not to be finite."""

    def __init__(self, step: int) -> None:
        super().__init__(
            f"Step {step} had a non-finite gradient, which was read only after the optimizer had stepped. To skip it, "
            "the run returns to its last checkpoint, this once."
        )
        self.step = step


@dataclass(frozen=True)
class Scene:
    """Where an error happened, and what a restart could do differently."""

    rank: int
    step: int
    where: str
    has_peers: bool
    new_process: bool  # a restart gets one, and with it a sound CUDA context
    micro_size: int  # of the update under way, if there is one
    may_halve: bool
    may_relax: bool  # determinism is still strict
    deterministic: bool
    expects_reentry: bool  # of a backward pass into another


def spoils_the_gpu(error: BaseException) -> bool:
    """After a fault in a kernel, every later call fails too."""
    return private.is_cuda_error(error)


def lacks_a_deterministic_form(error: BaseException) -> bool:
    return private.nondeterministic_operation(error) is not None


def classify(error: BaseException, scene: Scene) -> Failure:
    """The failure's kind decides whether the run restarts, and what it then does differently."""
    if isinstance(error, RunnerError):
        return _of_ours(error, scene)
    at = f"on rank {scene.rank} {scene.where}"
    trace = tracebacks.users_part(error)
    if isinstance(error, MemoryError) or private.is_out_of_memory(error):
        return _out_of_memory(scene, at, trace)
    operation = private.nondeterministic_operation(error)
    if operation is not None and scene.may_relax:
        message = f"{operation} has no deterministic form, so a resume may not be exact."
        return Failure("nondeterministic", message, scene.rank, scene.step)
    if private.is_reentrant_backward(error) and not scene.expects_reentry:
        message = f"Step {scene.step} uses reentrant activation checkpointing, unlike the first."
        return Failure("reentrant", message, scene.rank, scene.step)
    if private.is_device_assert(error):
        trace += f"\n{_ASSERT_HINT}"
    if scene.has_peers and private.is_lost_peer(error):
        message = f"Rank {scene.rank} lost touch with another {scene.where}: {private.backend_sentence(error)}"
        return Failure("peer", message, scene.rank, scene.step, trace)
    if "signal only works in main thread" in str(error):
        trace += f"\n{_SIGNAL_HINT}"
    passing = (
        may_pass(error)
        or private.is_lost_loader_worker(error)
        or (scene.new_process and private.is_device_fault(error))
    )
    return Failure("transient" if passing else "bug", f"{type(error).__name__} {at}:", scene.rank, scene.step, trace)


def _of_ours(error: RunnerError, scene: Scene) -> Failure:
    text = str(error)
    if isinstance(error, Unscored):
        return Failure("unscored", text, scene.rank, scene.step, tracebacks.call_site(error))
    if isinstance(error, ConfigError):
        return Failure("usage", text, scene.rank, scene.step, tracebacks.call_site(error))
    if isinstance(error, StorageError):
        return Failure("transient" if error.may_pass else "storage", text, scene.rank, scene.step)
    if isinstance(error, PipelineFailed):
        return Failure("transient" if error.may_pass else "bug", text, scene.rank, scene.step)
    if isinstance(error, StepNotSkipped):
        return Failure("nonfinite", text, scene.rank, error.step)
    return Failure("diverged" if isinstance(error, Diverged) else "bug", text, scene.rank, scene.step)


def _out_of_memory(scene: Scene, at: str, trace: str) -> Failure:
    size = scene.micro_size
    if scene.may_halve and size > 1:
        half = (size + 1) // 2
        message = f"Out of memory {at} with micro-batches of {size}. From this step on they hold {half}."
        return Failure("memory", message, scene.rank, scene.step, micro_batch=half)
    hints = {0: "For validation, lower validate.batch_size", 1: "Even one sample at a time does not fit"}
    message = f"Out of memory {at}. {hints.get(size, 'Set train.micro_batch=auto')}."
    if scene.deterministic:
        message += " Some kernels also need less memory with train.deterministic=false, in a new run."
    return Failure("oom", message, scene.rank, scene.step, trace)
