"""A deformable 3×3 convolution, as one `grid_sample` and one matrix product."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

TAPS = 9
# Far enough outside that interpolation reaches no pixel.
_NOWHERE = -2.0


def _positions(offsets: Tensor, axis: int, side: int) -> tuple[Tensor, Tensor]:
    """Where each tap samples along y (`axis` 0) or x (1), in pixels, and whether that is in the image."""
    taps, pixels = (torch.arange(count, device=offsets.device) for count in (TAPS, side))
    places = (taps % 3 if axis else taps // 3)[:, None] - 1 + pixels
    positions = offsets + (places[:, None, :] if axis else places[:, :, None])
    return positions.clamp(max=side - 1), (positions >= 0) & (positions < side)


class DeformableConv(nn.Module):
    """Unmodulated and without bias. Offsets are N × (groups·9·2) × H × W, in pairs of y and x.

    As in TDAN's kernel, a tap outside the image is 0, and one in the last row or column takes that pixel.
    torchvision's blends with zeros at every border.
    """

    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        self.groups = groups
        bound = (channels * TAPS) ** -0.5
        self.weight = nn.Parameter(torch.empty(channels, channels, 3, 3).uniform_(-bound, bound))

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        count, channels, height, width = x.shape
        # Half precision cannot tell neighbouring pixels apart past 256.
        offsets = offsets.to(torch.promote_types(offsets.dtype, torch.float32))
        down, across = offsets.reshape(count * self.groups, TAPS, 2, height, width).unbind(2)
        rows, row_inside = _positions(down, 0, height)
        columns, column_inside = _positions(across, 1, width)
        rows = rows.where(row_inside & column_inside, _NOWHERE)
        grid = torch.stack([(columns + 0.5) * (2 / width) - 1, (rows + 0.5) * (2 / height) - 1], dim=-1)
        grouped = x.reshape(count * self.groups, -1, height, width).to(grid.dtype)
        sampled = F.grid_sample(grouped, grid.view(-1, TAPS * height, width, 2), align_corners=False)
        weights = self.weight.flatten(1).expand(count, -1, -1)
        return weights.bmm(sampled.view(count, channels * TAPS, height * width)).view(count, -1, height, width)
