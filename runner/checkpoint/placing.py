"""Putting a kept module on the device with its first weights. One on the meta device is split before it has any."""

from typing import Any

from torch import nn

from runner.checkpoint import meta
from runner.checkpoint.files import Item
from runner.checkpoint.private import objects
from runner.checkpoint.warm_start import WarmStart
from runner.distributed.parallelism import Parallelism


class Placer:
    """Places one run's modules, and has what a checkpoint notes of how it did."""

    def __init__(self, parallelism: Parallelism, saved: dict[str, Any] | None) -> None:
        """`saved` is None for a new run, and empty for a checkpoint of the first release."""
        self._parallelism = parallelism
        # A run that began by gathering sharded weights in fp32 goes on so, which keeps its bits.
        self._narrow: bool = saved is None or saved.get("narrow", False)
        self._has_meta = False
        objects.count_skipped_initialisers()

    def place(
        self, name: str, module: nn.Module, warm_start: WarmStart | None, saved: Item | None, *, is_lightning: bool
    ) -> None:
        """The weights in `saved` are left for the caller to load."""
        parallelism, group = self._parallelism, self._parallelism.group
        prefix = "" if is_lightning else f"{name}."
        unbuilt = meta.Unbuilt(module, prefix)
        if warm_start and not unbuilt:
            warm_start.apply(module, prefix, in_parts=False)
        parallelism.split(name, module, has_steps=is_lightning, as_released=not self._narrow)
        unbuilt.allocate(group.device.torch)
        parallelism.prepare(name, module)  # before the memory is touched, since FSDP copies the parts that it pads
        if not unbuilt:
            return
        self._has_meta = True
        filled = warm_start.apply(module, prefix, in_parts=True) if warm_start else []
        if saved:
            filled += meta.tensors_named(module, saved.state["state_dict"] if is_lightning else saved.state)
        unbuilt.initialise(filled, group.heartbeat.tick)

    def state_dict(self) -> dict[str, bool]:
        return {"narrow": self._narrow, "meta": self._has_meta}
