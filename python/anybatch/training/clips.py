"""Between the loader's clips and a model that enlarges them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from .._engine import Images
from ..models.tdan import FRAMES, SCALE, Tdan
from ..step.core.terms import Terms
from .inputs import Uploader


class Enlarging:
    def __init__(self, model: Tdan, upload: Uploader) -> None:
        self._model, self._upload = model, upload

    def _frames(self, images: Images, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The small frames and the large one, of clips of one size."""
        width, height = images.sizes[start]
        lengths = [frames * height * width * 3 for frames in (FRAMES, SCALE**2)]
        shares = images.pixels[start:stop].reshape(stop - start, -1)[:, : sum(lengths)]
        low, high = self._upload(shares).split(lengths, dim=1)
        low, high = low.view(-1, FRAMES, height, width, 3), high.view(-1, SCALE * height, SCALE * width, 3)
        dtype, layout = self._upload.dtype, self._upload.memory_format
        low, high = (each.flatten(0, -4).movedim(-1, -3).to(dtype, memory_format=layout) for each in (low, high))
        return low.unflatten(0, (-1, FRAMES)), high

    def loss(self, images: Images, start: int, stop: int) -> Terms:
        return self._model.loss(*self._frames(images, start, stop))

    def predict(self, network: nn.Module, images: Images, fills_every_place: bool) -> Iterator[NDArray[np.uint8]]:
        """Each clip's centre frame, as H×W×3."""
        for index in range(len(images.counts)):
            (frame,) = self._model.predict(network, self._frames(images, index, index + 1)[0])
            yield frame.nan_to_num_().round_().clamp_(0, 255).byte().permute(1, 2, 0).contiguous().cpu().numpy()
