"""Image sizes, as a width and a height."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# The coarsest feature map of YOLO and of R-CNN's backbones.
STRIDE = 32


def trained_size(recipe: Mapping[str, Any]) -> tuple[int, int] | None:
    """What the recipe fits images inside, if it has one such size."""
    if recipe["imgsz"] in (None, "native"):
        return None
    width, _, height = str(recipe["imgsz"]).partition("x")
    return int(width), int(height or width)


def padded(size: tuple[int, int]) -> tuple[int, int]:
    width, height = size
    return width + -width % STRIDE, height + -height % STRIDE
