"""One network looks for the person in each frame. The other reads its sightings both ways in time."""

import torch
from torch import nn

SIGHTING = 2 + 2 + 1  # a place, its spread, and whether the person is hidden


class Spotter(nn.Module):
    def __init__(self, width):
        super().__init__()
        shapes = [(3 + 3 + 2, 4, 2, 1, 1), (width, 3, 2, 1, 1), (width, 3, 1, 2, 2), (width, 3, 1, 1, 1)]
        self.body = nn.Sequential(
            *(
                part
                for before, *rest in shapes
                for part in (nn.Conv2d(before, width, *rest), nn.GroupNorm(4, width), nn.ReLU())
            )
        )
        self.heat, self.hidden = nn.Conv2d(width, 1, 1), nn.Linear(width, 1)

    def forward(self, crops, truth=None):
        """The sightings, or with the true places, the loss of the heat maps too."""
        frame, background = crops.flatten(0, 1).chunk(2, 1)
        size = frame.shape[-1]
        places = _places(size, size, frame.device).expand(len(frame), -1, -1, -1)
        features = self.body(
            torch.cat([frame - 0.5, 2 * (frame - background), places / size], 1).contiguous(
                memory_format=torch.channels_last
            )
        )
        logits = self.heat(features).flatten(1)
        heat = logits.softmax(1)
        grid = _places(features.shape[-1], size, frame.device).flatten(1).T
        place = heat @ grid
        spread = (heat @ grid.square() - place.square()).clamp(min=1e-3).sqrt()
        hidden = self.hidden((features.flatten(2) * heat[:, None]).sum(2))
        sightings = torch.cat([place, spread, hidden], 1).unflatten(0, crops.shape[:2])
        if truth is None:
            return sightings
        wanted = (-(grid - truth.reshape(-1, 1, 2)).square().sum(2) / 8).softmax(1)
        return sightings, nn.functional.cross_entropy(logits, wanted)


class Smoother(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.memory = nn.GRU(SIGHTING + 4 + 2 + 1, width, 2, batch_first=True, bidirectional=True)
        self.correction = nn.Linear(2 * width, 2)

    def forward(self, sightings, guess, moves):
        """The boxes, as corrections to the guess's centre."""
        time = torch.linspace(-1, 1, guess.shape[1], device=guess.device)[:, None].expand(len(guess), -1, 1)
        inputs = torch.cat([sightings[..., :4] / 8, sightings[..., 4:].sigmoid(), guess / 16, moves / 3, time], 2)
        return guess + nn.functional.pad(8 * self.correction(self.memory(inputs)[0]), (0, 2))


def _places(cells, size, device):
    """Each cell's x and y, in pixels from the middle."""
    axis = (torch.arange(cells, device=device) + 0.5) * size / cells - size / 2
    return torch.stack(torch.meshgrid(axis, axis, indexing="xy"))
