"""NMS within sets of boxes, which runs in PyTorch and in an ONNX file alike."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._engine import nms


class _Nms(torch.autograd.Function):
    """ONNX's NonMaxSuppression, on sets × boxes × 4 and sets × 1 × boxes. A row of the result is a set, 0 and a box."""

    @staticmethod
    def forward(_context: object, boxes: Tensor, scores: Tensor, most: int, iou: float, above: float) -> Tensor:
        # Ranking in float32, first come first, keeps float64's rounding from choosing among equal scores.
        ranked, order = scores[:, 0].float().sort(descending=True, stable=True)
        table = torch.cat([boxes.float().take_along_dim(order[:, :, None], dim=1), ranked[:, :, None]], dim=2)
        rows = []
        # One copy, and so one wait for a GPU. The engine's NMS stops at `most`, where torchvision's goes through all.
        for index, own in enumerate(table.cpu().numpy()):
            passing = own[: np.count_nonzero(own[:, 4] > above)]
            candidates = passing[:, :4].copy(), passing[:, 4].copy(), np.zeros(len(passing), np.int64)
            rows += [(index, 0, rank) for rank in nms(candidates, iou, most)]
        found = torch.tensor(rows, dtype=torch.int64, device="cpu").reshape(-1, 3).to(boxes.device)
        found[:, 2] = order[found[:, 0], found[:, 2]]
        return found

    @staticmethod
    def symbolic(graph: Any, boxes: object, scores: object, most: int, iou: float, above: float) -> Any:
        limits = (graph.op("Constant", value_t=torch.tensor([value])) for value in (most, float(iou), float(above)))
        return graph.op("NonMaxSuppression", boxes, scores, *limits)


def survivors(boxes: Tensor, scores: Tensor, most: int, iou: float, above: float) -> tuple[Tensor, Tensor]:
    """The set and the index of each, by set and then best first. Each set keeps `most`, with scores `above`."""
    rows = _Nms.apply(boxes, scores[:, None], most, iou, above).reshape(-1, 3)
    return rows[:, 0], rows[:, 2]


def best_first(scores: Tensor, most: int) -> Tensor:
    return scores.sort(descending=True).indices[:most]


def with_spare(rows: Tensor) -> Tensor:
    """ONNX runtimes fail in some layers when NMS leaves nothing, so one more row goes through, and is dropped."""
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
