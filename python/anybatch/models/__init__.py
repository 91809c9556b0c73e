"""Detectors: the mathematics, with no word of placement."""

from __future__ import annotations

from collections.abc import Mapping

from .detector import Detector


def build(name: str, classes: int, loss: Mapping[str, float]) -> Detector:
    """A detector with fresh weights, from PyTorch's generator. `loss` is the recipe's table of that name."""
    if name == "ssd-mobilenet":
        from .ssd import Ssd

        return Ssd(classes, **loss)
    from .yolo import Yolo

    return Yolo(name, classes, **loss)
