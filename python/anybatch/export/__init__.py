"""Writes a run's weights for deployment, or for the tool that its model comes from."""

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
from ..step.precision import computing_at
from ..weights import load
from . import detectron2, rcnn, ssd, yolo
from .outputs import Export, save


def _trained(recipe: Mapping[str, Any]) -> Model:
    """On the CPU in float32, whatever it was trained on."""
    model = models.build(recipe)
    if fresh := load(model, recipe["weights"], recipe["classes"]).fresh:
        raise RefusedError(f"{recipe['weights']} lacks {fresh[0]}; restore the run's own weights and recipe.toml")
    model.network.eval()
    return model


def _export(
    recipe: Mapping[str, Any], format: str, path: Path, size: tuple[int, int] | None, opset: int | None
) -> Export:
    match _trained(recipe), format:
        case _, "onnx" if size is None:
            raise RefusedError("an ONNX file takes images of one size; pass --imgsz WxH")
        case Ssd() as model, "onnx" if size:
            return ssd.as_onnx(model, recipe, size, opset)
        case Yolo() as model, "onnx" if size:
            return yolo.as_onnx(model, recipe, size, opset)
        case FasterRcnn() as model, "onnx" if size:
            return rcnn.as_onnx(model, recipe, size, opset)
        case Ssd() as model, "pytorch-ssd":
            return ssd.as_checkpoint(model, recipe)
        case Yolo() as model, "ultralytics":
            return yolo.as_checkpoint(model, recipe, path)
        case FasterRcnn() as model, "detectron2":
            return detectron2.as_checkpoint(model, recipe, path)
    raise RefusedError(f"a {recipe['model']} model cannot be exported with --format {format}")


def write(
    recipe: Mapping[str, Any], format: str, path: str, size: tuple[int, int] | None, opset: int | None
) -> list[str]:
    """Exports the weights that the recipe names. Returns the files written, `path` first.

    `size`, a width and a height, and `opset` are for ONNX.
    """
    with torch.random.fork_rng(devices=[]), computing_at("fp32", torch.device("cpu")), torch.no_grad():
        return save(_export(recipe, format, Path(path), size, opset), Path(path))
