"""R-CNN for one image, from pixels to final detections, in operations that ONNX has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torchvision.ops import nms  # type: ignore[import-untyped]

from ..base.export import Exported, ExportRequest
from ..base.model import Recipe
from ..base.onnx import Signature, traced
from .anchors import anchors_of
from .boxes import clipped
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


class _Nms(torch.autograd.Function):
    """ONNX's NonMaxSuppression, on sets × boxes × 4 and sets × 1 × boxes. A row of the result is a set, 0 and a box."""

    @staticmethod
    def forward(_context: object, boxes: Tensor, scores: Tensor, most: int, iou: float, above: float) -> Tensor:
        rows = []
        for index, (own_boxes, own_scores) in enumerate(zip(boxes, scores[:, 0], strict=True)):
            kept = nms(own_boxes, own_scores, iou)[:most]
            kept = kept[own_scores[kept] > above]
            rows.append(torch.stack([torch.full_like(kept, index), torch.zeros_like(kept), kept], dim=1))
        return torch.cat(rows)

    @staticmethod
    def symbolic(graph: Any, boxes: object, scores: object, most: int, iou: float, above: float) -> Any:
        limits = (graph.op("Constant", value_t=torch.tensor([value])) for value in (most, float(iou), float(above)))
        return graph.op("NonMaxSuppression", boxes, scores, *limits)


def _survivors(boxes: Tensor, scores: Tensor, most: int, iou: float, above: float) -> tuple[Tensor, Tensor]:
    """The set and the index of each, among boxes that compete only within their set."""
    rows = _Nms.apply(boxes, scores[:, None], most, iou, above).reshape(-1, 3)
    return rows[:, 0], rows[:, 2]


def _best(scores: Tensor, most: int) -> Tensor:
    return scores.sort(descending=True).indices[:most]


def _with_spare(rows: Tensor) -> Tensor:
    """Runtimes fail in some layers when there are no regions at all, so one more goes through, and is dropped."""
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])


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
            has_area = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
            limits = rpn.settings.proposals, rpn.settings.nms_iou, _UNUSABLE
            _, kept = _survivors(boxes[None], logits.masked_fill(~has_area, _UNUSABLE)[None], *limits)
            all_boxes.append(boxes[kept])
            all_logits.append(logits[kept])
        return torch.cat(all_boxes)[_best(torch.cat(all_logits), rpn.settings.proposals)]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps, heads = self._maps(images), self.network.roi_heads
        regions = _with_spare(self._proposals(maps))
        logits, deltas = heads.box_predictor(heads.box_head(pool(maps, [regions], BOX_CROP_SIDE)))
        boxes = clipped(REGION_CODER.decode(deltas, regions[:, None]), self._size)[:-1].transpose(0, 1)
        scores = logits.softmax(dim=1)[:-1, :-1].transpose(0, 1)
        classes, kept = _survivors(boxes, scores, *self._limits)
        best = _best(scores[classes, kept], self._limits[0])
        classes, kept = classes[best], kept[best]
        found = boxes[classes, kept], scores[classes, kept], classes
        if heads.mask_head is None:
            return found
        crops = pool(maps, [_with_spare(found[0])], MASK_CROP_SIDE)
        return *found, heads.mask_head(crops, _with_spare(classes)).sigmoid()[:-1]


def as_onnx(model: FasterRcnn, request: ExportRequest, recipe: Recipe) -> Exported:
    """The input's sides are multiples of the backbone's stride."""
    assert request.size is not None
    outputs = ["boxes", "scores", "labels", *["masks"] * (model.network.roi_heads.mask_head is not None)]
    signature = Signature("images", outputs, std=1, oldest_opset=_OLDEST_OPSET, rows="detections")
    limits = {key: recipe["eval"][key] for key in ("conf", "iou", "max_det")}
    return Exported(traced(_Graph(model, request.size, **limits), signature, request, {}))
