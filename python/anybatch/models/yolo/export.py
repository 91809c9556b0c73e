"""YOLO, in the two forms that `ultralytics.YOLO` opens."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..base.export import Exported, ExportRequest, saved_by_pytorch
from ..base.model import Recipe
from ..base.onnx import Signature, traced


class _Graph(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """With masks, the prototypes come second."""
        decoded: Tensor | tuple[Tensor, Tensor] = self.network(images)[0]
        return decoded


def _task_of(network: Any) -> str:
    return "segment" if hasattr(network.model[-1], "proto") else "detect"


def as_onnx(network: Any, request: ExportRequest, recipe: Recipe) -> Exported:
    assert request.size is not None
    (width, height), stride = request.size, int(network.stride.max())
    # Ultralytics reads each of these as a Python literal.
    metadata = {"task": _task_of(network), "stride": stride, "channels": 3, "imgsz": [height, width]}
    metadata |= {"batch": request.batch or 1, "args": {"dynamic": request.batch == 0}}
    metadata |= {"names": dict(enumerate(recipe["classes"])), "end2end": network.end2end}
    network.model[-1].max_det = recipe["eval"]["max_det"]
    outputs = ("output0", "output1") if metadata["task"] == "segment" else ("output0",)
    layout = "yolo-nms-free" if network.end2end else "yolo"
    properties = {key: str(value) for key, value in metadata.items()}
    return Exported(traced(_Graph(network), Signature("images", outputs, layout), request, properties))


def as_checkpoint(network: Any, request: ExportRequest, recipe: Recipe) -> Exported:
    arguments: dict[str, object] = {"task": _task_of(network)}
    warning, stride = None, int(network.stride.max())
    if request.trained_size:
        width, height = (-(-side // stride) * stride for side in request.trained_size)
        arguments["imgsz"] = width if width == height else [height, width]
    else:
        warning = "this run kept each image's own size, which Ultralytics cannot do; give it imgsz, or it uses 640"
    network.names, network.nc, network.args = dict(enumerate(recipe["classes"])), len(recipe["classes"]), arguments
    network.yaml["yaml_file"] = Path(recipe["model"]).with_suffix(".yaml").name
    if network.end2end:
        warning = warning or "Ultralytics takes the NMS-free head only if you pass it nms=False"
    # An epoch of -1 marks a finished run, which cannot be resumed.
    return Exported(saved_by_pytorch({"model": network, "train_args": arguments, "epoch": -1}), warning=warning)
