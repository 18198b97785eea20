"""ResNet-18 without its classifier, named so that timm's and torchvision's weights fit."""

import torch
from torch import nn
from torch.nn import functional as F

WIDTHS = (64, 128, 256, 512)


class Block(nn.Module):
    def __init__(self, before, width):
        super().__init__()
        stride = width // before
        self.conv1, self.bn1 = nn.Conv2d(before, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = [nn.Conv2d(before, width, 1, stride, bias=False), nn.BatchNorm2d(width)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet18(nn.Module):
    """Takes pixels in 0..1, and gives the features at strides 4, 8, 16 and 32. The first `frozen` do not train."""

    def __init__(self, frozen):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for number, (before, width) in enumerate(zip((64, *WIDTHS), WIDTHS, strict=False), 1):
            self.add_module(f"layer{number}", nn.Sequential(Block(before, width), Block(width, width)))
        for part in list(self.children())[: 2 + frozen] if frozen else ():
            part.requires_grad_(False)
        self.register_buffer("scale", torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]), persistent=False)

    def forward(self, images):
        mean, spread = self.scale[..., None, None]
        x = ((images - mean) / spread).contiguous(memory_format=torch.channels_last)
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        return [x := layer(x) for layer in (self.layer1, self.layer2, self.layer3, self.layer4)]
