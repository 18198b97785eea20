"""Images with their objects: loading, augmenting and drawing."""

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch
from torch.nn import functional as F

import runner

COLOURS = ("yellow", "red", "blue", "lime", "cyan", "magenta")


def load(file, size):
    """Pixels in 0..1 at `size`, and what its boxes are multiplied by."""
    try:
        with PIL.Image.open(file) as image:
            pixels = np.array(image.convert("RGB").resize(size[::-1], PIL.Image.BILINEAR))
    except OSError as error:
        raise runner.ConfigError(f"Cannot read the image {file}: {error}") from None
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255, torch.tensor(
        [size[1] / image.width, size[0] / image.height] * 2
    )


class Labelled(torch.utils.data.Dataset):
    """(pixels, rows of a box and a class, index)"""

    def __init__(self, items, classes, size, zoom=None, min_crop=None):
        self.items, self.classes, self.size, self.zoom = items, classes, size, zoom
        self.min_crop = min_crop
        for file, objects in items:
            if unknown := {name for name, _ in objects} - set(classes):
                raise runner.ConfigError(f"The labels of {file} have '{min(unknown)}', which params.classes lacks.")

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        file, named = self.items[index]
        pixels, scale = load(file, self.size)
        objects = torch.tensor([[*box, self.classes.index(name)] for name, box in named]).view(-1, 5).float()
        objects[:, :4] *= scale
        if self.min_crop is not None:
            pixels, objects = cropped(pixels, objects, self.min_crop)
        return *((pixels, objects) if self.zoom is None else self._augmented(pixels, objects)), index

    def _augmented(self, pixels, objects):
        """Flipped, zoomed and shifted, in coordinates that run from -1 to 1."""
        factor = (1 + self.zoom * (2 * torch.rand(()) - 1)) * (torch.randint(2, (2,)) * 2 - 1)
        shift, extent = 0.15 * (2 * torch.rand(2) - 1), torch.tensor(self.size[::-1])
        inverse = torch.cat([torch.diag(1 / factor), (-shift / factor)[:, None]], 1)
        grid = F.affine_grid(inverse[None], [1, *pixels.shape], align_corners=False)
        pixels = F.grid_sample(pixels[None] - pixels.mean(), grid, align_corners=False)[0] + pixels.mean()
        corners = (
            (((objects[:, :4].reshape(-1, 2, 2) / extent * 2 - 1) * factor + shift + 1) / 2 * extent).sort(1).values
        )
        return pixels * (0.9 + 0.2 * torch.rand(3, 1, 1)), _visible(corners, objects, extent)


def cropped(pixels: torch.Tensor, objects: torch.Tensor, min_scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    """A random window, enlarged to the image's size. Its sides are from `min_scale` of the image's to all of them."""
    extent = torch.tensor([pixels.shape[2], pixels.shape[1]])
    scale = min_scale + (1 - min_scale) * torch.rand(())
    window = (scale * extent).ceil().long().clamp(min=1)
    origin = (torch.rand(2) * (extent - window + 1)).long()
    (left, top), (right, bottom) = origin.tolist(), (origin + window).tolist()
    enlarged = F.interpolate(pixels[None, :, top:bottom, left:right], pixels.shape[1:], mode="bilinear")[0]
    corners = (objects[:, :4].reshape(-1, 2, 2) - origin) * extent / window
    return enlarged, _visible(corners, objects, extent)


def _visible(corners: torch.Tensor, objects: torch.Tensor, extent: torch.Tensor) -> torch.Tensor:
    """The objects at their new corners, cut to the image. Those that have mostly left it are dropped."""
    inside = corners.clamp(min=0).minimum(extent)
    enough = inside.diff(dim=1).prod(2)[:, 0] > 0.4 * corners.diff(dim=1).prod(2)[:, 0]
    return torch.cat([inside.flatten(1), objects[:, 4:]], 1)[enough]


def collate(samples):
    pixels, objects, indices = zip(*samples, strict=True)
    return torch.stack(pixels), list(objects), torch.tensor(indices)


def drawn(file, detections, classes):
    image = PIL.Image.open(file).convert("RGB")
    pen = PIL.ImageDraw.Draw(image)
    for *box, kind, score in detections.tolist():
        colour = COLOURS[int(kind) % len(COLOURS)]
        pen.rectangle(box, outline=colour, width=2)
        pen.text((box[0] + 3, box[1] + 2), f"{classes[int(kind)]} {score:.2f}", colour)
    return image
