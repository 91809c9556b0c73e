"""Box arithmetic and matching. Boxes are left, top, right and bottom in pixels, in at least float32."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Keeps an untrained head's `exp` finite: at most, a side of 16 pixels grows to 1000.
_MAX_LOG_STRETCH = math.log(1000 / 16)
# The most entries of the objects × candidates table that exist at once: 16 MiB in float32.
_PAIRS_AT_ONCE = 1 << 22


def widened(values: Tensor) -> Tensor:
    """A layer's output in at least float32, whatever autocast made it."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def areas(boxes: Tensor) -> Tensor:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def has_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])


def clipped(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """`size` is width and height."""
    return torch.minimum(boxes.clamp(min=0), boxes.new_tensor(size * 2))


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    sides = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + sides / 2, sides


class Coder(NamedTuple):
    """Deltas are the centre's shift in sides of the reference and the logarithm of the stretch, times these gains."""

    shift_gain: float
    stretch_gain: float
    max_log_stretch: float = _MAX_LOG_STRETCH

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        centres, sides = _centres_and_sides(boxes)
        origins, units = _centres_and_sides(references)
        shift, stretch = (centres - origins) / units, (sides / units).log()
        return torch.cat([shift * self.shift_gain, stretch * self.stretch_gain], dim=-1)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        origins, units = _centres_and_sides(references)
        centres = deltas[..., :2] / self.shift_gain * units + origins
        halves = (deltas[..., 2:] / self.stretch_gain).clamp(max=self.max_log_stretch).exp() * units / 2
        return torch.cat([centres - halves, centres + halves], dim=-1)


class Matches(NamedTuple):
    """One entry for each candidate."""

    owner: Tensor  # the object that it overlaps most, the first of equals; 0 where it overlaps none
    iou: Tensor  # with that object
    closest: Tensor  # whether some object, perhaps not its owner, overlaps it and no other candidate more


def _overlaps(objects: Tensor, edges: Tensor, candidate_areas: Tensor) -> Tensor:
    """IoU, objects × candidates. `edges` is 4 × candidates, so that every pass reads memory in order."""

    def shared_length(axis: int) -> Tensor:
        end = torch.minimum(objects[:, axis + 2, None], edges[axis + 2])
        return end.sub_(torch.maximum(objects[:, axis, None], edges[axis])).clamp_(min=0)

    shared = shared_length(0).mul_(shared_length(1))
    union = (areas(objects)[:, None] + candidate_areas).sub_(shared)
    return shared.div_(union.clamp_(min=torch.finfo(union.dtype).tiny))


def _overlaps_in_chunks(objects: Tensor, candidates: Tensor) -> Iterator[tuple[int, Tensor]]:
    """The index of each chunk's first object, and its rows of the table of IoUs."""
    edges, candidate_areas = candidates.T.contiguous(), areas(candidates)
    chunk = max(_PAIRS_AT_ONCE // max(len(candidates), 1), 1)
    for start in range(0, len(objects) if len(candidates) else 0, chunk):
        yield start, _overlaps(objects[start : start + chunk], edges, candidate_areas)


def best_candidates(objects: Tensor, candidates: Tensor) -> Tensor:
    """For each object, the candidate that overlaps it most, the first of equals. Empty if there are no candidates."""
    chunks = [overlaps.argmax(dim=1) for _, overlaps in _overlaps_in_chunks(objects, candidates)]
    return torch.cat([objects.new_empty(0, dtype=torch.int64), *chunks])


def match(objects: Tensor, candidates: Tensor) -> Matches:
    """An object that overlaps nothing has no closest candidate. In Detectron2 it makes every anchor positive."""
    iou = candidates.new_zeros(len(candidates))
    owner, closest = torch.zeros_like(iou, dtype=torch.int64), torch.zeros_like(iou, dtype=torch.bool)
    for start, overlaps in _overlaps_in_chunks(objects, candidates):
        overlap, index = overlaps.max(dim=0)
        owner, iou = torch.where(overlap > iou, index + start, owner), torch.maximum(iou, overlap)
        highest = overlaps.amax(dim=1, keepdim=True)
        closest |= (overlaps == highest.masked_fill_(highest == 0, -1)).any(dim=0)
    return Matches(owner, iou, closest)
