"""Between the loader's images and a detector, and from its candidates to the detections that are scored."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from .._engine import Images, suppress
from ..models.detector import Candidates, Detector
from ..step.core.terms import Terms
from .inputs import Uploader

# The most boxes of one image that go on to suppression, as in Ultralytics.
_CANDIDATES = 30_000

# Boxes, scores and classes, best first; and detections × side × side probabilities, if there are masks.
Detections = tuple[tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.int64]], NDArray[np.float32]]


def detections_of(
    found: Candidates, *, conf: float, iou: float, max_det: int, best_class_only: bool = False
) -> Iterator[Detections]:
    for image, (boxes, scores) in enumerate(zip(found.boxes, found.scores, strict=True)):
        if best_class_only:
            top, likeliest = scores.max(dim=1, keepdim=True)
            scores = torch.zeros_like(scores).scatter_(1, likeliest, top)
        best, places = scores.flatten().topk(min(_CANDIDATES, scores.numel()))
        best, places = best[best > conf], places[best > conf]
        candidates, classes = places // scores.shape[1], places % scores.shape[1]
        chosen = boxes[candidates] if boxes.dim() == 2 else boxes[candidates, classes]
        arrays = chosen.float().cpu().numpy(), best.float().cpu().numpy(), classes.cpu().numpy()
        kept = suppress(arrays, iou, max_det)
        masks = found.segment(image, chosen[kept], classes[kept]) if found.segment else torch.empty(0, 0, 0)
        yield (arrays[0][kept], arrays[1][kept], arrays[2][kept]), masks.float().cpu().numpy()


class Detecting:
    def __init__(self, detector: Detector, upload: Uploader, recipe: Mapping[str, Any]) -> None:
        self._detector, self._upload, self._group, self._settings = detector, upload, recipe["group"], recipe["eval"]

    def loss(self, images: Images, start: int, stop: int) -> Terms:
        # Padding belongs to the group: a micro-batch padded by itself would see other anchors and other borders.
        first = (images.first + start) // self._group * self._group
        extent, targets = images.extent(first, first + self._group), self._upload.targets(images, start, stop)
        # With no name for the pixels here, a detector can free them.
        return self._detector.loss(self._upload.pixels(images, start, stop, extent), targets)

    def predict(self, network: nn.Module, images: Images, fills_every_place: bool) -> Iterator[Detections]:
        hardest = {"conf": -1.0} if fills_every_place else {}
        settings = self._settings | {"best_class_only": images.best_class_only} | hardest
        # No image is padded for another's sake, so the scores do not depend on how many are predicted at once.
        for extent, run in groupby(range(len(images.counts)), lambda image: images.extent(image, image + 1)):
            alike = list(run)
            start, stop = alike[0], alike[-1] + 1
            pixels = self._upload.pixels(images, start, stop, extent)
            yield from detections_of(self._detector.predict(network, pixels, images.sizes[start:stop]), **settings)
            del pixels
