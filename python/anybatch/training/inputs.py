"""The loader's batch, as a detector's tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from .._engine import Images
from ..masks import Masks
from ..models.base.detector import Target
from ..models.base.model import Recipe
from ..step.devices import Device


class Uploader(NamedTuple):
    """Bytes travel to the device, and become floats there."""

    device: Device
    dtype: torch.dtype
    memory_format: torch.memory_format
    # These two are as in the `input` of a model's spec.
    pad_value: int
    pixel_max: float

    @classmethod
    def of(cls, recipe: Recipe, device: Device, dtype: torch.dtype, memory_format: torch.memory_format) -> Uploader:
        spec = recipe["spec"]["input"]
        return cls(device, dtype, memory_format, spec["pad_value"], spec["pixel_max"])

    def __call__(self, array: NDArray[Any]) -> Tensor:
        return self.device.upload(torch.from_numpy(array))

    def pixels(self, images: Images, start: int, stop: int, extent: tuple[int, int]) -> Tensor:
        """N×3×H×W. Ragged images are padded to `extent`, a width and a height."""
        pixels = self._unscaled(images, start, stop, extent)
        return pixels if self.pixel_max == 255 else pixels.div_(255 / self.pixel_max)

    def _unscaled(self, images: Images, start: int, stop: int, extent: tuple[int, int]) -> Tensor:
        shares = images.pixels[start:stop]
        if not images.ragged:
            return self(shares).permute(0, 3, 1, 2).to(self.dtype, memory_format=self.memory_format)
        shape = stop - start, 3, extent[1], extent[0]
        pixels = torch.empty(shape, dtype=self.dtype, device=self.device.torch, memory_format=self.memory_format)
        pixels.fill_(self.pad_value)
        for padded, share, (width, height) in zip(pixels, shares, images.sizes[start:stop], strict=True):
            own = self(share.reshape(-1)[: height * width * 3])
            padded[:, :height, :width] = own.view(height, width, 3).permute(2, 0, 1)
        return pixels

    def targets(self, images: Images, start: int, stop: int) -> list[Target]:
        first, counts = sum(images.counts[:start]), images.counts[start:stop]
        objects = slice(first, first + sum(counts))
        boxes, labels = (
            self(images.boxes[objects]).to(self.dtype).split(counts),
            self(images.labels[objects]).split(counts),
        )
        masks = map(Masks, images.masks(start, stop))
        return list(map(Target, boxes, labels, images.sizes[start:stop], images.seeds[start:stop], masks))
