"""All the layers. Their names are TensorFlow's variable scopes."""

from __future__ import annotations

import math
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...step.core.chunks import per_region
from ..base.export import Size
from ..two_stage.boxes import widened
from .backbone import MAP_CHANNELS, REGION_CHANNELS, image_extractor, region_extractor
from .geometry import crop_and_resize, x_first
from .settings import MaskSettings, Settings

_Layer = TypeVar("_Layer", nn.Conv2d, nn.Linear)
_SPREAD = 0.01


def _conv(inputs: int, outputs: int, kernel: int) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
    assert conv.bias is not None
    nn.init.trunc_normal_(conv.weight, std=_SPREAD, a=-2 * _SPREAD, b=2 * _SPREAD)
    nn.init.zeros_(conv.bias)
    return conv


def _linear(outputs: int) -> nn.Linear:
    linear = nn.Linear(REGION_CHANNELS, outputs)
    nn.init.xavier_uniform_(linear.weight)
    nn.init.zeros_(linear.bias)
    return linear


class _Predictor(nn.Module, Generic[_Layer]):
    """The background is the first class."""

    def __init__(self, boxes: _Layer, classes: _Layer) -> None:
        super().__init__()
        self.BoxEncodingPredictor: _Layer = boxes
        self.ClassPredictor: _Layer = classes


def _mask_convs(classes: int, mask: MaskSettings) -> dict[str, nn.Conv2d]:
    # Without a setting, the width is a power of two between the features' and the number of classes.
    channels = mask.channels or 2 ** round((2 * math.log2(REGION_CHANNELS) + 3 * math.log2(classes)) / 5)
    widths = [REGION_CHANNELS, *[channels] * (mask.layers - 1), 1 if mask.class_agnostic else classes]
    return {f"Conv_{at}" if at else "Conv": _conv(widths[at], widths[at + 1], 3) for at in range(mask.layers)}


class Network(nn.Module):
    def __init__(self, classes: int, settings: Settings, mask: MaskSettings | None) -> None:
        super().__init__()
        self.settings, self.mask, self.classes = settings, mask, classes
        channels, anchors = settings.rpn_channels, settings.anchors_per_cell
        self.FirstStageFeatureExtractor = image_extractor(settings.train_batch_norm)
        self.Conv = _conv(MAP_CHANNELS, channels, 3)
        self.FirstStageBoxPredictor = _Predictor(_conv(channels, 4 * anchors, 1), _conv(channels, 2 * anchors, 1))
        self.SecondStageFeatureExtractor = region_extractor(settings.train_batch_norm)
        # Only its rate and its mode are used: the loss draws for each image apart.
        self.dropout = nn.Dropout(settings.dropout)
        boxes = 1 if settings.class_agnostic_boxes else classes
        self.SecondStageBoxPredictor = _Predictor(_linear(4 * boxes), _linear(1 + classes))
        convs = _mask_convs(classes, mask) if mask else {}
        for name, conv in convs.items():
            self.SecondStageBoxPredictor.add_module(name, conv)
        self.mask_layers = [f"SecondStageBoxPredictor.{name}" for name in convs]

    def forward(self, images: Tensor) -> Tensor:
        """From pixels of 0 to 255, which it changes, to the feature map."""
        features: Tensor = self.FirstStageFeatureExtractor(images.mul_(2 / 255).sub_(1))
        return features

    def regions(self, features: Tensor, boxes: Tensor, extent: Size) -> Tensor:
        """From images × regions × 4, to the features of all regions."""
        features, settings = widened(features), self.settings
        with per_region():
            crops = crop_and_resize(features, boxes, extent, settings.crop_size)
            pooled = F.max_pool2d(crops, settings.pool_size, settings.pool_stride)
            del crops
            regions: Tensor = self.SecondStageFeatureExtractor(pooled)
        return regions

    @per_region()
    def classify(self, regions: Tensor, dropout: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Logits, with the background first, and deltas, regions × classes × 4. `dropout` has a factor for each."""
        predictor, mean = self.SecondStageBoxPredictor, regions.mean(dim=(2, 3))
        for_classes, for_boxes = (mean, mean) if dropout is None else mean * dropout
        deltas = x_first(predictor.BoxEncodingPredictor(for_boxes)).expand(-1, self.classes, -1)
        return widened(predictor.ClassPredictor(for_classes)), deltas

    @per_region()
    def segment(self, regions: Tensor, classes: Tensor) -> Tensor:
        """Each region's logits for its own class. The first and last rows and columns lie on the box's edges."""
        assert self.mask is not None
        *hidden, last = map(self.get_submodule, self.mask_layers)
        x = F.interpolate(regions, (self.mask.size, self.mask.size), mode="bilinear", align_corners=True)
        for conv in hidden:
            x = conv(x).relu_()
        each = torch.arange(classes.shape[0], device=classes.device)
        return widened(last(x)[:, 0] if self.mask.class_agnostic else last(x)[each, classes])
