"""A user's own augmentation: an Albumentations pipeline, or a function that is called like one."""

from __future__ import annotations

import copy
import inspect
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._engine import Images, Masks, RefusedError
from .seeding import seeded

# The keywords and results of a call: `image`, `bboxes` as pixel xyxy, `labels`, and perhaps `masks`.
Sample = dict[str, Any]
# An image's new boxes, labels and masks.
Change = tuple[list[list[float]], list[int], Masks | None]
# Each thread holds an image's dense masks.
_MOST_THREADS = 8


def _steps(pipeline: Any) -> Iterator[Any]:
    for step in pipeline.transforms:
        yield from _steps(step) if hasattr(step, "transforms") else [step]


class _Pipeline:
    """An Albumentations `Compose`, with any box format and label fields."""

    def __init__(self, pipeline: Any, library: Any) -> None:
        steps = list(_steps(pipeline))
        self._pipeline, self._boxes = pipeline, getattr(pipeline.processors.get("bboxes"), "params", None)
        moving = [each for each in steps if not isinstance(each, (library.ImageOnlyTransform, library.NoOp))]
        if moving and self._boxes is None:
            raise RefusedError(
                f"the transform has {type(moving[0]).__name__}, which may move objects, and no bbox_params; "
                'add bbox_params=A.BboxParams("pascal_voc") to its Compose'
            )
        has_lambda = any(isinstance(each, library.Lambda) for each in steps)
        self.moves = bool(moving) or (has_lambda and self._boxes is not None)
        # A user's step may draw from the global generators, which threads share.
        self.allows_threads = not has_lambda and all(each.__module__.startswith("albumentations.") for each in steps)

    def __call__(self, sample: Sample, seed: int) -> Sample:
        pipeline = copy.deepcopy(self._pipeline) if self.allows_threads else self._pipeline
        # `set_random_seed` would give every step the same draws, so steps with p=0.5 would all apply or none.
        pipeline.set_random_state(np.random.default_rng(seed), random.Random(seed))
        count, shape = len(sample["labels"]), sample["image"].shape[:2]
        if self._boxes is None:
            with_boxes = {}
        else:
            from albumentations.core import bbox_utils  # type: ignore[import-untyped]

            corners = (sample["bboxes"] / np.tile(shape[::-1], 2)).clip(0, 1)
            rows = np.column_stack([corners, np.arange(count)])
            if self._boxes.format != "albumentations":
                rows = bbox_utils.convert_bboxes_from_albumentations(rows, self._boxes.format, shape)
            with_boxes = {"bboxes": rows, **dict.fromkeys(self._boxes.label_fields or (), sample["labels"].tolist())}
        masks = {"masks": sample["masks"]} if count and "masks" in sample else {}
        result = pipeline(image=sample["image"], **with_boxes, **masks)
        if not self.moves or not count:
            return {**sample, "image": result["image"]}
        rows = np.asarray(result["bboxes"], np.float32).reshape(-1, 5)
        if self._boxes and self._boxes.format != "albumentations":
            rows = bbox_utils.convert_bboxes_to_albumentations(rows, self._boxes.format, shape)
        kept = rows[:, 4].round().astype(int)
        objects = {"bboxes": rows[:, :4] * np.tile(shape[::-1], 2), "labels": sample["labels"][kept]}
        return {"image": result["image"], **objects, **{key: np.asarray(result[key])[kept] for key in masks}}


class _Function:
    """It gets those of the keywords that it takes."""

    allows_threads = False

    def __init__(self, function: Callable[..., Sample], has_masks: bool) -> None:
        parameters = inspect.signature(function).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._function = function
        self._keys = [key for key in ("image", "bboxes", "labels", "masks") if takes_any or key in parameters]
        self.moves = self._keys != ["image"]
        if "image" not in self._keys or ("bboxes" in self._keys and has_masks and "masks" not in self._keys):
            raise RefusedError(
                f"the transform takes ({', '.join(parameters)}); it must take `image`, and to move objects also "
                f"`bboxes`, `labels`{' and `masks`' * has_masks}"
            )

    def __call__(self, sample: Sample, seed: int) -> Sample:
        result = self._function(**{key: sample[key] for key in self._keys if key in sample})
        if not isinstance(result, Mapping) or not result.keys() <= set(self._keys):
            found = f"the keys {', '.join(map(str, result))}" if isinstance(result, Mapping) else f"{result!r:.60}"
            raise RefusedError(
                f"the transform returned {found}; return a dict whose keys it takes: {', '.join(self._keys)}"
            )
        return {**sample, **result}


