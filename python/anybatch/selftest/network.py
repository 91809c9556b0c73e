"""The network that `anybatch doctor` checks, and its data."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Keeps each pixel's gradient among fp16's normal numbers, and each weight's below its largest.
_LOSS_SCALE = 1024


def _conv_norm(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    # With ReLU, a value within rounding of zero keeps or loses its whole gradient, which no tight tolerance allows.
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class _Residual(nn.Module):
    def __init__(self, width: int, kernel: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(_conv_norm(width, width), _conv_norm(width, width, kernel))

    def forward(self, x: Tensor) -> Tensor:
        summed: Tensor = x + self.body(x)
        return summed


class Network(nn.Module):
    """A U-Net of two levels. Most kernels are 1×1, so it stores much and computes little."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(_conv_norm(3, width), _Residual(width), _Residual(width))
        self.bottom = nn.Sequential(_conv_norm(width, width, 3, stride=2), _Residual(width, 3))
        self.decoder = nn.Sequential(_conv_norm(2 * width, width), _Residual(width), _Residual(width))
        self.head = nn.Conv2d(width, 1, 1)
        # At their defaults these change nothing, so a strategy could ignore them and still pass.
        for norm in self.modules():
            if isinstance(norm, nn.BatchNorm2d):
                assert norm.running_mean is not None
                assert norm.running_var is not None
                for scale, shift in ((norm.weight, norm.bias), (norm.running_var, norm.running_mean)):
                    nn.init.uniform_(scale, 0.5, 1.5)
                    nn.init.uniform_(shift, -0.5, 0.5)

    def forward(self, images: Tensor) -> Tensor:
        fine = self.encoder(images)
        coarse = F.interpolate(self.bottom(fine), scale_factor=2)
        output: Tensor = self.head(self.decoder(torch.cat([fine, coarse], dim=1)))
        return output


def images_of(seed: int, batch: int, side: int) -> Tensor:
    """Noise. Each image has its own brightness and contrast, so a micro-batch's statistics are not the batch's."""
    generator = torch.Generator().manual_seed(seed)
    brightness, contrast = torch.rand(2, batch, 3, 1, 1, generator=generator)
    return torch.randn(batch, 3, side, side, generator=generator).mul_(contrast + 0.5).add_(2 * brightness - 1)


def total_loss(network: nn.Module, images: Tensor) -> Tensor:
    """Summed over the images. The target follows the input, so that the pixels' gradients add up and do not cancel."""
    wanted = images.sum(dim=1, keepdim=True).tanh() + 1
    errors: Tensor = (network(images).to(images.dtype) - wanted).square()
    return errors.mean(dim=(1, 2, 3)).sum() * _LOSS_SCALE
