"""Models: the mathematics, with no word of placement."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .detector import Detector
from .tdan import Tdan


def build(recipe: Mapping[str, Any]) -> Detector | Tdan:
    """The recipe's model. Weights that it does not download come from PyTorch's generator."""
    name, classes = recipe["model"], len(recipe["classes"])
    if name == "tdan":
        return Tdan(**recipe["loss"])
    if name == "ssd-mobilenet":
        from .ssd import Ssd

        return Ssd(classes, **recipe["loss"])
    if name in ("faster-rcnn", "mask-rcnn"):
        from .rcnn import FasterRcnn

        pretrained = recipe["weights"] == "imagenet"
        return FasterRcnn(classes, recipe["backbone"], pretrained, masks=name == "mask-rcnn", **recipe["rcnn"])
    from .yolo import Yolo

    return Yolo(name, classes, **recipe["loss"])
