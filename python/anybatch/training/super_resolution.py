"""Between the loader's clips and a model that upscales them."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from .._engine import Images
from ..models.base.upscaler import FRAMES, SCALE, Upscaler
from ..step.core.terms import Terms
from .inputs import Uploader
from .task import Prediction


class SuperResolution:
    def __init__(self, model: Upscaler, upload: Uploader) -> None:
        self._model, self._upload = model, upload

    def _frames(self, images: Images, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The low-resolution frames and the true one, of clips of one size."""
        width, height = images.sizes[start]
        lengths = [frames * height * width * 3 for frames in (FRAMES, SCALE**2)]
        shares = images.pixels[start:stop].reshape(stop - start, -1)[:, : sum(lengths)]
        low, high = self._upload(shares).split(lengths, dim=1)
        low, high = low.view(-1, FRAMES, height, width, 3), high.view(-1, SCALE * height, SCALE * width, 3)
        dtype, layout = self._upload.dtype, self._upload.memory_format
        low, high = (each.flatten(0, -4).movedim(-1, -3).to(dtype, memory_format=layout) for each in (low, high))
        return low.unflatten(0, (-1, FRAMES)), high

    def loss(self, images: Images, start: int, stop: int, group: int) -> Terms:
        return self._model.loss(*self._frames(images, start, stop))

    def predict(self, images: Images, is_worst_case: bool) -> Iterator[Prediction]:
        for index in range(len(images.counts)):
            (frame,) = self._model.predict(self._frames(images, index, index + 1)[0])
            pixels = frame.nan_to_num_().round_().clamp_(0, 255).byte()
            yield Prediction(image=pixels.permute(1, 2, 0).contiguous().cpu().numpy())
