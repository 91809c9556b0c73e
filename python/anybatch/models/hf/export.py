"""A detector of transformers, as a folder that `from_pretrained` opens, or as ONNX."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..base.export import Exported, ExportRequest, Size
from ..base.model import Recipe
from ..base.onnx import traced_predictions
from . import source


def _resizing(pads: bool, request: ExportRequest, recipe: Recipe) -> dict[str, object]:
    """The image processor's settings that resize an image as evaluation does."""
    if recipe["min_size"]:
        return {"size": {"shortest_edge": max(recipe["min_size"]), "longest_edge": recipe["max_size"]}}
    if request.trained_size is None:
        return {"do_resize": False}
    keys = ("max_width", "max_height") if pads else ("width", "height")
    return {"size": dict(zip(keys, request.trained_size, strict=True))}


def as_folder(detector: Any, request: ExportRequest, recipe: Recipe) -> Exported:
    settings = {key: value for key, value in detector.processor.items() if key != "size"}
    kind = getattr(source.library(), f"{detector.kind.processor}ImageProcessor")
    with tempfile.TemporaryDirectory() as folder, source.quiet():
        kind(**settings, **_resizing(detector.kind.pads, request, recipe)).save_pretrained(folder)
        detector.network.save_pretrained(folder)
        texts = [(file.name, file.read_text("utf-8")) for file in sorted(Path(folder).glob("*.json"))]
        return Exported(Path(folder, request.path.name).read_bytes(), texts=texts)


def _at_constant_shapes(points: Callable[..., Any], shapes: Sequence[Size], *args: Any, **kwargs: Any) -> Any:
    return points([(int(height), int(width)) for height, width in shapes], *args, **kwargs)


def as_onnx(detector: Any, request: ExportRequest) -> Exported:
    assert request.size is not None
    width, height = request.size
    for layer in detector.network.modules():
        # ONNX has no antialiased resizing at these opsets. At one input size, the position embeddings are constants.
        if hasattr(layer, "interpolate_pos_encoding"):
            patches = torch.empty(1, 1 + width * height // layer.patch_size**2, layer.position_embeddings.shape[2])
            resized = layer.interpolate_pos_encoding(patches, height, width).detach()
            layer.interpolate_pos_encoding = lambda *_, resized=resized: resized
        # With traced sides, its `linspace` would be written in float64, which onnxruntime cannot sample with.
        if hasattr(layer, "get_reference_points"):
            layer.get_reference_points = partial(_at_constant_shapes, layer.get_reference_points)
    with source.quiet():
        return traced_predictions(detector, detector.predict, False, request)
