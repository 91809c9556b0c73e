"""SSD's loss and predictions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...step.core.terms import Mean, Terms
from ...weights.files import WeightsFile
from ..base.detector import Candidates, Detector, Target
from ..base.export import Exported, ExportRequest
from ..base.model import ClassLayer, Recipe
from . import weights
from .network import LEVELS, PIXEL_MEAN, PIXEL_STD, PRIORS_PER_CELL, Network
from .priors import check_size, decode, match, priors


class Ssd(Detector):
    freezes_statistics = False
    allows_channels_last = True

    def __init__(self, classes: int, *, box: float, cls: float, match_iou: float, neg_pos_ratio: float) -> None:
        super().__init__()
        self.network = Network(classes)
        self._box_gain, self._class_gain = box, cls
        self._match_iou, self._neg_pos_ratio = match_iou, neg_pos_ratio

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Ssd:
        if (trained := recipe.get("trained_size")) and (size := recipe["size_limit"]):
            check_size(tuple(trained), tuple(size))
        return cls(len(recipe["classes"]), **recipe["loss"])

    def saved_module(self) -> nn.Module:
        return self.network

    def backbone_names(self) -> Sequence[str]:
        return ["base_net"]

    def class_output_layers(self) -> Sequence[ClassLayer]:
        names = (f"classification_headers.{level}" for level in range(LEVELS))
        return [ClassLayer(name, repeats=PRIORS_PER_CELL, background="first") for name in names]

    def adapt_weights(self, file: WeightsFile) -> WeightsFile:
        return weights.adapted(file)

    @classmethod
    def recognise_weights(cls, tensors: Mapping[str, Tensor]) -> str | None:
        return "ssd-mobilenet" if any(name.startswith("base_net.") for name in tensors) else None

    def export_as(self, request: ExportRequest, recipe: Recipe) -> Exported:
        from .export import as_checkpoint, as_onnx

        return (as_onnx if request.format == "onnx" else as_checkpoint)(self.network, request)

    def _run(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Logits, offsets and priors in the images' type, whatever autocast does, and what scales shares to pixels."""
        height, width = images.shape[2:]
        outputs = self.network(images.sub_(PIXEL_MEAN).div_(PIXEL_STD))
        logits, offsets = (output.to(images.dtype) for output in outputs)
        centred = priors(width, height, images.dtype, images.device)
        return logits, offsets, centred, images.new_tensor([width, height] * 2)

    def loss(self, images: Tensor, targets: Sequence[Target]) -> Terms:
        logits, offsets, centred, extent = self._run(images)
        matches = [match(each.boxes / extent, each.labels, centred, self._match_iou) for each in targets]
        labels, wanted = (torch.stack(each) for each in zip(*matches, strict=True))
        positive = labels > 0
        errors = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
        # Hard negatives are mined image by image, so an image with no objects adds no loss.
        order = errors.detach().masked_fill(positive, -math.inf).argsort(dim=1, descending=True, stable=True)
        mined = order.argsort(dim=1) < positive.sum(dim=1, keepdim=True) * self._neg_pos_ratio
        distance = F.smooth_l1_loss(offsets, wanted, reduction="none").sum(dim=2)
        count = positive.sum()
        return {
            "box_loss": Mean(self._box_gain * (distance * positive).sum(), count),
            "cls_loss": Mean(self._class_gain * (errors * (positive | mined)).sum(), count),
        }

    def predict(self, images: Tensor) -> Candidates:
        logits, offsets, centred, extent = self._run(images)
        return Candidates(decode(offsets, centred) * extent, logits.softmax(dim=2)[..., 1:])
