"""What the pyramid needs from a backbone, and Detectron2's ResNet-50."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from ..two_stage.frozen_norm import FRESH_BRANCH_GAIN, NormedConv

STAGE_STRIDES = (4, 8, 16, 32)

# The standard deviation of ImageNet's pixels, from 0 to 255.
_PIXEL_SPREAD = 58.0


class PixelFormat(NamedTuple):
    """`mean` and `std` are on the scale of 0 to 255, in the order of channels that the backbone takes."""

    bgr: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]


class Backbone(NamedTuple):
    module: nn.Module  # gives a map for each of `STAGE_STRIDES`
    widths: tuple[int, ...]
    pixels: PixelFormat


class Stem(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = NormedConv(3, 64, 7, stride=2)
        # Pixels arrive unscaled, which published weights allow for and fresh ones must.
        self.conv1.norm.running_var.fill_(_PIXEL_SPREAD**2)

    def forward(self, x: Tensor) -> Tensor:
        # ReLU commutes with the maximum, and after it has a quarter of the values to visit.
        return F.max_pool2d(self.conv1(x), 3, stride=2, padding=1).relu_()


class Bottleneck(nn.Module):
    """The stride is in the first 1×1, as in the original ResNet. torchvision and timm have it in the 3×3."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        middle = outputs // 4
        self.shortcut = NormedConv(inputs, outputs, 1, stride) if inputs != outputs else None
        self.conv1 = NormedConv(inputs, middle, 1, stride)
        self.conv2 = NormedConv(middle, middle, 3)
        self.conv3 = NormedConv(middle, outputs, 1)
        self.conv3.norm.weight.fill_(FRESH_BRANCH_GAIN)

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.conv3(self.conv2(self.conv1(x).relu_()).relu_())
        return branch.add_(x if self.shortcut is None else self.shortcut(x)).relu_()


def _stage(inputs: int, outputs: int, blocks: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        Bottleneck(inputs, outputs, stride), *(Bottleneck(outputs, outputs, 1) for _ in range(blocks - 1))
    )


class ResNet50(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = Stem()
        self.res2 = _stage(64, 256, blocks=3, stride=1)
        self.res3 = _stage(256, 512, blocks=4, stride=2)
        self.res4 = _stage(512, 1024, blocks=6, stride=2)
        self.res5 = _stage(1024, 2048, blocks=3, stride=2)

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = [self.res2(self.stem(x))]
        for stage in (self.res3, self.res4, self.res5):
            maps.append(stage(maps[-1]))
        return maps


def resnet50(freeze_at: int) -> Backbone:
    """`freeze_at` counts the stem, then the stages."""
    module = ResNet50()
    for part in list(module.children())[:freeze_at]:
        part.requires_grad_(False)
    return Backbone(module, (256, 512, 1024, 2048), PixelFormat(True, (103.53, 116.28, 123.675), (1.0, 1.0, 1.0)))
