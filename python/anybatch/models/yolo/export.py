"""YOLO, in the two forms that `ultralytics.YOLO` opens."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..base.export import Exported, ExportRequest, saved_by_pytorch
from ..base.model import Recipe
from ..base.onnx import Signature, traced


class _Graph(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        decoded: Tensor = self.network(images)[0]
        return decoded


def as_onnx(network: Any, request: ExportRequest, recipe: Recipe) -> Exported:
    assert request.size is not None
    (width, height), stride = request.size, int(network.stride.max())
    # Ultralytics reads each of these as a Python literal.
    metadata = {"task": "detect", "stride": stride, "batch": 1, "channels": 3, "imgsz": [height, width]}
    metadata["names"] = dict(enumerate(recipe["classes"]))
    properties = {key: str(value) for key, value in metadata.items()}
    return Exported(traced(_Graph(network), Signature("images", ("output0",)), request, properties))


def as_checkpoint(network: Any, request: ExportRequest, recipe: Recipe) -> Exported:
    arguments: dict[str, object] = {"task": "detect"}
    warning, stride = None, int(network.stride.max())
    if request.trained_size:
        width, height = (-(-side // stride) * stride for side in request.trained_size)
        arguments["imgsz"] = width if width == height else [height, width]
    else:
        warning = "this run kept each image's own size, which Ultralytics cannot do; give it imgsz, or it uses 640"
    network.names, network.nc, network.args = dict(enumerate(recipe["classes"])), len(recipe["classes"]), arguments
    # The layout was read from this machine's copy, whose path means nothing elsewhere.
    network.yaml["yaml_file"] = f"{recipe['model']}.yaml"
    # An epoch of -1 marks a finished run, which cannot be resumed.
    return Exported(saved_by_pytorch({"model": network, "train_args": arguments, "epoch": -1}), warning=warning)
