"""The anchors of a pyramid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .fpn import LEVELS

# Height over width.
ASPECTS = (0.5, 1.0, 2.0)
_SIDE_IN_STRIDES = 8
# Room in an identity for each of the row, the column and the aspect.
_FIELD = 1 << 20


class Anchors(NamedTuple):
    """In order of level, row, column and aspect."""

    boxes: Tensor
    identities: Tensor  # int64, never negative; unlike an anchor's index, the same however the image is padded
    counts: list[int]  # by level


def side_of(level: int, scale: float) -> float:
    """Of a level's square anchor, in pixels."""
    return (_SIDE_IN_STRIDES << level) * scale


def anchors_of(maps: Sequence[Tensor], scale: float, dtype: torch.dtype) -> Anchors:
    """Unrounded, and centred on the top left corner of each cell."""
    boxes, identities = [], []
    for level, features in zip(LEVELS, maps, strict=True):
        stride, device = 1 << level, features.device
        area = side_of(level, scale) ** 2
        halves = [(math.sqrt(area / aspect) / 2, aspect * math.sqrt(area / aspect) / 2) for aspect in ASPECTS]
        around_origin = torch.tensor([(-x, -y, x, y) for x, y in halves], dtype=dtype, device=device)
        rows, columns = torch.meshgrid([torch.arange(n, device=device) for n in features.shape[2:]], indexing="ij")
        centres = torch.stack([columns, rows, columns, rows], dim=2) * stride
        boxes.append((centres[:, :, None] + around_origin).flatten(0, 2))
        cells = ((level * _FIELD + rows) * _FIELD + columns) * _FIELD
        identities.append((cells[:, :, None] + torch.arange(len(ASPECTS), device=device)).flatten())
    return Anchors(torch.cat(boxes), torch.cat(identities), [len(each) for each in boxes])
