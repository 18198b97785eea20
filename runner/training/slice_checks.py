"""Noticing what a program does that would make it depend on the number of workers, despite virtual ones."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from runner.common.errors import ConfigError
from runner.common.log import say_once, warn
from runner.data.slices import Joined
from runner.device.base import Device
from runner.introspection import variables
from runner.introspection.walk import Part
from runner.training import private
from runner.training.metrics import to_numbers
from runner.training.slice_state import Layers

_DEPENDS = "the run depends on the number of workers despite train.virtual_workers"


class StepChecks:
    """For one step. They cost a pass over the weights, and a wait for the device."""

    def __init__(self, device: Device, layers: Layers, metrics: list[Part], joined: Joined) -> None:
        self._device = device
        self._layers = {path: layer for path, layer in layers.items() if not private.is_metric(layer)}
        self._metrics = metrics
        self._joined = joined
        self._generators: list[torch.Tensor] = []
        self._updates: list[int] = []
        self._held: dict[str, Any] = {}
        self._parameters: dict[str, Any] = {}
        self.resume_loop()

    def resume_loop(self) -> None:
        """The loop's own code runs from here on."""
        self._generators = self._device.generator_states()
        self._updates = [private.update_count(each.value) for each in self._metrics]

    def check_function(self, loss_fn: object) -> None:
        for cell in getattr(loss_fn, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # it is empty
                if self._joined.holds(cell.cell_contents):
                    warn(
                        f"loss_fn uses the loop's own batch, which is this worker's whole share, so {_DEPENDS}. "
                        "Use its argument, which is one slice."
                    )

    def before_passes(self, batch: Any) -> None:
        if not all(map(torch.equal, self._generators, self._device.generator_states())):
            warn(
                "torch drew random numbers during a step, but outside loss_fn or training_step. Unless every worker "
                f"draws the same, {_DEPENDS}. Draw them inside."
            )
        elif self._joined.is_changed(batch):
            say_once(
                "The batch is changed before loss_fn or training_step gets its slices, so the bits may depend on the "
                "number of workers. Change it inside them."
            )
        self.check_metrics()
        self._held = _summaries(self._unsaved())
        self._parameters = _summaries(self._weights())

    def after_passes(self) -> None:
        for name in _changed(self._parameters, _summaries(self._weights())):
            raise ConfigError(
                f"The parameter '{name}' changes in a training pass, which train.virtual_workers cannot follow. "
                "Make it a buffer, or change it outside loss_fn or training_step."
            )
        for name in _changed(self._held, _summaries(self._unsaved())):
            warn(
                f"'{name}' changes in each training pass, and a worker makes one for each of its slices. If training "
                f"or a log reads it, {_DEPENDS}. Use a saved buffer or self.log, or change it once a step."
            )

    def check_metrics(self) -> None:
        for (name, metric, _), count in zip(self._metrics, self._updates, strict=True):
            if private.update_count(metric) > count:
                warn(
                    f"'{name}' is updated outside loss_fn or training_step, with this worker's share alone. It will "
                    "miscount when the number of workers changes, or a short batch leaves one idle. Update it inside."
                )

    def _weights(self) -> Iterator[tuple[str, Any]]:
        for path, layer in self._layers.items():
            yield from layer.named_parameters(path, recurse=False)

    def _unsaved(self) -> Iterator[tuple[str, Any]]:
        """A tensor with a gradient is what a layer has worked out, and not its state."""
        for path, layer in self._layers.items():
            buffers = layer.named_buffers(recurse=False)
            held = vars(layer) | {name: each for name, each in buffers if not private.is_persistent(layer, name)}
            for name, value in held.items():
                if not (torch.is_tensor(value) and value.requires_grad):
                    yield f"{path}.{name}", value


def _summaries(named: Iterator[tuple[str, Any]]) -> dict[str, tuple[object, Any]]:
    """The form of each number, list and tensor, and a number that moves when it does."""
    found: dict[str, tuple[object, Any]] = {}
    for name, value in named:
        if type(value) in (int, float):
            found[name] = None, value
        elif isinstance(value, list | deque):
            found[name] = None, len(value)
        elif _can_be_summed(value):
            found[name] = value.shape, value.detach().sum(dtype=torch.float64)
    numbers = to_numbers([number for _, number in found.values()])
    return {name: (form, number) for (name, (form, _)), number in zip(found.items(), numbers, strict=True)}


def _can_be_summed(value: Any) -> bool:
    if not variables.is_dense(value) or value.is_complex():
        return False
    return value.element_size() > 1 or not value.is_floating_point()


def _changed(before: dict[str, tuple[object, Any]], after: dict[str, tuple[object, Any]]) -> Iterator[str]:
    """A tensor that is new, or has another shape, is taken for a cache."""
    for name, (form, number) in before.items():
        new_form, new_number = after.get(name, (form, number))
        if new_form == form and new_number != number and not math.isnan(number + new_number):
            yield name
