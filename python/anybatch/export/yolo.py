"""YOLO, in the two forms that `ultralytics.YOLO` opens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..models.yolo import Yolo
from .outputs import saved_by_pytorch
from .tracing import Signature, traced

# Of the coarsest feature map. The engine gives sizes in multiples of it.
_STRIDE = 32


class _Graph(nn.Module):
    def __init__(self, model: Yolo) -> None:
        super().__init__()
        self.network = model.network

    def forward(self, images: Tensor) -> Tensor:
        decoded: Tensor = self.network(images)[0]
        return decoded


def as_onnx(model: Yolo, recipe: Mapping[str, Any], size: tuple[int, int], opset: int | None) -> bytes:
    width, height = size
    # Ultralytics reads each of these as a Python literal.
    metadata = {"task": "detect", "stride": _STRIDE, "batch": 1, "channels": 3, "imgsz": [height, width]}
    metadata["names"] = dict(enumerate(recipe["classes"]))
    properties = {key: str(value) for key, value in metadata.items()}
    return traced(_Graph(model), Signature("images", ("output0",)), size, opset, properties)


def as_checkpoint(model: Yolo, recipe: Mapping[str, Any], size: tuple[int, int] | None) -> bytes:
    arguments: dict[str, object] = {"task": "detect"}
    if size:
        width, height = size
        arguments["imgsz"] = width if width == height else [height, width]
    network: Any = model.network
    network.names, network.nc, network.args = dict(enumerate(recipe["classes"])), len(recipe["classes"]), arguments
    # The layout was read from this machine's copy, whose path means nothing elsewhere.
    network.yaml["yaml_file"] = f"{recipe['model']}.yaml"
    # An epoch of -1 marks a finished run, which cannot be resumed.
    return saved_by_pytorch({"model": network, "train_args": arguments, "epoch": -1})
