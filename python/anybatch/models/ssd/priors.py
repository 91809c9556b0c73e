"""SSD's prior boxes, and matching objects to them."""

from __future__ import annotations

import math
from functools import lru_cache

import torch
from torch import Tensor

from ..._engine import RefusedError
from .network import LEVELS

PUBLISHED_SIZE = (300, 300)
# The first level's stride in pixels, which each further one doubles.
_FIRST_STRIDE = 16
_CENTRE_VARIANCE, _SIZE_VARIANCE = 0.1, 0.2
# Each level's priors run from one of these sides to the next, as shares of the image. The published weights use the
# first set at 300×300; pytorch-ssd uses the second at every other size.
_SIDES_AT_300 = (0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1.1)
_STRIDES_AT_300 = (16, 32, 64, 100, 150, 300)
_SIDES = (0.1, 0.2, 0.37, 0.54, 0.71, 0.88, 1.05)
# Objects matched at once, which bounds the objects × priors table.
_MATCH_CHUNK = 128


def _prior_sizes(side: float, next_side: float) -> list[tuple[float, float]]:
    """Width and height of each of a cell's priors: two squares, and four oblongs of the smaller one's area."""
    between = math.sqrt(side * next_side)
    oblongs = [(side * aspect**0.5, side / aspect**0.5) for aspect in (2, 1 / 2, 3, 1 / 3)]
    return [(side, side), (between, between), *oblongs]


def _cell_centres(pixels: int, level: int, published: bool) -> list[float]:
    """Along a side of this many pixels, as shares of it."""
    cells = math.ceil(pixels / (_FIRST_STRIDE << level))
    stride = _STRIDES_AT_300[level] if published else math.ceil(pixels / cells)
    return [(cell + 0.5) * stride / pixels for cell in range(cells)]


@lru_cache(maxsize=4)
def priors(width: int, height: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Centre x, centre y, width and height of each prior, as shares of the image, row by row."""
    published = (width, height) == PUBLISHED_SIZE
    sides = _SIDES_AT_300 if published else _SIDES
    rows = []
    for level in range(LEVELS):
        sizes = _prior_sizes(sides[level], sides[level + 1])
        across, down = _cell_centres(width, level, published), _cell_centres(height, level, published)
        rows += [(x, y, *size) for y in down for x in across for size in sizes]
    return torch.tensor(rows, dtype=dtype, device=device).clamp(0, 1)


def _corners(centred: Tensor) -> Tensor:
    centre, size = centred.split(2, dim=-1)
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def decode(offsets: Tensor, centred: Tensor) -> Tensor:
    """Each prior's box, as corners in shares of the image."""
    centre = offsets[..., :2] * _CENTRE_VARIANCE * centred[..., 2:] + centred[..., :2]
    half = (offsets[..., 2:] * _SIZE_VARIANCE).exp() * centred[..., 2:] / 2
    return torch.cat([centre - half, centre + half], dim=2)


def _iou(boxes: Tensor, others: Tensor) -> Tensor:
    """IoU, boxes × others, with pytorch-ssd's guard in the denominator."""
    sides = torch.minimum(boxes[:, None, 2:], others[:, 2:]) - torch.maximum(boxes[:, None, :2], others[:, :2])
    shared = sides.clamp_(min=0).prod(-1)
    areas, other_areas = ((corners[:, 2:] - corners[:, :2]).prod(-1) for corners in (boxes, others))
    return shared / (areas[:, None] + other_areas - shared + 1e-5)


def match(boxes: Tensor, labels: Tensor, centred: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Each prior's class, 0 for background, and its offsets to its object. `boxes` are shares of the image.

    A prior takes its best object if their IoU is high. Each object also claims its best prior; the last claim wins.
    """
    owner = torch.zeros(len(centred), dtype=torch.int64, device=centred.device)
    if len(boxes) == 0:
        return owner, torch.zeros_like(centred)
    corners = _corners(centred)
    best = torch.zeros_like(centred[:, 0])
    claimant = torch.full_like(owner, -1)
    for start in range(0, len(boxes), _MATCH_CHUNK):
        overlaps = _iou(boxes[start : start + _MATCH_CHUNK], corners)
        overlap, index = overlaps.max(dim=0)
        owner, best = torch.where(overlap > best, index + start, owner), torch.maximum(best, overlap)
        objects = torch.arange(start, start + len(overlaps), device=owner.device)
        claimant.scatter_reduce_(0, overlaps.argmax(dim=1), objects, "amax")
    owner = torch.where(claimant >= 0, claimant, owner)
    start_corner, end_corner = boxes[owner].split(2, dim=1)
    shift = ((start_corner + end_corner) / 2 - centred[:, :2]) / centred[:, 2:] / _CENTRE_VARIANCE
    stretch = ((end_corner - start_corner) / centred[:, 2:]).log() / _SIZE_VARIANCE
    positive = (claimant >= 0) | (best >= threshold)
    return (labels[owner] + 1) * positive, torch.cat([shift, stretch], dim=1)


def shown(size: tuple[int, int]) -> str:
    return f"{size[0]}x{size[1]}"


def check_size(trained: tuple[int, int] | None, size: tuple[int, int]) -> None:
    if (size == PUBLISHED_SIZE) != (trained == PUBLISHED_SIZE):
        raise RefusedError(
            f"SSD has other priors at {shown(PUBLISHED_SIZE)} than at any other size, so these weights would give "
            f"wrong boxes at {shown(size)}; leave out --imgsz, or train at that size"
        )
