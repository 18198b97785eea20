"""Posed views in Middlebury's multi-view format, and the sampler that favours the tiles with the most error."""

import functools
import warnings
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from torch.nn import functional as F

import runner

WHERE = "Unpack templeRing.zip from vision.middlebury.edu/mview, and set params.data to its folder."
TILES = (15, 20)


class View:
    def __init__(self, file, numbers):
        try:
            self.pixels = torch.from_numpy(np.array(PIL.Image.open(file).convert("RGB"))).permute(2, 0, 1) / 255
        except OSError as error:
            raise runner.ConfigError(f"Cannot read the image {file}: {error}") from None
        intrinsics, rotation, translation = numbers[:9].view(3, 3), numbers[9:18].view(3, 3), numbers[18:]
        self.origin, self.to_world = -rotation.T @ translation, rotation.T @ intrinsics.inverse()
        self.rays = functools.cache(self._rays)

    def _rays(self, shrink):
        """For each pixel of the smaller image: an origin, a unit direction and a colour."""
        colours = F.avg_pool2d(self.pixels, shrink).permute(1, 2, 0)
        y, x = torch.meshgrid(*((torch.arange(side) + 0.5) * shrink - 0.5 for side in colours.shape[:2]), indexing="ij")
        directions = F.normalize(torch.stack([x, y, torch.ones_like(x)], 2) @ self.to_world.T, dim=2)
        return torch.cat([self.origin.expand_as(directions), directions, colours], 2)


def read(folder):
    """Each line of *_par.txt is a name, K, R and t. A view whose image is absent is passed over."""
    if not (file := min(Path(folder).glob("*_par.txt"), default=None)):
        raise runner.ConfigError(f"{folder} has no *_par.txt. {WHERE}")
    views, absent = [], []
    for number, line in enumerate(file.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        name, *words = line.split() or ["0"]
        if words or not name.isdecimal():
            try:
                numbers = torch.tensor(list(map(float, words))).view(21)
                if not numbers.isfinite().all():
                    raise ValueError
                views += [View(file.with_name(name), numbers)] if file.with_name(name).exists() else []
                absent += [name] * (not file.with_name(name).exists())
            except (ValueError, RuntimeError):
                raise runner.ConfigError(f"{file}:{number}: expected a name, then K, R and t as 21 numbers.") from None
    if absent:
        warnings.warn(
            f"{len(absent)} of {file}'s images are absent, such as {absent[0]}. That shifts params.held_out.",
            stacklevel=1,
        )
    return views


def split(views, held_out):
    places = [at for name in held_out for at in held_out[name]]
    if len(set(places)) < len(places):
        raise runner.ConfigError(f"params.held_out names a view twice: {places}.")
    if not all(0 <= at < len(views) for at in places) or len(set(places)) >= len(views):
        raise runner.ConfigError(f"params.held_out names {places}, and there are {len(views)} views. {WHERE}")
    return [view for at, view in enumerate(views) if at not in places], {
        name: [views[at] for at in held_out[name]] for name in held_out
    }


class Tiles(torch.utils.data.Dataset):
    """A sample is a few random rays through one tile of one view, and the tile's number."""

    def __init__(self, views, cfg):
        self.views, self.cfg = views, cfg

    def __len__(self):
        return len(self.views) * TILES[0] * TILES[1]

    def __getitem__(self, index):
        view, tile = divmod(index, TILES[0] * TILES[1])
        rays = self.views[view].rays(self.cfg.shrink)
        spots = (np.array(divmod(tile, TILES[1])) + np.random.rand(self.cfg.rays, 2)) / TILES * rays.shape[:2]
        return rays[*torch.from_numpy(spots).long().T], index


class ErrorMap(torch.utils.data.Sampler):
    """Draws tiles by their last error. The odds change only between epochs, so a resume draws the same ones."""

    def __init__(self, tiles):
        self.errors, self.odds = torch.ones(tiles), torch.ones(tiles)

    def __len__(self):
        return len(self.odds)

    def __iter__(self):
        return iter(self.odds.multinomial(len(self), replacement=True).tolist())

    def note(self, tiles, errors):
        self.errors.scatter_reduce_(0, tiles.cpu(), errors.cpu(), "amax", include_self=False)

    def refresh(self):
        self.odds = self.errors.sqrt() + 0.5 * self.errors.sqrt().mean()

    def state_dict(self):
        return {"errors": self.errors, "odds": self.odds}

    def load_state_dict(self, state):
        self.errors, self.odds = state["errors"].cpu(), state["odds"].cpu()
