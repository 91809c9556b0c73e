"""The loader's batch, as a detector's tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from .._engine import Images
from ..masks import Masks
from ..models.detector import Target

# Ultralytics' grey. R-CNN clears its padding itself.
_FILL = 114


def pixels_of(images: Images, start: int, stop: int, extent: tuple[int, int], like: Tensor) -> Tensor:
    """N×3×H×W, with the device and type of `like`. Ragged images are padded to `extent`, a width and a height."""
    # Bytes travel to the device, and become floats there. On a CPU, float32 BatchNorm in the channels-last layout is
    # too coarse for an exact step: its gradient is off by 4e-3.
    shares = torch.from_numpy(images.pixels[start:stop])
    if not images.ragged:
        return shares.to(like.device).permute(0, 3, 1, 2).to(like.dtype, memory_format=torch.contiguous_format)
    pixels = like.new_full((stop - start, 3, extent[1], extent[0]), _FILL)
    for padded, share, (width, height) in zip(pixels, shares, images.sizes[start:stop], strict=True):
        own = share.flatten()[: height * width * 3].to(like.device)
        padded[:, :height, :width] = own.view(height, width, 3).permute(2, 0, 1)
    return pixels


def targets_of(images: Images, start: int, stop: int, like: Tensor) -> list[Target]:
    first, counts = sum(images.counts[:start]), images.counts[start:stop]
    objects = slice(first, first + sum(counts))
    boxes = torch.from_numpy(images.boxes[objects]).to(like).split(counts)
    labels = torch.from_numpy(images.labels[objects]).to(like.device).split(counts)
    masks = map(Masks, images.masks(start, stop))
    return list(map(Target, boxes, labels, images.sizes[start:stop], images.seeds[start:stop], masks))
