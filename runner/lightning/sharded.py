"""What the Strategy does otherwise under `train.shard`."""

import contextlib
import functools
import traceback
from typing import Any

import torch
from propcache.api import cached_property

from runner.device import dtensors, serialization
from runner.distributed.group import Group
from runner.lightning.private import api
from runner.lightning.private.mixins import Mixin


class Sharded(Mixin):
    """The module is split as it is kept. After that nothing may move it, or copy one rank's parts to the others."""

    ranks: Group

    def setup_environment(self) -> None:
        super().setup_environment()
        api.offer_meshes(self.lightning_module, self._meshes)

    @cached_property
    def _meshes(self) -> dict[str, Any]:
        """Under the names that Lightning's ModelParallelStrategy gives them."""
        return {"data_parallel": self.ranks.mesh, "tensor_parallel": _OneRank()}

    def tensor_init_context(self, empty_init: bool | None = None) -> contextlib.AbstractContextManager[object]:
        """`configure_model` builds on the host, since one device may have no room."""
        return contextlib.nullcontext()

    def setup(self, trainer: Any) -> None:
        if self._to.bridge.is_fitting:
            super().setup(trainer)
        else:
            self.setup_precision_plugin()

    def teardown(self) -> None:
        self.precision_plugin.teardown()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._gathered(super().training_step, args, kwargs)

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().backward(*args, **kwargs)
        self._to.parallelism.after_backward()
        return loss

    def on_exception(self, exception: BaseException) -> None:
        """torch's own errors say nothing of sharding."""
        super().on_exception(exception)
        functions = [each.name for each in traceback.extract_tb(exception.__traceback__)]
        if "grad_norm" in functions:
            exception.add_note(
                "Lightning's grad_norm cannot join the gradients that train.shard has split. Log "
                "torch.nn.utils.get_total_norm([p.grad for p in self.parameters() if p.grad is not None])."
            )
        elif "DTensor" in str(exception):
            exception.add_note(
                "Under train.shard, a block's weights are whole only while that block is called, and elsewhere they "
                "are DTensors. Use them inside its forward, or leave the block out of train.shard_layers. For an L2 "
                "penalty, use the optimizer's weight_decay."
            )

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._gathered(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._gathered(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._gathered(super().predict_step, args, kwargs)

    def _gathered(self, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._to.parallelism.gathered(self.lightning_module, functools.partial(step, *args, **kwargs))

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """For the user's own ModelCheckpoint. Its file would otherwise have only rank 0's parts."""

        def joined(_: object, tensor: torch.Tensor) -> torch.Tensor | None:
            whole = dtensors.whole(tensor)
            return whole.cpu() if self.ranks.is_main else None

        super().save_checkpoint(serialization.mapped(checkpoint, joined), *args, **kwargs)


class _OneRank:
    """The runner splits no layer's work among ranks. A module asks for this mesh's size to learn that."""

    def size(self) -> int:
        return 1
