"""`self.logger`: what a module or callback logs directly goes to the run's history."""

import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from runner.core.media import Histogram, Image, Media
from runner.core.messages import warn

if TYPE_CHECKING:
    from runner.lightning.bridge import Bridge


class Experiment:
    """Answers the usual calls of W&B's run and of TensorBoard's writer."""

    def __init__(self, bridge: "Bridge") -> None:
        self._bridge = bridge

    def log(self, values: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        if self._bridge.trainer.sanity_checking:
            return
        for key, value in values.items():
            if isinstance(value, Media | numbers.Real) or (isinstance(value, torch.Tensor) and value.numel() == 1):
                self._bridge.loop.log({key: value} if key != "step" else {})
            else:
                warn(f"The history cannot hold '{key}', a {type(value).__name__}, and leaves it out.")

    def add_scalar(self, tag: str, scalar_value: Any, *args: Any, **kwargs: Any) -> None:
        self.log({tag: scalar_value})

    def add_image(self, tag: str, img_tensor: Any, *args: Any, dataformats: str = "CHW", **kwargs: Any) -> None:
        pixels = torch.as_tensor(img_tensor)
        self.log({tag: Image(pixels.permute(2, 0, 1) if dataformats == "HWC" else pixels)})

    def add_histogram(self, tag: str, values: Any, *args: Any, **kwargs: Any) -> None:
        self.log({tag: Histogram(values)})

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: warn(f"logger.experiment.{name}(...) is not recorded.")


def make_logger(bridge: "Bridge") -> Any:
    store = bridge.loop.session.attempt.run

    class RunLogger(bridge.pl.loggers.Logger):  # type: ignore[name-defined]
        name, version, save_dir = "", "", store.child("lightning").location
        experiment = Experiment(bridge)

        def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
            if not bridge.muted:
                self.experiment.log(metrics)

        def log_image(self, key: str, images: list[Any], step: int | None = None, **kwargs: Any) -> None:
            captions = kwargs.get("caption") or [None] * len(images)
            names = [key] if len(images) == 1 else [f"{key}/{at}" for at in range(len(images))]
            self.experiment.log({name: Image(*each) for name, *each in zip(names, images, captions, strict=True)})

        def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
            """The run's config is their record."""

    return RunLogger()
