"""The recipe's sections. docs/inception.md explains each key."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Settings(NamedTuple):
    """`rcnn`."""

    checkpoint_classes: Sequence[str]  # by id from 1; empty for an id that has no class
    train_batch_norm: bool
    anchor_size: float
    anchor_scales: Sequence[float]
    anchor_ratios: Sequence[float]  # width over height
    anchor_stride: float
    anchor_offset: float
    clip_anchors: bool
    rpn_channels: int
    rpn_regions: int
    rpn_positive_fraction: float
    rpn_nms_iou: float
    proposals: int
    roi_regions: int
    roi_positive_fraction: float
    crop_size: int
    pool_size: int
    pool_stride: int
    dropout: float
    class_agnostic_boxes: bool
    max_per_class: int

    @property
    def anchors_per_cell(self) -> int:
        return len(self.anchor_scales) * len(self.anchor_ratios)


class MaskSettings(NamedTuple):
    """`mask`."""

    size: int
    layers: int
    channels: int  # 0 to choose by the number of classes
    class_agnostic: bool
