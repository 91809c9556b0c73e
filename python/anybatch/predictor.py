"""A trained detector for a program: images in, arrays out."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray

from . import _engine
from ._images import Image, as_rgb, is_one, is_path
from .models.base.detector import Detector
from .step.devices import choose
from .training.detection import Detection
from .training.inference import trained_model
from .training.inputs import Uploader
from .training.task import Prediction

# Images or windows at once. More gain a GPU little, and gain a CPU nothing.
_CPU_BATCH, _GPU_BATCH = 1, 8


@dataclass(frozen=True, eq=False)
class Detections:
    """One image's objects, best first, in the image's own pixels."""

    boxes: NDArray[np.float32]  # objects × 4: left, top, right, bottom
    scores: NDArray[np.float32]
    labels: NDArray[np.int64]  # indices into `Predictor.classes`
    names: NDArray[np.str_]  # each object's class name
    masks: NDArray[np.bool_] | None  # objects × height × width, if the model has masks

    def __len__(self) -> int:
        return len(self.scores)


def _device_name(device: str | int | torch.device | None) -> str:
    if device is None:
        return "cuda:0" if torch.cuda.is_available() else "cpu"
    name = {"cuda": "cuda:0"}.get(str(device), f"cuda:{device}" if str(device).isdigit() else str(device))
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and index.isdigit() and int(index) < torch.cuda.device_count()):
        raise _engine.RefusedError(
            f"there is no device {device!r}; PyTorch sees {torch.cuda.device_count()} GPUs, so give an index or 'cpu'"
        )
    return name


class Predictor:
    """Call it on an RGB array, a PIL image or a path, or on a list of them. `Run.predictor` makes one.

    Threads may share it. They resize their images at the same time, and take turns on the model.
    """

    def __init__(self, engine: _engine.Predictor, device: str | int | torch.device | None) -> None:
        recipe: dict[str, Any] = json.loads(engine.recipe)
        self._engine, self._device, self._lock = engine, choose(_device_name(device)), threading.Lock()
        self.classes: list[str] = recipe["classes"]
        self._names, self._bands = np.array(self.classes), recipe["bands"]
        self._has_masks = recipe["spec"]["task"] == "instance-segmentation"
        model = trained_model(recipe)
        assert isinstance(model, Detector)
        model.fuse_for_inference()
        model.saved_module().to(self._device.torch)
        layout = torch.contiguous_format
        if model.allows_channels_last:
            # It is only a CPU's BatchNorm in training that is too coarse in this layout.
            layout = torch.channels_last if self._device.unified else self._device.memory_format("fp32")
            model.saved_module().to(memory_format=layout)
        self._task = Detection(model, Uploader.of(recipe, self._device, torch.float32, layout), recipe)
        self._on_device = self._device.as_current()

    @overload
    def __call__(self, images: list[Image] | tuple[Image, ...]) -> list[Detections]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, images: object) -> Detections: ...
    def __call__(self, images: Any) -> Detections | list[Detections]:
        return next(self._found([images])) if is_one(images) else list(self._found(images))

    def _found(self, images: Iterable[Image]) -> Iterator[Detections]:
        given = [each if is_path(each) else as_rgb(each, self._bands) for each in images]
        batch = _CPU_BATCH if self._device.torch.type == "cpu" else _GPU_BATCH
        for boxes, scores, labels, masks in self._engine.find(given, batch, self._predict):
            yield Detections(boxes, scores, labels, self._names[labels], masks if self._has_masks else None)

    def _predict(self, images: _engine.Images) -> list[Prediction]:
        # The caller's autocast would put boxes pixels out.
        no_autocast = torch.autocast(self._device.torch.type, enabled=False)
        with self._lock, self._on_device(), no_autocast, torch.inference_mode():
            return list(self._task.predict(images, False))
