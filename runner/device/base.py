"""What the runner asks of a device. The answers here are a CPU's."""

import contextlib
import platform
from typing import Any

import psutil
import torch


class Device:
    """Where a worker's tensors live. This class is the CPU, and a subclass overrides what differs."""

    is_gpu = False  # if so, it works behind the host, and reading a value makes the host wait for it
    has_tf32 = False
    uuid = ""  # the same in every process that uses this card
    graph_kind: Any = None  # the class that captures and replays its kernels

    def __init__(self, torch_device: torch.device) -> None:
        self.torch = torch_device

    @property
    def name(self) -> str:
        return f"CPU ({platform.machine()} {torch.backends.cpu.get_cpu_capability()})"

    def backend(self, shared: bool) -> str:
        """For torch.distributed. `shared` where two ranks have one card."""
        return "gloo"

    def synchronize(self) -> None:
        """Wait for all the work that has been given to it."""

    def is_sound(self) -> bool:
        """Whether this process can still use it."""
        return True

    def seed(self, seed: int) -> None:
        """Its own generator, if it has one beside the host's."""

    def generator_states(self) -> list[torch.Tensor]:
        """Of torch's generators."""
        return [torch.get_rng_state()]

    def keeping_generators(self) -> contextlib.AbstractContextManager[None]:
        """Afterwards torch's generators are as they were."""
        return torch.random.fork_rng([])

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        """In memory from which a copy to the device does not hold up the host."""
        return tensor

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """On the device, and ready for whatever is run there next."""
        return tensor

    def host_buffer(self, like: torch.Tensor) -> torch.Tensor:
        """Memory that such a tensor can be copied to without holding up the host."""
        return torch.empty_like(like, device="cpu")

    def free_memory(self) -> int:
        return psutil.virtual_memory().available

    def total_memory(self) -> int:
        return psutil.virtual_memory().total

    def peak_memory(self) -> int:
        """The most bytes that tensors have taken since `reset_peak_memory`, or 0 where nothing counts them."""
        return 0

    def reset_peak_memory(self) -> None:
        pass

    def usage(self) -> dict[str, float]:
        """The GPU's values of a `records.system.Sample`. Any thread may ask, and none waits for the device."""
        return {}

    def release_cached_memory(self) -> None:
        """For other processes on the same card."""


CPU = Device(torch.device("cpu"))
