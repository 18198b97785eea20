"""FSDP's root for a LightningModule, whose steps use its layers without calling the module itself."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from runner.device.private import pytree
from runner.distributed import private
from runner.distributed.layers import is_called


class Root(nn.Module):
    """Holds the weights that belong to no block, and gathers them for the outermost call that may use them.

    The user's module keeps its class, and a `self(x)` inside a step does not put the weights away early.
    """

    def __init__(self, module: nn.Module, after_forward: Callable[[nn.Module], None]) -> None:
        super().__init__()
        self.module = module
        self._after_forward = after_forward
        self._depth = 0

    def follow_calls(self) -> None:
        """Once it is sharded. Hooks and callbacks call the module, or a part of it, outside any step."""
        for layer in (self.module, *_parts(self.module)):
            layer.register_forward_pre_hook(self._enter, prepend=True)
            layer.register_forward_hook(self._leave, always_call=True)

    def call(self, work: Callable[[], Any]) -> Any:
        self._enter(self, ())
        output = None
        try:
            output = work()
        finally:
            output = self._leave(self, (), output)
        return output

    @torch.compiler.disable
    def _enter(self, layer: nn.Module, inputs: object) -> None:
        self._depth += 1
        if self._depth == 1:
            private.begin_forward(self)

    @torch.compiler.disable
    def _leave(self, layer: nn.Module, inputs: object, output: Any) -> Any:
        self._depth -= 1
        if self._depth:
            return output
        self._after_forward(self)
        return private.end_forward(self, without_views(layer, inputs, output))


def without_views(module: nn.Module, inputs: object, output: Any) -> Any:
    """A change in place to a view would drop the hook that gathers the weights for the backward pass."""

    def own(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if tensor.requires_grad and private.is_view(tensor) else tensor

    return pytree.tree_map_only(torch.Tensor, own, output)


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if not is_called(child):
            yield from _parts(child)
        elif next(child.parameters(), None) is not None:
            yield child
