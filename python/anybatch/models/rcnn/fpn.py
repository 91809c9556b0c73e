"""The feature pyramid."""

from __future__ import annotations

from typing import TypeVar

from torch import Tensor, nn
from torch.nn import functional as F

from .backbone import Backbone

WIDTH = 256
# Level n, called Pn, has a stride of 2ⁿ pixels.
LEVELS = (2, 3, 4, 5, 6)

_Layer = TypeVar("_Layer", nn.Conv2d, nn.Linear)


def with_unit_gain(layer: _Layer) -> _Layer:
    """Initialises as Caffe2's XavierFill does: uniform, with a variance of 1 / fan-in."""
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def with_spread(layer: _Layer, std: float) -> _Layer:
    nn.init.normal_(layer.weight, std=std)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class Pyramid(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        for level, width in zip(LEVELS[:-1], backbone.widths, strict=True):
            self.add_module(f"fpn_lateral{level}", with_unit_gain(nn.Conv2d(width, WIDTH, 1)))
            self.add_module(f"fpn_output{level}", with_unit_gain(nn.Conv2d(WIDTH, WIDTH, 3, padding=1)))
        self.bottom_up = backbone.module

    def forward(self, images: Tensor) -> list[Tensor]:
        """A map for each of `LEVELS`."""
        stages = list(self.bottom_up(images))
        maps: list[Tensor] = []
        above = None
        for level in reversed(LEVELS[:-1]):
            merged = self.get_submodule(f"fpn_lateral{level}")(stages.pop())
            if above is not None:
                merged += F.interpolate(above, scale_factor=2.0, mode="nearest")
            maps.insert(0, self.get_submodule(f"fpn_output{level}")(merged))
            above = merged
        # P6 is a max-pool with a window of 1 and a stride of 2.
        return [*maps, maps[-1][:, :, ::2, ::2].contiguous()]
