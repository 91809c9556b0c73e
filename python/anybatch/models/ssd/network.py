"""MobileNetV1 with SSD's heads, under pytorch-ssd's names."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# The input is (pixel value - mean) / std.
PIXEL_MEAN, PIXEL_STD = 127, 128
# Output channels and stride of each depthwise-separable block.
_BLOCKS = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)]
# The places in `base_net` of the blocks whose outputs are the first two levels.
_TAPS = (11, 13)
# Input, middle and output channels of the block that makes each further level.
_EXTRAS = [(1024, 256, 512), (512, 128, 256), (256, 128, 256), (256, 128, 256)]
LEVELS = len(_TAPS) + len(_EXTRAS)
PRIORS_PER_CELL = 6
# For fresh weights: the extra weight of a depthwise kernel's centre; each norm's bias, which keeps three quarters of
# its values past the ReLU; and the scale of what the heads read, whose thousands of inputs would make them overshoot.
_PASS_THROUGH, _RELU_SHIFT, _TAP_GAIN = 0.2, 0.7, 0.2


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class _Halving(nn.Conv2d):
    """Pads by itself. On a CPU in bf16, PyTorch 2.16 leaves part of the weight's gradient uninitialised when a strided
    convolution pads a map that is one pixel wide."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(F.pad(x, [1] * 4))


class Network(nn.Module):
    def __init__(self, classes: int) -> None:
        """Class 0 is the background, which `classes` does not count."""
        super().__init__()
        self.base_net = nn.Sequential(nn.Sequential(*_conv_norm(3, 32, 3, stride=2)))
        width = 32
        for outputs, stride in _BLOCKS:
            self.base_net.append(
                nn.Sequential(*_conv_norm(width, width, 3, stride, width), *_conv_norm(width, outputs, 1))
            )
            width = outputs
        self.extras = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, middle, 1), nn.ReLU(), _Halving(middle, outputs, 3, 2), nn.ReLU())
            for inputs, middle, outputs in _EXTRAS
        )
        widths = [512, 1024, *(outputs for _, _, outputs in _EXTRAS)]
        self.classification_headers, self.regression_headers = (
            nn.ModuleList(nn.Conv2d(width, PRIORS_PER_CELL * values, 3, padding=1) for width in widths)
            for values in (classes + 1, 4)
        )
        self._initialise()

    @torch.no_grad()
    def _initialise(self) -> None:
        """pytorch-ssd always starts from trained weights. With PyTorch's usual random ones, 27 normalised layers with
        no shortcut scramble the gradient, and the model hardly learns. These start it close to a linear map."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.xavier_uniform_(layer.weight)
                if layer.groups > 1:
                    layer.weight[:, :, 1, 1] += _PASS_THROUGH
            elif isinstance(layer, nn.BatchNorm2d):
                layer.bias.fill_(_RELU_SHIFT)
        for tap in _TAPS:
            # Layer 4 is a block's last norm.
            for parameter in self.base_net.get_submodule(f"{tap}.4").parameters():
                parameter.mul_(_TAP_GAIN)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Class logits and box offsets, each N×priors×values."""
        levels = []
        for index, block in enumerate([*self.base_net, *self.extras]):
            x = block(x)
            if index in _TAPS or index >= len(self.base_net):
                levels.append(x)

        def by_prior(heads: nn.ModuleList) -> Tensor:
            maps = [head(level).permute(0, 2, 3, 1) for head, level in zip(heads, levels, strict=True)]
            # With plain numbers for sizes, an export has no operations on shapes, which TensorRT reads poorly.
            values = int(maps[0].shape[3]) // PRIORS_PER_CELL
            return torch.cat([each.reshape(x.shape[0], -1, values) for each in maps], dim=1)

        return by_prior(self.classification_headers), by_prior(self.regression_headers)
