"""The detector for one image, from pixels to final detections."""

from __future__ import annotations

from torch import Tensor, nn

from ..base.export import Exported, ExportRequest, Size
from ..base.model import Recipe
from ..base.onnx import Signature, traced
from ..two_stage.boxes import clipped
from ..two_stage.nms import with_spare
from . import inference
from .network import Network
from .rpn import Rpn

# The first with GridSample.
_OLDEST_OPSET = 16


class _Graph(nn.Module):
    def __init__(self, network: Network, size: Size, *, conf: float, iou: float, max_det: int) -> None:
        super().__init__()
        self.network, self._size = network, size
        self._limits = network.settings.max_per_class, conf, iou, max_det

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        network, size = self.network, self._size
        features = network(images.clone())
        (proposals,) = Rpn(network, features, size, training=False).propose([size])
        boxes, scores = (each[:-1] for each in inference.refine(network, features, with_spare(proposals.boxes), size))
        regions, classes = inference.select(boxes, scores, size, *self._limits)
        found = clipped(boxes[regions, classes], size), scores[regions, classes], classes
        if network.mask is None:
            return found
        return *found, inference.masks_of(network, features, with_spare(found[0]), with_spare(classes), size)[:-1]


def as_onnx(network: Network, request: ExportRequest, recipe: Recipe) -> Exported:
    assert request.size is not None
    outputs = ["boxes", "scores", "labels", *["masks"] * (network.mask is not None)]
    signature = Signature("images", outputs, std=1, oldest_opset=_OLDEST_OPSET, rows="detections")
    limits = {key: recipe["eval"][key] for key in ("conf", "iou", "max_det")}
    return Exported(traced(_Graph(network, request.size, **limits), signature, request, {}))
