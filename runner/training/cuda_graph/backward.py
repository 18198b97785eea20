"""The Python of a backward pass, such as hooks and a custom Function's `backward`, which a graph would freeze too."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from runner.device.base import Device
from runner.training import private
from runner.training.cuda_graph.trace import Trace, untraced


class BackwardTrace(Trace):
    """For eager steps only, so that a capture's backward pass is exactly torch's."""

    def __init__(self, device: Device) -> None:
        super().__init__(device.torch)
        self._device = device
        self._generator = b""  # its state after the latest draw

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with private.backward_passes_through(self._run):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A replay does not wind the generator back, so it would draw other numbers for a recomputed dropout."""
        before = _generator_state(self._device)
        try:
            return super().__torch_function__(func, types, args, kwargs)
        finally:  # checkpointing ends its work with an exception
            after = _generator_state(self._device)
            if after != before:
                if before != self._generator:
                    self.obstacle = "it draws torch's random numbers again, as activation checkpointing of dropout does"
                self._generator = after

    def _run(self, outputs: Any, differentiate: Callable[[], Any]) -> Any:
        """Autograd hands the modes of the thread that starts a pass to the threads that do its work."""
        self._generator = _generator_state(self._device)
        # A compiled part is compiled when it first runs, and would take the trace in.
        tracing = untraced() if private.has_compiled_part(outputs) else self._on()
        with self._watching_random(), tracing:
            return differentiate()

    def _described(self, value: Any) -> Any:
        """Autograd makes gradients and saved tensors out of sight, each time in another place."""
        return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else super()._described(value)

    def _is_earlier_gradient(self, func: Any, result: Any) -> bool:
        return False

    def _is_elsewhere(self, value: Any) -> bool:
        """Activation checkpointing puts the generators' states back, and those are bytes on the host."""
        return super()._is_elsewhere(value) and value.dtype != torch.uint8


class StepTrace:
    """Both passes of an eager step."""

    def __init__(self, device: Device) -> None:
        self.forward = Trace(device.torch)
        self.backward = BackwardTrace(device)

    @property
    def obstacle(self) -> str | None:
        return self.forward.obstacle or _in_backward(self.backward.obstacle)

    def difference(self, earlier: "StepTrace") -> str | None:
        return self.forward.difference(earlier.forward) or _in_backward(self.backward.difference(earlier.backward))


def _generator_state(device: Device) -> bytes:
    state = device.generator_states()[-1]  # a GPU's own comes after the host's
    return state.numpy().tobytes()


def _in_backward(finding: str | None) -> str | None:
    return finding and f"{finding}, in its backward pass"
