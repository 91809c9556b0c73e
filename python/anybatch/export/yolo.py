"""YOLO, in the two forms that `ultralytics.YOLO` opens."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .._engine import RefusedError
from ..models.yolo import Yolo
from ..weights import warn
from .outputs import Export, labels, saved_by_pytorch
from .sizes import STRIDE, padded, trained_size
from .tracing import Signature, traced


class _Graph(nn.Module):
    def __init__(self, model: Yolo) -> None:
        super().__init__()
        self.network = model.network

    def forward(self, images: Tensor) -> Tensor:
        decoded: Tensor = self.network(images)[0]
        return decoded


def as_onnx(model: Yolo, recipe: Mapping[str, Any], size: tuple[int, int], opset: int | None) -> Export:
    width, height = padded(size)
    if (width, height) != size:
        warn(f"the input is {width}x{height}, since YOLO's sides are multiples of {STRIDE}; pad images to that")
    # Ultralytics reads each of these as a Python literal.
    metadata = {"task": "detect", "stride": STRIDE, "batch": 1, "channels": 3, "imgsz": [height, width]}
    metadata["names"] = dict(enumerate(recipe["classes"]))
    properties = {key: str(value) for key, value in metadata.items()}
    content = traced(_Graph(model), Signature("images", ("output0",)), (width, height), opset, properties)
    return Export(content, labels(recipe["classes"]))


def as_checkpoint(model: Yolo, recipe: Mapping[str, Any], path: Path) -> Export:
    if path.suffix != ".pt":
        raise RefusedError(f"Ultralytics opens a checkpoint only if its name ends in .pt, which {path} does not")
    arguments: dict[str, object] = {"task": "detect"}
    if size := trained_size(recipe):
        width, height = padded(size)
        arguments["imgsz"] = width if width == height else [height, width]
    else:
        warn("this run kept each image's own size, which Ultralytics cannot; give it imgsz, or it takes 640")
    network: Any = model.network
    network.names, network.nc, network.args = dict(enumerate(recipe["classes"])), len(recipe["classes"]), arguments
    # The layout was read from this machine's copy, whose path means nothing elsewhere.
    network.yaml["yaml_file"] = f"{recipe['model']}.yaml"
    # An epoch of -1 marks a finished run, which cannot be resumed.
    return Export(saved_by_pytorch({"model": network, "train_args": arguments, "epoch": -1}), {})
