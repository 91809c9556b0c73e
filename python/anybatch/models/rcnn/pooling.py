"""Crops each region's features from the pyramid."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import roi_align  # type: ignore[import-untyped]

from ..two_stage.boxes import areas
from .fpn import LEVELS

# A region of ImageNet's size is read from P4, and one of half that side from the level below. P6 is never read.
_CANONICAL_SIDE, _CANONICAL_LEVEL = 224, 4
_POOLED_LEVELS = LEVELS[:-1]


def pool(maps: Sequence[Tensor], boxes: Sequence[Tensor], side: int) -> Tensor:
    """Regions × channels × side × side, in the order of `boxes`, which has a tensor for each image."""
    regions = torch.cat([F.pad(each, (1, 0), value=image) for image, each in enumerate(boxes)])
    octaves = (areas(regions[:, 1:]).sqrt() / _CANONICAL_SIDE + 1e-8).log2()
    levels = (_CANONICAL_LEVEL + octaves).floor().clamp(_POOLED_LEVELS[0], _POOLED_LEVELS[-1])
    # An export would take `len` for a constant.
    crops = maps[0].new_zeros(regions.shape[0], maps[0].shape[1], side, side)
    for level, features in zip(_POOLED_LEVELS, maps, strict=False):
        here = (levels == level).nonzero()[:, 0]
        crops[here] = roi_align(features, regions[here], side, 1 / (1 << level), sampling_ratio=0, aligned=True)
    return crops
