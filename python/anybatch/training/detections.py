"""From a detector's candidates to the detections that are scored."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from .._engine import suppress
from ..models.detector import Candidates

# The most boxes of one image that go on to suppression, as in Ultralytics.
_CANDIDATES = 30_000

# Boxes, scores and classes, best first; and detections × side × side probabilities, if there are masks.
Detections = tuple[tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.int64]], NDArray[np.float32]]


def detections_of(found: Candidates, *, conf: float, iou: float, max_det: int) -> Iterator[Detections]:
    for image, (boxes, scores) in enumerate(zip(found.boxes, found.scores, strict=True)):
        best, places = scores.flatten().topk(min(_CANDIDATES, scores.numel()))
        best, places = best[best > conf], places[best > conf]
        candidates, classes = places // scores.shape[1], places % scores.shape[1]
        chosen = boxes[candidates] if boxes.dim() == 2 else boxes[candidates, classes]
        arrays = chosen.float().cpu().numpy(), best.float().cpu().numpy(), classes.cpu().numpy()
        kept = suppress(arrays, iou, max_det)
        masks = found.segment(image, chosen[kept], classes[kept]) if found.segment else torch.empty(0, 0, 0)
        yield (arrays[0][kept], arrays[1][kept], arrays[2][kept]), masks.float().cpu().numpy()
