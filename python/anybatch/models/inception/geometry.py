"""TensorFlow's anchors, box coder and crop-and-resize. Boxes are in pixels, with x first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..base.export import Size
from ..two_stage.boxes import Coder, widened
from .settings import Settings

CODER = Coder(shift_gain=10, stretch_gain=5, max_log_stretch=math.inf)
# Room in an identity for each of the row, the column and the shape.
_FIELD = 1 << 20


def x_first(outputs: Tensor) -> Tensor:
    """A layer's deltas, whose last axis repeats y, x, height and width, as … × boxes × 4 for `CODER`."""
    pairs: Tensor = widened(outputs).unflatten(-1, (-1, 2, 2))
    return pairs.flip(-1).flatten(-2)


class Anchors(NamedTuple):
    """In order of row, column, ratio and scale."""

    boxes: Tensor
    identities: Tensor  # int64; unlike an anchor's index, the same however the image is padded


def anchors_of(features: Tensor, settings: Settings) -> Anchors:
    """The operations are in TensorFlow's order, since their rounding decides between an object's equal anchors."""
    scales, ratios = (
        torch.tensor(values, dtype=torch.promote_types(features.dtype, torch.float32), device="cpu")
        for values in (settings.anchor_scales, settings.anchor_ratios)
    )
    roots, device = ratios.sqrt()[:, None], features.device
    halves = (torch.stack([scales * roots, scales / roots], dim=2).flatten(0, 1) * settings.anchor_size / 2).to(device)
    rows, columns = torch.meshgrid([torch.arange(int(n), device=device) for n in features.shape[2:]], indexing="ij")
    cells = torch.stack([columns, rows], dim=2)[:, :, None].to(halves.dtype)
    centres = cells * settings.anchor_stride + settings.anchor_offset
    identities = ((rows * _FIELD + columns) * _FIELD)[:, :, None] + torch.arange(len(halves), device=device)
    return Anchors(torch.cat([centres - halves, centres + halves], dim=3).flatten(0, 2), identities.flatten())


def padded(rows: Sequence[Tensor], length: int) -> Tensor:
    """Stacked, with zeros after each image's rows. So a step's shapes and memory do not depend on its sample."""
    return torch.stack([torch.cat([own, own.new_zeros(length - len(own), *own.shape[1:])]) for own in rows])


def sample_points(boxes: Tensor, extent: Size, side: int) -> tuple[Tensor, Tensor]:
    """The `side` columns and rows that a crop reads, from edge to edge of each box, as fractions of the `extent`."""
    steps = torch.linspace(0, 1, side, dtype=boxes.dtype, device=boxes.device)
    columns, rows = (
        (boxes[..., axis, None] + (boxes[..., axis + 2, None] - boxes[..., axis, None]) * steps) / extent[axis]
        for axis in (0, 1)
    )
    return columns, rows


def crop_and_resize(features: Tensor, boxes: Tensor, extent: Size, side: int) -> Tensor:
    """From images × regions × 4, to all regions × channels × side × side. Each cell is one bilinear sample.

    The image's edges are the centres of the map's first and last cells. The boxes are inside the image.
    """
    columns, rows = sample_points(boxes, extent, side)
    grid = torch.stack([columns[:, :, None].expand(-1, -1, side, -1), rows[..., None].expand(-1, -1, -1, side)], dim=4)
    crops = F.grid_sample(features, grid.flatten(2, 3) * 2 - 1, padding_mode="border", align_corners=True)
    return crops.transpose(1, 2).reshape(-1, int(features.shape[1]), side, side)
