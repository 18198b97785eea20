"""A single-shot detector: its anchors, its network, its loss and its decoding. Boxes are (x0, y0, x1, y1)."""

import torch
from resnet import WIDTHS, ResNet18
from torch import nn
from torch.nn import functional as F

import runner

STRIDES = (8, 16, 32)


def iou(a, b):
    shared = (torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])).clamp(min=0).prod(2)
    return shared / ((a[:, 2:] - a[:, :2]).prod(1)[:, None] + (b[:, 2:] - b[:, :2]).prod(1) - shared)


def _centred(boxes):
    return (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]


class SSD(nn.Module):
    def __init__(self, classes, size, anchors, ratios):
        super().__init__()
        self.backbone, self.classes = ResNet18(frozen=1), classes
        self.outputs = 4 + 1 + len(classes)  # class 0 is the background
        self.heads = nn.ModuleList(
            nn.Conv2d(width, len(sizes) * len(ratios) * self.outputs, 3, padding=1)
            for width, sizes in zip(WIDTHS[1:], anchors, strict=True)
        )
        for head in self.heads:
            nn.init.normal_(head.weight, std=0.003)
        boxes = []
        for stride, sizes in zip(STRIDES, anchors, strict=True):
            centres = torch.cartesian_prod(*(torch.arange(0, side, stride) + stride / 2 for side in size)).flip(1)
            halves = torch.tensor([[each * ratio**0.5, each / ratio**0.5] for each in sizes for ratio in ratios]) / 2
            boxes.append(torch.cat([centres[:, None] - halves, centres[:, None] + halves], 2).flatten(0, 1))
        self.register_buffer("anchors", torch.cat(boxes), persistent=False)

    def get_extra_state(self):
        return self.classes

    def set_extra_state(self, classes):
        if classes != self.classes:
            raise runner.ConfigError(f"The weights know {classes}, and the labels {self.classes}. Set params.classes.")

    def forward(self, images):
        maps = (head(features) for head, features in zip(self.heads, self.backbone(images)[1:], strict=True))
        return torch.cat([each.permute(0, 2, 3, 1).reshape(len(images), -1, self.outputs) for each in maps], 1).float()

    def loss(self, output, objects):
        """Of one image, whose `objects` are rows of a box and a class."""
        labels, error = torch.zeros(len(output), dtype=torch.long, device=output.device), 0
        if len(objects):
            overlaps = iou(objects[:, :4], self.anchors)
            overlaps = (
                overlaps + (overlaps == overlaps.amax(1, keepdim=True)) * overlaps.sign()
            )  # each gets its best anchor
            best, owner = overlaps.max(0)
            labels = (objects[owner, 4].long() + 1) * (found := best >= 0.5)
            (centre, size), (origin, unit) = _centred(objects[owner[found], :4]), _centred(self.anchors[found])
            wanted = torch.cat([10 * (centre - origin) / unit, 5 * (size / unit).log()], 1)
            error = F.smooth_l1_loss(output[found, :4], wanted, reduction="sum")
        wrong, count = F.cross_entropy(output[:, 4:], labels, reduction="none"), max(1, int((labels > 0).sum()))
        hardest = wrong[labels == 0].sort(descending=True).values[: 3 * count]
        return (error + wrong[labels > 0].sum() + hardest.sum()) / count

    def detections(self, output, threshold, overlap, most):
        """Of one image: rows of a box, a class and a score, best first."""
        scores = output[:, 4:].softmax(1)[:, 1:]
        top, places = scores.flatten().topk(min(10 * most, int((scores > threshold).sum())))
        rows, classes = places // scores.shape[1], places % scores.shape[1]
        origin, unit = _centred(self.anchors[rows])
        centre, half = origin + output[rows, :2] / 10 * unit, unit * (output[rows, 2:4] / 5).clamp(max=4).exp() / 2
        boxes = torch.cat([centre - half, centre + half], 1)
        rivals, kept = ((iou(boxes, boxes) > overlap) & (classes[:, None] == classes)).cpu().numpy(), []
        for at in range(len(boxes)):
            kept += [at] * (not rivals[at, kept].any())
        return torch.cat([boxes, classes[:, None], top[:, None]], 1)[kept[:most]]
