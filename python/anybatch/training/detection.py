"""Between the loader's images and a detector, and from what the detector finds to the detections that are scored."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from .._engine import Images, RefusedError, nms
from ..models.base.detector import Candidates, Detector, Found, Loss, run_predict
from ..models.base.model import Recipe
from .inputs import Uploader
from .task import Detections, PredictedMask, Prediction

# The most boxes of one image that go on to NMS, as in Ultralytics.
_CANDIDATES = 30_000
# From the cells of a box's corners to a window of the padded prototypes, with one cell to spare on each side.
_MARGINS = np.array([0, 0, 3, 3])


class Limits(NamedTuple):
    """Which of a detector's boxes are kept."""

    conf: float
    iou: float | None  # `None` for no NMS
    max_det: int
    best_class_only: bool = False

    @classmethod
    def of(cls, recipe: Recipe) -> Limits:
        own = recipe["eval"]
        return cls(own["conf"], own["iou"] if recipe["spec"]["nms"]["enabled"] else None, own["max_det"])

    def confident(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The scores that pass, best first, and their indices."""
        places = (scores > self.conf).nonzero().flatten()
        best, order = scores[places].topk(min(_CANDIDATES, len(places)))
        return best, places[order]

    def survivors(self, boxes: Tensor, scores: Tensor, classes: Tensor) -> tuple[Detections, list[int]]:
        """Of boxes that come best first, those that NMS keeps, and their indices."""
        arrays = boxes.float().cpu().numpy(), scores.float().cpu().numpy(), classes.long().cpu().numpy()
        kept = list(range(len(scores))[: self.max_det]) if self.iou is None else nms(arrays, self.iou, self.max_det)
        return (arrays[0][kept], arrays[1][kept], arrays[2][kept]), kept


def _from_prototypes(
    coefficients: Tensor, prototypes: Tensor, boxes: NDArray[np.float32], extent: tuple[int, int]
) -> list[PredictedMask]:
    """Only the cells around each box. Their logits are moved up by a half, where the engine's threshold lies."""
    # The border's cells are repeated, as bilinear upsampling does.
    padded = F.pad(prototypes.float(), (1, 1, 1, 1), mode="replicate")
    sides = np.array([prototypes.shape[2], prototypes.shape[1]] * 2)
    cell = np.array(extent * 2) / sides
    windows = (np.floor(np.nan_to_num(boxes) / cell).clip(0, sides - 1) + _MARGINS).astype(int)
    grids = [
        torch.tensordot(own.float(), padded[:, top:bottom, left:right], 1)
        for own, (left, top, right, bottom) in zip(coefficients, windows.tolist(), strict=True)
    ]
    # One copy, and so one wait for a GPU.
    flat = torch.cat([padded.new_empty(0), *(grid.flatten() for grid in grids)]).add_(0.5).cpu()
    pieces = zip(((windows - 1) * cell).tolist(), flat.split([grid.numel() for grid in grids]), grids, strict=False)
    return [(rectangle, piece.view(grid.shape).numpy()) for rectangle, piece, grid in pieces]


def _from_candidates(found: Candidates, image: int, limits: Limits, extent: tuple[int, int]) -> Prediction:
    boxes, scores = found.boxes[image], found.scores[image]
    if found.select and limits.iou is not None:
        candidates, classes = found.select(image, limits.conf, limits.iou, limits.max_det)
        best, limits = scores[candidates, classes], limits._replace(iou=None)
    elif limits.best_class_only:
        best, candidates = limits.confident(scores.amax(dim=1))
        classes = scores[candidates].argmax(dim=1)
    else:
        best, places = limits.confident(scores.flatten())
        candidates, classes = places // scores.shape[1], places % scores.shape[1]
    chosen = boxes[candidates] if boxes.dim() == 2 else boxes[candidates, classes]
    detections, kept = limits.survivors(chosen, best, classes)
    if found.prototypes is not None:
        coefficients, prototypes = (each[image] for each in found.prototypes)
        masks = _from_prototypes(coefficients[candidates[kept]], prototypes, detections[0], extent)
        return Prediction(detections, masks, crops_masks=True)
    if found.segment is None:
        return Prediction(detections)
    grids = found.segment(image, chosen[kept], classes[kept]).float().cpu().numpy()
    return Prediction(detections, list(zip(detections[0].tolist(), grids, strict=True)))


def _cropped(mask: Tensor) -> PredictedMask:
    """The part of an image's probabilities that has any pixel of the mask, with a margin for interpolation."""
    inside = mask >= 0.5
    rows, columns = (inside.any(dim=axis).nonzero().flatten().tolist() or [0] for axis in (1, 0))
    left, top = max(columns[0] - 1, 0), max(rows[0] - 1, 0)
    grid = mask[top : rows[-1] + 2, left : columns[-1] + 2].float().cpu().contiguous().numpy()
    return (left, top, left + grid.shape[1], top + grid.shape[0]), grid


def _from_dict(found: Mapping[str, Tensor], size: tuple[int, int], limits: Limits, has_masks: bool) -> Prediction:
    # A box that is NaN is no detection.
    best, places = limits.confident(found["scores"].masked_fill(found["boxes"].isnan().any(dim=1), -1))
    detections, kept = limits.survivors(found["boxes"][places], best, found["labels"][places])
    if not has_masks:
        return Prediction(detections)
    masks, (width, height) = found["masks"], size
    masks = masks[:, 0] if masks.dim() == 4 else masks
    return Prediction(detections, [_cropped(masks[index, :height, :width]) for index in places[kept].tolist()])


def predictions_of(
    found: Found,
    sizes: Sequence[tuple[int, int]],
    limits: Limits,
    has_masks: bool = False,
    extent: tuple[int, int] | None = None,
) -> Iterator[Prediction]:
    """`extent` is the tensor's width and height, if the images are padded."""
    for image, size in enumerate(sizes):
        if isinstance(found, Candidates):
            yield _from_candidates(found, image, limits, extent or size)
        else:
            yield _from_dict(found[image], size, limits, has_masks)


def _fault_in_dict(found: object, pixels: torch.Size, classes: int, has_masks: bool) -> str | None:
    keys = ["boxes", "scores", "labels", *["masks"] * has_masks]
    if not isinstance(found, Mapping) or not all(isinstance(found.get(key), Tensor) for key in keys):
        return f"returned {found!r:.80} for an image; return a dict with the tensors {', '.join(keys)}"
    count, labels = found["scores"].numel(), found["labels"]
    shapes: dict[str, list[tuple[int, ...]]] = {"boxes": [(count, 4)], "scores": [(count,)], "labels": [(count,)]}
    shapes["masks"] = [(count, *pixels), (count, 1, *pixels)]
    for key in keys:
        if found[key].shape not in shapes[key]:
            return (
                f"returned `{key}` of shape {tuple(found[key].shape)}; with {count} scores it must be {shapes[key][0]}"
            )
    if wrong := labels[(labels < 0) | (labels >= classes) | (labels != labels.long())].tolist():
        return f"returned the label {wrong[0]}; labels are whole numbers from 0 to {classes - 1}, with no background"
    return _fault_in_scores(found["scores"])


def _fault_in_scores(scores: Tensor) -> str | None:
    if wrong := scores[(scores < 0) | (scores > 1)][:1].tolist():
        return f"returned the score {wrong[0]:.3g}; scores are from 0 to 1, so apply a sigmoid or a softmax"
    return None


def _fault_in(found: object, images: torch.Size, classes: int, has_masks: bool) -> str | None:
    """What is wrong with the result of a user's `predict`."""
    if isinstance(found, Candidates):
        boxes, scores = found.boxes.shape, found.scores.shape
        fits = len(scores) == 3 and scores[::2] == (images[0], classes) and boxes in [(*scores[:2], 4), (*scores, 4)]
        if fits and (found.segment or found.prototypes or not has_masks):
            return _fault_in_scores(found.scores)
        return (
            f"returned Candidates with boxes {tuple(boxes)} and scores {tuple(scores)}; they must be "
            f"({images[0]}, K, 4) and ({images[0]}, K, {classes}){', with `segment`' * has_masks}"
        )
    if not isinstance(found, Sequence) or len(found) != images[0]:
        return f"returned {found!r:.80}; return a list with one dict per image"
    return next(filter(None, (_fault_in_dict(each, images[2:], classes, has_masks) for each in found)), None)


class Detection:
    """The task of detection, and of instance segmentation."""

    def __init__(self, detector: Detector, upload: Uploader, recipe: Recipe) -> None:
        self._detector, self._upload = detector, upload
        self._classes, self._has_masks = len(recipe["classes"]), recipe["spec"]["task"] == "instance-segmentation"
        self._limits, self._deploys_best_class = Limits.of(recipe), recipe["spec"]["nms"]["best_class_only"]

    def loss(self, images: Images, start: int, stop: int, group: int) -> Loss:
        # Padding belongs to the group: a micro-batch padded by itself would see other anchors and other borders.
        first = (images.first + start) // group * group
        extent, objects = images.extent(first, first + group), images.all_counts[first : first + group]
        targets = [each._replace(group_objects=objects) for each in self._upload.targets(images, start, stop)]
        # With no name for the pixels here, a detector can free them.
        return self._detector.loss(self._upload.pixels(images, start, stop, extent), targets)

    def predict(self, images: Images, is_worst_case: bool) -> Iterator[Prediction]:
        model, conf = self._detector, -1.0 if is_worst_case else self._limits.conf
        limits = self._limits._replace(conf=conf, best_class_only=images.best_class_only)
        # No image is padded for another's sake, so the scores do not depend on how many are predicted at once.
        for extent, run in groupby(range(len(images.counts)), lambda image: images.extent(image, image + 1)):
            alike = list(run)
            start, stop = alike[0], alike[-1] + 1
            pixels, sizes = self._upload.pixels(images, start, stop, extent), images.sizes[start:stop]
            found = run_predict(model, pixels, sizes)
            if fault := _fault_in(found, pixels.shape, self._classes, self._has_masks):
                raise RefusedError(f"{type(model).__name__}.predict {fault}")
            predictions = list(predictions_of(found, sizes, limits, self._has_masks, extent))
            if isinstance(found, Candidates) and self._deploys_best_class and not limits.best_class_only:
                boxes_only = Candidates(found.boxes, found.scores)
                deployed = predictions_of(boxes_only, sizes, limits._replace(best_class_only=True))
                pairs = zip(predictions, deployed, strict=True)
                predictions = [each._replace(deployed=own.detections) for each, own in pairs]
            if images.wants_loss and isinstance(found, Candidates) and found.losses:
                losses = found.losses(self._upload.targets(images, start, stop))
                predictions = [each._replace(terms=terms) for each, terms in zip(predictions, losses, strict=True)]
            yield from predictions
            del pixels, found