def _checked_image(result: Sample, before: NDArray[np.uint8]) -> NDArray[np.uint8]:
    image = result["image"]
    if not isinstance(image, np.ndarray) or image.dtype != np.uint8:
        raise RefusedError(
            f"the transform returned a {type(image).__name__} of {getattr(image, 'dtype', 'no type')}; return a uint8 "
            "array, and leave out Normalize and ToTensorV2, since anybatch does both"
        )
    if image.shape != before.shape:
        raise RefusedError(
            f"the transform changed an image's shape from {before.shape} to {image.shape}; keep the shape, and "
            "choose the size with imgsz or tile"
        )
    return image


def _checked_objects(result: Sample, shape: tuple[int, ...], classes: int) -> Change:
    """Boxes are clipped to the image. One that has left the image goes, with its label and mask."""
    boxes, labels = np.asarray(result["bboxes"], np.float32), np.asarray(result["labels"])
    masks = result.get("masks")
    if (
        boxes.size != 4 * len(labels)
        or not np.isfinite(boxes).all()
        or len(labels if masks is None else masks) != len(labels)
    ):
        raise RefusedError(
            f"the transform returned bboxes of shape {boxes.shape} with {len(labels)} labels; return four finite "
            f"numbers{' and one mask' * (masks is not None)} for each label"
        )
    if wrong := [label for label in labels.tolist() if label not in range(classes)]:
        raise RefusedError(f"the transform returned the label {wrong[0]!r}; labels are from 0 to {classes - 1}")
    if wrong := [np.shape(mask) for mask in (() if masks is None else masks) if np.shape(mask) != shape]:
        raise RefusedError(f"the transform returned a mask of shape {wrong[0]}; it must be the image's, {shape}")
    boxes = boxes.reshape(-1, 4)
    if wrong := boxes[(boxes[:, 2:] < boxes[:, :2]).any(axis=1)].tolist():
        raise RefusedError(f"the transform returned the box {wrong[0]}; return left, top, right and bottom in pixels")
    boxes = boxes.clip(0, np.tile(shape[::-1], 2))
    seen = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
    drawn = [] if masks is None else [(np.ascontiguousarray(masks[each]) > 0).view(np.uint8) for each in seen]
    compact = None if masks is None else Masks.of_pixels(drawn, shape[1], shape[0])
    return boxes[seen].tolist(), labels[seen].astype(int).tolist(), compact


class Transform:
    """Each image has its own seed, so neither a resume nor the number of devices changes the result."""

    def __init__(self, given: object, classes: int, has_masks: bool) -> None:
        library, self._classes, self._has_masks = sys.modules.get("albumentations"), classes, has_masks
        self._apply: _Pipeline | _Function
        if library and isinstance(given, (library.BaseCompose, library.BasicTransform)):
            self._apply = _Pipeline(given if isinstance(given, library.Compose) else library.Compose([given]), library)
        elif callable(given) and not isinstance(given, (type, torch.nn.Module)):
            self._apply = _Function(given, has_masks)
        else:
            raise RefusedError(f"the transform is {given!r:.60}; give an Albumentations Compose, or a function")

    def __call__(self, images: Images) -> Images:
        """It changes the pixels in place."""
        ends = pairwise(accumulate(images.counts, initial=0))
        pixels, boxes, labels, seeds = images.pixels, images.boxes, images.labels, images.seeds
        work = []
        for index, ((start, stop), (width, height)) in enumerate(zip(ends, images.sizes, strict=True)):
            objects = {"bboxes": boxes[start:stop].copy(), "labels": labels[start:stop].copy()}
            work.append(partial(self._change, images, index, pixels[index, :height, :width], objects, seeds[index]))
        if self._apply.allows_threads:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
                return images.annotated(list(pool.map(lambda change: change(), work)))
        changes = []
        for change, seed in zip(work, seeds, strict=True):
            with seeded(seed, torch.device("cpu")):
                changes.append(change())
        return images.annotated(changes)

    def _change(
        self, images: Images, index: int, pixels: NDArray[np.uint8], objects: Sample, seed: int
    ) -> Change | None:
        (height, width), sample = pixels.shape[:2], {"image": pixels.copy(), **objects}
        if self._has_masks and self._apply.moves:
            masks = images.masks(index, index + 1)[0]
            sample["masks"] = np.ascontiguousarray(masks.dense(np.arange(len(masks)))[:, :height, :width])
        result = self._apply(sample, seed)
        pixels[:] = _checked_image(result, pixels)
        if not self._apply.moves:
            return None
        return _checked_objects(result, (height, width), self._classes)
