"""Inception v2 with TensorFlow's SAME padding, cut into the part for images and the part for regions."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..two_stage.frozen_norm import FrozenNorm

MAP_CHANNELS, REGION_CHANNELS = 576, 1024
_EPSILON, _MOMENTUM = 0.001, 0.0003
_STEM_MULTIPLIER = 8


class _Block(NamedTuple):
    # The widths of each branch's convolutions. The first is 1×1, and the others are 3×3.
    branches: Sequence[Sequence[int]]
    # The width of the 1×1 convolution that follows the last branch's pool. A block without one halves the map.
    pooled: int | None = None
    has_max_pool: bool = False


_IMAGE_BLOCKS = {
    "Mixed_3b": _Block([[64], [64, 64], [64, 96, 96]], 32),
    "Mixed_3c": _Block([[64], [64, 96], [64, 96, 96]], 64),
    "Mixed_4a": _Block([[128, 160], [64, 96, 96]]),
    "Mixed_4b": _Block([[224], [64, 96], [96, 128, 128]], 128),
    "Mixed_4c": _Block([[192], [96, 128], [96, 128, 128]], 128),
    "Mixed_4d": _Block([[160], [128, 160], [128, 160, 160]], 96),
    "Mixed_4e": _Block([[96], [128, 192], [160, 192, 192]], 96),
}
_REGION_BLOCKS = {
    "Mixed_5a": _Block([[128, 192], [192, 256, 256]]),
    "Mixed_5b": _Block([[352], [192, 320], [160, 224, 224]], 128),
    "Mixed_5c": _Block([[352], [192, 320], [192, 224, 224]], 128, has_max_pool=True),
}


def _same_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, groups: int = 1) -> Tensor:
    """At stride 2, a side of even length has one pixel less of padding at its start than at its end."""
    reach = int(weight.shape[-1]) // 2
    top, left = (reach - (stride == 2 and int(side) % 2 == 0) for side in x.shape[2:])
    if top == left == reach:
        return F.conv2d(x, weight, bias, stride, reach, groups=groups)
    return F.conv2d(F.pad(x, (left, reach, top, reach)), weight, bias, stride, groups=groups)


class _HalvingPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        # Rounding up gives an even side its one pixel of padding at the end, with no copy.
        return F.max_pool2d(x, 3, 2, [int(side) % 2 for side in x.shape[2:]], ceil_mode=True)


class _Conv(nn.Module):
    """A convolution, BatchNorm and ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int, live_norm: bool, stride: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, kernel, kernel))
        nn.init.kaiming_normal_(self.weight, nonlinearity="relu")
        self.BatchNorm = (
            nn.BatchNorm2d(outputs, _EPSILON, _MOMENTUM)
            if live_norm
            else FrozenNorm(outputs, _EPSILON, trains_affine=True)
        )
        self._stride = stride

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _same_conv(x, weight, bias, self._stride)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.BatchNorm, FrozenNorm):
            # Folded into the weight, the norm saves no activation for its own gradient.
            scale, shift = self.BatchNorm.scale_and_shift()
            return self.convolve(x, self.weight * scale[:, None, None, None], shift).relu_()
        normalised: Tensor = self.BatchNorm(self.convolve(x, self.weight, None))
        return normalised.relu_()


class _Stem(_Conv):
    """A separable convolution, whose pointwise part is `weight`."""

    def __init__(self, live_norm: bool) -> None:
        super().__init__(3 * _STEM_MULTIPLIER, 64, 1, live_norm)
        self.depthwise = nn.Parameter(torch.empty(3 * _STEM_MULTIPLIER, 1, 7, 7))
        nn.init.kaiming_normal_(self.depthwise, nonlinearity="linear")

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(_same_conv(x, self.depthwise, None, 2, groups=3), weight, bias)


class _AveragePooledConv(_Conv):
    """A 3×3 average pool that does not count its padding, and a 1×1 convolution.

    The two commute, and the pool is cheaper after the convolution, where there are fewer channels.
    """

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = F.conv2d(x, weight, bias)
        # With the pool's own padding, CUDA's gradient is wrong in the channels-last layout (PyTorch issue 188344).
        means, shares = (F.avg_pool2d(F.pad(each, (1, 1, 1, 1)), 3, 1) for each in (y, torch.ones_like(y[:1, :1])))
        return means / shares


class _MaxPooledConv(_Conv):
    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(F.max_pool2d(x, 3, 1, 1), weight, bias)


def _branch(inputs: int, widths: Sequence[int], halves: bool, live_norm: bool) -> nn.Sequential:
    layers = OrderedDict[str, nn.Module]()
    for place, width in enumerate(widths):
        kernel, stride = 3 if place else 1, 2 if halves and place == len(widths) - 1 else 1
        number = "1a" if stride == 2 else f"0{'abc'[place]}"
        layers[f"Conv2d_{number}_{kernel}x{kernel}"] = _Conv(inputs, width, kernel, live_norm, stride)
        inputs = width
    return nn.Sequential(layers)


class _Mixed(nn.Module):
    def __init__(self, inputs: int, block: _Block, live_norm: bool) -> None:
        super().__init__()
        branches: list[nn.Module] = [_branch(inputs, own, block.pooled is None, live_norm) for own in block.branches]
        if block.pooled is None:
            branches.append(_HalvingPool())
        else:
            conv = (_MaxPooledConv if block.has_max_pool else _AveragePooledConv)(inputs, block.pooled, 1, live_norm)
            branches.append(nn.Sequential(OrderedDict(Conv2d_0b_1x1=conv)))
        for index, branch in enumerate(branches):
            self.add_module(f"Branch_{index}", branch)
        self.outputs = sum(own[-1] for own in block.branches) + (block.pooled or inputs)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.children()], dim=1)


def _extractor(first: Mapping[str, nn.Module], inputs: int, blocks: Mapping[str, _Block], live_norm: bool) -> nn.Module:
    layers = OrderedDict(first)
    for name, block in blocks.items():
        layers[name] = mixed = _Mixed(inputs, block, live_norm)
        inputs = mixed.outputs
    return nn.Sequential(OrderedDict(InceptionV2=nn.Sequential(layers)))


def image_extractor(live_norm: bool) -> nn.Module:
    """From pixels of -1 to 1, to a map at stride 16."""
    first = {
        "Conv2d_1a_7x7": _Stem(live_norm),
        "MaxPool_2a_3x3": _HalvingPool(),
        "Conv2d_2b_1x1": _Conv(64, 64, 1, live_norm),
        "Conv2d_2c_3x3": _Conv(64, 192, 3, live_norm),
        "MaxPool_3a_3x3": _HalvingPool(),
    }
    return _extractor(first, 192, _IMAGE_BLOCKS, live_norm)


def region_extractor(live_norm: bool) -> nn.Module:
    return _extractor({}, MAP_CHANNELS, _REGION_BLOCKS, live_norm)
