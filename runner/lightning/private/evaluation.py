"""Putting Lightning 2.6's validation and test loops on the runner's ranks."""

from typing import Any

from torch import nn

from runner.lightning.held_out import WholeSet
from runner.lightning.private.mixins import Mixin, mix_in
from runner.training import modes
from runner.training.context import Context


def take_over(trainer: Any, *, context: Context) -> None:
    for each in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        mix_in(each, _EvaluationLoop, context=context)
        mix_in(each._module_mode, _Modes)


class _EvaluationLoop(Mixin):
    context: Context

    def setup_data(self) -> None:
        self.context.seed("evaluation loaders")
        super().setup_data()
        for loader in self._whole_sets():
            loader.end_set_up()

    def reset(self) -> None:
        for loader in self._whole_sets():
            loader.renew()
        super().reset()

    def run(self) -> Any:
        """Each rank evaluates as a single process would, so an unmodified module's scores are exact."""
        try:
            with self.context.group.alone():
                return super().run()
        finally:
            for loader in self._whole_sets():
                loader.close()

    def _whole_sets(self) -> list[WholeSet]:
        loaders = [] if self._combined_loader is None else self._combined_loader.flattened
        return [each for each in loaders if isinstance(each, WholeSet)]


class _Modes(Mixin):
    def restore(self, module: nn.Module) -> None:
        """Lightning only sets each layer's flag, which leaves an adapter that `eval()` has merged as it is."""
        modes.set_modes({layer: self.mode[name] for name, layer in module.named_modules() if name in self.mode})
        super().restore(module)
