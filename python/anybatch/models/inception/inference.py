"""From one image's proposals to its detections, in operations that ONNX has."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F

from ...step.core.chunks import per_region
from ..base.export import Size
from ..two_stage.boxes import clipped, has_area
from ..two_stage.nms import best_first, survivors
from .geometry import CODER
from .network import Network

# A predicted mask has this many cells between two of the head's, so that the change of grid hardly moves its outline.
_CELLS_BETWEEN = 4


@per_region()
def refine(network: Network, features: Tensor, proposals: Tensor, extent: Size) -> tuple[Tensor, Tensor]:
    """Unclipped boxes, regions × classes × 4, and scores, regions × classes, which are 0 if a box is not finite."""
    logits, deltas = network.classify(network.regions(features, proposals[None], extent))
    boxes, scores = CODER.decode(deltas, proposals[:, None]), logits.softmax(dim=1)[:, 1:]
    broken = ~(boxes.sum(dim=2) + scores).isfinite()
    return boxes.masked_fill(broken[:, :, None], 0), scores.masked_fill(broken, 0)


def select(
    boxes: Tensor, scores: Tensor, size: Size, per_class: int, conf: float, iou: float, max_det: int
) -> tuple[Tensor, Tensor]:
    """The region and the class of each detection, best first. NMS compares the boxes before they are clipped."""
    classes, regions = survivors(boxes.transpose(0, 1), scores.transpose(0, 1), per_class, iou, conf)
    visible = has_area(clipped(boxes[regions, classes], size)).nonzero()[:, 0]
    best = visible[best_first(scores[regions, classes][visible], max_det)]
    return regions[best], classes[best]


@per_region()
def masks_of(network: Network, features: Tensor, boxes: Tensor, classes: Tensor, extent: Size) -> Tensor:
    """Probabilities on a grid whose cells fill each box, as every model's are."""
    assert network.mask is not None
    on_edges = network.segment(network.regions(features, boxes[None], extent), classes).sigmoid()
    # Every other point from edge to edge, at twice the density, is the centre of a cell.
    points = 2 * _CELLS_BETWEEN * (network.mask.size - 1) + 1
    dense = F.interpolate(on_edges[:, None], (points, points), mode="bilinear", align_corners=True)
    return dense[:, 0, 1::2, 1::2].contiguous()
