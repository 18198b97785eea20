"""PETS 2009's video and boxes, as clips of one person each. A box is (x, y, width, height) about its centre."""

import math
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import av
import numpy as np
import torch
from torch.nn import functional as F

import runner

WHERE = (
    "Put S2L1's first view (vtest.avi, in OpenCV's samples/data) and PETS2009-S2L1.xml (in "
    "github.com/crowdbotp/OpenTraj) in one folder, and set params.data to it."
)


def overlap(a, b):
    starts, ends = (
        pick(a[..., :2] + sign * a[..., 2:] / 2, b[..., :2] + sign * b[..., 2:] / 2)
        for pick, sign in ((torch.maximum, -1), (torch.minimum, 1))
    )
    return (ends - starts).clamp(min=0).prod(-1)


def iou(a, b):
    return overlap(a, b) / (a[..., 2:].prod(-1) + b[..., 2:].prod(-1) - overlap(a, b))


def read(folder, shrink):
    """The frames, and for each person a dict from a frame's number to a box."""
    video, labels = (min(Path(folder).glob(pattern), default=None) for pattern in ("*.avi", "*.xml"))
    if not (video and labels):
        raise runner.ConfigError(f"{folder} needs an .avi and an .xml file. {WHERE}")
    try:
        with av.open(str(video)) as file:
            small = (
                each.reformat(each.width // shrink, each.height // shrink, "rgb24", interpolation="AREA")
                for each in file.decode(video=0)
            )
            frames = torch.from_numpy(np.stack([each.to_ndarray() for each in small])).permute(0, 3, 1, 2)
    except (av.FFmpegError, ValueError, IndexError) as error:
        raise runner.ConfigError(f"Cannot decode {video}: {error}") from None
    people, place = defaultdict(dict), ""
    try:
        for frame in ElementTree.parse(labels).iter("frame"):
            for each in frame.iter("object"):
                place = f", frame {frame.get('number')}, object {each.get('id')}"
                box = [float(each.find("box").attrib[key]) / shrink for key in ("xc", "yc", "w", "h")]
                if not (
                    all(map(math.isfinite, box)) and min(box[2:]) > 0 and 0 <= int(frame.get("number")) < len(frames)
                ):
                    raise ValueError(f"expected a box with an area, in one of the video's {len(frames)} frames")
                people[each.attrib["id"]][int(frame.get("number"))] = box
    except (ElementTree.ParseError, KeyError, ValueError, TypeError, AttributeError) as error:
        raise runner.ConfigError(f"Cannot read {labels}{place}: {error!r}.") from None
    return frames, people


class Clips(torch.utils.data.Dataset):
    """Each frame is cut out around `guess`: where constant velocity from the `given` first boxes leads."""

    def __init__(self, video, people, span, *, paste, stride, flip=False, frames, every, given, window):
        self.video, self.people, self.paste, self.flip = video, people, paste, flip
        self.frames, self.every, self.given, self.window = frames, every, given, window
        self.background = video[span[0] : span[1] : 10].median(0).values
        starts = range(span[0], span[1] - (frames - 1) * every, stride)
        self.clips = [
            (name, at) for name in people for at in starts if all(at + t * every in people[name] for t in range(frames))
        ]
        if not self.clips:
            raise runner.ConfigError(
                f"Nobody stays in view for {frames * every} frames between {span[0]} and {span[1]}."
            )

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, index):
        name, start = self.clips[index]
        times = range(start, start + self.frames * self.every, self.every)[
            :: -1 if self.flip and torch.rand(()) < 0.5 else 1
        ]
        truth = torch.tensor([self.people[name][at] for at in times])
        last, guess = truth[self.given - 1], truth.clone()
        velocity = F.pad((last - truth[0])[:2] / (self.given - 1), (0, 2))
        guess[self.given :] = last + velocity * torch.arange(1, self.frames - self.given + 1)[:, None]
        pixels = self.video[list(times)]
        covered = torch.tensor([self._covered(at, box) for at, box in zip(times, truth, strict=True)])
        if self.paste:
            covered = covered.maximum(overlap(truth, self._occlude(pixels, guess)) / truth[:, 2:].prod(1))
        origins = guess[:, :2].round()
        crops = (
            torch.stack(
                [
                    torch.cat([self._crop(frame, at), self._crop(self.background, at)])
                    for frame, at in zip(pixels, origins, strict=True)
                ]
            )
            / 255
        )
        truth, guess = (each - F.pad(origins, (0, 2)) for each in (truth, guess))
        if self.flip and torch.rand(()) < 0.5:
            mirror = torch.tensor([-1, 1, 1, 1])
            crops, truth, guess, origins = crops.flip(-1), truth * mirror, guess * mirror, origins * mirror[:2]
        return {
            "crops": crops,
            "truth": truth,
            "guess": guess,
            "moves": origins.diff(dim=0, prepend=origins[:1]),
            "hidden": covered > 0.5,
        }

    def _covered(self, at, box):
        """By the one nearer person who covers most. Nearer people stand lower in the picture."""
        others = torch.tensor([boxes[at] for boxes in self.people.values() if at in boxes])
        return (overlap(box, others) * (others[:, 1] + others[:, 3] / 2 > box[1] + box[3] / 2)).max() / box[2:].prod()

    def _occlude(self, pixels, guess):
        """Paste some background ahead of the person. It is placed by the guess, so it gives no hint of the truth."""
        centre, size = guess[(self.given + self.frames) // 2 - 1].view(2, 2)
        extent = torch.tensor(pixels.shape[:1:-1])
        size = (size * (torch.tensor([1.5, 1.1]) + torch.rand(2) * torch.tensor([1.5, 0.4]))).long().minimum(extent)
        corner = (centre - size / 2 + 2 * torch.randn(2)).long().clamp(min=0).minimum(extent - size)
        (x, y), (u, v), (width, height) = (
            corner.tolist(),
            (torch.rand(2) * (extent - size)).long().tolist(),
            size.tolist(),
        )
        pixels[self.given :, :, y : y + height, x : x + width] = self.background[:, v : v + height, u : u + width]
        return torch.cat([corner + size / 2, size])

    def _crop(self, image, centre):
        rows, columns = (
            (torch.arange(self.window) + int(centre[axis]) - self.window // 2).clamp(0, image.shape[2 - axis] - 1)
            for axis in (1, 0)
        )
        return image[:, rows[:, None], columns]
