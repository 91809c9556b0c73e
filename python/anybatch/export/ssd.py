"""SSD, as pytorch-ssd saves it and as jetson-inference's detectNet runs it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._engine import RefusedError
from ..models.ssd import PUBLISHED_SIZE, Ssd, decode, priors
from ..weights import warn
from ..weights.classes import BACKGROUND
from .outputs import Export, labels, saved_by_pytorch
from .sizes import trained_size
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


def as_onnx(model: Ssd, recipe: Mapping[str, Any], size: tuple[int, int], opset: int | None) -> Export:
    if (size == PUBLISHED_SIZE) != (trained_size(recipe) == PUBLISHED_SIZE):
        raise RefusedError(
            f"SSD has other priors at 300x300 than at any other size, so weights trained at {recipe['imgsz']} would "
            f"give wrong boxes at {size[0]}x{size[1]}; leave out --imgsz, or train at that size"
        )
    content = traced(_Graph(model, size), Signature("input_0", ("scores", "boxes")), size, opset, {})
    return Export(content, labels([BACKGROUND, *recipe["classes"]]))


def as_checkpoint(model: Ssd, recipe: Mapping[str, Any]) -> Export:
    size = trained_size(recipe)
    if size is None or size[0] != size[1]:
        warn(f"pytorch-ssd has priors only for squares, so it can only fine-tune weights trained at {recipe['imgsz']}")
    elif size != PUBLISHED_SIZE:
        warn(f"a checkpoint does not record its size, so give pytorch-ssd --resolution {size[0]}")
    return Export(saved_by_pytorch(model.network.state_dict()), labels([BACKGROUND, *recipe["classes"]]))
