"""A radiance field on a multi-resolution hash grid, with a coarse grid that marks the empty cells."""

import torch
from torch import nn
from torch.nn import functional as F

PRIMES = (1, 2654435761, 805459861)
EMPTY = 0.01  # a cell is pruned when no sample in it is more opaque than this


def _cube(along, combine):
    """A value for each of a cell's eight corners, from the two values on each axis."""
    x, y, z = along.unbind(-2)
    return combine(combine(x[..., :, None, None], y[..., None, :, None]), z[..., None, None, :]).flatten(-3)


class Field(nn.Module):
    def __init__(self, box, levels, table, coarsest, finest, cells, samples):
        super().__init__()
        self.table, self.samples = table, samples
        self.tables = nn.Parameter(torch.empty(levels * table, 2).uniform_(-1e-4, 1e-4))
        self.mlps = nn.Sequential(nn.Linear(2 * levels, 48), nn.ReLU(), nn.Linear(48, 4))
        sizes = coarsest * (finest / coarsest) ** torch.linspace(0, 1, levels)
        low, high = torch.tensor(box)
        constants = {
            "low": low,
            "extent": high - low,
            "sizes": sizes,
            "primes": torch.tensor(PRIMES),
            "starts": torch.arange(levels) * table,
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)
        self.register_buffer("occupied", torch.ones(cells, cells, cells, dtype=torch.bool))

    def at(self, points):
        """The density and the colour at points of the unit cube."""
        scaled = points[:, None] * self.sizes[:, None]
        corner, part = scaled.long(), scaled.frac()
        hashes = _cube(torch.stack([corner, corner + 1], -1) * self.primes[:, None], torch.bitwise_xor)
        rows = hashes % self.table + self.starts[:, None]
        found = self.tables.gather(0, rows.view(-1, 1).expand(-1, 2)).view(*rows.shape, 2)
        output = self.mlps((found * _cube(torch.stack([1 - part, part], -1), torch.mul)[..., None]).sum(2).flatten(1))
        return output[:, 0].clamp(max=10).exp(), output[:, 1:].sigmoid()

    def forward(self, origins, directions):
        """Each ray's colour against black, and its opacity."""
        origins, directions = (origins - self.low) / self.extent, directions / self.extent
        ends = torch.stack([-origins / directions, (1 - origins) / directions])
        near, far = ends.amin(0).amax(1, keepdim=True), ends.amax(0).amin(1, keepdim=True)
        jitter = torch.rand_like(near) if self.training else 0.5
        step = (far - near).clamp(min=0) / self.samples
        distances = near + step * (torch.arange(self.samples, device=near.device) + jitter)
        points = (origins[:, None] + distances[..., None] * directions[:, None]).clamp(0, 1 - 1e-6)
        live = self.occupied[(points * len(self.occupied)).long().unbind(-1)] & (step > 0)
        density, colour = self.at(points[live])
        densities, colours = (
            torch.zeros_like(distances).index_put((live,), density),
            torch.zeros_like(points).index_put((live,), colour),
        )
        thickness = densities * step / self.extent.max()
        # A product, since CUDA has no deterministic cumsum.
        before = thickness @ torch.ones(self.samples, self.samples, device=near.device).triu(1)
        weights = (-before).exp() * -(-thickness).expm1()
        return (weights[..., None] * colours).sum(1), weights.sum(1)

    @torch.no_grad()
    def prune(self):
        cells = len(self.occupied)
        corners = torch.cartesian_prod(*[torch.arange(cells, device=self.low.device)] * 3)
        density = torch.stack(
            [self.at((corners + torch.rand(corners.shape, device=corners.device)) / cells)[0] for _ in range(4)]
        ).amax(0)
        solid = density / self.samples > min(EMPTY, density.mean() / self.samples)
        self.occupied.copy_(F.max_pool3d(solid.view(1, cells, cells, cells).float(), 3, 1, 1)[0] > 0)
