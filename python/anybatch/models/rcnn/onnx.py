"""R-CNN for one image, from pixels to final detections, in operations that ONNX has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..base.export import Exported, ExportRequest
from ..base.model import Recipe
from ..base.onnx import Signature, traced
from ..two_stage.boxes import clipped, has_area
from ..two_stage.nms import best_first, survivors, with_spare
from .anchors import anchors_of
from .fpn import LEVELS
from .mask_head import MASK_CROP_SIDE
from .pooling import pool
from .roi_heads import BOX_CROP_SIDE, REGION_CODER
from .rpn import ANCHOR_CODER

if TYPE_CHECKING:
    from .faster import FasterRcnn

# Before this, RoiAlign samples half a pixel away from where Detectron2's does.
_OLDEST_OPSET = 16
# Below every logit.
_UNUSABLE = torch.finfo(torch.float32).min


class _Graph(nn.Module):
    def __init__(self, model: FasterRcnn, size: tuple[int, int], *, conf: float, iou: float, max_det: int) -> None:
        super().__init__()
        self.network, self._candidates = model.network, model.candidates_in_evaluation
        self._size, self._limits = size, (max_det, iou, conf)
        width, height = size
        maps = [torch.empty(0, 0, -(-height >> level), -(-width >> level)) for level in LEVELS]
        anchors = anchors_of(maps, model.anchor_scale, torch.float32)
        self._anchors = anchors.boxes.split(anchors.counts)

    def _maps(self, images: Tensor) -> list[Tensor]:
        pixels = self.network.pixels
        mean, std = (torch.tensor(values)[:, None, None] for values in (pixels.mean, pixels.std))
        normalised = ((images[:, [2, 1, 0]] if pixels.bgr else images) - mean) / std
        maps: list[Tensor] = self.network.backbone(normalised)
        return maps

    def _proposals(self, maps: Sequence[Tensor]) -> Tensor:
        rpn, all_boxes, all_logits = self.network.proposal_generator, [], []
        for features, anchors in zip(maps, self._anchors, strict=True):
            logits, deltas = rpn.rpn_head(features)
            logits, best = logits[0].topk(min(self._candidates, len(anchors)))
            boxes = clipped(ANCHOR_CODER.decode(deltas[0][best], anchors[best]), self._size)
            limits = rpn.settings.proposals, rpn.settings.nms_iou, _UNUSABLE
            _, kept = survivors(boxes[None], logits.masked_fill(~has_area(boxes), _UNUSABLE)[None], *limits)
            all_boxes.append(boxes[kept])
            all_logits.append(logits[kept])
        return torch.cat(all_boxes)[best_first(torch.cat(all_logits), rpn.settings.proposals)]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps, heads = self._maps(images), self.network.roi_heads
        regions = with_spare(self._proposals(maps))
        logits, deltas = heads.box_predictor(heads.box_head(pool(maps, [regions], BOX_CROP_SIDE)))
        boxes = clipped(REGION_CODER.decode(deltas, regions[:, None]), self._size)[:-1].transpose(0, 1)
        scores = logits.softmax(dim=1)[:-1, :-1].transpose(0, 1)
        classes, kept = survivors(boxes, scores, *self._limits)
        best = best_first(scores[classes, kept], self._limits[0])
        classes, kept = classes[best], kept[best]
        found = boxes[classes, kept], scores[classes, kept], classes
        if heads.mask_head is None:
            return found
        crops = pool(maps, [with_spare(found[0])], MASK_CROP_SIDE)
        return *found, heads.mask_head(crops, with_spare(classes)).sigmoid()[:-1]


def as_onnx(model: FasterRcnn, request: ExportRequest, recipe: Recipe) -> Exported:
    """The input's sides are multiples of the backbone's stride."""
    assert request.size is not None
    outputs = ["boxes", "scores", "labels", *["masks"] * (model.network.roi_heads.mask_head is not None)]
    signature = Signature("images", outputs, std=1, oldest_opset=_OLDEST_OPSET, rows="detections")
    limits = {key: recipe["eval"][key] for key in ("conf", "iou", "max_det")}
    return Exported(traced(_Graph(model, request.size, **limits), signature, request, {}))
