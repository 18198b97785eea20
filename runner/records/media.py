"""Pictures, video, text and histograms for `run.log`."""

import io
import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image

from runner.common.errors import ConfigError
from runner.storage import Store

_CHANNELS = (1, 3, 4)


class Media:
    """A logged value that is not a number."""

    def encode(self) -> dict[str, Any]:
        """A history value. `data` and `suffix`, where present, become a file in the run directory."""
        raise NotImplementedError


@dataclass
class Image(Media):
    """A picture to log.

    `data` is a PIL image, a file, or a tensor or array of shape HW, CHW or HWC. Its values are bytes, or floats from 0
    to 1.
    """

    data: Any
    caption: str | None = None

    def encode(self) -> dict[str, Any]:
        file = io.BytesIO()
        _picture(self.data).save(file, "PNG")
        return {"type": "image", "caption": self.caption, "data": file.getvalue(), "suffix": "png"}


@dataclass
class Video(Media):
    """A video to log, which is stored as a GIF. Each of `frames` is something that `Image` takes."""

    frames: Any
    fps: float = 10
    caption: str | None = None

    def encode(self) -> dict[str, Any]:
        frames = [_picture(frame).convert("RGB") for frame in self.frames]
        if not frames or self.fps <= 0:
            raise ConfigError("runner.Video needs at least one frame, and a positive fps.")
        file = io.BytesIO()
        frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=1000 / self.fps, loop=0)
        return {"type": "video", "caption": self.caption, "data": file.getvalue(), "suffix": "gif"}


@dataclass
class Text(Media):
    """Text to log, such as a sample from a language model."""

    text: str

    def encode(self) -> dict[str, Any]:
        return {"type": "text", "text": str(self.text)}


@dataclass
class Histogram(Media):
    """A histogram to log, of the finite values in a tensor or array."""

    values: Any
    bins: int = 64

    def encode(self) -> dict[str, Any]:
        values = _array(self.values).astype(np.float64)
        counts, edges = np.histogram(values[np.isfinite(values)], self.bins)
        return {"type": "histogram", "counts": counts.tolist(), "edges": edges.tolist()}


@dataclass
class Encoded(Media):
    """A value that is already in the form that `encode` gives."""

    record: dict[str, Any]

    def encode(self) -> dict[str, Any]:
        return dict(self.record)


def read(run: Store, value: dict[str, Any]) -> bytes | None:
    """The file of a picture or a video in the history, which can name no other."""
    return run.get(value["path"]) if re.fullmatch(r"media/\w+\.\w+", value["path"]) else None


def _array(data: Any) -> np.ndarray:
    if hasattr(data, "detach"):
        data = data.detach().cpu()
        data = data.float() if data.is_floating_point() else data
        return data.numpy()
    return np.asarray(data)


def _picture(data: Any) -> PIL.Image.Image:
    if isinstance(data, PIL.Image.Image):
        return data
    if isinstance(data, str | os.PathLike):
        return PIL.Image.open(data)
    pixels = _array(data)
    may_lead = pixels.ndim == 3 and pixels.shape[0] in _CHANNELS
    # Where both ends could be the channels, a tensor has them first and an array last.
    if may_lead and (hasattr(data, "detach") or pixels.shape[2] not in _CHANNELS):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))):
        raise ConfigError(f"A picture has shape HW, CHW or HWC with 1, 3 or 4 channels, not {_array(data).shape}.")
    if pixels.dtype.kind in "fb":
        pixels = np.nan_to_num(pixels.astype(np.float32) * 255).round()
    return PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
