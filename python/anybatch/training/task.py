"""What the trainer asks of a task, and what a task gives the engine for one image."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .._engine import Images
from ..models.base.detector import Loss
from ..step.core.terms import Terms

# Boxes, scores and classes, best first.
Detections = tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.int64]]
# A rectangle, as left, top, right and bottom, and a grid of probabilities that is stretched over it.
PredictedMask = tuple[Sequence[float], NDArray[np.float32]]
# A term's name, total, count and least count.
LossTerm = tuple[str, float, float, float]


class Prediction(NamedTuple):
    detections: Detections | None = None
    masks: Sequence[PredictedMask] = ()
    image: NDArray[np.uint8] | None = None  # H×W×3
    crops_masks: bool = False  # whether each mask is cut to its detection's box
    loss: Sequence[LossTerm] = ()
    deployed: Detections | None = None  # what `predict` would give, if that is not `detections`
    terms: Terms | None = None  # `loss` as tensors, if the forward pass that predicted gave it


class Task(Protocol):
    def loss(self, images: Images, start: int, stop: int, group: int) -> Loss:
        """Of the images from `start` to `stop`, in a batch whose groups have `group` images."""

    def predict(self, images: Images, is_worst_case: bool) -> Iterator[Prediction]:
        """In the worst case, no confidence threshold applies."""
