"""A run's weights in the form for deployment, or for the tool that its model comes from."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .. import models
from .._engine import RefusedError
from ..models.detector import Model
from ..models.rcnn import FasterRcnn
from ..models.ssd import Ssd
from ..models.yolo import Yolo
from ..step.core.precision import computing_at
from ..weights import load
from . import detectron2, rcnn, ssd, yolo
from .outputs import Exported, saved_by_pytorch


def _trained(recipe: Mapping[str, Any]) -> Model:
    """On the CPU in float32, whatever it was trained on."""
    model = models.build(recipe)
    if fresh := load(model, recipe["weights"], recipe["classes"]).fresh:
        raise RefusedError(f"{recipe['weights']} lacks {fresh[0]}; restore the run's own weights and recipe.toml")
    model.network.eval()
    return model


def serialise(
    recipe: Mapping[str, Any], format: str, path: str, size: tuple[int, int] | None, opset: int | None
) -> Exported:
    """The weights that the recipe names. The arguments are those of the engine's `Export`, which has checked them."""
    with torch.random.fork_rng(devices=[]), computing_at("fp32", torch.device("cpu")), torch.no_grad():
        match _trained(recipe), format:
            case Ssd() as model, "onnx" if size:
                return Exported(ssd.as_onnx(model, size, opset))
            case Yolo() as model, "onnx" if size:
                return Exported(yolo.as_onnx(model, recipe, size, opset))
            case FasterRcnn() as model, "onnx" if size:
                return Exported(rcnn.as_onnx(model, recipe, size, opset))
            case Ssd() as model, "pytorch-ssd":
                return Exported(saved_by_pytorch(model.network.state_dict()))
            case Yolo() as model, "ultralytics":
                return Exported(yolo.as_checkpoint(model, recipe, size))
            case FasterRcnn() as model, "detectron2":
                return detectron2.as_checkpoint(model, recipe, Path(path), size)
    raise ValueError(f"{recipe['model']} has no {format} form")
