"""SSD, as jetson-inference's detectNet runs it."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..models.ssd import Ssd, decode, priors
from .tracing import Signature, traced


class _Graph(nn.Module):
    def __init__(self, model: Ssd, size: tuple[int, int]) -> None:
        super().__init__()
        self.network, self._priors = model.network, priors(*size, torch.float32, torch.device("cpu"))[None]
        # TensorRT 8.2 cannot read a Pad whose amounts are computed, so these convolutions pad in the usual way.
        for extra in self.network.extras:
            own = extra.get_submodule("2")
            assert isinstance(own, nn.Conv2d)
            plain = nn.Conv2d(own.in_channels, own.out_channels, 3, stride=2, padding=1)
            plain.load_state_dict(own.state_dict())
            extra.add_module("2", plain)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits, offsets = self.network(images)
        return logits.softmax(dim=2), decode(offsets, self._priors)


def as_onnx(model: Ssd, size: tuple[int, int], opset: int | None) -> bytes:
    return traced(_Graph(model, size), Signature("input_0", ("scores", "boxes")), size, opset, {})
