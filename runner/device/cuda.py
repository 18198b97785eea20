"""An NVIDIA GPU."""

import contextlib
import functools
import warnings

import torch
from propcache.api import cached_property

from runner.device import installed, nvml
from runner.device.base import Device
from runner.device.cuda_graph import CudaGraph


class Cuda(Device):
    """One card, by its index among those that are visible."""

    is_gpu = True
    graph_kind = CudaGraph

    def __init__(self, index: int) -> None:
        super().__init__(torch.device("cuda", index))
        self._properties = torch.cuda.get_device_properties(index)
        self.uuid = str(self._properties.uuid)
        self.has_tf32 = self._properties.major >= 8

    @property
    def name(self) -> str:
        return self._properties.name

    def backend(self, shared: bool) -> str:
        # NCCL refuses two ranks on one card, and any tensor on the host.
        return "gloo" if shared or not torch.distributed.is_nccl_available() else "cpu:gloo,cuda:nccl"

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch)

    def is_sound(self) -> bool:
        """A fault in a kernel spoils the process's CUDA context for good."""
        try:
            self.synchronize()
        except RuntimeError:
            return False
        return True

    def seed(self, seed: int) -> None:
        torch.cuda.default_generators[self.torch.index].manual_seed(seed)

    def generator_states(self) -> list[torch.Tensor]:
        return [*super().generator_states(), torch.cuda.default_generators[self.torch.index].get_state()]

    def keeping_generators(self) -> contextlib.AbstractContextManager[None]:
        return torch.random.fork_rng([self.torch.index])

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        if not _can_be_pinned(tensor):
            return tensor
        try:
            return tensor.pin_memory()
        except RuntimeError:  # as for an expanded tensor, whose elements overlap
            return tensor.contiguous().pin_memory()

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """The host runs ahead of the GPU, so on a stream of its own the copy overlaps the step before."""
        if not _can_be_pinned(tensor):
            return tensor.to(self.torch)
        # After a broken capture, torch before 2.13 never frees a tensor that record_stream was called on.
        if CudaGraph.has_broken:
            return self.pin(tensor).to(self.torch, non_blocking=True)
        steps = torch.cuda.current_stream(self.torch)
        with torch.cuda.stream(self._copies):
            moved = self.pin(tensor).to(self.torch, non_blocking=True)
        steps.wait_stream(self._copies)
        moved.record_stream(steps)
        return moved

    def host_buffer(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(like, device="cpu", pin_memory=like.is_cuda)

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.torch)[0]

    def total_memory(self) -> int:
        return self._properties.total_memory

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.torch)

    def reset_peak_memory(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.torch)

    def usage(self) -> dict[str, float]:
        values = nvml.usage(self.uuid)
        if "gpu_memory_bytes" not in values:
            # This reads the allocator's own count. `mem_get_info` is a call to CUDA, which could break a capture.
            held = torch.cuda.memory_reserved(self.torch)
            values |= {"gpu_memory_bytes": held, "gpu_memory_percent": 100 * held / self.total_memory()}
        return values

    def release_cached_memory(self) -> None:
        torch.cuda.empty_cache()

    @cached_property
    def _copies(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.torch)


def _can_be_pinned(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad


_card = functools.cache(Cuda)


def use(index: int) -> Device:
    """Make this card the calling thread's."""
    torch.cuda.set_device(index)
    torch.cuda.init()
    return _card(index)


def in_use() -> Device | None:
    return _card(torch.cuda.current_device()) if torch.cuda.is_initialized() else None


def count() -> int:
    """How many cards torch can use."""
    return torch.cuda.device_count() if is_usable() else 0


def name(index: int) -> str:
    return _card(index).name


def is_usable() -> bool:
    with warnings.catch_warnings(action="ignore"):  # `obstacle` has the cause
        return torch.cuda.is_available()


def obstacle() -> str:
    """Why torch can use no GPU, and what to do about it."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch"
    if advice := installed.old_driver(str(torch.__version__), torch.version.cuda):
        return advice
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).partition(". ")[0].rstrip(".")
    else:
        cause = "it counts none"
    return (
        f"torch {torch.__version__} cannot start CUDA {torch.version.cuda} ({cause}). Install a driver for that "
        "version, or a torch for this driver. In a container, pass the GPUs in"
    )


def libraries() -> str:
    if not is_usable() or not torch.version.cuda:
        return ""
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else "missing"
    return f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}"
